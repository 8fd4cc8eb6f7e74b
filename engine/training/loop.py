"""The training loop of every rating model and retriever: epochs, validation, early stopping and checkpoints.

A run has up to two stages. The search holds out validation rows, and finds the best number of epochs for each
phase. The final fit trains on all rows for that many epochs. If it is worse, the search's model is kept.
"""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from engine.core.arrays import Array, Arrays, add_prefix, select_prefix
from engine.core.errors import DivergedError
from engine.data.interactions import Interactions
from engine.training.base import Settings, Trainable, TrainContext, Trainer, ValidatingTrainer
from engine.training.checkpoints import Checkpoints
from engine.training.progress import EpochCallback, EpochReport, Metrics, Progress, ProgressCallback, ignore
from engine.training.validation import compute_validation_metric

_MIN_IMPROVEMENT = 1e-3  # of an epoch, relative to the best error
_MAX_REFIT_REGRESSION = 0.02  # of the final fit, relative to the search's best error


@dataclass
class _TrainingState:
    """The progress of a run, which a checkpoint stores as JSON."""

    is_searching: bool
    epoch_counts: list[int]  # by phase; during the search, the best so far
    phase: int = 0
    epoch: int = 0  # the number of epochs completed in this phase
    best_error: float = 0  # in this phase
    validation_curve: list[float] = field(default_factory=list)


@dataclass
class TrainingLoop:
    """One training run on one worker.

    Attributes:
        model_class, settings: the rating model or retriever to train, and its hyperparameters.
        context: the worker's shard.
        watch: called with the progress within and after each epoch.
        checkpoints: where to save and resume, if anywhere.
        named: whether the progress includes the model's name.
        report: called with each epoch's metrics.
    """

    model_class: type[Trainable]
    settings: Settings
    context: TrainContext
    report_progress: ProgressCallback
    checkpoints: Checkpoints | None = None
    shows_model_name: bool = False
    report_epoch: EpochCallback = ignore

    def run(self, split: tuple[Interactions, Interactions] | None) -> tuple[Arrays, dict[str, Any]]:
        """Train the model, resuming from a checkpoint if there is one.

        Args:
            split: the training and validation rows of the search, or None to skip it.

        Returns:
            The parameters by stored key, and a summary of the run.

        Raises:
            DivergedError: the parameters or predictions are not finite.
        """
        metrics = self.model_class.get_phase_metrics(self.settings)
        state = _TrainingState(bool(split), [0 if split else self.settings.epochs] * len(metrics))
        saved_arrays: Arrays = {}
        if checkpoint := self.checkpoints and self.checkpoints.load():
            state, saved_arrays = _TrainingState(**checkpoint[0]), checkpoint[1]
            self.report_progress(Progress("Resuming", state.epoch, state.epoch, 1, "from a checkpoint"))
        if not split:
            return self._fit(state, saved_arrays, {}).stored_arrays, {"epochs": state.epoch_counts}

        if state.is_searching:
            search_arrays = self._search(state, saved_arrays, *split).stored_arrays
            state, saved_arrays = replace(state, is_searching=False, phase=0, epoch=0), {}
        else:
            search_arrays = select_prefix("best", saved_arrays)
        summary = {
            "epochs": state.epoch_counts,
            f"validation_{metrics[-1]}": state.best_error,
            "validation_curve": state.validation_curve,
        }
        if self.settings.refit:
            model = self._fit(state, saved_arrays, search_arrays)
            # The final fit has no early stopping, and a narrow network can collapse to a constant. It has
            # trained on the validation rows, so it should do no worse on them than the search did.
            errors = model.compute_validation_errors(self.context.rows.to_histories(), split[1])
            error = compute_validation_metric(metrics[-1], errors, self.context)
            if error <= state.best_error * (1 + _MAX_REFIT_REGRESSION):
                return model.stored_arrays, summary | {"refitted": True}
        return search_arrays, summary | {"refitted": False}

    def _search(
        self, state: _TrainingState, saved_arrays: Arrays, rows: Interactions, validation_rows: Interactions
    ) -> Trainable:
        """Train on `rows` with early stopping, and return the model of the best epoch."""
        trainer, settings = self._create_trainer(rows, saved_arrays), self.settings
        best_trainer_state: Mapping[str, Array] = select_prefix("best", saved_arrays)

        def validate_on_host() -> Array:
            return self._build_model(trainer).compute_validation_errors(rows.to_histories(), validation_rows)

        validator = (
            trainer.create_validator(validation_rows) if isinstance(trainer, ValidatingTrainer) else None
        )
        compute_errors = validator or validate_on_host
        for metric in self.model_class.get_phase_metrics(settings)[state.phase :]:
            while state.epoch < min(settings.epochs, state.epoch_counts[state.phase] + settings.patience):
                progress, metrics = self._run_epoch(trainer, state, "Validating", settings.epochs)
                error = compute_validation_metric(metric, compute_errors(), self.context)
                if not np.isfinite(error):
                    raise DivergedError.from_symptom(self.model_class.name, "its predictions are not finite")
                state.validation_curve.append(error)
                if state.epoch == 1 or error < state.best_error * (1 - _MIN_IMPROVEMENT):
                    state.best_error, state.epoch_counts[state.phase] = error, state.epoch
                    best_trainer_state = trainer.get_state()
                self.report_progress(replace(progress, note=f"{metric.upper()} {error:.4f}"))
                self._finish_epoch(
                    trainer, state, best_trainer_state, metrics | {f"validation_{metric}": error}
                )
            trainer.load_state(dict(best_trainer_state))
            state.phase, state.epoch = state.phase + 1, 0
        return self._build_model(trainer)

    def _fit(self, state: _TrainingState, saved_arrays: Arrays, search_arrays: Arrays) -> Trainable:
        """Train on all rows. Checkpoints include `search_arrays`, to which `run` may fall back."""
        trainer = self._create_trainer(self.context.rows, saved_arrays)
        for epoch_count in state.epoch_counts[state.phase :]:
            while state.epoch < epoch_count:
                progress, metrics = self._run_epoch(trainer, state, "Training", epoch_count)
                self.report_progress(progress)
                self._finish_epoch(trainer, state, search_arrays, metrics)
            state.phase, state.epoch = state.phase + 1, 0
        return self._build_model(trainer)

    def _create_trainer(self, rows: Interactions, saved_arrays: Arrays) -> Trainer:
        trainer = self.model_class.create_trainer(self.settings, replace(self.context, rows=rows))
        if saved_arrays:
            trainer.load_state(select_prefix("current", saved_arrays))
        return trainer

    def _run_epoch(
        self, trainer: Trainer, state: _TrainingState, label: str, max_epochs: int
    ) -> tuple[Progress, Metrics]:
        if len(state.epoch_counts) > 1:
            label += f" phase {state.phase + 1}"
        if self.shows_model_name:
            label += f" {self.model_class.name}"
        epoch, start_time = state.epoch + 1, time.perf_counter()
        loss = trainer.run_epoch(
            state.phase,
            state.epoch,
            lambda fraction: self.report_progress(Progress(label, epoch, max_epochs, fraction)),
        )
        state.epoch = epoch
        metrics: Metrics = {
            "model": self.model_class.name,
            "stage": "search" if state.is_searching else "fit",
            "phase": state.phase + 1,
            "epoch": epoch,
            "seconds": time.perf_counter() - start_time,
        }
        return Progress(label, epoch, max_epochs, 1), metrics if loss is None else metrics | {"loss": loss}

    def _finish_epoch(
        self, trainer: Trainer, state: _TrainingState, best_arrays: Mapping[str, Array], metrics: Metrics
    ) -> None:
        checkpoint_urls = None
        if self.checkpoints and self.checkpoints.is_due():
            arrays = add_prefix("current", dict(trainer.get_state())) | add_prefix("best", dict(best_arrays))
            checkpoint_urls = self.checkpoints.save(asdict(state), arrays)
        self.report_epoch(EpochReport(metrics, checkpoint_urls))

    def _build_model(self, trainer: Trainer) -> Trainable:
        model = self.model_class(self.settings, self.context.shape, trainer.get_parameters())
        is_finite = all(np.isfinite(array).all() for array in model.stored_arrays.values())
        if not all(self.context.communicator.all_gather(is_finite)):
            raise DivergedError.from_symptom(self.model_class.name, "its parameters are not finite")
        return model

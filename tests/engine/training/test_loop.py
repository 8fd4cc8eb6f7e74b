"""Early stopping, the final fit, and resuming from checkpoints."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import InputError, read_reviews
from engine.training import loop
from engine.workflows import cluster
from engine.workflows.config import TrainConfig
from engine.workflows.train import train_in_process
from tests.planted import MODEL_CLASSES, generate_planted_reviews, has_same_weights, train_quickly


class InterruptedRunError(Exception):
    pass


def run_training(name, checkpoints=None, stop_after=None, reviews=None, **settings):
    """Return the trained arrays, and the stage and number of each completed epoch."""
    completed_epochs = []

    def record_progress(progress):
        if progress.fraction_complete == 1 and progress.stage != "Resuming":
            if len(completed_epochs) == stop_after:
                raise InterruptedRunError
            completed_epochs.append((progress.stage, progress.epoch))

    config = TrainConfig.from_settings(name, {"epochs": 3, **settings})
    config = replace(config, checkpoints=checkpoints and str(checkpoints), checkpoint_seconds=0)
    reviews = read_reviews(generate_planted_reviews(60, 20).train if reviews is None else reviews)
    result = train_in_process(config, reviews, reviews.clean(), record_progress)[1]
    return result.shared_arrays | result.user_arrays, completed_epochs


@pytest.mark.parametrize(
    ("name", "stop_after"),
    [*((name, 2) for name in MODEL_CLASSES), *(("two-step", epoch) for epoch in (3, 4, 7))],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, name, stop_after):
    expected_arrays, epochs = run_training(name)
    with pytest.raises(InterruptedRunError):
        run_training(name, tmp_path, stop_after)
    resumed_arrays, remaining_epochs = run_training(name, tmp_path)
    assert remaining_epochs == epochs[stop_after:]
    assert all(np.array_equal(expected_arrays[key], resumed_arrays[key]) for key in expected_arrays)


@pytest.mark.parametrize(
    "change", [{"factors": 3}, {"reviews": generate_planted_reviews(60, 20).train.assign(food=3)}]
)
def test_a_checkpoint_of_other_data_or_settings_is_not_resumed(tmp_path, change):
    with pytest.raises(InterruptedRunError):
        run_training("mf", tmp_path, 2)
    assert run_training("mf", tmp_path, **change)[1][0] == ("Validating", 1)


def test_a_corrupt_checkpoint_restarts_the_run(tmp_path):
    with pytest.raises(InterruptedRunError):
        run_training("mf", tmp_path, 2)
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"truncated")
    assert run_training("mf", tmp_path)[1][0] == ("Validating", 1)


def test_checkpoints_are_removed_after_success(tmp_path):
    train_quickly(
        generate_planted_reviews().train, "mf", checkpoints=tmp_path / "checkpoints", checkpoint_seconds=0
    )
    assert not list(tmp_path.iterdir())


def test_a_failed_run_creates_no_directory_and_deletes_none(tmp_path):
    (existing := tmp_path / "existing").mkdir()
    for directory in (tmp_path / "bundle/checkpoints", existing):
        with pytest.raises(InputError, match="diverged"):
            train_quickly(
                generate_planted_reviews(60, 20).train, "mf", {"learning_rate": 1e30}, checkpoints=directory
            )
    assert list(tmp_path.rglob("*")) == [existing]


def test_early_stopping_keeps_the_best_epoch():
    settings = {"epochs": 50, "factor_shrink": 0, "decay": 1, "refit": False}
    model = train_quickly(generate_planted_reviews().train, "mf", settings)
    summary = model.describe()["training"]
    best_epoch = summary["epochs"][0]
    assert len(summary["validation_curve"]) == best_epoch + 2 < 50
    assert summary["validation_rmse"] == pytest.approx(min(summary["validation_curve"]), rel=1e-3)
    assert has_same_weights(
        model, train_quickly(generate_planted_reviews().train, "mf", settings | {"epochs": best_epoch})
    )


def test_the_final_fit_includes_the_validation_rows():
    counts = [
        train_quickly(
            generate_planted_reviews().train, "mf", {"refit": refit}
        ).bundle.model.parameters.users.counts.sum()
        for refit in (False, True)
    ]
    assert counts[0] < counts[1] == len(generate_planted_reviews().train)


@pytest.mark.parametrize(
    ("has_cuda_build", "cause"),
    [(False, "built without CUDA"), (True, "says: The driver is too old. Install .*580")],
)
def test_a_gpu_request_fails_immediately_without_a_gpu_and_names_the_cause(
    monkeypatch, has_cuda_build, cause
):
    def raise_driver_error(*args, **kwargs):
        raise RuntimeError("The driver is too old.\nA long trace")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda_build)
    monkeypatch.setattr(torch, "ones", raise_driver_error)
    with pytest.raises(InputError, match=f"needs 2 GPU.*{cause}"):
        cluster._require_gpus(2)


def test_a_worse_final_fit_falls_back_to_the_search(monkeypatch):
    def train(final_error, **settings):
        errors = iter([0.9, 0.5, 0.6, 0.6, final_error])
        monkeypatch.setattr(loop, "compute_validation_metric", lambda *args: next(errors))
        return train_quickly(generate_planted_reviews().train, "mf", settings, short=False)

    search_model = train(None, refit=False)
    assert has_same_weights(train(0.9), search_model) and not has_same_weights(train(0.4), search_model)

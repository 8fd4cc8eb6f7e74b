"""A trainer for models whose epoch is one closed-form update."""

from collections.abc import Callable

from engine.core.arrays import Arrays
from engine.core.parameters import Parameters


class ClosedFormTrainer[P: Parameters]:
    """Implements `Trainer` with a function from parameters to new parameters."""

    def __init__(
        self,
        parameters_type: type[P],
        update: Callable[[P | None], P],
        finalize: Callable[[P], P] = lambda parameters: parameters,
    ) -> None:
        """Args:
        parameters_type: the class of the parameters.
        update: computes one epoch's parameters from the previous epoch's, or from None in the first
            epoch. It does not modify its argument.
        finalize: fills in the derived parameters.
        """
        self._parameters_type, self._update, self._finalize = parameters_type, update, finalize
        self._parameters: P | None = None

    def run_epoch(self, phase: int, epoch: int, report_progress: Callable[[float], None]) -> None:
        """See `Trainer.run_epoch`."""
        self._parameters = self._update(self._parameters)

    def get_parameters(self) -> P:
        """See `Trainer.get_parameters`."""
        assert self._parameters is not None, "run_epoch must be called first"
        return self._finalize(self._parameters)

    def get_state(self) -> Arrays:
        """See `Trainer.get_state`."""
        return {} if self._parameters is None else self._parameters.to_arrays()

    def load_state(self, state: Arrays) -> None:
        """See `Trainer.load_state`."""
        self._parameters = self._parameters_type.from_arrays(state)

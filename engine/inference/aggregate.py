"""Stage 2: turn predicted criteria into the overall rating and its distribution."""

from engine.bundle.contents import Bundle
from engine.models.base import CriteriaPrediction, Estimate


class AggregateStage:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model

    def __call__(self, prediction: CriteriaPrediction) -> Estimate:
        """Return the overall rating of each pair in `prediction`."""
        return self._model.aggregate(prediction)

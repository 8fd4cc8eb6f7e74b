"""The settings and random streams that `matchbox` and `hybrid` share."""

from pydantic import Field

from engine.training.base import RandomStream, Settings


class BayesianStream(RandomStream):
    """The random streams of `matchbox` and `hybrid`."""

    ITEM_INITIALISATION = 1
    EXAMPLE_SAMPLE = 3
    HEAD = 4
    NEIGHBOUR_HOLDOUT = 8
    COLD_START_EXAMPLES = 9
    DRIFT_HOLDOUT = 10
    CRITERIA_DROPOUT = 11


class BayesianSettings(Settings):
    """The settings of the factors."""

    epochs: int = Field(24, ge=1, description="Number of passes over users and items")
    validation: float = Field(0, ge=0, le=0, description="Always 0: the priors are learned")
    traits: int | None = Field(
        None, ge=1, le=64, description="Number of latent factors; by default 2 to 12, by history length"
    )
    picks: int | None = Field(
        None, ge=0, le=128, description="Number of co-occurrence features; by default 4 per trait, up to 32"
    )
    feature_shrink: float = Field(4, gt=0, description="L2 penalty on feature effects, as a pseudo-count")
    features: bool = Field(True, description="Use the item and user tables")

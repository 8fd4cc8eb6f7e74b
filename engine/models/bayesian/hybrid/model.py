"""`hybrid`: Bayesian factors, rating statistics, and a head that gives a distribution.

The factors learn one affinity from a blend of the overall rating and the criteria, and drift moves it to
the pair's date. The criteria are linear in the pair's signals. The aggregate stage weights the criteria as
this user and item do, adds the part of the affinity that the criteria do not explain, and applies the head.
Everything after the factors is fitted on leave-one-out signals.
"""

from typing import Any, ClassVar

from pydantic import Field

from engine.models.bayesian.factor_fit import FactorFit
from engine.models.bayesian.hybrid.parameters import HybridParameters
from engine.models.bayesian.hybrid.scorer import HybridScorer
from engine.models.bayesian.settings import BayesianSettings
from engine.training.base import create_log_range


class HybridSettings(BayesianSettings):
    """The settings of `hybrid`."""

    feature_shrink: float = Field(20, gt=0, description="L2 penalty on feature effects, as a pseudo-count")
    criteria_share: float = Field(
        0.35, ge=0, le=1, description="Weight of the criteria in the factors' target"
    )
    head_width: int = Field(32, ge=1, description="Number of hidden units in each head")
    head_steps: int | None = Field(
        None, ge=1, description="Adam steps for each head; by default 400 to 1200, by the number of reviews"
    )
    head_shrink: float = Field(60, ge=0, description="L2 penalty on the heads' weights")
    drift: bool = Field(True, description="Learn how ratings change with time, if reviews are dated")


class Hybrid(HybridScorer):
    """Adds settings and training to `HybridScorer`."""

    name = "hybrid"
    Settings = HybridSettings
    search_space: ClassVar = {
        "traits": create_log_range(2, 24),
        "feature_shrink": create_log_range(1, 100),
        "criteria_share": {"low": 0, "high": 1},
        "head_shrink": create_log_range(10, 1000),
    }

    @classmethod
    def fit_shared_parameters(cls, settings: Any, fit: FactorFit) -> HybridParameters:
        """See `BayesianFactorModel.fit_shared_parameters`."""
        from engine.models.bayesian.hybrid.fitting import fit_hybrid

        return fit_hybrid(settings, fit)

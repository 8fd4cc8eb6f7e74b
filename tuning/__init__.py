"""Hyperparameter search with Ray Tune and Optuna."""

from tuning.api import tune

__all__ = ["tune"]

"""Adapters for the other libraries that the benchmarks compare with. They need the `bench` extra."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from engine.core.arrays import Array
from engine.data.scale import Scale

Predictor = Callable[[pd.DataFrame], tuple[Array, Array]]  # from test rows to (mean ratings, `stars`)
RatingPeer = Callable[[pd.DataFrame], Predictor]  # fits on training rows


def fit_surprise(algorithm: str, train_rows: pd.DataFrame, **settings: Any) -> Predictor:
    """Return the predictor of Surprise's class `algorithm`, fitted on `train_rows` with `settings`."""
    import surprise

    scale = Scale.from_values(train_rows.overall.unique().astype(float))
    options = {"random_state": 0} if algorithm.startswith("SVD") else {}
    with contextlib.redirect_stdout(io.StringIO()):
        model = getattr(surprise, algorithm)(**options, **settings)
        model.fit(_to_surprise_dataset(train_rows).build_full_trainset())

    def predict(rows: pd.DataFrame) -> tuple[Array, Array]:
        means = np.array([model.predict(*pair).est for pair in zip(rows.user, rows.item, strict=True)])
        return means, scale.snap(means)

    return predict


def tune_surprise(train_rows: pd.DataFrame, trial_count: int) -> dict[str, Any]:
    """Return SVD's best settings in `trial_count` random trials, on five folds of `train_rows`."""
    from scipy import stats
    from surprise import SVD
    from surprise.model_selection import KFold, RandomizedSearchCV

    space = {
        "n_factors": [10, 20, 50, 100],
        "n_epochs": [10, 20, 30],
        "lr_all": stats.loguniform(0.002, 0.02),
        "reg_all": stats.loguniform(0.01, 0.2),
    }
    search = RandomizedSearchCV(SVD, space, trial_count, ["rmse"], KFold(5, 0), n_jobs=-1, random_state=0)
    search.fit(_to_surprise_dataset(train_rows))
    return search.best_params["rmse"]


def _to_surprise_dataset(rows: pd.DataFrame) -> Any:
    from surprise import Dataset, Reader

    scale = rows.overall.min(), rows.overall.max()
    return Dataset.load_from_df(rows[["user", "item", "overall"]], Reader(rating_scale=scale))


def fit_myfm(train_rows: pd.DataFrame) -> Predictor:
    """Return the predictor of myFM's ordered probit, fitted on only the ids of `train_rows` for speed."""
    from myfm import MyFMOrderedProbit
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(handle_unknown="ignore")
    levels, labels = np.unique(train_rows.overall, return_inverse=True)
    features = encoder.fit_transform(train_rows[["user", "item"]])
    with contextlib.redirect_stderr(io.StringIO()):
        model = MyFMOrderedProbit(rank=10, random_seed=0)
        model.fit(features, labels, n_iter=200, group_shapes=[len(ids) for ids in encoder.categories_])

    def predict(rows: pd.DataFrame) -> tuple[Array, Array]:
        probabilities = model.predict_proba(encoder.transform(rows[["user", "item"]]))
        return probabilities @ levels, levels[(probabilities.cumsum(1) >= 0.5).argmax(1)]

    return predict


def fit_als(interactions: Any, regularization: float) -> Any:
    """Return implicit's ALS, fitted on the sparse (U, I) `interactions` with `regularization`."""
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(128, regularization, alpha=2, random_state=0)
        model.fit(sparse.csr_matrix(interactions), show_progress=False)
    return model


def compute_als_scores(interactions: Any, regularization: float) -> Array:
    """Return the (U, I) scores of `fit_als` on `interactions` with `regularization`."""
    model = fit_als(interactions, regularization)
    return model.user_factors @ model.item_factors.T


def compute_ease_scores(interactions: Any, regularization: float) -> Array:
    """Return the (U, I) scores of EASE (Steck, 2019) on the sparse `interactions` with `regularization`."""
    import torch

    gram = torch.from_numpy((interactions.T @ interactions).toarray())
    gram.diagonal().add_(regularization)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    return interactions @ inverse.div_(-inverse.diagonal().clone()).fill_diagonal_(0).numpy()

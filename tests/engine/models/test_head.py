"""The head of `hybrid`: its hand-derived gradient, and its resistance to overfitting."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from engine.models.bayesian.hybrid import head_fit
from engine.models.bayesian.hybrid.head import HIDDEN_UNITS, LINEAR_UNIT, Head, Levels, compute_probabilities
from engine.models.bayesian.parameters import convert_arrays
from tests.planted import compute_test_rmse, train_quickly

LEVELS = Levels(scores=np.linspace(-2, 1, 5), frequencies=np.full(5, 0.2))


@pytest.mark.parametrize("has_prior", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_gradient_equals_autograd_of_the_served_forward_pass(seed, has_prior):
    rng = np.random.default_rng(seed)
    head = Head(*(rng.normal(size=shape) for shape in [(6, 4), 4, (3, 5), (3, 1), 5, 1]))
    head = replace(head, prior_weight=rng.normal(size=1) if has_prior else None)
    signals, preferences, prior_logits = (rng.normal(size=(20, width)) for width in (6, 5, 5))
    labels = np.eye(5)[rng.integers(5, size=20)]

    weights = convert_arrays(head, lambda array: torch.tensor(array, requires_grad=True))
    batch = head_fit._Batch(
        *(torch.tensor(array.T) for array in (signals, labels, preferences, prior_logits))
    )
    scores = torch.tensor(LEVELS.scores)
    units = batch.signals.T @ weights.input_weight + weights.input_bias
    base_logits = weights.compute_user_logits(batch.preferences.T)
    if has_prior:
        base_logits = base_logits + weights.prior_weight * batch.prior_logits.T
    hidden = units[:, HIDDEN_UNITS].relu()
    slope = hidden @ weights.score_weight + units[:, LINEAR_UNIT, None]
    probabilities = (base_logits + hidden @ weights.output_weight + slope * scores).softmax(1)
    squared_errors = ((probabilities - batch.labels.T) @ scores) ** 2
    (squared_errors.sum() - (batch.labels.T * probabilities.log()).sum()).backward()

    served = compute_probabilities(
        head, units.numpy(force=True), np.zeros(20), base_logits.numpy(force=True), LEVELS
    )
    np.testing.assert_allclose(served, probabilities.numpy(force=True), atol=1e-5)
    gradients = head_fit._compute_gradients(convert_arrays(head, torch.tensor), batch, scores).to_arrays()
    assert gradients.keys() == head.to_arrays().keys()
    for key, weight in weights.to_arrays().items():
        torch.testing.assert_close(gradients[key].flatten(), weight.grad.flatten())


def test_hybrid_matches_the_bias_model_on_few_skewed_reviews():
    rng = np.random.default_rng(0)
    user, item = rng.integers(4000, size=26_000), rng.integers(400, size=26_000)
    latent = 4.9 + rng.normal(0, 0.3, 4000)[user] + rng.normal(0, 0.3, 400)[item] + rng.normal(0, 1.4, 26_000)
    reviews = pd.DataFrame({"user": user, "item": item, "overall": latent.round().clip(1, 5)})
    hybrid_rmse, bias_rmse = (
        compute_test_rmse(
            train_quickly(reviews[:6000], name, short=False, retriever="popular"), reviews[6000:]
        )
        for name in ("hybrid", "bias")
    )
    assert hybrid_rmse < bias_rmse + 0.003

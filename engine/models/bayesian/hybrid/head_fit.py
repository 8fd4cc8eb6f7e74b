"""Fitting a head with Adam, on CPU or CUDA.

The gradient is derived by hand, because autograd more than doubles the time of so small a step. Examples
lie along the last axis of each tensor, because reductions over a short last axis are slow.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam  # `torch.optim.Adam` imports torch._dynamo, which takes seconds

from engine.core.arrays import Array
from engine.core.tensors import to_arrays, to_tensor
from engine.models.bayesian.hybrid.head import HIDDEN_UNITS, LINEAR_UNIT, Head, Levels
from engine.models.bayesian.hybrid.signals import AFFINITY, FIRST_STATISTIC
from engine.models.bayesian.parameters import convert_arrays
from engine.models.bayesian.settings import BayesianStream
from engine.training.base import TrainContext

_BATCH_SIZE = 1024
_LEARNING_RATE = 0.01
_ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
    "foreach": False,
}
# Added to the standardised signals, so that the head cannot amplify a trace of the left-out review.
_NOISE_STD = 0.15
_NOISE_BATCHES = 8  # the size of the table of noise, from which each step takes a random slice
_LINEAR_UNIT_PENALTY = 10  # times the largest penalty on a signal, for all signals but the affinity
_EXAMPLES_PER_STEP, _STEP_RANGE = 250, (400, 1200)


@dataclass(frozen=True)
class HeadExamples:
    """The training set of a head."""

    signals: Array  # (N, S), with the affinity and the user's level statistics in their standard columns
    level: Array  # (N,) the index of the overall rating's level
    penalties: Array  # (S,) on each signal's weights, in units of `head_shrink`
    prior_logits: Array | None = None  # (N, L), which replace the levels' frequencies as the starting point


class _Batch(NamedTuple):
    signals: Tensor  # (S, B) standardised
    labels: Tensor  # (L, B) one-hot
    preferences: Tensor  # (L, B)
    prior_logits: Tensor  # (L, B), or (0, B) for a head that takes none


def fit_standardisation(signals: Array) -> tuple[Array, Array]:
    """Return (S,) centres and scales of (N, S) `signals`. The affinity stays large, to shrink it less."""
    centre = signals.mean(0, dtype=np.float64)
    squares = np.einsum("ns,ns->s", signals, signals, dtype=np.float64) / len(signals)
    scale = np.sqrt((squares - centre**2).clip(min=0)) + 0.01
    scale[AFFINITY] /= 5
    return centre, scale


def fit_head(settings: Any, examples: HeadExamples, levels: Levels, context: TrainContext) -> Head[Array]:
    """Minimise the log loss plus the squared error of the expected rating.

    Args:
        settings, context: of the training run.
        examples, levels: the training set, and the levels to predict.

    Returns:
        A head for unstandardised signals.
    """

    def convert_array(array: Array) -> Tensor:
        return to_tensor(np.ascontiguousarray(array, np.float32), context.device)

    rng, (count, signal_count) = context.create_shared_rng(BayesianStream.HEAD), examples.signals.shape
    initial = _initialise_head(examples, settings.head_width, levels, rng)
    # The weights are views of one tensor, so that a step is one Adam update.
    weights, penalties = (
        _flatten_head(convert_arrays(part, convert_array))
        for part in (initial, _build_penalties(initial, examples.penalties))
    )
    arrays = initial.to_arrays()
    views = weights.split([array.size for array in arrays.values()])
    head: Head[Tensor] = Head.from_arrays(
        {key: view.view(arrays[key].shape) for key, view in zip(arrays, views, strict=True)}
    )

    centre, scale = fit_standardisation(examples.signals)
    order = np.resize(rng.permutation(count), count + _BATCH_SIZE)  # a batch is a slice, which may wrap
    signals = examples.signals.astype(np.float32, copy=False)[order]
    prior_logits = np.empty((count, 0)) if examples.prior_logits is None else examples.prior_logits
    shuffled = _Batch(
        convert_array(signals.T).sub_(convert_array(centre[:, None])).div_(convert_array(scale[:, None])),
        convert_array(examples.level[order] == np.arange(len(levels.scores))[:, None]),
        convert_array(levels.compute_preferences(signals[:, FIRST_STATISTIC:]).T),
        convert_array(prior_logits[order].T),
    )
    noise = convert_array(rng.normal(0, _NOISE_STD, (signal_count, _NOISE_BATCHES * _BATCH_SIZE)))
    level_scores = convert_array(levels.scores)

    # Adam's first and second moments, its unused AMSGrad maxima, and its step count.
    adam_state: list[Any] = [[torch.zeros_like(weights)], [torch.zeros_like(weights)], [], [torch.zeros(())]]
    step_count = settings.head_steps or int(np.clip(count // _EXAMPLES_PER_STEP, *_STEP_RANGE))
    for step, noise_start in enumerate(rng.integers((_NOISE_BATCHES - 1) * _BATCH_SIZE, size=step_count)):
        batch = _Batch(*(tensor.narrow(1, step * _BATCH_SIZE % count, _BATCH_SIZE) for tensor in shuffled))
        batch = batch._replace(signals=batch.signals + noise.narrow(1, int(noise_start), _BATCH_SIZE))
        gradient = _flatten_head(_compute_gradients(head, batch, level_scores)).div_(_BATCH_SIZE)
        gradient.addcmul_(penalties, weights, value=2 * settings.head_shrink / count)
        learning_rate = _LEARNING_RATE * min(1, 2 * (1 - step / step_count))
        adam([weights], [gradient], *adam_state, lr=learning_rate, **_ADAM_OPTIONS)
    fitted = Head.from_arrays(to_arrays(head.to_arrays()))
    input_weight = fitted.input_weight / scale[:, None]
    return replace(fitted, input_weight=input_weight, input_bias=fitted.input_bias - centre @ input_weight)


def _initialise_head(
    examples: HeadExamples, width: int, levels: Levels, rng: np.random.Generator
) -> Head[Array]:
    has_prior = examples.prior_logits is not None
    input_weight = rng.normal(0, 0.05, (examples.signals.shape[1], width + 1))
    input_weight[:, LINEAR_UNIT] = 0
    return Head(
        input_weight=input_weight,
        output_weight=rng.normal(0, 0.05, (width, len(levels.scores))),
        input_bias=np.append(rng.normal(0, 0.3, width), 0),
        score_weight=np.zeros((width, 1)),
        output_bias=np.log(levels.frequencies) * (not has_prior),
        preference_weight=np.zeros(1),
        prior_weight=np.ones(1) if has_prior else None,
    )


def _build_penalties(head: Head[Array], signal_penalties: Array) -> Head[Array]:
    """Return the L2 penalty on each weight. Only matrices have one."""
    penalties = convert_arrays(head, lambda array: np.full(array.shape, float(array.ndim == 2)))
    penalties.input_weight[:, HIDDEN_UNITS] = signal_penalties[:, None]
    penalties.input_weight[:, LINEAR_UNIT] = _LINEAR_UNIT_PENALTY * signal_penalties.max()
    penalties.input_weight[AFFINITY, LINEAR_UNIT] = 1
    return penalties


def _flatten_head(head: Head[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in head.to_arrays().values()])


def _compute_gradients(head: Head[Tensor], batch: _Batch, level_scores: Tensor) -> Head[Tensor]:
    """Return the gradient of the batch's summed loss, without the penalties."""
    units = head.input_bias[:, None].addmm(head.input_weight.T, batch.signals)
    hidden = units[HIDDEN_UNITS].relu_()
    output_weight = torch.vstack([head.output_weight.addcmul(head.score_weight, level_scores), level_scores])
    logits = head.output_bias[:, None].addmm(output_weight.T, units)
    logits.addcmul_(batch.preferences, head.preference_weight)
    if head.prior_weight is not None:
        logits.addcmul_(batch.prior_logits, head.prior_weight)
    probabilities = logits.softmax(0)
    expected = level_scores @ probabilities
    error = expected - level_scores @ batch.labels

    logit_gradient = probabilities - batch.labels
    logit_gradient.addcmul_((level_scores[:, None] - expected).mul_(error), probabilities, value=2)
    output_gradient = hidden @ logit_gradient.T
    unit_gradient = output_weight @ logit_gradient
    unit_gradient[HIDDEN_UNITS].mul_(hidden.sign_())
    return Head(
        input_weight=batch.signals @ unit_gradient.T,
        input_bias=unit_gradient.sum(1),
        output_weight=output_gradient,
        score_weight=output_gradient @ level_scores,
        output_bias=logit_gradient.sum(1),
        preference_weight=(logit_gradient * batch.preferences).sum(),
        prior_weight=None if head.prior_weight is None else (logit_gradient * batch.prior_logits).sum(),
    )

"""Trains the one-hidden-layer network that corrects the linear blend's logits, on CPU or CUDA."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from engine.core.arrays import Array
from engine.core.tensors import limit_to_one_thread, to_tensor
from engine.retrieval.ranker.blend import compute_linear_logits
from engine.retrieval.ranker.examples import Examples
from engine.retrieval.ranker.features import CONTEXT_FEATURES, FeatureSet
from engine.retrieval.ranker.parameters import Network
from engine.retrieval.ranker.settings import RankerSettings, RankerStream
from engine.training.base import TrainContext

_MIN_EXAMPLES = 1000
_BATCH_SIZE = 128
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.1
_VALIDATION_FRACTION = 0.1
_MIN_RELATIVE_LOGIT = -30.0  # smaller probabilities would be denormal numbers, which are slow


class _Inputs(NamedTuple):
    features: Tensor  # (E, M, F), standardised
    context: Tensor  # (E, C), standardised: the context features, then the G log scales
    blend_logits: Tensor  # (E, M)
    labels: Tensor  # (E, M)
    weights: Tensor  # (E,)

    def select(self, rows: Tensor) -> "_Inputs":
        """Return the examples with the indices `rows`."""
        return _Inputs(*(column.index_select(0, rows) for column in self))


class _Weights(NamedTuple):
    feature: Tensor  # (F, H)
    context: Tensor  # (C, H)
    bias: Tensor  # (H,)
    output: Tensor  # (H,)


def fit_network(
    examples: Examples,
    coefficients: Array,
    features: FeatureSet,
    settings: RankerSettings,
    context: TrainContext,
) -> Network | None:
    """Train the network. One worker trains on all examples, since a step is faster than an all-reduce.

    Args:
        examples: this worker's.
        coefficients: (4, F) the fitted blend, which stays fixed.
        features: the examples' feature set.
        settings: gives `hidden`, `passes` and `least_gain`.
        context: gives the workers, the device and the seed.

    Returns:
        The network, on every worker. None if there are too few examples, or it gains too little.
    """
    communicator = context.communicator
    if not settings.hidden or communicator.sum(np.count_nonzero(examples.history_lengths)) < _MIN_EXAMPLES:
        return None
    shards, network = communicator.all_gather(examples), None
    if communicator.rank == 0:
        network = _fit_locally(Examples.concatenate(shards), coefficients, features, settings, context)
    return communicator.all_gather(network)[0]


@limit_to_one_thread()
def _fit_locally(
    examples: Examples,
    coefficients: Array,
    features: FeatureSet,
    settings: RankerSettings,
    context: TrainContext,
) -> Network | None:
    rng = context.create_worker_rng(RankerStream.NETWORK_SPLIT)
    rows = rng.permutation(np.flatnonzero(examples.history_lengths > 0))
    context_values = np.hstack([examples.context, examples.log_scales])
    feature_mean, feature_std = _compute_moments(
        examples.features[rows, ::7].reshape(-1, len(features.names))
    )
    context_mean, context_std = _compute_moments(context_values[rows])
    columns = (
        (examples.features - feature_mean) / feature_std,
        (context_values - context_mean) / context_std,
        compute_linear_logits(examples, coefficients),
        examples.labels,
        examples.weights,
    )
    inputs = _Inputs(*(to_tensor(column, context.device) for column in columns))
    validation_rows, train_rows = np.split(rows, [int(_VALIDATION_FRACTION * len(rows))])
    weights = _optimize(inputs, train_rows, settings, context)
    gain = _compute_gain(weights, inputs.select(to_tensor(validation_rows, context.device)))
    if gain < settings.least_gain * examples.weights[validation_rows].sum():
        return None

    # Fold the standardisation into the weights.
    feature_weights = weights.feature.cpu().numpy() / feature_std[:, None]
    context_weights = weights.context.cpu().numpy() / context_std[:, None]
    biases = weights.bias.cpu().numpy() - feature_mean @ feature_weights - context_mean @ context_weights
    context_weights, scale_weights = np.split(context_weights, [len(CONTEXT_FEATURES)])
    return Network(
        feature_weights=dict(zip(features.names, feature_weights, strict=True)),
        context_weights=dict(zip(CONTEXT_FEATURES, context_weights, strict=True)),
        scale_weights=dict(zip((group.name for group in features.groups), scale_weights, strict=True)),
        hidden_biases=biases,
        output_weights=weights.output.cpu().numpy(),
    )


def _compute_moments(values: Array) -> tuple[Array, Array]:
    """Return each column's mean and smoothed standard deviation."""
    mean, variance = values.mean(0, np.float64), values.var(0, np.float64)
    return mean.astype(np.float32), np.sqrt(variance + 1e-2).astype(np.float32)


def _initialize_weights(inputs: _Inputs, unit_count: int, context: TrainContext) -> _Weights:
    """The output weights start at 0, so that training starts from the blend."""
    rng = context.create_shared_rng(RankerStream.NETWORK_INITIALIZATION)
    feature_count, context_count = inputs.features.shape[2], inputs.context.shape[1]
    context_std = (context_count + 1) ** -0.5 / 2
    arrays = (
        rng.normal(0, feature_count**-0.5, (feature_count, unit_count)),
        rng.normal(0, context_std, (context_count, unit_count)),
        rng.normal(0, context_std, unit_count),
        np.zeros(unit_count),
    )
    return _Weights(*(to_tensor(array.astype(np.float32), context.device) for array in arrays))


def _optimize(inputs: _Inputs, rows: Array, settings: RankerSettings, context: TrainContext) -> _Weights:
    """Run AdamW with a linearly decaying learning rate."""
    weights = _initialize_weights(inputs, settings.hidden, context)
    rng, batch_count = context.create_worker_rng(RankerStream.NETWORK_BATCHES), -(-len(rows) // _BATCH_SIZE)
    epochs = [to_tensor(rng.permutation(rows), context.device) for _ in range(settings.passes)]
    batches = [batch for epoch in epochs for batch in epoch.tensor_split(batch_count)]
    # The functional form, since constructing `torch.optim.AdamW` imports torch._dynamo, which takes a second.
    first_moments, second_moments = ([torch.zeros_like(tensor) for tensor in weights] for _ in range(2))
    step_counts = [tensor.new_zeros(()) for tensor in weights]
    for step, batch in enumerate(batches):
        adamw(
            params=list(weights),
            grads=list(_compute_gradients(weights, inputs.select(batch))),
            exp_avgs=first_moments,
            exp_avg_sqs=second_moments,
            max_exp_avg_sqs=[],
            state_steps=step_counts,
            lr=_LEARNING_RATE * (1 - step / len(batches)),
            weight_decay=_WEIGHT_DECAY,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
    return weights


def _run_forward(weights: _Weights, inputs: _Inputs) -> tuple[Tensor, Tensor]:
    """Return the (E, M, H) activations and the (E, M) logits."""
    activations = inputs.features @ weights.feature
    activations.add_(torch.addmm(weights.bias, inputs.context, weights.context)[:, None]).relu_()
    return activations, inputs.blend_logits + activations @ weights.output


def _compute_gradients(weights: _Weights, inputs: _Inputs) -> _Weights:
    """Differentiate the weighted cross-entropy. With autograd, a step takes nearly twice as long."""
    activations, logits = _run_forward(weights, inputs)
    probabilities = (logits - logits.amax(1, keepdim=True)).clip_(min=_MIN_RELATIVE_LOGIT).softmax(1)
    logit_gradients = (probabilities - inputs.labels) * inputs.weights[:, None]
    output_gradient = logit_gradients.flatten() @ activations.flatten(0, 1)
    # The factor `weights.output` is applied after the sums, where the tensors are small.
    unit_gradients = activations.sign_().mul_(logit_gradients[:, :, None])
    example_gradients = unit_gradients.sum(1) * weights.output
    return _Weights(
        feature=inputs.features.flatten(0, 1).T @ unit_gradients.flatten(0, 1) * weights.output,
        context=inputs.context.T @ example_gradients,
        bias=example_gradients.sum(0),
        output=output_gradient,
    )


def _compute_gain(weights: _Weights, inputs: _Inputs) -> float:
    """Return the total log-likelihood with the network, minus that of the blend alone."""
    log_ratios = _run_forward(weights, inputs)[1].log_softmax(1) - inputs.blend_logits.log_softmax(1)
    return float(inputs.weights @ (log_ratios * inputs.labels).sum(1))

"""The ranker's compiled loops: from a history to its candidates, their features and their probabilities.

A history costs time in proportion to its length and its shortlist, whatever the size of the catalogue. The
functions share one file because Numba's cache watches only the file of a kernel. They use explicit loops,
which Numba compiles far faster than array expressions.
"""

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import Kernel, register_subroutine
from engine.retrieval.ranker.kernel_inputs import (
    NORMALIZE,
    SQUARE,
    CandidateFeatures,
    Embeddings,
    FeatureLayout,
    Graphs,
    HistoryBatch,
    NetworkWeights,
    Shortlist,
    Tags,
    Workspace,
)

_ZERO, _EPSILON, _ONE = np.float32(0), np.float32(1e-12), np.float32(1)  # a literal would be a float64
_MIN_SCALE = np.float32(1e-5)  # below this, a feature group has matched no candidate
_MIN_ROW_PREFIX = 16  # entries of each graph row that even the longest history reads
_TIE_BREAK = 1e-13  # times the item index, so that the lower index wins a tie
_DISLIKED_PENALTY = np.float32(30)  # subtracted from the logit of an item that the user has rated badly


@Kernel
def retrieve_top_k(
    graphs: Graphs,
    embeddings: Embeddings,
    tags: Tags,
    layout: FeatureLayout,
    network: NetworkWeights,
    work: Workspace,
    batch: HistoryBatch,
    is_disliked: Array,
    linear_weights: Array,
    hidden_biases: Array,
    default_shortlist: Shortlist,
    query_shortlist: Shortlist,
    exclude_history: bool,
    top_items: Array,
    probabilities: Array,
) -> None:
    """Find each history's best items.

    Args:
        graphs, embeddings, tags, layout, network: the ranker.
        work: this thread's buffers.
        batch: U histories.
        is_disliked: (N,) whether the user rated each item of `batch` badly.
        linear_weights: (U, F) the blend's weights for each history.
        hidden_biases: (U, H) including the context's contribution. The scales' is added in place.
        default_shortlist: normalises the features and the softmax, so that no query changes a probability.
        query_shortlist: supplies the results. If its size is 0, the default one does, under its prior.
        exclude_history: whether a history's own items are excluded.
        top_items, probabilities: (U, k) outputs, unordered. Entries beyond the allowed items are not written.
    """
    scales, log_prior = np.empty(len(layout.weightings), np.float32), query_shortlist.log_prior
    for user in range(len(top_items)):
        start, stop = batch.offsets[user], batch.offsets[user + 1]
        items, weights, biases = batch.items[start:stop], batch.weights[start:stop], hidden_biases[user]
        excluded_count = len(items) if exclude_history else 0
        unit_count = len(biases) if len(items) else 0  # the network is trained only on non-empty histories
        slot_count = _accumulate_graph_scores(graphs, tags, layout, work, items, weights)
        _combine_graph_scores(layout.shortlist_weights, work, len(items), slot_count, scales)

        candidates = _select_candidates(work, default_shortlist, len(items), slot_count, False)
        features = _compute_features(embeddings, tags, layout, work, items, weights, candidates, scales, True)
        for group in range(len(scales)):
            log_scale = _compute_log_scale(scales[group])
            for unit in range(unit_count):
                biases[unit] += network.scale_weights[unit, group] * log_scale
        logits = _compute_logits(features, linear_weights[user], network, biases, unit_count)
        max_logit, normalizer = logits[0], 0.0
        for logit in logits:
            max_logit = max(max_logit, logit)
        for logit in logits:
            normalizer += np.exp(logit - max_logit)

        if query_shortlist.size:
            candidates = _select_candidates(work, query_shortlist, excluded_count, slot_count, True)
            features = _compute_features(
                embeddings, tags, layout, work, items, weights, candidates, scales, False
            )
            logits = _compute_logits(features, linear_weights[user], network, biases, unit_count)
        keys, min_key = work.keys[: len(candidates)], 0.0
        for n in range(len(candidates)):
            item, slot = candidates[n], work.slots[candidates[n]]
            if 0 < slot <= len(items) and is_disliked[start + slot - 1]:
                logits[n] = min(logits[n], max_logit) - _DISLIKED_PENALTY
            keys[n] = -np.inf
            if log_prior[item] > -np.inf and not 0 < slot <= excluded_count:
                keys[n] = np.float64(logits[n] + log_prior[item]) - _TIE_BREAK * item
                min_key = min(min_key, keys[n])
        for n in range(_select_top_k(keys, 2 * min_key - 1, top_items.shape[1], work.indices)):
            index = work.indices[n]
            top_items[user, n] = candidates[index]
            probabilities[user, n] = np.exp(min(max(logits[index] - max_logit, -60), 60)) / normalizer
        _reset_workspace(work, slot_count)


@Kernel
def compute_candidate_features(
    graphs: Graphs,
    embeddings: Embeddings,
    tags: Tags,
    layout: FeatureLayout,
    work: Workspace,
    batch: HistoryBatch,
    shortlist: Shortlist,
    extra_count: int,
    result: CandidateFeatures,
) -> None:
    """Compute the features of each history's extra items, and of its shortlist without its own items.

    Args:
        graphs, embeddings, tags, layout: the ranker.
        work: this thread's buffers.
        batch: U histories.
        shortlist: the default one.
        extra_count: how many leading columns of `result.items` are inputs.
        result: the output.
    """
    scales = np.empty(len(layout.weightings), np.float32)
    for user in range(len(result.items)):
        start, stop = batch.offsets[user], batch.offsets[user + 1]
        items, weights = batch.items[start:stop], batch.weights[start:stop]
        slot_count = _accumulate_graph_scores(graphs, tags, layout, work, items, weights)
        _combine_graph_scores(layout.shortlist_weights, work, len(items), slot_count, scales)
        candidates = _select_candidates(work, shortlist, len(items), slot_count, False)
        features = _compute_features(embeddings, tags, layout, work, items, weights, candidates, scales, True)
        column = extra_count
        for n in range(len(candidates)):
            slot = work.slots[candidates[n]]
            if not 0 < slot <= len(items):
                result.items[user, column] = candidates[n]
                result.shortlist_scores[user, column] = work.shortlist_scores[slot]
                for feature in range(len(features)):
                    result.features[user, column, feature] = features[feature, n]
                column += 1

        extra_items = work.candidates[:extra_count]
        for n in range(extra_count):
            extra_items[n] = result.items[user, n]
        features = _compute_features(
            embeddings, tags, layout, work, items, weights, extra_items, scales, False
        )
        for n in range(extra_count):
            for feature in range(len(features)):
                result.features[user, n, feature] = features[feature, n]
        for group in range(len(scales)):
            result.log_scales[user, group] = _compute_log_scale(scales[group])
        _reset_workspace(work, slot_count)


@register_subroutine
def _accumulate_graph_scores(
    graphs: Graphs, tags: Tags, layout: FeatureLayout, work: Workspace, items: Array, weights: Array
) -> int:
    """Sum the history's weighted rows of each graph into `work.graph_scores`. Return the slot count."""
    slots, slot_items, row_slots, weightings = work.slots, work.slot_items, work.indices, layout.weightings
    active_indices = work.candidates  # not in use yet
    for n in range(len(items)):
        slots[items[n]], slot_items[n + 1] = n + 1, items[n]
    slot_count = np.uint32(len(items) + 1)
    for graph in range(len(graphs.offsets)):
        first_group, stop_group = graphs.group_offsets[graph], graphs.group_offsets[graph + 1]
        if first_group == stop_group:
            continue
        offsets, columns, values = graphs.offsets[graph], graphs.columns[graph], graphs.values[graph]
        active_count = _find_weighted_items(weights, weightings[first_group:stop_group], active_indices)
        prefix_length = max(graphs.entry_budget // max(active_count, 1), _MIN_ROW_PREFIX)
        has_tag_rows = graph == len(graphs.offsets) - 1
        for n in active_indices[:active_count]:
            item = items[n]
            row_count = np.int64(tags.offsets[item + 1] - tags.offsets[item]) if has_tag_rows else 1
            for row_index in range(row_count):
                row = tags.columns[tags.offsets[item] + row_index] if has_tag_rows else item
                row_weight = tags.values[tags.offsets[item] + row_index] if has_tag_rows else _ONE
                start = offsets[row]
                stop = min(offsets[row + 1], start + np.uint32(prefix_length))
                slot_count = _assign_slots(columns[start:stop], slots, slot_items, slot_count, row_slots)
                for group in range(first_group, stop_group):
                    weight, transform = (
                        row_weight * weights[n, weightings[group]],
                        layout.row_transforms[group],
                    )
                    if weight != 0:
                        _add_row(values[start:stop], weight, transform, row_slots, work.graph_scores[group])
    return int(slot_count)


@register_subroutine
def _find_weighted_items(weights: Array, weightings: Array, out: Array) -> int:
    """Write to `out` the rows of `weights` that are non-zero in any of the `weightings`. Return how many."""
    count = 0
    for n in range(len(weights)):
        has_weight = False
        for weighting in weightings:
            has_weight |= weights[n, weighting] != 0
        out[count] = n
        count += int(has_weight)
    return count


@register_subroutine
def _assign_slots(
    items: Array, slots: Array, slot_items: Array, slot_count: np.uint32, out: Array
) -> np.uint32:
    """Write each item's slot to `out`, assigning one where it has none. Return the new slot count."""
    for n in range(len(items)):
        item = items[n]
        is_new = np.uint32(slots[item] == 0)  # branch-free, since a branch would often be mispredicted
        slot = np.uint32(slots[item] + is_new * slot_count)
        slots[item], slot_items[slot_count], out[n] = slot, item, slot
        slot_count = np.uint32(slot_count + is_new)
    return slot_count


@register_subroutine
def _add_row(values: Array, weight: np.float32, transform: int, slots: Array, scores: Array) -> None:
    if transform == NORMALIZE:
        squared_norm = _EPSILON
        for n in range(len(values)):
            squared_norm += values[n] * values[n]
        weight = weight / np.sqrt(squared_norm)
    for n in range(len(values)):
        scores[slots[n]] += weight * (values[n] * values[n] if transform == SQUARE else values[n])


@register_subroutine
def _combine_graph_scores(
    shortlist_weights: Array, work: Workspace, history_length: int, slot_count: int, scales: Array
) -> None:
    """Set each graph group's scale to its best score outside the history, and fill the shortlist scores."""
    shortlist_scores = work.shortlist_scores[:slot_count]
    for slot in range(slot_count):
        shortlist_scores[slot] = 0
    for group in range(len(shortlist_weights)):
        scores = work.graph_scores[group]
        unseen_scores, scale = scores[history_length + 1 : slot_count], _EPSILON
        for n in range(len(unseen_scores)):
            scale = max(scale, unseen_scores[n])
        scales[group] = scale
        factor = shortlist_weights[group] / scale if scale > _EPSILON else _ZERO
        for slot in range(slot_count):
            shortlist_scores[slot] += factor * scores[slot]


@register_subroutine
def _reset_workspace(work: Workspace, slot_count: int) -> None:
    for slot in range(1, slot_count):
        work.slots[work.slot_items[slot]] = 0
    for group in range(len(work.graph_scores)):
        for slot in range(slot_count):
            work.graph_scores[group, slot] = 0


@register_subroutine
def _select_top_k(keys: Array, lower_bound: float, k: int, out: Array) -> int:
    """Write to `out` the indices of the `k` highest keys above `lower_bound`. Return their count.

    The threshold is found by bisection, because counting is vectorised and has no branch to mispredict.
    """
    low, high, count = lower_bound, lower_bound, 0
    for n in range(len(keys)):
        high = max(high, keys[n])
        count += int(keys[n] > low)
    while count > k and low < (low + high) / 2 < high:
        middle, count_above = (low + high) / 2, 0
        for n in range(len(keys)):
            count_above += int(keys[n] > middle)
        if count_above >= k:
            low, count = middle, count_above
        else:
            high = middle
    selected_count, excess_count = 0, count - k  # there is an excess only if keys tie at the threshold
    for n in range(len(keys)):
        if keys[n] > low:
            if excess_count > 0 and keys[n] <= high:
                excess_count -= 1
            else:
                out[selected_count] = n
                selected_count += 1
    return selected_count


@register_subroutine
def _select_candidates(
    work: Workspace, shortlist: Shortlist, excluded_count: int, slot_count: int, apply_prior: bool
) -> Array:
    """Return a view of `work.candidates`. The first `excluded_count` slots do not count towards its size."""
    items = work.slot_items[excluded_count + 1 : slot_count]
    scores, keys = work.shortlist_scores[excluded_count + 1 : slot_count], work.keys[: len(items)]
    for n in range(len(items)):
        keys[n] = scores[n]
    if apply_prior:
        for n in range(len(items)):
            keys[n] *= np.exp(shortlist.log_prior[items[n]])
    for n in range(len(items)):
        keys[n] *= 1 - _TIE_BREAK * items[n]
    length = eligible_count = _select_top_k(keys, 0.0, shortlist.graph_count, work.indices)
    for n in range(length):
        work.candidates[n] = items[work.indices[n]]
        work.is_candidate[work.candidates[n]] = True
    for item in shortlist.fallback_items:
        if eligible_count >= shortlist.size:
            break
        if not work.is_candidate[item]:
            work.candidates[length] = item
            length += 1
            eligible_count += int(not 0 < work.slots[item] <= excluded_count)
    for n in range(length):
        work.is_candidate[work.candidates[n]] = False
    return work.candidates[:length]


@register_subroutine
def _compute_features(
    embeddings: Embeddings,
    tags: Tags,
    layout: FeatureLayout,
    work: Workspace,
    items: Array,
    weights: Array,
    candidates: Array,
    scales: Array,
    update_scales: bool,
) -> Array:
    """Return the (F, candidates) features. Each group's scores are divided by its entry in `scales`.

    With `update_scales`, that of a group with no graph is first set to its best score outside the history.
    """
    group_count, graph_group_count = len(scales), len(work.graph_scores)
    distances_start = layout.attributes.shape[1]
    scores_start = distances_start + len(layout.distance_attributes)
    log_scores_start = scores_start + group_count
    features = np.empty((log_scores_start + group_count, len(candidates)), np.float32)
    attributes, distances = features[:distances_start], features[distances_start:scores_start]
    scores, log_scores = features[scores_start:log_scores_start], features[log_scores_start:]

    _fill_attributes(layout, items, candidates, attributes, distances)
    slots = work.indices
    for n in range(len(candidates)):
        slots[n] = work.slots[candidates[n]]
    for group in range(graph_group_count):
        for n in range(len(candidates)):
            scores[group, n] = work.graph_scores[group, slots[n]]
    _fill_embedding_scores(embeddings, layout.weightings, items, weights, candidates, scores)
    _fill_tag_scores(tags, layout.weightings, work.tag_profile, items, weights, candidates, scores)
    for group in range(group_count):
        if update_scales and group >= graph_group_count:
            scale = _EPSILON
            for n in range(len(candidates)):
                scale = max(scale, _ZERO if 0 < slots[n] <= len(items) else scores[group, n])
            scales[group] = scale
        factor, min_score = _ONE / scales[group], -_ONE if group < graph_group_count else _ZERO
        for n in range(len(candidates)):
            scores[group, n] = max(min(scores[group, n] * factor, _ONE), min_score)
        _fill_log_scores(scores[group], layout.log_offsets[group], log_scores[group])
    return features


@register_subroutine
def _fill_log_scores(scores: Array, offset: np.float32, out: Array) -> None:
    """`out = log(max(scores, 0) + offset)`. Most graph scores are 0, and share one call of the scalar log."""
    positive_indices, positive_count = np.empty(len(scores), np.uint32), np.uint32(0)
    log_of_offset = np.log(offset)
    for n in range(len(scores)):
        out[n], positive_indices[positive_count] = log_of_offset, n
        positive_count = np.uint32(positive_count + np.uint32(scores[n] > 0))
    for index in positive_indices[:positive_count]:
        out[index] = np.log(scores[index] + offset)


@register_subroutine
def _fill_attributes(
    layout: FeatureLayout, items: Array, candidates: Array, attributes: Array, distances: Array
) -> None:
    item_attributes = layout.attributes
    for n in range(len(candidates)):
        for attribute in range(item_attributes.shape[1]):
            attributes[attribute, n] = item_attributes[candidates[n], attribute]
    for row in range(len(layout.distance_attributes)):
        attribute, mean = layout.distance_attributes[row], _ZERO
        for item in items:
            mean += item_attributes[item, attribute] / np.float32(len(items))
        for n in range(len(candidates)):
            distances[row, n] = abs(attributes[attribute, n] - mean) if len(items) else _ZERO


@register_subroutine
def _fill_embedding_scores(
    embeddings: Embeddings, weightings: Array, items: Array, weights: Array, candidates: Array, scores: Array
) -> None:
    """Fill the embedding groups' rows of `scores` with dot products of the history and each candidate."""
    for table in range(len(embeddings.vectors)):
        vectors, scales = embeddings.vectors[table], embeddings.scales[table]
        for group in range(embeddings.group_offsets[table], embeddings.group_offsets[table + 1]):
            user_vector = np.zeros(vectors.shape[1], np.float32)
            for n in range(len(items)):
                item = items[n]
                weight = weights[n, weightings[group]] * scales[item]
                if weight != 0:
                    for dimension in range(len(user_vector)):
                        user_vector[dimension] += weight * vectors[item, dimension]
            _compute_dot_products(vectors, candidates, user_vector, scores[group])
            for n in range(len(candidates)):
                scores[group, n] /= scales[candidates[n]]


@register_subroutine
def _compute_dot_products(vectors: Array, rows: Array, vector: Array, out: Array) -> None:
    """`out = vectors[rows] @ vector`, unrolled so that the cache misses of four wide rows overlap."""
    last = len(rows) - 1
    for n in range(0, len(rows), 4):
        second, third, fourth = min(n + 1, last), min(n + 2, last), min(n + 3, last)
        a, b, c, d = rows[n], rows[second], rows[third], rows[fourth]
        dot_a = dot_b = dot_c = dot_d = _ZERO
        for dimension in range(len(vector)):
            dot_a += vector[dimension] * vectors[a, dimension]
            dot_b += vector[dimension] * vectors[b, dimension]
            dot_c += vector[dimension] * vectors[c, dimension]
            dot_d += vector[dimension] * vectors[d, dimension]
        out[n], out[second], out[third], out[fourth] = dot_a, dot_b, dot_c, dot_d


@register_subroutine
def _fill_tag_scores(
    tags: Tags,
    weightings: Array,
    profile: Array,
    items: Array,
    weights: Array,
    candidates: Array,
    scores: Array,
) -> None:
    """Fill the tag groups' rows of `scores` with dot products of the history and each candidate."""
    offsets = tags.offsets
    for group in range(tags.group_offsets[0], tags.group_offsets[1]):
        for n in range(len(items)):
            for entry in range(offsets[items[n]], offsets[items[n] + 1]):
                profile[tags.columns[entry]] += weights[n, weightings[group]] * tags.values[entry]
        for n in range(len(candidates)):
            dot_product = _ZERO
            for entry in range(offsets[candidates[n]], offsets[candidates[n] + 1]):
                dot_product += profile[tags.columns[entry]] * tags.values[entry]
            scores[group, n] = dot_product
        for n in range(len(items)):
            for entry in range(offsets[items[n]], offsets[items[n] + 1]):
                profile[tags.columns[entry]] = 0


@register_subroutine
def _compute_log_scale(scale: np.float32) -> np.float32:
    return np.log(max(scale, _MIN_SCALE))


@register_subroutine
def _compute_logits(
    features: Array, linear_weights: Array, network: NetworkWeights, hidden_biases: Array, unit_count: int
) -> Array:
    """Return the blend of the (F, candidates) `features`, plus the output of the first `unit_count` units."""
    logits, activations = np.zeros(features.shape[1], np.float32), np.empty(features.shape[1], np.float32)
    _add_weighted_rows(linear_weights, features, logits)
    for unit in range(unit_count):
        bias, output_weight = hidden_biases[unit], network.output_weights[unit]
        for n in range(len(activations)):
            activations[n] = bias
        _add_weighted_rows(network.feature_weights[unit], features, activations)
        for n in range(len(activations)):
            logits[n] += output_weight * max(activations[n], _ZERO)
    return logits


@register_subroutine
def _add_weighted_rows(weights: Array, rows: Array, out: Array) -> None:
    """`out += weights @ rows`, unrolled so that `out` is loaded and stored once for four rows."""
    unrolled_count = len(weights) - len(weights) % 4
    for row in range(0, unrolled_count, 4):
        a, b, c, d = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for n in range(len(out)):
            out[n] += a * rows[row, n] + b * rows[row + 1, n] + c * rows[row + 2, n] + d * rows[row + 3, n]
    for row in range(unrolled_count, len(weights)):
        for n in range(len(out)):
            out[n] += weights[row] * rows[row, n]

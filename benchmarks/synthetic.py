"""Synthetic reviews and interaction sequences of any size."""

import numpy as np
import pandas as pd
import pyarrow as pa

_CLUSTER_COUNT = 200


def generate_long_tailed_reviews(
    review_count: int, user_count: int, item_count: int, seed: int = 0
) -> pa.Table:
    """Return `review_count` long-tailed reviews by `user_count` users of `item_count` items, from `seed`.

    Every user and item appears. Most of a user's items are from one cluster of the catalogue.
    """
    rng = np.random.default_rng(seed)
    sampled_users = (user_count * rng.random(review_count - user_count) ** 2).astype(np.int64)
    user = np.append(np.arange(user_count), sampled_users)
    in_cluster_probability = 0.7 * np.minimum(1, 50 / np.bincount(user))  # long histories would exhaust it
    is_in_cluster = rng.random(review_count) < in_cluster_probability[user]
    cluster = np.where(is_in_cluster, user % _CLUSTER_COUNT, rng.integers(_CLUSTER_COUNT, size=review_count))
    index_in_cluster = (item_count // _CLUSTER_COUNT * rng.random(review_count) ** 3).astype(np.int64)
    item = index_in_cluster * _CLUSTER_COUNT + cluster
    item[:item_count] = np.arange(item_count)
    # Column 0 is the bias, and the others are latent factors.
    users, items = (rng.normal(0, 0.45, (count, 5)).astype(np.float32) for count in (user_count, item_count))
    overall = 3.6 + users[user, 0] + items[item, 0] + rng.normal(0, 0.5, review_count)
    for factor in range(1, 5):
        overall += users[user, factor] * items[item, factor]
    ratings = {"overall": overall}
    for factor in range(1, 5):
        ratings[f"c{factor}"] = overall + 0.5 * items[item, factor] + rng.normal(0, 0.5, review_count)
    stars = {name: values.round().clip(1, 5).astype(np.int8) for name, values in ratings.items()}
    return pa.table({"user": user, "item": item, **stars})


def generate_sequences(user_count: int, item_count: int, length: int, seed: int = 0) -> pd.DataFrame:
    """Return `user_count` sequences of `length` distinct items out of `item_count`, from `seed`.

    `time` is the position in the sequence. Items lie on a ring in random order. Most steps go a short
    distance along it from one of the user's last three items, and the others sample by popularity.
    """
    rng, users = np.random.default_rng(seed), np.arange(user_count)
    positions, is_visited = np.zeros((length, user_count), np.int64), np.zeros((user_count, item_count), bool)
    for step in range(length):
        pending = users
        while count := len(pending):
            recent = positions[np.maximum(step - rng.choice([1, 1, 2, 3], count), 0), pending]
            nearby = (recent + rng.geometric(0.1, count)) % item_count
            popular = (item_count * rng.random(count) ** 2).astype(np.int64)
            positions[step, pending] = np.where((rng.random(count) < 0.7) & (step > 0), nearby, popular)
            pending = pending[is_visited[pending, positions[step, pending]]]
        is_visited[users, positions[step]] = True
    item, time = rng.permutation(item_count)[positions.ravel()], np.arange(length).repeat(user_count)
    table = pd.DataFrame({"user": np.tile(users, length), "item": item, "time": time})
    return table.astype({"user": str, "item": str})

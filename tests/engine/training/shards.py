"""Sharding rows and joining the workers' results, without Ray Data."""

from dataclasses import replace

import numpy as np

from engine import Recommender
from engine.workflows.assemble import assemble_bundle, join_results, split_result
from engine.workflows.worker import create_shard


def split_into_two_shards(encoding, loaded, split_user):
    """Return the shard of the users before index `split_user`, and the shard of the others."""
    shards = []
    for users in (range(split_user), range(split_user, loaded.rows.user_count)):
        rows = loaded.rows.select_rows(np.isin(loaded.rows.user, users))
        rows = replace(rows, user=rows.user - users.start, user_count=len(users))
        shards.append(create_shard(encoding, replace(loaded, rows=rows), users, True))
    return shards


def assemble_recommender(config, encoding, results):
    """Return the recommender that the workers' `results` make up."""
    parts, first = (part for result in results for part in split_result(result)), results[0]
    return Recommender(
        assemble_bundle(config, encoding, join_results(parts, first.item_counts, first.shape, first.summary))
    )

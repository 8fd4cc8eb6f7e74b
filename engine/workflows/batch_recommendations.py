"""Batch recommendations for every user, in this process or through Ray Data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from engine.inference.formatting import to_table
from engine.inference.query import Query
from engine.inference.recommender import Recommender


def recommend_user_range(model: Recommender, query: Query, start: int, stop: int) -> Iterator[pa.Table]:
    """Return the recommendations of `model` under `query`, for the user indices from `start` to `stop`."""
    user_ids = model.bundle.users.ids[start:stop].to_pylist()
    return map(to_table, model.recommend_in_batches(query, user_ids, np.arange(start, start + len(user_ids))))


def recommend_on_ray(
    model: Recommender, query: Query, max_workers: int | None, users_per_task: int = 5000
) -> Iterator[pa.Table]:
    """Yield every user's recommendations, in user order.

    Args:
        model: sent once to each node, whose workers share its arrays.
        query: applied to each user.
        max_workers: the size limit of the actor pool; None for one actor per task.
        users_per_task: the number of users in one Ray Data task.
    """
    import ray

    from engine.workflows.sharding import silence_ray_console

    silence_ray_console()
    # An empty table gives the schema even if no user has recommendations, and validates the query locally.
    yield to_table(next(model.recommend_in_batches(query, [None]))).slice(0, 0)
    task_count = max(1, -(-len(model.bundle.users) // users_per_task))
    dataset = ray.data.range(task_count, override_num_blocks=task_count)
    dataset.context.execution_options.preserve_order = True
    results = dataset.materialize().map_batches(
        _RecommendationActor,
        fn_constructor_args=(ray.put(model), query, users_per_task),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(max_workers or task_count, task_count)),
        num_cpus=1,
        batch_size=1,
    )
    yield from filter(len, results.iter_batches(batch_size=None, batch_format="pyarrow"))


class _RecommendationActor:
    def __init__(self, model_ref: Any, query: Query, users_per_task: int) -> None:
        import ray

        self._model, self._query, self._users_per_task = ray.get(model_ref), query, users_per_task

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        start = int(batch["id"][0]) * self._users_per_task
        return pa.concat_tables(
            recommend_user_range(self._model, self._query, start, start + self._users_per_task)
        )

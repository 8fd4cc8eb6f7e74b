"""A parallel `map` for NumPy work that releases the GIL."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import Any

import pyarrow as pa

_MIN_PARALLEL_ROWS = 50_000
_MAX_THREADS = 8  # beyond this they wait for the GIL


def map_parallel[T, R](
    function: Callable[[T], R], batches: Iterable[T], row_count: float = math.inf
) -> Iterator[R]:
    """Map over batches in a thread pool, a few ahead of the consumer. OMP_NUM_THREADS caps the threads.

    Args:
        function: applied to each batch.
        batches: its inputs.
        row_count: the total size of the work. Small work runs in the calling thread.

    Yields:
        The results, in order.
    """
    first_batches = list(islice(batches := iter(batches), 2))
    thread_count = min(pa.cpu_count(), _MAX_THREADS)
    batches = chain(first_batches, batches)
    if min(thread_count, len(first_batches)) < 2 or row_count < _MIN_PARALLEL_ROWS:
        yield from map(function, batches)
        return
    with (
        _get_threadpool_controller().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(thread_count) as pool,
    ):
        pending: deque[Future[R]] = deque()
        for batch in batches:
            pending.append(pool.submit(function, batch))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()

import numpy as np
import psutil
import pytest

from engine.core.memory import HAS_GLIBC, release_unused_memory


@pytest.mark.skipif(not HAS_GLIBC, reason="other allocators decide for themselves")
def test_free_pages_between_live_arrays_are_returned_to_the_system():
    arrays = [np.ones(10_000) for _ in range(4000)]
    before, freed = psutil.Process().memory_info().rss, sum(array.nbytes for array in arrays)
    arrays = arrays[::100]
    release_unused_memory()
    assert psutil.Process().memory_info().rss < before - freed / 2

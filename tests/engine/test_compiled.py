"""A failed write or a corrupt file in Numba's disk cache never changes or prevents a result."""

import errno
import importlib.util
import os
import sys

import numba
import pytest

SOURCE = """
from engine.core.jit import Kernel

@Kernel
def add_offset(value):
    if value < 0:
        raise ValueError("negative value")
    return value + {offset} + IMPORTED_OFFSET
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Returns a function that installs a release of one kernel and imports it, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def load(offset, imported_offset=0):
        (path := tmp_path / "cached_kernel.py").write_text(SOURCE.format(offset=offset))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        module.IMPORTED_OFFSET = imported_offset
        spec.loader.exec_module(module)
        return lambda value: module.add_offset(value)

    return load


def count_compilations(call):
    with numba.core.event.install_recorder("numba:compile") as recorder:
        call()
    return sum(event.is_start and "add_offset" in repr(event.data) for _, event in recorder.buffer)


def fail_writes(patch, suffix, error):
    replace = os.replace

    def replace_or_fail(source, destination):
        if str(destination).endswith(suffix):
            raise error
        replace(source, destination)

    patch.setattr(os, "replace", replace_or_fail)


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_full_disk_during_an_upgrade_gives_the_new_result(load_kernel, suffix):
    assert load_kernel(1000)(1) == 1001
    with pytest.MonkeyPatch.context() as patch:
        fail_writes(patch, suffix, OSError(errno.ENOSPC, "No space left on device"))
        kernel = load_kernel(2000)
        assert count_compilations(lambda: kernel(1)) == 1 and kernel(1) == 2001
    assert load_kernel(2000)(1) == 2001


def test_an_interrupted_write_during_an_upgrade_leaves_no_stale_machine_code(load_kernel):
    assert load_kernel(1000)(1) == 1001
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_writes(patch, ".nbc", KeyboardInterrupt())
        load_kernel(2000)(1)
    assert load_kernel(2000)(1) == 2001


def test_a_process_that_outlives_an_upgrade_does_not_cache_its_code_for_the_new_release(load_kernel):
    old_kernel, new_kernel = load_kernel(1000), load_kernel(2000)
    assert (old_kernel(1), new_kernel(1)) == (1001, 2001)


def test_a_changed_constant_of_another_module_is_compiled_in(load_kernel):
    assert [load_kernel(1000, imported_offset)(1) for imported_offset in (0, 5)] == [1001, 1006]


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_a_truncated_cache_file_is_rebuilt(load_kernel, tmp_path, suffix, kept_share):
    load_kernel(1000)(1)
    (path,) = tmp_path.rglob(f"*{suffix}")
    os.truncate(path, int(kept_share * path.stat().st_size))
    assert load_kernel(1000)(1) == 1001
    assert count_compilations(lambda: load_kernel(1000)(1)) == 0


def test_an_index_that_cannot_be_read_or_deleted_is_bypassed(load_kernel, tmp_path):
    load_kernel(1000)(1)
    (path,) = tmp_path.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    kernel = load_kernel(1000)
    assert kernel(1) == 1001 and count_compilations(lambda: kernel(2)) == 0


def test_an_error_of_the_kernel_is_raised_and_keeps_the_cache(load_kernel):
    with pytest.raises(ValueError, match="negative value"):
        load_kernel(1000)(-1)
    assert count_compilations(lambda: load_kernel(1000)(1)) == 0

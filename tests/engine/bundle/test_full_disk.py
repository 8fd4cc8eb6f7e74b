"""`prune` on a file system that has no free block: a small tmpfs in a private mount namespace."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine import Recommender, versions

FORMAT_1_BUNDLE = Path(__file__).parent / "format1" / "bias"
# With no usable temporary directory, it fills the tmpfs, prunes each bundle there and copies it back.
SCRIPT = """
import contextlib, shutil, sys, tempfile
from engine import InputError, prune, rollback

mountpoint, *bundles = sys.argv[1:]
tempfile.tempdir = mountpoint + "/missing"
for bundle in bundles:
    copy = shutil.copytree(bundle, mountpoint + "/bundle")
    with contextlib.suppress(OSError), open(mountpoint + "/filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    try:
        prune(copy, 9)
    except InputError as error:
        assert "No space left" in str(error), error
    else:
        sys.exit("The file system is not full.")
    print(*prune(copy, 1))
    assert shutil.disk_usage(mountpoint).free > 0
    shutil.rmtree(bundle)
    shutil.move(copy, bundle)
    open(mountpoint + "/filler", "wb").close()
"""


def run_on_tmpfs(mountpoint, *command):
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, mountpoint]
    return subprocess.run([*unshare, *command], capture_output=True, text=True)


def test_prune_frees_a_full_disk(trained, tmp_path):
    (mountpoint := tmp_path / "tmpfs").mkdir()
    if not shutil.which("unshare") or run_on_tmpfs(mountpoint, "true").returncode:
        pytest.skip("Mounting a tmpfs needs unprivileged user namespaces.")
    for name in ("bias", "popular", "mf"):
        trained(name).save(tmp_path / "current")
    bundles = [tmp_path / "current", shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "format1")]
    (version_directory,) = bundles[1].glob("versions/*")  # a copy of it is a version that was rolled back
    shutil.copytree(version_directory, version_directory.with_name("20270101T000000Z-00000000"))
    models = [Recommender.load(bundle) for bundle in bundles]
    expected = [[version.name for version in versions(bundle) if not version.live] for bundle in bundles]
    process = run_on_tmpfs(mountpoint, sys.executable, "-c", SCRIPT, mountpoint, *bundles)
    assert process.returncode == 0, process.stderr
    assert [line.split() for line in process.stdout.splitlines()] == expected
    for bundle, model in zip(bundles, models, strict=True):
        assert [version.name for version in versions(bundle)] == [model.bundle.version]
        assert Recommender.load(bundle).recommend(model.users[0]).equals(model.recommend(model.users[0]))

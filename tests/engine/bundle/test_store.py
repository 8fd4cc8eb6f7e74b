"""A bundle's directory: atomic versions, durable writes, and files that multicrit did not write."""

import errno
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from engine import InputError, Recommender, prune, read_reviews, rollback, update, versions
from engine.bundle import snapshot, transaction
from engine.bundle.records import FORMAT
from engine.core.errors import BundleError
from engine.workflows import train
from tests.engine.bundle.stored_files import read_all_files
from tests.planted import generate_planted_reviews, train_quickly

FILES = [
    "manifest.json",
    "snapshot.json",
    "model.safetensors",
    "pairs.safetensors",
    "users.parquet",
    "rows.parquet",
    "removals.json",
]


def list_version_names(location):
    return [version.name for version in versions(location)]


def test_a_save_adds_a_version_and_leaves_the_earlier_one(trained, tmp_path):
    first = trained("bias").save(tmp_path)
    before = read_all_files(tmp_path)
    second = trained("popular").save(tmp_path)
    assert list_version_names(tmp_path) == [first, second]
    assert Recommender.load(tmp_path).describe()["model"] == "popular"
    assert {path for path, content in before.items() if read_all_files(tmp_path)[path] != content} == {
        "current.json"
    }
    for loaded in (Recommender.load(tmp_path, first), Recommender.load(f"{tmp_path}@{first}")):
        assert (loaded.describe()["model"], loaded.describe()["version"]) == ("bias", first)
    with pytest.raises(ValueError, match=f"no version 'other'.*{second}"):
        Recommender.load(f"{tmp_path}@other")
    with pytest.raises(ValueError, match="never changes"):
        update(f"{tmp_path}@{first}", drop_items="i1")


@pytest.mark.parametrize("name", ["memory://bundles/mf", "simplecache::{}/cached", "{}/a@b", "{}/run [1] *"])
def test_a_bundle_works_on_any_path_or_url_and_after_pickling(trained, tmp_path, name):
    trained("mf").save(location := name.format(tmp_path))
    update(location, forget_users="u7")
    loaded = Recommender.load(location)
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert model.recommend("u1").equals(trained("mf").recommend("u1"))


def test_arrays_are_mapped_and_files_share_one_mode(trained, tmp_path):
    trained("mf").save(tmp_path)
    array = Recommender.load(tmp_path).bundle.model.stored_arrays["user.embedding"]
    while not isinstance(array, np.memmap):
        array = array.base
    assert array.filename.name.endswith("model.safetensors")
    assert len({path.stat().st_mode for path in (tmp_path / "objects").iterdir()}) == 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["truncated", "flipped", "deleted"])
def test_any_damage_is_detected(trained, tmp_path, name, damage):
    trained("bias").save(tmp_path)
    update(tmp_path, reviews=generate_planted_reviews().test)
    for path in tmp_path.rglob(f"*{name}"):
        data = bytearray(path.read_bytes())
        path.unlink()
        if damage == "flipped":
            data[data.index(b"bias") if name == "manifest.json" else len(data) // 2] ^= 1
        if damage != "deleted":
            path.write_bytes(data[: len(data) // 2] if damage == "truncated" else data)
    with pytest.raises(BundleError, match=f"damaged.*{name}"):
        Recommender.load(tmp_path)


def test_training_repairs_a_bundle_whose_live_version_is_damaged(trained, tmp_path):
    trained("bias").save(tmp_path)
    next(tmp_path.rglob("*users.parquet")).write_bytes(b"truncated")
    version = trained("bias").save(tmp_path)
    assert Recommender.load(tmp_path).bundle.version == version


@pytest.mark.parametrize(
    "text", ["", "[]", "other", '{"versions": []}', '{"versions": ["../x"]}', '{"versions": [1]}']
)
def test_a_pointer_that_is_damaged_or_unrelated_is_refused_and_never_overwritten(trained, tmp_path, text):
    (tmp_path / "current.json").write_text(text)
    with pytest.raises(BundleError, match="damaged"):
        Recommender.load(tmp_path)
    for target in (tmp_path, tmp_path / "current.json", tmp_path / "current.json" / "below"):
        with pytest.raises(BundleError, match="Cannot write"):
            trained("bias").save(target)
    assert read_all_files(tmp_path) == {"current.json": text.encode()}


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    path = tmp_path / "versions" / trained("bias").save(tmp_path) / "manifest.json"
    path.write_text(json.dumps({"format": FORMAT + 1}))
    for call in (Recommender.load, trained("bias").save, lambda location: prune(location, 1)):
        with pytest.raises(BundleError, match="Upgrade multicrit"):
            call(tmp_path)


def test_a_stored_setting_that_the_model_lacks_is_named(trained, tmp_path, monkeypatch):
    describe_bundle, model = snapshot.describe_bundle, {"name": "bias", "settings": {"depth": 3}}
    monkeypatch.setattr(
        snapshot, "describe_bundle", lambda bundle: describe_bundle(bundle) | {"model": model}
    )
    trained("bias").save(tmp_path)
    with pytest.raises(InputError, match=r"bad setting for bias\. depth: unknown name.*user_shrink"):
        Recommender.load(tmp_path)


def test_a_failed_save_leaves_the_bundle_as_it_was(trained, tmp_path, monkeypatch):
    def raise_disk_full(manifest):
        raise OSError(28, "No space remaining_files on device")

    trained("bias").save(tmp_path)
    before = read_all_files(tmp_path)
    monkeypatch.setattr(transaction, "serialize_manifest", raise_disk_full)
    with pytest.raises(BundleError, match="No space remaining_files"):
        trained("mf").save(tmp_path)
    assert read_all_files(tmp_path) == before


@pytest.mark.parametrize("failing_read", range(3))
def test_a_failed_read_of_the_pointer_erases_no_history(trained, tmp_path, monkeypatch, failing_read):
    saved, read, reads = [trained("bias").save(tmp_path) for _ in range(2)], LocalFileSystem.cat_file, []

    def read_or_fail(fs, path):
        reads.extend([path] * path.endswith("current.json"))
        if path.endswith("current.json") and len(reads) == failing_read + 1:
            raise OSError(5, "Input/output error")
        return read(fs, path)

    monkeypatch.setattr(LocalFileSystem, "cat_file", read_or_fail)
    with pytest.raises(BundleError, match="Input/output error"):
        trained("mf").save(tmp_path)
    assert list_version_names(tmp_path) == saved and rollback(tmp_path) == saved[0]


def test_every_file_and_directory_is_synced_before_the_pointer_is_replaced(trained, tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(
        os, "replace", lambda old, new: (events.append(os.path.basename(new)), replace(old, new))
    )
    trained("bias").save(directory := tmp_path / "bundle")
    commit_index = events.index("current.json")
    written = [directory, *(path for path in directory.rglob("*") if path.suffix != ".lock")]
    assert {path.stat().st_ino for path in written} <= set(events[:commit_index])
    assert directory.stat().st_ino in events[commit_index:]


def test_only_multicrits_own_files_are_ever_deleted(trained, tmp_path):
    first = trained("bias").save(tmp_path)
    unrelated_paths = [
        "versions/export/users.parquet",
        "versions/notes.txt",
        f"versions/{first}/lists.csv",
        "objects/0-other.json",
        "checkpoints/0123456789abcdef0123/notes.txt",
    ]
    for path in unrelated_paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("other")
    shutil.copytree(tmp_path / "versions" / first, tmp_path / "versions" / f"{first}.backup")
    update(tmp_path, forget_users="u1")
    assert prune(tmp_path, 1) == [first]
    remaining_files = read_all_files(tmp_path)
    assert {remaining_files[path] for path in unrelated_paths} == {
        b"other"
    } and f"versions/{first}.backup/manifest.json" in remaining_files
    assert f"versions/{first}/manifest.json" not in remaining_files


@pytest.mark.parametrize(("source", "out"), [("", ""), ("", "bundle"), ("*.*", ""), ("**", "bundle")])
def test_a_bundle_among_the_reviews_is_not_read_as_reviews(tmp_path, source, out):
    generate_planted_reviews().train.to_csv(tmp_path / "reviews.csv", index=False)
    for _ in range(2):
        train_quickly(tmp_path / source, out=tmp_path / out)
        update(tmp_path / out, reviews=generate_planted_reviews().test)
    assert read_reviews(tmp_path / source).partition_names == [str(tmp_path / "reviews.csv")]


def test_concurrent_writers_in_memory_lose_no_change(trained, tmp_path, monkeypatch):
    """A second writer starts just as the first one stores its pointer."""
    trained("bias").save(url := f"memory://{tmp_path.name}")
    open_file, second_writer = MemoryFileSystem._open, []

    def start_second_writer(fs, path, mode="rb", *args, **kwargs):
        if path.endswith("current.json") and mode == "wb" and not second_writer:
            second_writer.append(pool.submit(update, url, forget_users="u2"))
            wait(second_writer, timeout=0.5)  # it cannot finish if the write is atomic
        return open_file(fs, path, mode, *args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "_open", start_second_writer)
    with ThreadPoolExecutor(1) as pool:
        update(url, forget_users="u1")
        assert second_writer[0].result() in list_version_names(url)
    assert not {"u1", "u2"} & set(Recommender.load(url).users) and len(list_version_names(url)) == 3


@pytest.mark.parametrize("template", ["zip://bundle::{}/archive.zip", "dir://bundle::file://{}"])
def test_storage_without_conditional_writes_is_read_only(trained, tmp_path, monkeypatch, template):
    model, url = trained("bias"), template.format(tmp_path)
    saved_versions = [model.save(tmp_path / "bundle") for _ in range(2)]
    shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "bundle")
    expected_files = read_all_files(tmp_path)
    monkeypatch.setattr(train, "train_in_process", None)
    for write in (
        model.save,
        rollback,
        lambda url: prune(url, 1),
        lambda url: update(url, forget_users="u1"),
        lambda url: train_quickly(generate_planted_reviews().train, out=url),
    ):
        with pytest.raises(BundleError, match=r"Cannot write.*conditional writes.*s3://"):
            write(url)
    assert Recommender.load(url).recommend("u1").equals(model.recommend("u1"))
    assert list_version_names(url) == saved_versions and read_all_files(tmp_path) == expected_files


@pytest.fixture
def nfs_directory(tmp_path, monkeypatch):
    """A symbolic link to a directory that the mount table lists as NFS."""
    (mountpoint := tmp_path / "mount").mkdir()
    (tmp_path / "link").symlink_to(mountpoint)
    mounts = [
        ("/", "ext4"),
        (str(mountpoint), "autofs"),
        (str(mountpoint), "nfs4"),
        (f"{mountpoint}/b", "xfs"),
    ]
    partitions = [SimpleNamespace(mountpoint=path, fstype=fstype) for path, fstype in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    return tmp_path / "link" / "bundle"


def test_a_model_loaded_from_nfs_does_not_depend_on_the_remote_files(trained, nfs_directory):
    trained("mf").save(nfs_directory)
    model = Recommender.load(nfs_directory)
    for path in nfs_directory.rglob("*.safetensors"):
        with path.open("r+b") as file:  # a mapping would see this, where NFS would send SIGBUS
            file.write(bytes(path.stat().st_size))
    assert model.recommend("u1").equals(trained("mf").recommend("u1"))


def test_a_load_retries_if_another_nfs_client_deletes_its_file(trained, nfs_directory, monkeypatch):
    trained("bias").save(nfs_directory)
    get_file, pending_users = LocalFileSystem.get_file, ["u1"]

    def delete_during_copy(fs, path, *arguments):
        if path.endswith("model.safetensors") and pending_users:
            update(nfs_directory, forget_users=pending_users.pop())
            raise OSError(errno.ESTALE, "Stale file handle")
        return get_file(fs, path, *arguments)

    monkeypatch.setattr(LocalFileSystem, "get_file", delete_during_copy)
    assert "u1" not in Recommender.load(nfs_directory).users

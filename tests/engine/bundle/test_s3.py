"""What is particular to S3, on a real S3-compatible server."""

import uuid
from itertools import count
from urllib.parse import unquote

import pandas as pd
import pytest

from engine import InputError, Recommender, evaluate, prune, rollback, update, versions
from engine.bundle import transaction, update_commit
from engine.bundle.saving import get_default_checkpoint_directory
from engine.bundle.storage import S3Storage
from engine.core.errors import BundleError
from engine.core.managed_files import OBJECT_PATTERN
from engine.core.storage import list_files, remove_file, replace_atomically, resolve_location
from engine.workflows import train
from tests.engine.bundle.stored_files import find_files_with_ids
from tests.planted import generate_planted_reviews, train_quickly

REVIEWS = generate_planted_reviews(60, 20).train


def create_review(user):
    return pd.DataFrame({"user": [user], "item": "i1", "overall": 5})


def train_bundle(url):
    return train_quickly(
        REVIEWS,
        retriever="popular",
        out=url,
        checkpoints=get_default_checkpoint_directory(url),
        checkpoint_seconds=0,
    )


def test_a_location_that_cannot_be_written_is_refused_before_training(bucket, monkeypatch):
    monkeypatch.setattr(train, "train_in_process", None)
    for call in (
        train_bundle,
        lambda url: train_quickly(REVIEWS, checkpoints=url),
        lambda url: evaluate(REVIEWS, out=url),
    ):
        with pytest.raises(InputError, match=r"Cannot write.*bucket does not exist"):
            call("s3://bukcet/bundle")
    with pytest.raises(InputError, match=r"Cannot write.*bucket does not exist"):
        evaluate(REVIEWS, out="simplecache::s3://bukcet/report")
    assert not bucket.fs.exists("bukcet")
    bucket.refusal = lambda method, path, query: method == "PUT" and (403, "AccessDenied")
    with pytest.raises(BundleError, match=r"Cannot write.*AccessDenied"):
        train_bundle("s3://bucket/bundle")


@pytest.mark.parametrize("prefix", ["", "/team/run [1]"])
def test_a_bundle_needs_nothing_outside_its_own_prefix(bucket, prefix):
    def enforce_policy(method, path, query):
        resource = f"{path}/" + unquote(query).partition("prefix=")[2] if "list-type" in query else path
        return not resource.startswith(f"/bucket{prefix}/") and (403, "AccessDenied")

    bucket.refusal = enforce_policy
    model = train_bundle(url := f"s3://bucket{prefix}")
    update(url, reviews=create_review("private"))
    update(url, forget_users="private")
    rollback(url)
    assert len(prune(url, 1)) == 2 and Recommender.load(url).recommend("u1").equals(model.recommend("u1"))
    bucket.refusal = lambda *request: None
    assert find_files_with_ids(url, "private") == [] and not bucket.fs.find(f"bucket{prefix}/checkpoints")


def test_a_store_that_fills_at_any_write_leaves_the_earlier_version(bucket):
    train_bundle(url := "s3://bucket/full")
    for capacity in count():
        writes = count()
        bucket.refusal = lambda method, *_, writes=writes, capacity=capacity: (
            method == "PUT" and next(writes) >= capacity and (507, "Full")
        )
        try:
            second = update(url, reviews=create_review("ana"), drop_items="i2")
            break
        except BundleError as error:
            assert "Cannot write" in str(error)
        assert len(versions(url)) == 1
    assert capacity >= 4 and Recommender.load(url).bundle.version == second


def test_the_writer_that_loses_a_race_retries(bucket, monkeypatch):
    train_bundle(url := "s3://bucket/race")
    check_update = update_commit.check_update

    def commit_first_and_check(*arguments):
        monkeypatch.setattr(update_commit, "check_update", check_update)
        update(url, reviews=create_review("bo"), forget_users="private")
        return check_update(*arguments)

    monkeypatch.setattr(update_commit, "check_update", commit_first_and_check)
    update(url, reviews=pd.concat([create_review("ana"), create_review("private")]))
    assert {"ana", "bo"} <= set(Recommender.load(url).users) and len(versions(url)) == 3
    assert find_files_with_ids(url, "private") == []


@pytest.mark.parametrize("response", [(412, "PreconditionFailed"), (400, "Unreadable")])
def test_a_write_whose_response_is_lost_counts_once(bucket, response):
    train_bundle(url := "s3://bucket/lost")
    saved = [update(url, reviews=create_review(user)) for user in ("ana", "bo")]
    bucket.drop_response = lambda method, path, query: (
        method == "PUT" and path.endswith("current.json") and response
    )
    assert rollback(url) == saved[0] == Recommender.load(url).bundle.version
    assert update(url, reviews=create_review("cy")) == Recommender.load(url).bundle.version


def is_pointer_write(method, path):
    return method == "PUT" and path.endswith("current.json")


def delay_next_pointer_write(bucket, error, request_count):
    """Answer the next pointer write with `error`, and apply it after `request_count` more requests.

    Until then, other writes of the pointer get 409, as on S3.
    """
    request_indexes = count()

    def delay(method, path, query):
        if is_pointer_write(method, path):
            bucket.delay_write = lambda *request: None
            return error

    def refuse(method, path, query):
        if bucket.delayed_writes and next(request_indexes) == request_count:
            bucket.apply_delayed_writes()
        if bucket.delayed_writes and is_pointer_write(method, path):
            return 409, "ConditionalRequestConflict"

    bucket.delay_write, bucket.refusal = delay, refuse


@pytest.mark.parametrize(
    ("error", "request_counts"),
    [((500, "InternalError"), [5]), ((409, "ConditionalRequestConflict"), range(7))],
)
def test_a_delayed_pointer_write_is_applied_once_whenever_it_arrives(bucket, error, request_counts):
    train_bundle(url := "s3://bucket/delayed")
    for request_count in request_counts:
        expected = [version.name for version in versions(url)]
        delay_next_pointer_write(bucket, error, request_count)
        expected.append(update(url, reviews=create_review(user := f"new{request_count}")))
        assert not bucket.delayed_writes and [version.name for version in versions(url)] == expected
        assert user in Recommender.load(url).users
    delay_next_pointer_write(bucket, error, request_count)
    assert rollback(url) == expected[-2] == Recommender.load(url).bundle.version


@pytest.mark.parametrize("error", [(409, "ConditionalRequestConflict"), (400, "RequestAborted")])
def test_a_write_that_arrives_after_its_command_failed_has_all_its_files(bucket, monkeypatch, error):
    monkeypatch.setattr(transaction, "_MAX_POINTER_WRITES", 2)
    train_bundle(url := "s3://bucket/late")
    delay_next_pointer_write(bucket, error, request_count=None)
    with pytest.raises(BundleError, match=r"outcome is unknown.*multicrit versions"):
        update(url, reviews=create_review("ana"), drop_items="i2")
    assert len(versions(url)) == 1
    bucket.apply_delayed_writes()
    assert len(versions(url)) == 2 and "ana" in Recommender.load(url).users


def test_a_write_whose_commit_id_has_left_the_pointer_is_not_repeated(bucket, monkeypatch):
    monkeypatch.setattr(transaction, "_MAX_COMMIT_IDS", 1)
    train_bundle(url := "s3://bucket/busy")
    swap_pointer = S3Storage.swap_pointer

    def lose_response_and_commit_again(*arguments):
        monkeypatch.setattr(S3Storage, "swap_pointer", swap_pointer)
        swap_pointer(*arguments)
        update(url, reviews=create_review("bo"))
        return False

    monkeypatch.setattr(S3Storage, "swap_pointer", lose_response_and_commit_again)
    with pytest.raises(BundleError, match="outcome is unknown"):
        update(url, reviews=create_review("ana"))
    assert len(versions(url)) == 3 and {"ana", "bo"} <= set(Recommender.load(url).users)


def test_a_failed_deletion_says_that_the_change_is_committed(bucket):
    train_bundle(url := "s3://bucket/bundle")
    bucket.refusal = lambda method, path, query: method == "DELETE" and (403, "AccessDenied")
    with pytest.raises(BundleError, match=r"is committed, but old files remain.*AccessDenied"):
        update(url, forget_users="u59")
    assert "u59" not in Recommender.load(url).users and find_files_with_ids(url, "u59")
    bucket.clear_faults()
    update(url, forget_users="u59")
    assert find_files_with_ids(url, "u59") == []


def refuse_history_requests(method, path, query):
    """A policy with get, put, delete and list alone."""
    names = {parameter.partition("=")[0] for parameter in query.split("&")}
    return method != "POST" and names & {"versions", "versionId", "uploads"} and (403, "AccessDenied")


@pytest.mark.parametrize("prefix", ["", "team/run [1]/"])
def test_forgetting_erases_noncurrent_versions_of_the_bundles_own_files(bucket, prefix):
    bucket.enable_versioning()
    train_bundle(url := f"s3://bucket/{prefix}")
    update(url, reviews=create_review("private"))
    other_keys = {f"{prefix}objects/notes.txt", "other/objects/0-0123456789abcdef-rows.parquet"}
    for key in (*other_keys, f"{prefix}checkpoints/{'0' * 20}/1-worker0.safetensors"):
        bucket.fs.pipe(f"bucket/{key}", b"private")
        bucket.fs.rm_file(f"bucket/{key}")
    update(url, forget_users=["private", "u1"])
    prune(url, 1)
    noncurrent_keys = {key for key in bucket.list_noncurrent_keys() if "/.multicrit-" not in key}
    assert noncurrent_keys == other_keys | {f"{prefix}current.json"}
    assert find_files_with_ids(url, "private") == [] and "u2" in Recommender.load(url).users


def test_a_policy_that_cannot_erase_versions_fails_and_a_later_prune_erases_them(bucket):
    bucket.enable_versioning()
    bucket.refusal = refuse_history_requests
    train_bundle(url := "s3://bucket/bundle")
    update(url, reviews=create_review("private"))
    with pytest.raises(BundleError, match=r"is committed.*s3:ListBucketVersions.*s3:DeleteObjectVersion"):
        update(url, forget_users="private")
    assert find_files_with_ids(url, "private") == [] and "private" not in Recommender.load(url).users
    bucket.clear_faults()
    prune(url, 9)
    assert not list(filter(OBJECT_PATTERN.search, bucket.list_noncurrent_keys()))


def test_an_unversioned_bucket_needs_only_get_put_delete_and_list(bucket):
    bucket.refusal = refuse_history_requests
    train_bundle(url := "s3://bucket/bundle")
    update(url, reviews=create_review("private"))
    update(url, forget_users="private")
    assert len(prune(url, 1)) == 2 and find_files_with_ids(url, "private") == []


def test_forgetting_aborts_the_incomplete_uploads_of_killed_writers(bucket):
    train_bundle(url := "s3://bucket/bundle")
    other_keys = [
        f"bundle/objects/1-{uuid.uuid4().hex[:16]}-model.safetensors",  # its writer can still commit
        "bundle/objects/backup.tar",
        f"other/objects/0-{uuid.uuid4().hex[:16]}-model.safetensors",
    ]
    stale_keys = [
        f"bundle/objects/0-{uuid.uuid4().hex[:16]}-pairs.safetensors",
        f"bundle/checkpoints/{'0' * 20}/1-worker0.safetensors",
    ]
    for key in other_keys + stale_keys * 2:
        bucket.start_upload(key)
    update(url, forget_users="u1")
    assert bucket.list_upload_keys() == other_keys


def test_erasing_reads_every_page_of_versions_and_spares_longer_keys(bucket, monkeypatch):
    bucket.enable_versioning()
    for name in ["a"] * 3 + ["a.backup", "b", "c"]:
        bucket.fs.pipe(f"bucket/files/{name}", b"content")
        bucket.fs.rm_file(f"bucket/files/{name}")
    call_s3 = bucket.fs.call_s3

    def call_with_small_pages(operation, **parameters):
        return call_s3(
            operation, **parameters, **{"MaxKeys": 2} if operation == "list_object_versions" else {}
        )

    with monkeypatch.context() as patch:
        patch.setattr(bucket.fs, "call_s3", call_with_small_pages)
        assert list_files(bucket.fs, "bucket/files") == ["a", "a.backup", "b", "c"]
        assert remove_file(bucket.fs, "bucket/files/a", "bucket/files")
    assert bucket.list_noncurrent_keys() == {"files/a.backup", "files/b", "files/c"}


def test_an_upload_that_another_writer_aborts_is_retried(bucket):
    errors = [(404, "NoSuchUpload")]
    bucket.refusal = lambda method, path, query: method == "PUT" and errors and errors.pop()
    with replace_atomically(*resolve_location("s3://bucket/file")) as temporary_path:
        temporary_path.write_bytes(b"content")
    assert not errors and bucket.fs.cat("bucket/file") == b"content"


def test_a_cached_url_reads_and_writes_the_bucket_itself(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_bundle(cached_url := "simplecache::s3://bucket/bundle")
    assert "u1" in Recommender.load(cached_url).users
    update("s3://bucket/bundle", forget_users="u1")
    assert "u1" not in Recommender.load(cached_url).users
    assert update(cached_url, reviews=create_review("ana")) == versions("s3://bucket/bundle")[-1].name
    assert list(tmp_path.iterdir()) == []

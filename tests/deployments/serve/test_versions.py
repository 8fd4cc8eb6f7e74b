"""New versions, removals and corrupt files, while the service runs."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pandas as pd
import pytest

from deployments.serve.version_cache import POLL_INTERVAL_SECONDS
from engine import Recommender, prune, read_reviews, rollback, update
from tests.deployments.servers import (
    assert_same_recommendations,
    generate_traffic,
    get_item_ids,
    read_metric,
    wait_for_version,
    wait_until,
)
from tests.planted import train_quickly

QUERIES = [{"user": "u00007"}, {"user": "u00009", "filter": {"city": "Rome"}}]
pytestmark = pytest.mark.usefixtures("first_version")


@pytest.fixture(scope="module")
def other_model(hotels):
    return train_quickly(read_reviews(hotels / "reviews.csv", items=hotels / "hotels.csv"), "bias")


@pytest.fixture
def top_item(server, bundle, model):
    """The top recommendation for the first query, which is restored after the test."""
    item = model.recommend(**QUERIES[0]).item[0]
    yield item
    update(bundle, restore_items=item, hold=True)
    wait_until(lambda: item in get_item_ids(post_query(server, **QUERIES[0])))


def post_query(server, **query):
    return server.client.post("/v1/recommend", json=query)


def get_version_error(server):
    return server.client.get("/v1/model").json()["refused"] or ""


@contextmanager
def replace_content(file, content):
    original_content = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(original_content)


@contextmanager
def publish_corrupt_version(bundle, other_model):
    """`promote` would reject a corrupt version, so this edits the pointer directly."""
    existing_files = set(bundle.glob("objects/*"))
    version = other_model.save(bundle, hold=True)
    (weights,) = set(bundle.glob("objects/*model.safetensors")) - existing_files
    pointer = json.loads((bundle / "current.json").read_text())
    pointer["held"].remove(version)
    pointer["versions"].append(version)
    with replace_content(weights, b"cut"):
        (bundle / "temporary").write_text(json.dumps(pointer))
        (bundle / "temporary").replace(bundle / "current.json")
        yield


def test_version_switches_cause_no_failed_or_mixed_response(server, bundle, model, other_model):
    review = {"user": ["u00007"], "item": ["h0001"], "overall": [1]}
    steps = (
        lambda: model.bundle.version,
        lambda: other_model.save(bundle),
        lambda: update(bundle, reviews=pd.DataFrame(review)),
        *[lambda: rollback(bundle)] * 2,
    )
    with generate_traffic(server, QUERIES) as responses:
        for step in steps:
            version, response_count = step(), len(responses)
            wait_until(
                lambda v=version, start=response_count: any(
                    r.json().get("version") == v for _, r in responses[start:]
                )
            )
    assert {response.status_code for _, response in responses} == {200}
    distinct = {(index, response.text): response for index, response in responses}
    assert len({response.json()["version"] for response in distinct.values()}) == 3
    for (index, _), response in distinct.items():
        expected = Recommender.load(bundle, response.json()["version"]).recommend(**QUERIES[index])
        assert_same_recommendations(response, expected)
    wait_for_version(server, version := other_model.save(bundle))
    wait_until(lambda: f"Now serving version {version}" in server.read_output())


def test_rollback_after_removal_uses_no_stale_state(server, bundle, first_version, top_item):
    assert post_query(server, user="u00011").json()["user_status"] == "known"
    wait_for_version(server, update(bundle, forget_users="u00011", drop_items=top_item))
    assert rollback(bundle) == first_version
    wait_for_version(server, first_version)
    model = Recommender.load(bundle)
    for query in ({"user": "u00011"}, {"user": "u00011", "k": 3}, QUERIES[0], QUERIES[0] | {"k": 3}):
        assert_same_recommendations(response := post_query(server, **query), model.recommend(**query))
        assert top_item not in get_item_ids(response) and response.json()["version"] == first_version
    assert post_query(server, user="u00011").json()["user_status"] == "cold"
    assert server.client.get("/v1/search?among=users&q=u00011").json()["users"] == []


def test_a_held_update_is_not_served_but_its_removals_are(server, bundle, first_version, top_item):
    assert update(bundle, forget_users="u00012", drop_items=top_item, hold=True) != first_version
    wait_until(lambda: post_query(server, user="u00012").json()["user_status"] == "cold")
    response = post_query(server, **QUERIES[0])
    assert top_item not in get_item_ids(response) and response.json()["version"] == first_version


def test_corrupt_version_is_rejected_and_previous_one_is_served(server, bundle, first_version, other_model):
    with generate_traffic(server, QUERIES) as responses:
        with publish_corrupt_version(bundle, other_model):
            wait_until(lambda: "fails its checksum" in get_version_error(server))
            wait_until(lambda: "fails its checksum" in server.read_output())
            assert "Try again" not in get_version_error(server)
            assert read_metric(server, "multicrit_version_refused") == 1
            rollback(bundle)
        with replace_content(bundle / "current.json", b"{"):
            wait_until(lambda: "names no version" in get_version_error(server))
        wait_until(lambda: server.client.get("/healthz").json()["current"])
    assert {(r.status_code, r.json()["version"]) for _, r in responses} == {(200, first_version)}


def test_removal_applies_to_the_fallback_for_a_corrupt_version(server, bundle, first_version, other_model):
    item = get_item_ids(post_query(server, **QUERIES[0]))[0]
    with publish_corrupt_version(bundle, other_model):
        wait_until(lambda: get_version_error(server))
        update(bundle, drop_items=item)
        wait_until(lambda: item not in get_item_ids(post_query(server, **QUERIES[0])))
        assert (
            get_version_error(server) and post_query(server, **QUERIES[0]).json()["version"] == first_version
        )
        update(bundle, restore_items=item)
        wait_until(lambda: item in get_item_ids(post_query(server, **QUERIES[0])))


def test_version_that_cannot_reopen_after_removal_returns_503(server, bundle, other_model):
    existing_files = set(bundle.glob("objects/*"))
    wait_for_version(server, other_model.save(bundle))
    (weights,) = set(bundle.glob("objects/*model.safetensors")) - existing_files
    moved_file = weights.rename(bundle / "moved")
    update(bundle, drop_items="no such item", hold=True)
    wait_until(lambda: post_query(server, **QUERIES[0]).status_code == 503)
    assert server.client.get("/readyz").status_code == 503 and "missing" in get_version_error(server)
    moved_file.rename(weights)
    wait_until(lambda: post_query(server, **QUERIES[0]).is_success)


@pytest.fixture
def restored_bundle(bundle, first_version, tmp_path):
    """The served bundle. The versions that a test prunes are restored after it."""
    backup = shutil.copytree(bundle, tmp_path / "backup")
    yield bundle
    for path in backup.glob("*/**/*.*"):
        if not (target := bundle / path.relative_to(backup)).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copy(path, target)
    (backup / "current.json").replace(bundle / "current.json")


@contextmanager
def suspend_replica(server, stage):
    (replica,) = server.find_replicas(stage)
    replica.suspend()
    try:
        yield
    finally:
        replica.resume()


def test_pruning_a_version_while_it_opens_fails_no_request(server, restored_bundle):
    with generate_traffic(server, QUERIES) as responses:
        with suspend_replica(server, "rank"):
            update(restored_bundle, forget_users="u00021")
            time.sleep(
                2 * POLL_INTERVAL_SECONDS
            )  # the ingress starts to open that version, and waits for rank
            live_version = update(restored_bundle, forget_users="u00022")
            prune(restored_bundle, 1)
        wait_for_version(server, live_version)
    assert {response.status_code for _, response in responses} == {200}
    assert {post_query(server, user=user).json()["user_status"] for user in ("u00021", "u00022")} == {"cold"}


def test_replica_that_missed_a_pruned_version_fails_over_to_the_next(server, restored_bundle):
    heavy_query = {"k": 120, "rank_by": "pareto", "fill": True}
    error_count = read_metric(server, "multicrit_errors_total", stage="heavy")
    with ThreadPoolExecutor(1) as pool, ExitStack() as rank_suspension:
        with suspend_replica(server, "heavy"):
            wait_for_version(server, update(restored_bundle, forget_users="u00023"))
            rank_suspension.enter_context(suspend_replica(server, "rank"))  # so the ingress cannot switch
            live_version = update(restored_bundle, forget_users="u00024")
            prune(restored_bundle, 1)
        response = pool.submit(post_query, server, **heavy_query)
        wait_until(lambda: read_metric(server, "multicrit_errors_total", stage="heavy") > error_count)
    assert len(get_item_ids(response.result())) == 120 and response.result().json()["version"] == live_version

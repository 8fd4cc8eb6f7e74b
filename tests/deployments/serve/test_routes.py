import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from tests.commands import read_cli_output
from tests.deployments.servers import QUEUE_LENGTH, get_item_ids, read_metric, wait_until


def is_precomputed(server, user):
    before = read_metric(server, "multicrit_requests_total", stage="rank")
    server.client.get("/v1/recommend", params={"user": user})
    return read_metric(server, "multicrit_requests_total", stage="rank") == before


@pytest.mark.parametrize("user", ["u00007", "unknown user"])
def test_python_the_cli_and_http_give_the_same_top_ten(server, model, bundle, user):
    expected = model.recommend(user)
    response = server.client.post("/v1/recommend", json={"user": user})
    assert len(expected) == 10
    assert get_item_ids(response) == get_item_ids(
        server.client.get("/v1/recommend", params={"user": user, "k": 10})
    )
    assert (
        get_item_ids(response)
        == read_cli_output("recommend", bundle, "--user", user).item.tolist()
        == expected.item.tolist()
    )
    top_item = response.json()["items"][0]
    assert (top_item["score"], top_item["overall"]) == (expected.score[0], expected.overall[0])
    assert top_item["criteria"]["rooms"] == expected["criteria.rooms"][0]
    assert response.json()["user_status"] == expected.user_status[0]


def test_query_with_ratings_filter_and_weights_matches_python(server, model):
    query = {
        "k": 4,
        "ratings": [{"item": "h0000", "overall": 5}],
        "filter": {"city": "Rome"},
        "weights": {"value": 3},
    }
    response = server.client.post("/v1/recommend", json=query)
    assert get_item_ids(response) == model.recommend(**query).item.tolist()
    assert {item["attributes"]["city"] for item in response.json()["items"]} == {"Rome"}
    assert get_item_ids(server.client.post("/v1/recommend", json={"only": []})) == []


def test_similar_explanations_and_distributions_match_across_interfaces(server, model, bundle):
    for id_field, entity_id in (("item", "h0003"), ("user", "u00007")):
        similar_ids = [
            row[id_field]
            for row in server.client.get("/v1/similar", params={id_field: entity_id, "k": 4}).json()[
                id_field + "s"
            ]
        ]
        assert (
            similar_ids
            == read_cli_output("similar", bundle, f"--{id_field}", entity_id, "-k", 4)[id_field].tolist()
        )
        assert similar_ids == model.similar(**{id_field: entity_id}, k=4)[id_field].tolist()
    query = {"user": "u00007", "filter": {"price": {"<": 0}}, "fill": True, "explain": True}
    items, expected = (
        server.client.post("/v1/recommend", json=query).json()["items"],
        model.recommend(**query),
    )
    cli_output = read_cli_output(
        "recommend", bundle, "--user", "u00007", "--filter", "price<0", "--fill", "--explain"
    )
    for name in ("misses", "lifts", "lowers", "because"):
        assert [item[name] for item in items] == expected[name].tolist()
        assert cli_output[name].fillna("").tolist() == expected[name].map("|".join).tolist()
    response = server.client.post(
        "/v1/predict", json={"pairs": [{"item": "h0001"}], "probabilities": True}
    ).json()
    assert sum(response["predictions"][0]["probability"][stars] for stars in "12345") == pytest.approx(1)


def test_predict_model_and_probes(server, model):
    pairs = [{"user": "u00001", "item": "h0002"}, {"user": 5, "item": "none"}]
    rows = server.client.post("/v1/predict", json={"pairs": pairs}).json()["predictions"]
    assert [row["overall"] for row in rows] == model.predict(
        [("u00001", "h0002"), (5, "none")]
    ).overall.tolist()
    assert server.client.get("/v1/model").json()["version"] == model.bundle.version
    assert server.client.get("/healthz").status_code == server.client.get("/readyz").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("POST", "/v1/recommend", b"{", 422, "Invalid JSON"),
        ("POST", "/v1/recommend", b"\xff", 422, "Invalid JSON"),
        ("POST", "/v1/recommend", b"[]", 422, "object"),
        ("POST", "/v1/recommend", b'{"k": 100000}', 422, "k: "),
        ("POST", "/v1/recommend", b'{"usr": "a"}', 422, "usr: unknown name"),
        ("POST", "/v1/recommend", b'{"weights": {"view": 2}}', 422, "no criterion 'view'"),
        ("POST", "/v1/recommend", b" " * (3 << 20), 413, "larger than"),
        ("GET", "/v1/recommend?k=many", None, 422, "k: "),
        ("GET", "/v1/recommend?usr=a", None, 422, "usr: unknown name"),
        ("POST", "/v1/predict", b'{"pairs": [{"user": "a"}]}', 422, "pairs.0.item"),
        ("GET", "/v1/similar", None, 422, "either an item or a user"),
        ("GET", "/v1/similar?item=h0001&filter=a", None, 422, "send it in a POST"),
        ("POST", "/v1/recommend", b'{"filter": {"price": {"max": 150}}}', 422, "The operators are '=', '!='"),
        ("POST", "/v1/rank", b"{}", 422, "items: "),
        ("GET", "/v1/similar?item=none", None, 404, "no item 'none'"),
        ("GET", "/v1/recommend?k=1&k=2", None, 422, "more than once"),
        ("POST", "/v1/recommend", b'{"bundle": "/tmp"}', 422, "bundle: unknown name"),
        ("POST", "/v1/recommend", b'{"ratings": "reviews.csv"}', 422, "ratings: "),
        ("POST", "/v1/recommend", b"[" * 100_000, 422, "recursion limit"),
        ("POST", "/v1/predict", b'{"pairs": [%s{}]}' % (b'{"item": 1},' * 10_000), 422, "at most 10000"),
        ("GET", "/page/../access.py", None, 404, "No such route"),
        ("GET", "/v1/predict", None, 405, "POST"),
        ("GET", "/v2", None, 404, "/v1/recommend"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_request_gets_status_and_cause(server, method, path, body, status, message):
    response = server.client.request(method, path, content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_batched_requests_get_their_own_responses(server, model):
    queries = [{"user": user, "k": index % 4} for index, user in enumerate(model.users[:120])]
    with ThreadPoolExecutor(QUEUE_LENGTH) as pool:
        responses = list(pool.map(lambda query: server.client.post("/v1/recommend", json=query), queries))
    for query, response in zip(queries, responses, strict=True):
        if query["k"]:
            assert get_item_ids(response) == model.recommend(**query).item.tolist()
        else:
            assert response.status_code == 422


def test_precomputed_response_equals_computed_response(server, model):
    wait_until(lambda: all(is_precomputed(server, user) for user in model.users[::50]))
    before = read_metric(server, "multicrit_requests_total", stage="rank")
    cached_responses = [
        server.client.get("/v1/recommend", params={"user": user}).json() for user in model.users[::50]
    ]
    assert read_metric(server, "multicrit_requests_total", stage="rank") == before
    for response in cached_responses:
        assert (
            response
            == server.client.post("/v1/recommend", json={"user": response["user"], "exclude": []}).json()
        )


def test_search_finds_items_by_name_and_users_by_id(server):
    assert get_item_ids(server.client.get("/v1/search", params={"q": "<B>inn"})) == ["h0003"]
    users = server.client.get("/v1/search", params={"q": "u0000", "among": "users", "k": 20}).json()["users"]
    assert len(users) == 10 and users == sorted(users, key=lambda user: -user["reviews"])


def test_metrics_count_requests_errors_and_cold_users_by_stage(server, model):
    wait_until(lambda: is_precomputed(server, "u00007"))
    names = [
        (f"multicrit_{name}", {"stage": stage})
        for name in ("requests_total", "errors_total")
        for stage in ("ingress", "criteria", "aggregate", "rank")
    ]
    names += [
        ("multicrit_lists_total", {"user_status": "cold"}),
        ("multicrit_latency_seconds_count", {"stage": "rank"}),
    ]
    before = [read_metric(server, name, **labels) for name, labels in names]
    for query in ({"user": "u00007"}, {"user": "u00007", "k": 2}, {}, {"k": 0}):
        server.client.post("/v1/recommend", json=query)
    increments = [
        read_metric(server, name, **labels) - initial_value
        for (name, labels), initial_value in zip(names, before, strict=True)
    ]
    assert increments == [4, 3, 2, 2, 1, 1, 0, 0, 1, 2]
    assert 0 < read_metric(server, "multicrit_cold_user_share") < 1
    trained = datetime.fromisoformat(model.describe()["training"]["finished"]).timestamp()
    assert 0 < read_metric(server, "multicrit_model_age_seconds") < time.time() - trained


def test_replicas_memory_map_the_model_and_load_no_torch(server):
    for stage in ("criteria", "aggregate", "rank", "heavy"):
        (replica,) = server.find_replicas(stage)
        mapped = " ".join(mapping.path for mapping in replica.memory_maps())
        assert "model.safetensors" in mapped and "libtorch" not in mapped

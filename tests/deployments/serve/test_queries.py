"""Each query field gives the same result over HTTP as in Python."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from deployments.serve.schemas import MAX_EVENTS
from engine.inference.query import Query
from tests.commands import read_cli_output
from tests.deployments.servers import assert_same_recommendations, get_item_ids, read_metric

UNSATISFIABLE_FILTER = {"price": {"<": 0}}
# By field: a value, and a base query whose result that value changes.
CASES = {
    "user": ("u00007", {}),
    "k": (3, {}),
    "ratings": ([{"item": "h0000", "overall": 5, "criteria": {"rooms": 2}}], {"explain": True}),
    "events": (["h0004", {"item": "h0010", "count": 3}, "unknown id"], {"user": "u00007", "explain": True}),
    "filter": ({"city": "Rome", "price": {"<=": 150}}, {}),
    "weights": ({"value": 4, "rooms": 0}, {"user": "u00007", "explain": True}),
    "min": ({"overall": 4.2, "rooms": 4.2}, {"k": 120}),
    "boost": ({"h0001": 1000, "h0002": 0.5, "unknown id": 2}, {"user": "u00007", "explain": True}),
    "max_per": ({"city": 1}, {"user": "u00007"}),
    "only": (["h0001", "h0002"], {}),
    "exclude": (["h0001"], {"k": 120}),
    "include_rated": (True, {"user": "u00007", "k": 120}),
    "fill": (True, {"filter": UNSATISFIABLE_FILTER}),
    "explain": (True, {"user": "u00007"}),
    "rank_by": ("pareto", {"k": 30}),
}


@pytest.mark.parametrize("field", Query.model_fields)
def test_every_query_field_matches_python(server, model, field):
    assert field in CASES, "A new field of Query needs a case here."
    value, base_query = CASES[field]
    query = base_query | {field: value}
    expected = model.recommend(**query)
    assert len(expected) and not expected.equals(model.recommend(**base_query))
    assert_same_recommendations(server.client.post("/v1/recommend", json=query), expected)


def test_rank_returns_every_item_identically_in_python_cli_and_http(server, model, bundle):
    items = ["unknown id", *model.items[::-1]]
    expected = model.rank("u00007", items, boost={"unknown id": 2})
    response = server.client.post(
        "/v1/rank", json={"user": "u00007", "items": items, "boost": {"unknown id": 2}}
    )
    assert_same_recommendations(response, expected)
    assert sorted(get_item_ids(response)) == sorted(items) and response.json()["unknown_items"] == [
        "unknown id"
    ]
    (cold_item,) = (record for record in response.json()["items"] if record["boosted"])
    assert (cold_item["item_status"], set(cold_item["attributes"].values())) == ("cold", {None})
    cli_output = read_cli_output(
        "rank", bundle, "--user", "u00007", "--items", ",".join(items), "--boost", "unknown id=2"
    )
    assert cli_output.item.tolist() == expected.item.tolist()


def test_concurrent_rank_requests_get_their_own_responses(server, model):
    queries = [
        {"user": user, "items": [user, *model.items[index::7]]} for index, user in enumerate(model.users[:12])
    ]
    with ThreadPoolExecutor(len(queries)) as pool:
        responses = list(pool.map(lambda query: server.client.post("/v1/rank", json=query), queries))
    assert [get_item_ids(response) for response in responses] == [
        model.rank(**query).item.tolist() for query in queries
    ]


@pytest.mark.parametrize(("path", "base_query"), [("/v1/recommend", {}), ("/v1/similar", {"item": "h0001"})])
def test_response_reports_unknown_filter_values(server, path, base_query):
    response = server.client.post(path, json=base_query | {"filter": {"city": ["rome", "Pariss"]}}).json()
    assert {item["attributes"]["city"] for item in response["items"]} == {"Rome"}
    (unknown,) = response["unknown_values"]
    assert (unknown["column"], unknown["value"], unknown["nearest"][0]) == ("city", "Pariss", "Paris")


def test_heavy_requests_run_in_the_heavy_deployment_and_match_python(server, model):
    initial_count = read_metric(server, "multicrit_requests_total", stage="heavy")
    query = {"user": "u00007", "k": 120, "rank_by": "pareto", "fill": True}
    assert_same_recommendations(server.client.post("/v1/recommend", json=query), model.recommend(**query))
    pairs = [{"user": user, "item": "h0001"} for user in model.users[:400]]
    predictions = server.client.post("/v1/predict", json={"pairs": pairs}).json()["predictions"]
    assert [row["overall"] for row in predictions] == model.predict(pd.DataFrame(pairs)).overall.tolist()
    error_response = server.client.post("/v1/rank", json={"items": ["h0001"] * 5001})
    assert error_response.status_code == 422 and "at most 5000" in error_response.json()["error"]
    assert read_metric(server, "multicrit_requests_total", stage="heavy") == initial_count + 3


def test_event_count_is_limited_and_unknown_items_are_reported(server):
    events = ["h0001"] * (MAX_EVENTS - 1) + ["unknown id"]
    response = server.client.post("/v1/recommend", json={"events": events}).json()
    assert (response["user_status"], response["unknown_items"]) == ("folded-in", ["unknown id"])
    error_response = server.client.post("/v1/recommend", json={"events": [*events, "h0002"]})
    assert error_response.status_code == 422 and f"at most {MAX_EVENTS}" in error_response.json()["error"]


def test_predict_accepts_criteria_and_date(server, model):
    pairs = [
        {"user": "u00007", "item": "h0001", "criteria": {"rooms": 1, "value": None}},
        {"item": "h0002", "date": "2023-05-01"},
        {"item": "h0002", "date": "2023-05-01T10:00:00+02:00"},
    ]
    predictions = server.client.post("/v1/predict", json={"pairs": pairs}).json()["predictions"]
    table = pd.DataFrame(pairs).assign(rooms=[1, None, None]).drop(columns="criteria")
    expected = model.predict(table, given_criteria=True)
    assert [row["given_criteria"] for row in predictions] == [1, 0, 0]
    assert [row["overall"] for row in predictions] == pytest.approx(expected.overall.tolist())
    for invalid_fields in ({"criteria": {"rooms": 6}}, {"criteria": {"pool": 3}}, {"date": "soon"}):
        assert (
            server.client.post(
                "/v1/predict", json={"pairs": [{"item": "h0001", **invalid_fields}]}
            ).status_code
            == 422
        )


@pytest.mark.parametrize("parameters", [{}, {"user": "u00007"}, {"item": "h0001", "peers": "city"}])
def test_drivers_match_python(server, model, parameters):
    response = server.client.get("/v1/drivers", params=parameters).json()
    assert (
        response["criteria"] == model.drivers(**parameters).to_dict("records")
        and "not causes" in response["note"]
    )
    assert (
        server.client.get("/v1/drivers", params=dict.fromkeys(parameters or ["item"], "absent")).status_code
        == 404
    )

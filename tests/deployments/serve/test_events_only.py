"""A version trained only on events, so it has no scale, criteria or ratings."""

import pandas as pd
import pytest
from playwright.sync_api import expect

from deployments.serve.routes import ROUTES
from engine import Recommender, promote, read_reviews, train
from tests.deployments.browser import get_recommended_names, locate_item_titles, open_page
from tests.deployments.servers import (
    assert_same_recommendations,
    get_item_ids,
    run_schemathesis,
    wait_for_version,
)


@pytest.fixture(scope="module")
def events(hotels):
    reviews = pd.read_csv(hotels / "reviews.csv")
    kinds = reviews.overall.map(lambda overall: "booking" if overall == 5 else "view")
    return reviews[["user", "item", "date"]].assign(event=kinds)


@pytest.fixture(scope="module", autouse=True)
def events_version(server, bundle, hotels, events):
    previous_version = Recommender.load(bundle).bundle.version
    model = train(read_reviews(events, items=hotels / "hotels.csv"), progress=False)
    wait_for_version(server, model.save(bundle, force=True))
    yield
    wait_for_version(server, promote(bundle, previous_version))


def test_recommendations_use_events_and_their_kinds(server, model):
    for query in (
        {"user": "u00007"},
        {"events": ["h0001", {"item": "h0008", "kind": "booking"}], "explain": True},
        {"events": [{"item": "h0001", "kind": "cart"}]},  # a kind that is not in the training data
    ):
        assert_same_recommendations(server.client.post("/v1/recommend", json=query), model.recommend(**query))
    response = server.client.post("/v1/recommend", json={"ratings": [{"item": "h0001", "overall": 5}]})
    assert response.status_code == 422 and "the items as `events`" in response.json()["error"]


def test_every_route_except_drivers_succeeds(server, model):
    requests = {
        "/v1/predict": {"json": {"pairs": [{"user": "u00007", "item": "h0001"}]}},
        "/v1/lookup": {"json": {"items": ["h0001"]}},
        "/v1/rank": {"json": {"items": ["h0001", "new"]}},
        "/v1/similar": {"params": {"item": "h0001"}, "json": {"item": "h0001"}},
    }
    responses = {
        route.path: server.client.request(route.method, route.path, **requests.get(route.path, {}))
        for route in ROUTES
    }
    assert "had no criteria" in responses.pop("/v1/drivers").json()["error"]
    assert {response.status_code for response in responses.values()} == {200}
    assert get_item_ids(responses["/v1/similar"]) == model.similar("h0001").item.tolist()
    (prediction,) = responses["/v1/predict"].json()["predictions"]
    assert (prediction["overall"], prediction["criteria"], prediction["item_status"]) == (None, {}, "known")
    description = responses["/v1/model"].json()
    assert (description["scale"], description["criteria"], description["event_kinds"]) == (
        None,
        {},
        ["view", "booking"],
    )


@pytest.mark.parametrize("id_column", ["item", "user"])
def test_search_counts_events(server, events, id_column):
    counts = events[id_column].value_counts()
    records = server.client.get("/v1/search", params={"among": f"{id_column}s", "k": 5}).json()[
        f"{id_column}s"
    ]
    assert [record["events"] for record in records] == counts[:5].tolist()
    assert [(record["reviews"], record["events"]) for record in records] == [
        (0, counts[record[id_column]]) for record in records
    ]


def test_openapi_document_allows_events_and_no_rating_fields(server):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    query = schemas["RecommendRequest"]["properties"]
    assert (query["ratings"]["maxItems"], query["rank_by"]["enum"]) == (0, ["match"])
    assert query["weights"]["properties"] == query["min"]["properties"] == {}
    kind = schemas["Event"]["properties"]["kind"]
    assert kind["examples"] == ["view", "booking"] and "enum" not in kind


@pytest.mark.slow
def test_schemathesis_passes_with_every_check(server, tmp_path):
    run_schemathesis(server, tmp_path, route_count=12)


def test_explorer_adds_and_removes_viewed_items(server, model):
    name = model.bundle.catalogue["name"][8].as_py()
    with open_page(server) as page:
        expect(locate_item_titles(page)).to_have_text(get_recommended_names(model))
        page.get_by_label("Add an item that you viewed").fill("h0008")
        page.get_by_role("option", name=name).click()
        expect(locate_item_titles(page)).to_have_text(get_recommended_names(model, events=["h0008"]))
        expect(page.locator("#title")).to_have_text("For you, from these views")
        expect(page.locator("#list")).to_contain_text(f"Because you viewed {name}")
        expect(page.get_by_role("slider")).to_have_count(0)
        page.get_by_label(f"Remove {name}").click()
        expect(locate_item_titles(page)).to_have_text(get_recommended_names(model))

"""The explorer, in headless Chromium."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect

from engine import read_reviews
from tests.deployments.browser import (
    get_item_names,
    get_recommended_names,
    launch_chromium,
    locate_item_titles,
    open_page,
)
from tests.deployments.serve.test_under_load import block_replica_startup
from tests.deployments.servers import API_KEY, wait_for_version, wait_until
from tests.planted import train_quickly


@pytest.fixture(scope="module", autouse=True)
def shared_browser():
    with launch_chromium():
        yield


@pytest.fixture
def active_user(model):
    return model.users[model.bundle.history.lengths.argmax()]


def expect_recommendations(page, model, **query):
    expect(locate_item_titles(page)).to_have_text(get_recommended_names(model, **query))


def locate_options(page):
    return page.get_by_role("listbox").get_by_role("option")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_controls_update_recommendations_and_state_survives_reload_and_back(server, model, active_user):
    with open_page(server) as page:
        expect_recommendations(page, model)
        page.get_by_label("A user's id").fill(active_user)
        page.get_by_role("slider", name="value").fill("4")
        page.get_by_label("price to").fill("150")
        page.get_by_label("city").press_sequentially("Rome")
        query = {
            "user": active_user,
            "weights": {"value": 4},
            "filter": {"city": "Rome", "price": {"<=": 150}},
        }
        expect_recommendations(page, model, **query)
        assert page.url.endswith(f"#user={active_user}&weight.value=4&to.price=150&is.city=Rome")
        page.reload()
        expect_recommendations(page, model, **query)
        expect(page.get_by_role("slider", name="value")).to_have_value("4")
        card, top_item = page.locator("#list .card").first, model.recommend(**query, explain=True).iloc[0]
        rating_text = f"{top_item.overall:.1f} ± {top_item['std']:.1f} predicted rating, on 1 to 5"
        expect(card.locator(".rating")).to_have_text(rating_text)
        assert card.get_by_role("meter", name="rooms").evaluate("m => m.value") == top_item["criteria.rooms"]
        expect(card.locator(".because a")).to_have_text(get_item_names(model, top_item.because))
        weights = [
            f"{row.criterion}{row.weight:.2f} ± {row.std:.2f}"
            for row in model.drivers(active_user).itertuples()
        ]
        expect(page.locator("#drivers .bars")).to_have_text("".join(weights))
        page.go_back()
        expect_recommendations(page, model, **query | {"filter": {"price": {"<=": 150}}})
        expect(page.get_by_label("city")).to_have_value("")
        page.get_by_role("link", name="Start again").click()
        expect_recommendations(page, model)


def test_item_view_shows_attributes_ratings_peers_and_similar_items(server, model, active_user):
    item = model.recommend(active_user).item[0]
    row = model.bundle.catalogue.to_pylist()[model.items.index(item)]
    with open_page(server, f"/#user={active_user}") as page:
        locate_item_titles(page).get_by_role("link").first.click()
        expect(page.locator("#title")).to_have_text(row["name"])
        expect(page.locator("#columns dd")).to_have_text([item, row["city"], f"{row['price']:g}"])
        expect(page.locator("#ratings b")).to_have_text(f"{model.predict(active_user, item).overall[0]:.1f}")
        page.get_by_role("link", name="same city").click()
        gaps = model.drivers(item=item, peers="city")
        expect(page.locator("#gaps td:nth-child(3)")).to_have_text([f"{value:.2f}" for value in gaps.peers])
        expect(page.locator("#peer-count")).to_have_text(f"Compared with {gaps.peer_count[0]} peers.")
        similar = get_item_names(model, model.similar(item, k=6).item)
        expect(page.locator("#similar a")).to_have_text(similar)
        page.locator("#similar a").first.click()
        expect(page.locator("#title")).to_have_text(similar[0])
        page.get_by_role("link", name="The list").click()
        expect_recommendations(page, model, user=active_user)
        page.evaluate("location.hash = 'item=<i>none'")
        expect(page.locator("#title")).to_have_text("This version lists no item <i>none")


def test_cold_start_user_rates_by_keyboard_on_mobile_and_names_are_escaped(server, model):
    with open_page(server, width=360) as page:
        expect_recommendations(page, model)
        expect(page.locator("#list .card").first).to_be_in_viewport(ratio=1)
        press_keys(page, *["Tab"] * 4, "Enter", "Tab", "Tab")
        page.keyboard.type("<B>inn")
        press_keys(page, "ArrowDown", "Enter")
        expect(page.get_by_label("Your rating of <b>Inn</b>")).to_be_focused()
        press_keys(page, "ArrowDown", "ArrowDown")
        expect_recommendations(page, model, ratings=[{"item": "h0003", "overall": 4}])
        expect(page.locator("#title")).to_have_text("For you, from these ratings")
        expect(locate_item_titles(page).first).to_be_in_viewport()
        expect(page.locator(".because").first).to_contain_text("<b>Inn</b>")
        assert page.locator("b", has_text=re.compile("^Inn$")).count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        press_keys(page, "Tab", "Enter")
        expect_recommendations(page, model)


def test_search_skips_added_items_and_double_click_sets_no_rating(server, model):
    search_response = server.client.get("/v1/search?q=e&k=30").json()
    fragment = "&".join(f"rated.{record['item']}" for record in search_response["items"][:2])
    with open_page(server, f"/#{fragment}") as page:
        page.get_by_label("Rate an item").fill("e")
        names = [record["attributes"]["name"] for record in search_response["items"]]
        expect(locate_options(page).locator("span")).to_have_text(names[2:22])
        expect(page.locator(".menu:visible")).to_contain_text(f"{search_response['matches'] - 22} more")
        locate_options(page).nth(5).dblclick()
        expect(page.get_by_text("Counts once you rate it")).to_have_count(3)
        expect_recommendations(page, model)
        assert (
            page.url.endswith(f"=&rated.{search_response['items'][7]['item']}=") and page.url.count("=") == 3
        )
        page.get_by_label(f"Remove {names[0]}").dblclick()
        expect(page.locator("#added li")).to_have_count(2)
        page.get_by_label("Rate an item").fill(names[0])
        press_keys(page, "Enter")
        expect(page.get_by_label(f"Your rating of {names[0]}")).to_be_focused()


def test_explorer_reports_unknown_and_invalid_inputs(server, model):
    with open_page(server, "/#user=u0007&rated.h0001=5&rated.gone=2") as page:
        expect(page.locator("#title")).to_have_text("For someone new, from these ratings")
        expect(page.locator("#content .warning")).to_contain_text(["u0007 is not a known user", "gone"])
        page.get_by_label("price from").fill("100-150")
        expect(page.get_by_role("alert")).to_contain_text("price from: “100-150” is not a number")
        expect(locate_item_titles(page)).to_have_count(0)
        page.get_by_label("price from").fill("")
        page.get_by_label("city").fill("Lisboa")
        expect(page.locator("#title")).to_have_text("No item passes these filters")
        page.locator(".warning", has_text="No item has the city “Lisboa”").get_by_role("link").first.click()
        expect(page.get_by_label("city")).to_have_value("Lisbon")
        page.get_by_label("city").fill("rome")
        expect_recommendations(
            page, model, filter={"city": "Rome"}, ratings=[{"item": "h0001", "overall": 5}]
        )


def test_only_the_top_fifth_of_items_is_labelled_popular(server, model, hotels):
    counts = pd.read_csv(hotels / "reviews.csv").item.value_counts()
    with open_page(server, "/#is.city=Prague") as page:
        recommended_counts = counts[model.recommend(filter={"city": "Prague"}).item]
        counts_and_ranks = [(count, (counts >= count).sum()) for count in recommended_counts]
        assert min(rank for _, rank in counts_and_ranks) <= 24 < max(rank for _, rank in counts_and_ranks)
        expect(page.locator(".popularity")).to_have_text(
            [
                f"Often picked {count} reviews · in the top {rank} of 120"
                if rank <= 24
                else f"Has {count} reviews"
                for count, rank in counts_and_ranks
            ]
        )


def test_stage_hang_and_crash_leave_no_stale_results(server, bundle, model):
    (stage,) = server.find_replicas("aggregate")
    with open_page(server, "/#is.city=Paris") as page:
        expect_recommendations(page, model, filter={"city": "Paris"})
        with block_replica_startup(bundle):
            stage.suspend()
            try:
                page.get_by_label("city").fill("Rome")
                expect(page.get_by_text("Waiting for the service")).to_be_in_viewport()
                expect(page.locator("#response")).to_have_attribute("inert", "")
            finally:
                stage.kill()
            expect(page.get_by_role("alert")).to_contain_text("The aggregate stage is not responding")
            page.get_by_label("Rate an item").fill("h0003")
            expect(locate_options(page)).to_have_count(1)
            expect(page.get_by_role("alert")).to_be_visible()
            expect(locate_item_titles(page)).to_have_count(0)
        wait_until(lambda: server.client.get("/readyz").is_success)
        page.get_by_role("button", name="Try again").click()
        expect_recommendations(page, model, filter={"city": "Rome"})
        expect(page.get_by_text("Waiting for the service")).to_have_count(0)


def test_open_page_switches_to_new_versions(server, bundle, model, hotels, first_version):
    """One version goes live during a request with a criterion that it lacks, and one between requests."""
    reviews = pd.read_csv(hotels / "reviews.csv").rename(columns={"value": "spa"})
    reviews["overall"] = (reviews.overall - 1) // 2
    items = pd.read_csv(hotels / "hotels.csv").assign(a=1, b=2, c=3, kind="pool|bar")
    items["town"] = [f"Town {index % 75}" for index in range(len(items))]
    items.loc[:1, "name"] = "Rincón Viejo Inn"
    data = read_reviews(reviews, items=items)
    new_model = train_quickly(data, "bias", {"retriever": "popular"})

    def change_version(route):
        wait_for_version(server, new_model.save(bundle, force=True))
        route.continue_()

    with open_page(server, "/#weight.value=3&rated.h0005=2&rated.h0006=5") as page:
        ratings = [{"item": "h0005", "overall": 2}, {"item": "h0006", "overall": 5}]
        expect_recommendations(page, model, weights={"value": 3}, ratings=ratings)
        page.route("**/v1/recommend", change_version, times=1)
        page.get_by_label("price to").fill("900")
        query = {"filter": {"price": {"<=": 900}}, "ratings": ratings[:1]}
        expect_recommendations(page, new_model, **query)
        expect(page.locator("#content .warning")).to_contain_text(
            "the rating 5 of h0006, the weight of value"
        )
        expect(page.get_by_role("slider", name="spa")).to_be_visible()
        expect(page.get_by_label("price to")).to_be_focused()
        expect(page.locator(".rating").first).to_contain_text("on 0 to 2")
        page.get_by_role("link", name="Clear it").click()
        expect(page.locator("#content .warning")).to_have_count(0)
        assert page.url.endswith("#rated.h0005=2&to.price=900")

        page.get_by_label("town").click()
        expect(locate_options(page)).to_have_count(75)
        page.get_by_role("option", name="Town 74").click()
        page.get_by_label("kind").fill("bar")
        expect(page.locator("#list .note")).to_contain_text(["kind pool|bar · town Town 74"])
        page.get_by_label("Rate an item").fill("inn rincon")
        expect(locate_options(page)).to_contain_text(["Rincón Viejo Inn"] * 2)
        assert len(set(locate_options(page).all_inner_texts())) == 2

        wait_for_version(server, train_quickly(data, "mf").save(bundle, force=True))
        page.get_by_label("town").fill("")
        expect(page.locator("#title")).to_have_text("For you, from the items that you rated")
        expect(page.get_by_text("The ratings that mf predicts do not follow")).to_be_visible()


def test_api_key_dialog_is_centred_and_key_stays_out_of_the_url(authenticated_server):
    with open_page(authenticated_server, "/#rated.h0001=5") as page:
        box = page.get_by_role("dialog").bounding_box()
        assert (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) == pytest.approx((640, 400), abs=2)
        page.get_by_label("needs its API key").fill(API_KEY)
        press_keys(page, "Enter")
        expect(page.locator("#title")).to_have_text("For you")
        expect(page.get_by_text("The model average does not learn from your items")).to_be_visible()
        assert page.url == f"http://127.0.0.1:{authenticated_server.port}/#rated.h0001=5"


@pytest.mark.parametrize("mode", ["cors", "no-cors"])
def test_cross_origin_fetch_is_blocked(server, mode):
    with open_page(server, "/healthz") as page:
        url = f"http://localhost:{server.port}/v1/recommend"
        assert (
            page.evaluate(f"fetch('{url}', {{mode: '{mode}'}}).then(() => 'read', () => 'blocked')")
            == "blocked"
        )

"""A model and a retriever from another package. `authenticated_server` serves them."""

import pandas as pd
import pytest

from engine import InputError, Recommender
from tests.deployments.servers import AUTH_HEADERS, get_item_ids


def test_plugin_model_and_retriever_are_served(authenticated_server, hotels):
    description = authenticated_server.client.get("/v1/model", headers=AUTH_HEADERS).json()
    assert (description["model"], description["retriever"]["name"]) == ("average", "last-first")
    response = authenticated_server.client.get("/v1/recommend?k=3", headers=AUTH_HEADERS)
    assert get_item_ids(response) == ["h0119", "h0118", "h0117"]
    mean = pd.read_csv(hotels / "reviews.csv").overall.mean()
    assert [item["overall"] for item in response.json()["items"]] == pytest.approx([mean] * 3, abs=1e-3)


def test_bundle_contains_no_module_name(pinned_bundle):
    contents = [file.read_bytes() for file in pinned_bundle[0].rglob("*") if file.is_file()]
    assert any(b"last-first" in content for content in contents)
    assert not any(name in content for content in contents for name in (b"tiny_plugin", b"LastFirst"))


def test_loading_without_the_plugin_says_to_install_it(pinned_bundle):
    with pytest.raises(InputError, match=r"no model 'average'.*another package, install"):
        Recommender.load(*pinned_bundle)

from engine import update
from tests.deployments.servers import AUTH_HEADERS, get_item_ids, wait_until


def test_pinned_version_ignores_new_versions_but_applies_removals(authenticated_server, pinned_bundle):
    directory, version = pinned_bundle

    def post_query():
        return authenticated_server.client.post(
            "/v1/recommend", json={"only": ["h0001", "h0002"]}, headers=AUTH_HEADERS
        )

    assert get_item_ids(post_query()) == ["h0002", "h0001"]
    assert update(directory, drop_items="h0002") != version
    wait_until(lambda: get_item_ids(post_query()) == ["h0001"])
    assert post_query().json()["version"] == version

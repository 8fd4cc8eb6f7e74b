"""`/docs`: its examples, and Swagger UI in headless Chromium."""

from playwright.sync_api import expect

from deployments.serve.routes import ROUTES
from tests.deployments.browser import open_page
from tests.deployments.servers import API_KEY


def test_every_openapi_example_succeeds(server):
    responses = {}
    for path, operations in server.client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for owner, argument_name in (
                (body, "json"),
                *((parameter, "params") for parameter in operation.get("parameters", [])),
            ):
                for title, example in owner.get("examples", {}).items():
                    value = {k: "u00007" if v == "USER_ID" else v for k, v in example["value"].items()}
                    responses[method, path, title] = server.client.request(
                        method, path, **{argument_name: value}
                    )
    assert {case: response.text for case, response in responses.items() if not response.is_success} == {}
    assert len(responses["post", "/v1/recommend", "A range"].json()["items"]) == 10


def test_swagger_ui_executes_a_request_with_the_api_key(authenticated_server):
    with open_page(authenticated_server, "/docs") as page:
        page.get_by_label("API key").fill(API_KEY)
        page.keyboard.press("Enter")
        expect(page.locator(".opblock")).to_have_count(sum(bool(route.summary) for route in ROUTES) - 1)
        expect(page.locator(".info")).to_contain_text('{"price": {">=": 50, "<=": 150}}')
        page.get_by_text("Rank given items").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".curl-command")).to_contain_text("Authorization: Bearer")
        expect(page.locator(".live-responses-table")).to_contain_text('"item_status": "cold"')

"""Headless Chromium, found on PATH."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deployments.servers import TIMEOUT_SECONDS

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
PHONE_VIEWPORT = {"width": 360, "height": 800}
_active_browsers = []


def locate_item_titles(page):
    """Return a locator for the titles of the recommended items on `page`."""
    return page.locator("#list h3")


def get_item_names(model, items):
    """Return the names in `model` of the ids `items`."""
    return model.bundle.catalogue["name"].take(model.bundle.items.get_indices(list(items))).to_pylist()


def get_recommended_names(model, **query):
    """Return the names of the items that `model` recommends for `query`."""
    return get_item_names(model, model.recommend(**query).item)


@contextmanager
def launch_chromium():
    """Yield a browser, which nested calls share."""
    if _active_browsers:
        yield _active_browsers[0]
        return
    executable = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        _active_browsers.append(playwright.chromium.launch(executable_path=executable))
        try:
            yield _active_browsers[0]
        finally:
            _active_browsers.pop().close()


@contextmanager
def open_page(server, path="/", width=1280):
    """Yield `path` of `server` in a new browser context, `width` pixels wide.

    The page must raise no error and send no request to another host.
    """
    with (
        launch_chromium() as browser,
        browser.new_context(viewport={"width": width, "height": 800}) as context,
    ):
        page = context.new_page()
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"http://127.0.0.1:{server.port}{path}")
        yield page
    assert not errors and all(url.split("/")[2].endswith(f":{server.port}") for url in urls)


@contextmanager
def render_html(html):
    """Yield a page with the self-contained `html`, in a phone's viewport."""
    with launch_chromium() as browser, browser.new_context(viewport=PHONE_VIEWPORT, offline=True) as context:
        page = context.new_page()
        page.set_content(html)
        yield page


def assert_fits_phone_viewport(page):
    """Assert that `page` has no horizontal overflow, and scales no image down by more than 10%."""
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert min(page.evaluate("[...document.images].map(plot => plot.width / plot.naturalWidth)")) > 0.9

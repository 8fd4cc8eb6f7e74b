import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest

from engine import Recommender, promote, update, versions
from tests.commands import pip_install, run_cli
from tests.deployments.servers import (
    API_KEY,
    AUTH_HEADERS,
    LONG_QUEUE_TIMEOUT,
    QUEUE_LENGTH,
    run_server,
    wait_for_version,
)

_PLUGIN_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "tiny-plugin"
version = "1"
entry-points."multicrit.models".average = "tiny_plugin:Average"
entry-points."multicrit.retrievers".last-first = "tiny_plugin:LastFirst"
"""


@pytest.fixture(scope="package")
def bundle(hotels, tmp_path_factory):
    """A copy that tests may modify. One hotel's name looks like markup."""
    directory = shutil.copytree(hotels / "bundle", tmp_path_factory.mktemp("served") / "bundle")
    items = pd.read_csv(hotels / "hotels.csv")
    items.loc[3, "name"] = "<b>Inn</b>"
    update(directory, items=items)
    return directory


@pytest.fixture(scope="package")
def server(bundle):
    with run_server(
        bundle, "max_replicas=1", f"queue_length={QUEUE_LENGTH}", LONG_QUEUE_TIMEOUT
    ) as running_server:
        yield running_server


@pytest.fixture
def model(bundle):
    return Recommender.load(bundle)


@pytest.fixture
def first_version(server, bundle, model):
    """The live version, which is served again after the test."""
    yield model.bundle.version
    wait_for_version(server, promote(bundle, model.bundle.version))


@pytest.fixture(scope="package")
def plugin_env(tmp_path_factory):
    """An environment in which `plugin.py` is installed, as the package tiny-plugin."""
    source, site = tmp_path_factory.mktemp("plugin"), tmp_path_factory.mktemp("site")
    (source / "pyproject.toml").write_text(_PLUGIN_PROJECT)
    (source / "tiny_plugin").mkdir()
    shutil.copy(Path(__file__).with_name("plugin.py"), source / "tiny_plugin/__init__.py")
    pip_install(source, site)
    return os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(site)])}


@pytest.fixture(scope="package")
def pinned_bundle(hotels, plugin_env, tmp_path_factory):
    """Another copy of the bundle, and the name of a version in it that the plug-in trained."""
    directory = shutil.copytree(hotels / "bundle", tmp_path_factory.mktemp("pinned") / "bundle")
    files = hotels / "reviews.csv", "--items", hotels / "hotels.csv", "--out", directory
    result = run_cli(
        "train", *files, "--model", "average", "--retriever", "last-first", "--hold", env=plugin_env
    )
    assert result.returncode == 0, result.stderr
    return directory, versions(directory)[-1].name


@pytest.fixture(scope="package")
def startup_responses():
    """The responses of `authenticated_server` during its startup."""
    return []


@pytest.fixture(scope="package")
def authenticated_server(server, pinned_bundle, plugin_env, startup_responses):
    """A server with an API key and the plug-in, pinned to the plug-in's version.

    It starts while another is running, with a lower open-file limit than Serve's HAProxy default needs.
    """

    def record_response(new_server):
        with suppress(httpx.TransportError):
            startup_responses.append(new_server.client.get("/v1/model", headers=AUTH_HEADERS))

    directory, version = pinned_bundle
    popen_options = {
        "env": plugin_env | {"MULTICRIT_API_KEY": API_KEY},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192)),
    }
    with run_server(
        f"{directory}@{version}",
        "stored_megabytes=0",
        LONG_QUEUE_TIMEOUT,
        on_poll=record_response,
        **popen_options,
    ) as running_server:
        yield running_server

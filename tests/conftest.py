import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks import isolate_ray
from engine import read_reviews, train
from engine.data.readers.output import write_tables
from engine.data.synthetic import generate_hotel_reviews

isolate_ray()
# Ray's workers import test helpers.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
)
os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command does
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

SERVING = ("tests/deployments/serve/", "tests/test_docs.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The files that serve share one process, as do the others that need the `cluster`. Any other goes whole
    to either."""
    on_ray = {item.path for item in items if "cluster" in item.fixturenames}
    for item in items:
        group = "cluster" if item.path in on_ray else item.nodeid.partition(".py")[0]
        group = "serving" if item.nodeid.startswith(SERVING) else group
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def cluster():
    """One Ray for every test that needs one in this process."""
    from deployments.serve.launch import start_serve_session

    with start_serve_session():
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("MULTICRIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (directory / "tripadvisor.csv.gz").exists():
        pytest.skip("set MULTICRIT_DATA to the directory of real data sets")
    return directory


@pytest.fixture(scope="session")
def hotels(tmp_path_factory):
    """A directory with reviews.csv, hotels.csv, and a bundle trained on them."""
    directory = tmp_path_factory.mktemp("hotels")
    for table, name in zip(generate_hotel_reviews(1500, 120), ("reviews.csv", "hotels.csv"), strict=True):
        write_tables([table], directory / name)
    reviews = read_reviews(directory / "reviews.csv", items=directory / "hotels.csv")
    train(reviews, out=directory / "bundle", progress=False)
    return directory


@pytest.fixture(scope="session")
def trained():
    """Each model, trained once on the planted reviews."""
    from tests.planted import generate_planted_reviews, train_quickly

    return cache(lambda name: train_quickly(generate_planted_reviews().train, name, short=False))

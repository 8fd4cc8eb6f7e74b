import pandas as pd
import pytest

from engine import Recommender


@pytest.fixture(scope="module")
def model(hotels):
    return Recommender.load(hotels / "bundle")


@pytest.fixture(scope="module")
def catalogue(hotels):
    return pd.read_csv(hotels / "hotels.csv").set_index("item")

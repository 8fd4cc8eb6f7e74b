"""The signatures, docstrings and result types of `Recommender`, and `engine.__version__`."""

import inspect
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import engine
from engine import Recommender
from engine.inference.query import DriversQuery, Query, RankQuery, SimilarQuery

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("method", "schema"),
    [
        (Recommender.recommend, Query),
        (Recommender.rank, RankQuery),
        (Recommender.similar, SimilarQuery),
        (Recommender.drivers, DriversQuery),
    ],
)
def test_a_signature_has_the_fields_and_defaults_of_its_query_schema(method, schema):
    _, *parameters = inspect.signature(method).parameters.values()
    assert {parameter.name for parameter in parameters} == schema.model_fields.keys()
    arguments_section = method.__doc__.partition("Args:")[2]
    documented = ", ".join(re.findall(r"^ *([\w, ]+):", arguments_section, re.MULTILINE)).split(", ")
    for parameter in parameters:
        assert parameter.name in documented
        assert parameter.default in (None, schema.model_fields[parameter.name].default)


@pytest.mark.parametrize("method", [Recommender.recommend, Recommender.rank])
def test_a_misspelt_keyword_is_named_with_its_correction(model, method):
    with pytest.raises(TypeError, match=r"'wieghts'\. Did you mean 'weights'"):
        method(model, wieghts={"value": 2})


def test_repr_names_the_model_and_its_sizes(model):
    text = repr(model)
    assert f"model='hybrid' retriever='signals' users={len(model.users)} items=120" in text
    assert "'cleanliness'" in text and model.describe()["version"] in text


def test_a_result_is_writable_and_shares_no_memory_with_the_next(model):
    result = model.recommend("u00007")
    expected = result.copy()
    result.loc[0, ["rank", "item", "score", "overall"]] = [0, "edited", 0.0, 0.0]
    assert result.iloc[1:].equals(expected.iloc[1:]) and result.stars.equals(expected.stars)
    pd.testing.assert_frame_equal(model.recommend("u00007"), expected)
    assert result.item.dtype == "str" and model.recommend().user.tolist() == [None] * 10


def test_a_clone_that_is_not_installed_has_a_version_and_imports_no_dependency(tmp_path):
    expected = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert engine.__version__ == expected
    (tmp_path / "engine").mkdir()
    shutil.copy(engine.__file__, tmp_path / "engine")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "multicrit"\nversion = "9.8.7"\n')
    command = [
        sys.executable,
        "-S",
        "-E",
        "-c",
        "import engine; print(engine.__version__)",
    ]  # no site-packages
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "9.8.7"

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, read_reviews
from engine.inference.query import parse_filters
from tests.planted import generate_planted_reviews, train_quickly


@pytest.fixture(scope="module")
def apply_filters():
    """A function from --filter expressions to the items that pass them. Only i0 to i3 have values."""
    items = {
        "item": ["i0", "i1", "i2", "i3"],
        "city": ["Zürich", "ZURICH", "Łódź", None],
        "tags": ["Spa|pool", "pools, bar", None, "Café"],
        "stars": [3, None, 5, None],
    }
    model = train_quickly(read_reviews(generate_planted_reviews().train, items=pd.DataFrame(items)))
    return lambda *expressions: sorted(
        model.recommend(only=items["item"], filter=parse_filters(list(expressions))).item
    )


@given(
    cities=st.sets(st.sampled_from(["Rome", "Paris", "Oz"])),
    operator=st.sampled_from(["=", "!="]),
    price=st.integers(40, 300),
    k=st.integers(1, 50),
)
def test_filters_are_strict_and_apply_before_retrieval(model, catalogue, cities, operator, price, k):
    filters = {"city": {operator: sorted(cities)}, "price": {"<=": price}}
    eligible = catalogue.index[
        (catalogue.city.isin(cities) == (operator == "=")) & (catalogue.price <= price)
    ]
    result = model.recommend(k=k, filter=filters).item
    assert set(result) <= set(eligible)
    assert len(result) == min(k, len(eligible))


def test_tags_and_missing_values(apply_filters):
    assert apply_filters("tags~pool") == ["i0"]
    assert apply_filters("tags~pool,bar") == ["i0", "i1"]
    assert apply_filters('tags="pools, bar"') == ["i1"]
    assert apply_filters("stars<9") == ["i0", "i2"]
    assert apply_filters("stars>3", "stars<=5") == apply_filters("stars=5.0") == ["i2"]
    assert apply_filters("stars!=5") == apply_filters("city!=Lodz") == ["i0", "i1", "i3"]


def test_text_comparison_ignores_case_and_accents(apply_filters):
    assert apply_filters("city=zurich") == apply_filters("city=ZÜRICH") == ["i0", "i1"]
    assert apply_filters("city=lodz") == ["i2"]
    assert apply_filters("tags~SPA,cafe") == ["i0", "i3"]


@pytest.mark.parametrize(
    ("expression", "warning"),
    [
        ("city=Zurch", "No item has 'Zurch' in the column 'city'. The nearest are 'Zürich'"),
        ("city!=Lods", "No item has 'Lods' in the column 'city'. The nearest are 'Łódź'"),
        ("tags~poool", "No item has 'poool' in the column 'tags'. The nearest are 'pool'"),
        ("stars=4.5", "No item has '4.5' in the column 'stars'. The nearest are '5', '3'"),
    ],
)
def test_a_value_that_no_item_has_is_reported_with_the_nearest(apply_filters, caplog, expression, warning):
    apply_filters("city=zurich", "tags~bar", "stars=5")
    assert "No item" not in caplog.text
    apply_filters(expression)
    assert warning in caplog.text


def test_an_unknown_operator_error_lists_the_valid_operators(model):
    with pytest.raises(InputError, match=r"no operator 'max'.*'<='.*a range is written"):
        model.recommend(filter={"price": {"max": 150}})


def test_similar_items_are_chosen_among_those_that_pass(model, catalogue):
    others = model.similar("h0001", k=120)
    in_other_cities = others[(catalogue.city[others.item] != catalogue.city["h0001"]).to_numpy()]
    result = model.similar("h0001", k=5, filter={"city": {"!=": catalogue.city["h0001"].upper()}})
    assert result.item.tolist() == in_other_cities.item[:5].tolist() and len(result) == 5
    with pytest.raises(InputError, match="cannot be used with `user`"):
        model.similar(user="u00007", filter={"city": "Rome"})


def test_a_large_number_is_a_valid_filter_value_but_not_an_id():
    items = pd.DataFrame({"item": ["i0", "i1"], "opened": [1.7e18, 1.8e18]})
    model = train_quickly(read_reviews(generate_planted_reviews().train, items=items))
    assert model.recommend(filter={"opened": 1.8e18}).item.tolist() == ["i1"]
    with pytest.raises(InputError, match="lost its last digits"):
        model.recommend(only=[1.8e18])

"""Files generated in the formats of the Yelp Open Dataset and of LARA."""

import json

import numpy as np
import pytest

from engine import InputError, read_reviews
from engine.data.prepare import prepare_in_process
from engine.data.readers import yelp
from tests.planted import train_quickly

STATES = ["PA"] * 5 + ["FL"] * 3 + ["NV"] * 2
CATEGORIES = [
    "Restaurants, Thai",
    "Hotels, Hotels & Travel",
    "Bars, Nightlife, Restaurants",
    None,
    "Dentists",
    "Pop-Up Restaurants",
    "Pizza, Restaurants",
]
ATTRIBUTES = [
    None,
    {"WiFi": "u'free'", "BusinessParking": "{'lot': True, 'valet': None}"},
    {"WiFi": "None", "RestaurantsPriceRange2": "2", "Ambience": {"casual": False}},
]


@pytest.fixture
def yelp_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(yelp, "RANGE_BYTES", 60_000)
    rng = np.random.default_rng(0)
    files = {
        "business": [
            {
                "business_id": f"-b{n}",
                "name": f"Place {n}",
                "city": "X",
                "state": STATES[n % 10],
                "stars": 4.5,
                "categories": CATEGORIES[n % 7],
                "attributes": ATTRIBUTES[n % 3],
                "hours": {"Monday": "9-5"},
            }
            for n in range(350)
        ],
        "review": [
            {
                "review_id": f"r{n}",
                "user_id": f"u{n % 97}",
                "business_id": f"-b{n % 350}",
                "stars": float(rng.integers(1, 6)),
                "useful": n % 5,
                "text": 'SECRET "é"\n',
                "date": f"2018-07-{1 + n % 28:02} 22:09:11",
            }
            for n in range(2000)
        ],
        "user": [
            {
                "user_id": f"u{n}",
                "name": "SECRET",
                "review_count": n,
                "fans": n % 3,
                "average_stars": 3.9,
                "friends": "u1, u2",
                "elite": "",
            }
            for n in range(900)
        ],
        "tip": [{"user_id": "u1", "business_id": "-b1", "text": "SECRET"}],
    }
    for name, records in files.items():
        (tmp_path / f"yelp_academic_dataset_{name}.json").write_text(
            "".join(json.dumps(r) + "\n" for r in records)
        )
    return tmp_path


def test_a_yelp_directory_keeps_the_top_states_and_the_three_groups(yelp_directory):
    reviews = read_reviews(yelp_directory, top_states=2)
    kept = [n for n in range(350) if n % 10 < 8 and n % 7 in (0, 1, 2, 6)]
    model = train_quickly(reviews, "implicit-mf")
    assert len(reviews.partitions) > 3
    assert set(model.items) == {f"-b{n}" for n in kept}
    assert len(model.users) == 97
    assert model.describe()["training"]["reviews"] == sum(n % 350 in kept for n in range(2000))
    assert model.describe()["criteria"] == {} and "stars" not in model.describe()["item_columns"]

    def recommend_item_numbers(**filters):
        return [int(item[2:]) for item in model.recommend("u1", k=50, filter=filters).item]

    assert len(top := recommend_item_numbers(state="PA", groups={"has": "Restaurants"})) == 50
    assert all(n % 10 < 5 and n % 7 in (0, 2, 6) for n in top)
    assert {n % 7 for n in recommend_item_numbers(state="FL", categories={"has": "Thai"})} == {0}
    assert {
        n % 3
        for n in recommend_item_numbers(
            **{"attributes.WiFi": "free", "attributes.BusinessParking.lot": "True"}
        )
    } == {1}


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_a_yelp_directory_trains_equally_through_ray_data_and_stores_no_text(
    yelp_directory, tmp_path_factory
):
    bundle = tmp_path_factory.mktemp("bundle")
    model = train_quickly(yelp_directory, "matchbox", workers=1, out=bundle)
    local_model = train_quickly(yelp_directory, "matchbox")
    np.testing.assert_allclose(
        model.predict("u1", model.items).overall, local_model.predict("u1", model.items).overall, atol=1e-3
    )
    assert model.bundle.model.stored_arrays["user.table_effect"].any()
    assert not any(b"SECRET" in path.read_bytes() for path in bundle.rglob("*") if path.is_file())


def test_a_truncated_yelp_file_is_refused(yelp_directory):
    with (yelp_directory / "yelp_academic_dataset_review.json").open("a") as file:
        file.write('{"user_id": "u1", "busi')
    with pytest.raises(InputError, match=r"Cannot read .*review.json after byte"):
        train_quickly(yelp_directory)


def test_a_lara_directory_needs_no_options(tmp_path):
    reviews = [
        ("ana", "5\t4\t-1\t3\t5\t5\t5\t2"),
        ("lass=", "2\t1\t1\t1\t1\t1\t1\t1"),
        ("bo", "0\t1\t1\t1\t1\t1\t1\t1"),
    ]
    text = "".join(
        f"<Author>{author}\r\n<Content>caf\xe9 <Rating>\r\n<Date>Oct 6, 2008\r\n<Rating>{ratings}\t\r\n\r\n"
        for author, ratings in reviews
    )
    (tmp_path / "hotel_007_parsed.txt").write_bytes(text.encode("cp1252"))
    dataset = read_reviews(tmp_path)
    encoding, loaded = prepare_in_process(dataset, dataset.clean())
    rows = loaded.rows.select_reviews()
    assert (encoding.items.names.tolist(), encoding.users.names.tolist(), rows.user.tolist()) == (
        ["007"],
        ["ana", "bo"],
        [-1, 0],
    )
    assert encoding.schema.criteria[:3] == ("value", "rooms", "location")
    np.testing.assert_array_equal(rows.values[1], [5, 4, np.nan, 3, 5, 5, 5, 2])


def test_the_real_lara_sample(real_data):
    description = train_quickly(real_data / "lara_sample").describe()
    assert (description["items"], len(description["criteria"]), description["scale"]["low"]) == (3, 7, 1)
    assert 310 < description["training"]["reviews"] <= 321

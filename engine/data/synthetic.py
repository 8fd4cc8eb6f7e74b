"""Synthetic hotel reviews, for the demo and the tests."""

import numpy as np
import pyarrow as pa

CRITERIA = ("value", "rooms", "location", "cleanliness", "service")
_IMPORTANCE = np.array([0.2, 0.25, 0.1, 0.2, 0.25])
_CITIES = {"Rome": 130, "Paris": 170, "Lisbon": 100, "Prague": 85, "London": 190, "Kyoto": 140}
_NAME_PREFIXES = [
    "Grand",
    "Royal",
    "Old Town",
    "Garden",
    "Riverside",
    "Station",
    "Palace",
    "Park",
    "Harbour",
    "Opera",
]
_NAME_STEMS = [
    "Aurora",
    "Bellevue",
    "Cedar",
    "Linden",
    "Meridian",
    "Juniper",
    "Solstice",
    "Atlas",
    "Magnolia",
]
_NAME_SUFFIXES = ["Hotel", "Inn", "Suites", "House", "Lodge"]


def generate_hotel_reviews(
    user_count: int = 12_000, hotel_count: int = 240, seed: int = 0
) -> tuple[pa.Table, pa.Table]:
    """Generate reviews. Most users write one, and each has a preferred city and a rating bias.

    Args:
        user_count, hotel_count: the numbers of users and hotels.
        seed: of the random generator.

    Returns:
        The reviews and the hotel table.
    """
    rng = np.random.default_rng(seed)
    city = np.arange(hotel_count) % len(_CITIES)
    luxury = rng.normal(size=hotel_count)
    quality = (
        0.4 * luxury[:, None] + rng.normal(0, 0.35, (hotel_count, 1)) + rng.normal(0, 0.35, (hotel_count, 5))
    )
    quality[:, 0] -= 0.45 * luxury
    price = np.array(list(_CITIES.values()))[city] * np.exp(0.35 * luxury + rng.normal(0, 0.1, hotel_count))
    popularity = np.exp(rng.normal(0, 0.7, hotel_count) + 0.5 * quality.mean(axis=1))

    user = np.repeat(np.arange(user_count), rng.zipf(2.4, user_count).clip(max=min(40, hotel_count // 2)))
    home = rng.integers(len(_CITIES), size=user_count)[user]
    visited = np.where(rng.random(len(user)) < 0.7, home, rng.integers(len(_CITIES), size=len(user)))
    item = np.zeros(len(user), np.int64)
    for city_index in range(len(_CITIES)):
        city_hotels, is_trip = np.flatnonzero(city == city_index), visited == city_index
        item[is_trip] = rng.choice(
            city_hotels, is_trip.sum(), p=popularity[city_hotels] / popularity[city_hotels].sum()
        )
    pairs = rng.permutation(np.unique(user * hotel_count + item))
    user, item = pairs // hotel_count, pairs % hotel_count

    review_offset = rng.normal(0, 0.45, user_count)[user] + rng.normal(0, 0.45, len(user))
    latent_ratings = 3.9 + quality[item] + review_offset[:, None] + rng.normal(0, 0.45, (len(user), 5))
    stars = latent_ratings.round().clip(1, 5).astype(np.int8)
    overall = (
        (latent_ratings @ _IMPORTANCE + rng.normal(0, 0.2, len(user))).round().clip(1, 5).astype(np.int8)
    )
    hotel_ids = pa.array([f"h{index:04d}" for index in range(hotel_count)])
    reviews = {
        "user": pa.array([f"u{index:05d}" for index in range(user_count)]).take(user),
        "item": hotel_ids.take(item),
        "date": np.datetime64("2022-01-01") + np.sort(rng.integers(1000, size=len(user))),
        "overall": overall,
        **{
            name: pa.array(stars[:, index], mask=rng.random(len(user)) < 0.08)
            for index, name in enumerate(CRITERIA)
        },
    }
    names = rng.permutation(
        [
            f"{prefix} {stem} {suffix}"
            for prefix in _NAME_PREFIXES
            for stem in _NAME_STEMS
            for suffix in _NAME_SUFFIXES
        ]
    )
    hotels = {
        "item": hotel_ids,
        "name": np.resize(names, hotel_count),
        "city": np.array(list(_CITIES))[city],
        "price": price.round(),
    }
    return pa.table(reviews), pa.table(hotels)

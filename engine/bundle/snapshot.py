"""A snapshot is a complete `Bundle` as files, with a JSON description that lists them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from engine.bundle.contents import Bundle
from engine.bundle.migrations import migrate_feedback, migrate_snapshot
from engine.bundle.records import FORMAT, Counts
from engine.core.arrays import Arrays, add_prefix, map_arrays, select_prefix, write_arrays
from engine.core.errors import InputError, format_validation_error
from engine.data.features import FeatureEncoder
from engine.data.interactions import INTERACTION_COLUMNS, Histories
from engine.data.schema import Schema
from engine.data.statistics import DatasetStatistics
from engine.data.vocabulary import Vocabulary
from engine.models.base import NoRatings
from engine.models.registry import MODELS
from engine.retrieval.registry import RETRIEVERS
from engine.training.base import Trainable

USERS_FILE, ITEMS_FILE, CATALOGUE_FILE = "users.parquet", "items.parquet", "catalogue.parquet"
PAIRS_FILE, TIMES_FILE = "pairs.safetensors", "times.safetensors"
# A small update reads only these, and `TIMES_FILE` if it has events, to find out which of its rows are new.
METADATA_FILES = [USERS_FILE, ITEMS_FILE, CATALOGUE_FILE, PAIRS_FILE]
_ITEM_COUNT_KEYS = ("reviews_per_item", "events_per_item", "preferences_per_item", "rejections_per_item")


def create_file_writers(bundle: Bundle) -> dict[str, Callable[[Path], None]]:
    """Return, by file name, a function that writes that file of `bundle` to a local path."""
    history = bundle.history
    model_arrays = add_prefix("model", bundle.model.stored_arrays)
    model_arrays |= add_prefix("retriever", bundle.retriever.stored_arrays)
    model_arrays |= {"typical": bundle.cold_start_ratings} | {
        key: getattr(bundle, key) for key in _ITEM_COUNT_KEYS
    }
    array_files = {
        PAIRS_FILE: {
            "offsets": history.offsets,
            "item": history.item,
            "kind": history.kind,
            "anonymous": bundle.anonymous,
            "file_digests": bundle.file_digests,
        },
        TIMES_FILE: {"time": history.time, "count": history.count, "withdrawn": history.withdrawn},
        "ratings.safetensors": {"values": history.values},
        "model.safetensors": model_arrays,
    }
    return {
        **{name: partial(write_arrays, arrays) for name, arrays in array_files.items()},
        USERS_FILE: partial(pq.write_table, pa.table({"id": bundle.users.ids})),
        ITEMS_FILE: partial(pq.write_table, pa.table({"id": bundle.items.ids})),
        CATALOGUE_FILE: partial(pq.write_table, bundle.catalogue),
    }


def count_contents(bundle: Bundle) -> Counts:
    """Return the numbers of users, items, reviews and events in `bundle`."""
    review_count, event_count = int(bundle.reviews_per_item.sum()), int(bundle.events_per_item.sum())
    return Counts(users=len(bundle.users), items=len(bundle.items), reviews=review_count, events=event_count)


def describe_bundle(bundle: Bundle) -> dict[str, Any]:
    """Return the snapshot description of `bundle`, without its `files`."""
    model, retriever = bundle.model, bundle.retriever
    return {
        "format": FORMAT,
        "model": {"name": model.name, "settings": model.settings.model_dump(mode="json")},
        "retriever": {"name": retriever.name, "settings": retriever.settings.model_dump(mode="json")},
        "schema": asdict(bundle.schema),
        "item_features": asdict(bundle.item_features),
        "shape": TypeAdapter(DatasetStatistics).dump_python(model.shape, by_alias=True),
        "training": bundle.training,
        "counts": count_contents(bundle).model_dump(),
    }


def read_snapshot(description: dict[str, Any], paths: Mapping[str, Path]) -> Bundle:
    """Return the snapshot with `description`, of any format, by memory-mapping its files' local `paths`."""
    arrays: Arrays = {}
    for name, path in paths.items():
        if name.endswith(".safetensors"):
            arrays |= map_arrays(path)
    stored_format = description["format"]
    description, arrays = migrate_snapshot(description, arrays)
    shape = TypeAdapter(DatasetStatistics).validate_python(description["shape"])

    def build_trainable[T: Trainable](role: str, trainable_type: type[T]) -> T:
        try:
            settings = trainable_type.Settings.model_validate(description[role]["settings"])
        except ValidationError as error:
            raise InputError(
                f"The bundle stores a bad setting for {trainable_type.name}. "
                f"{format_validation_error(error)}. "
                f"Its settings are {', '.join(trainable_type.Settings.model_fields)}."
            ) from None
        return trainable_type.from_arrays(settings, shape, select_prefix(role, arrays))

    model_name = description["model"]["name"]
    model_type = NoRatings if model_name == NoRatings.name else MODELS.require(model_name)
    bundle = Bundle(
        schema=parse_schema(description),
        users=read_vocabulary(paths[USERS_FILE]),
        items=read_vocabulary(paths[ITEMS_FILE]),
        catalogue=read_table(paths[CATALOGUE_FILE]),
        item_features=TypeAdapter(FeatureEncoder).validate_python(description["item_features"]),
        history=Histories(**{key: arrays[key] for key in (*INTERACTION_COLUMNS, "offsets")}),
        anonymous=arrays["anonymous"],
        model=build_trainable("model", model_type),
        retriever=build_trainable("retriever", RETRIEVERS.require(description["retriever"]["name"])),
        cold_start_ratings=arrays["typical"],
        reviews_per_item=arrays["reviews_per_item"],
        events_per_item=arrays["events_per_item"],
        preferences_per_item=arrays["preferences_per_item"],
        rejections_per_item=arrays["rejections_per_item"],
        file_digests=arrays["file_digests"],
        dropped=arrays.get("dropped", np.zeros(shape.item_count, bool)),
        training=description["training"],
    )
    return migrate_feedback(bundle) if stored_format < 4 else bundle


def parse_schema(description: dict[str, Any]) -> Schema:
    """Return the schema in a snapshot's `description`."""
    return TypeAdapter(Schema).validate_python(description["schema"])


def read_table(path: Path) -> pa.Table:
    """Return the table in the Parquet file `path`."""
    return pq.ParquetFile(path).read()


def read_vocabulary(path: Path) -> Vocabulary:
    """Return the ids in the Parquet file `path`."""
    return Vocabulary(read_table(path)["id"].combine_chunks())

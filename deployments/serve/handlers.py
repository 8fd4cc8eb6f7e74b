"""Query handlers: functions that compute a response's fields in one replica, without the three stages."""

import pyarrow as pa
import pyarrow.compute as pc

from deployments.serve.schemas import DriversRequest, Json, ModelDescription, PredictRequest
from deployments.serve.search import has_tags
from deployments.serve.serialization import add_attributes
from engine.inference.drivers import CAUSALITY_NOTE, compute_drivers
from engine.inference.formatting import to_records
from engine.inference.predict import encode_request_pairs, predict_ratings
from engine.inference.query import SimilarQuery
from engine.inference.recommender import Recommender

_MAX_COLUMN_VALUES = 50  # per text column in the model description


def handle_predict(model: Recommender, request: PredictRequest) -> Json:
    """Return the `Predictions` fields of `model` for `request`."""
    pairs = encode_request_pairs(model.bundle, request.pairs)
    return {"predictions": to_records(predict_ratings(model.bundle, pairs, request.probabilities))}


def handle_drivers(model: Recommender, request: DriversRequest) -> Json:
    """Return the `Drivers` fields of `model` for `request`."""
    return {
        "criteria": to_records(compute_drivers(model.bundle, request, model.filters)),
        "note": CAUSALITY_NOTE,
    }


def handle_similar(model: Recommender, request: SimilarQuery) -> Json:
    """Return the `SimilarItems` or `SimilarUsers` fields of `model` for `request`."""
    columns, unknown_values = model.find_similar(request)
    records = to_records(columns)
    if request.item is None:
        return {"users": records}
    add_attributes(records, model.bundle, model.bundle.items.get_indices(columns["item"].tolist()))
    return {"items": records, "unknown_values": model.filters.suggest_values(unknown_values)}


def build_model_description(model: Recommender) -> ModelDescription:
    """Return the description of `model` for `/v1/model` and the OpenAPI document."""
    catalogue = model.bundle.catalogue
    filters = {name: _summarize_column(catalogue[name]) for name in catalogue.column_names}
    fields: Json = model.describe() | {"name_column": model.bundle.name_column, "filters": filters}
    fields["retriever"]["fold_in"] = model.bundle.retriever.has_fold_in
    return ModelDescription(**fields)


def _summarize_column(column: pa.ChunkedArray) -> Json:
    if pa.types.is_floating(column.type):
        return {"low": pc.min(column).as_py(), "high": pc.max(column).as_py()}
    counts = pa.table(column.drop_null().value_counts().flatten(), names=["value", "count"])
    values = counts.sort_by([("count", "descending")])["value"][:_MAX_COLUMN_VALUES].to_pylist()
    return {"values": values, "tags": has_tags(column)}

"""Result columns as an Arrow table, a DataFrame or JSON records."""

from collections.abc import Iterable
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from engine.inference.explain import LIST_COLUMNS
from engine.inference.output import Columns

if TYPE_CHECKING:
    import pandas as pd


def to_table(columns: Columns) -> pa.Table:
    """Return `columns` as an Arrow table, with nulls for NaN."""

    def to_arrow(name: str, column: Any) -> pa.Array:
        if isinstance(column, pa.Array):
            return column.cast(pa.string())
        return pa.array(column, pa.list_(pa.string()) if name in LIST_COLUMNS else None, from_pandas=True)

    return pa.table({name: to_arrow(name, column) for name, column in columns.items()})


def to_dataframe(*batches: Columns) -> "pd.DataFrame":
    """Return the rows of all `batches`, which have the same columns. A string column of nulls holds None."""
    import pandas as pd

    string_dtype, columns = pd.StringDtype("pyarrow", np.nan), {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if not isinstance(parts[0], pa.Array):
            columns[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
        elif (strings := pa.chunked_array(parts)).null_count == len(strings):
            columns[name] = np.full(len(strings), None)
        else:
            columns[name] = pd.arrays.ArrowStringArray(strings, dtype=string_dtype)
    return pd.DataFrame(columns, copy=False)


def to_records(columns: Columns) -> list[dict[str, Any]]:
    """Return a dict for each row of `columns`. `GROUP.NAME` columns are nested, and omitted if NaN."""
    flat: dict[str, Any] = {}
    nested: dict[str, dict[str, list[float]]] = {"criteria": {}} if "overall" in columns else {}
    for name, column in columns.items():
        group, dot, member = name.partition(".")
        if not dot:
            flat[name] = column.tolist()
        elif not np.isnan(column[:1]).any():
            nested.setdefault(group, {})[member] = column.tolist()
    for group, members in nested.items():
        rows = zip(*members.values(), strict=True) if members else [()] * len(columns["item"])
        flat[group] = _to_dicts(list(members), rows)
    return _to_dicts(list(flat), zip(*flat.values(), strict=True))


def _to_dicts(names: list[str], rows: Iterable[tuple[Any, ...]]) -> list[dict[str, Any]]:
    return list(map(dict, map(zip, repeat(names), rows)))

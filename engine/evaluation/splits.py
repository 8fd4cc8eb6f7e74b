"""Train/test splits of interactions. No split depends on the ratings."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array, encode_pairs, find_run_starts
from engine.core.errors import InputError, format_names
from engine.data.clean import drop_excluded_rows
from engine.data.diagnostics import count_superseded_reviews, log_excluded_rows
from engine.data.encode import Encoding, find_replaced_reviews, to_unsorted_interactions
from engine.data.interactions import Interactions
from engine.data.layout import read_first_batch
from engine.data.prepare import create_local_scan, find_encoding
from engine.data.read import Reviews
from engine.data.side_tables import SideTable
from engine.evaluation.dates import format_timestamp, has_dates
from engine.evaluation.relevance import match_kinds

_SPLITS = ("random", "time", "last", "users", "items")
_MAX_FOLDS = 100
_TRAIN_ONLY, _UNUSED = -1, -2


@dataclass(frozen=True)
class Folds:
    """N clean rows, with at most one review for each user-item pair, and their assignment to folds.

    Attributes:
        reviews: the layout and the side tables. Its rows are not read again.
        fold: (N,) the index of the fold that tests each row, or `_TRAIN_ONLY` or `_UNUSED`.
        pair: (N,) an id that the rows of one user-item pair share. Each anonymous row has its own.
        names: the name of each fold.
        method: the split, in words.
        encoding: the vocabularies and schema of all rows. For reports only: it would leak into training.
    """

    reviews: Reviews
    table: pa.Table
    fold: Array
    pair: Array
    names: list[str]
    method: str
    encoding: Encoding

    def select_train(self, fold: int) -> pa.Table:
        """Return the training rows of the fold with index `fold`."""
        return self.table.filter((self.fold != fold) & (self.fold != _UNUSED))

    def select_test(self, fold: int) -> pa.Table:
        """Return the test rows of the fold with index `fold`."""
        return self.table.filter(self.fold == fold)


def make_folds(
    reviews: Reviews,
    split: str = "random",
    fold_count: int = 5,
    fold_col: str | None = None,
    test_share: float = 0.2,
    seed: int = 0,
    kinds: tuple[str, ...] = (),
) -> Folds:
    """Return the clean, deduplicated rows of `reviews`, assigned to folds.

    Args:
        split, fold_count, fold_col, test_share, seed: as for `evaluate`, where `fold_count` is `folds`.
        kinds: the kinds of interaction that the `last` split holds out. Empty means every positive kind.
    """
    if split not in _SPLITS:
        raise InputError(f"split must be one of {format_names(_SPLITS)}, got {split!r}.")
    if fold_col and split != "random":
        raise InputError(f"Give either fold_col or split, got both {fold_col!r} and {split!r}.")
    _check_fold_count(fold_count)
    if not 0 < test_share < 1:
        raise InputError(f"test_share must be in (0, 1), got {test_share}.")
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}.")
    if fold_col:
        fold_col, layout = (
            read_first_batch(reviews.partitions).require_column("fold", fold_col),
            reviews.layout,
        )
        criteria = tuple(name for name in layout.criteria if name != fold_col)
        others = tuple(dict.fromkeys((*layout.unused_columns, fold_col)))
        reviews = reviews.replace_layout(criteria=criteria, unused_columns=others)
    table, rows, encoding = _read_deduplicated(reviews, [fold_col] if fold_col else [])
    has_kind, pair = match_kinds(table, kinds, encoding.schema), _compute_pair_ids(rows)
    if fold_col:
        fold, names = _split_by_column(table, fold_col)
        method = f"by the column {fold_col!r}"
    elif split == "time":
        fold, method = _split_by_time(rows.time, test_share)
        names = ["latest"]
    elif split == "last":
        fold, names = _split_leave_last_out(rows, pair, has_kind), ["last"]
        method = f"by each user's last {' or '.join(kinds) or 'interaction'}"
    else:
        groups = {"random": pair, "items": rows.item, "users": np.where(rows.user < 0, -1 - pair, rows.user)}
        fold, names = _split_groups(groups[split], fold_count, np.random.default_rng(seed))
        unit = "interactions" if encoding.schema.kinds else "reviews"
        method = f"{fold_count} folds of {unit if split == 'random' else f'unseen {split}'}"
    sizes = np.bincount(fold[fold >= 0], minlength=len(names))
    if not (0 < sizes.min() <= sizes.max() < np.count_nonzero(fold != _UNUSED)):
        raise InputError(f"There are too few reviews to split {method}: a training or test set is empty.")
    users = SideTable(encoding.users.ids, encoding.user_table) if reviews.deferred_users else reviews.users
    return Folds(replace(reviews.drop_partitions(), users=users), table, fold, pair, names, method, encoding)


def make_nested_folds(folds: Folds, fold_count: int, seed: int) -> tuple[Folds, Folds]:
    """Return the first of `folds` alone, and `fold_count` folds of its training rows, drawn with `seed`."""
    _check_fold_count(fold_count)
    pair = folds.pair[folds.fold != 0]
    if fold_count > (pair_count := len(np.unique(pair))):
        raise InputError(
            f"folds must be at most the {pair_count} user-item pairs to split, got {fold_count}."
        )
    fold, names = _split_groups(pair, fold_count, np.random.default_rng([seed, 1]))
    inner = replace(folds, table=folds.select_train(0), fold=fold, pair=pair, names=names)
    return replace(folds, fold=np.where(folds.fold == 0, 0, _TRAIN_ONLY), names=folds.names[:1]), inner


def _check_fold_count(fold_count: int) -> None:
    if not 2 <= fold_count <= _MAX_FOLDS:
        raise InputError(f"folds must be in [2, {_MAX_FOLDS}], got {fold_count}.")


def _read_deduplicated(reviews: Reviews, extra_columns: list[str]) -> tuple[pa.Table, Interactions, Encoding]:
    """Return the usable rows in input order, clean and encoded, without superseded reviews."""
    blocks = reviews.clean(extra_columns)
    encoding = find_encoding(reviews, create_local_scan(blocks))
    table = drop_excluded_rows(pa.concat_tables(blocks))
    rows = to_unsorted_interactions(encoding.encode(table), range(len(encoding.users)))
    is_superseded = find_replaced_reviews(rows, rows.deduplicate()[1])
    log_excluded_rows(
        count_superseded_reviews(table["order"].to_numpy()[is_superseded]), reviews.partition_names
    )
    return table.filter(~is_superseded), rows.select_rows(~is_superseded), encoding


def _compute_pair_ids(rows: Interactions) -> Array:
    """Return, for each row, the index of the first row with its user and item."""
    keys = np.where(rows.user < 0, -1 - np.arange(len(rows)), encode_pairs(rows.user, rows.item))
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _split_groups(groups: Array, fold_count: int, rng: np.random.Generator) -> tuple[Array, list[str]]:
    """Return a random fold for each row, shared within each of (N,) `groups`, and the folds' names."""
    distinct, inverse = np.unique(groups, return_inverse=True)
    return rng.permutation(len(distinct))[inverse] % fold_count, list(map(str, range(fold_count)))


def _split_by_column(table: pa.Table, column: str) -> tuple[Array, list[str]]:
    """Unlabelled events are training rows, unless every row is an event."""
    labels, is_review = pc.utf8_lower(table["kept0"]), table["kind"].is_null()
    required_labels = labels.filter(is_review) if pc.any(is_review).as_py() else labels
    if required_labels.null_count:
        raise InputError(f"The fold column {column!r} is empty in {required_labels.null_count} rows.")
    names = sorted(labels.drop_null().unique().to_pylist(), key=lambda label: (len(label), label))
    if "test" in names:
        names = ["test"]
    elif not 2 <= len(names) <= _MAX_FOLDS:
        raise InputError(
            f"Column {column!r} must hold train and test, or 2 to {_MAX_FOLDS} folds, "
            f"got {format_names(names)}."
        )
    return np.asarray(pc.index_in(labels, pa.array(names)).fill_null(_TRAIN_ONLY)), names


def _split_by_time(times: Array, test_share: float) -> tuple[Array, str]:
    """Return each row's fold, and the split in words. Equal times stay together, and undated rows train."""
    if np.isnan(times).all():
        raise InputError("A split by time needs dates. Name their column with --time-col.")
    cutoff = float(np.nanquantile(times, 1 - test_share, method="lower"))
    if cutoff == np.nanmax(times):  # the last timestamp holds more than `test_share`, and is the test set
        if not (times < cutoff).any():
            raise InputError("A split by time needs two or more distinct times, but all rows have the same.")
        cutoff = float(times[times < cutoff].max())
        test_share = float(np.mean(times > cutoff))
    label = format_timestamp(cutoff) if has_dates(times) else f"time {cutoff:.10g}"
    method = f"by time, the last {test_share:.0%} as test, after {label}"
    return np.where(times > cutoff, 0, _TRAIN_ONLY), method


def _split_leave_last_out(rows: Interactions, pair: Array, is_eligible: Array) -> Array:
    """Test each user's last eligible row, by time and then by row order, if they have an earlier item.

    That user's other rows of the same item, and all their later rows, are unused.
    """
    order = np.lexsort((np.nan_to_num(rows.time, nan=-np.inf), rows.user))
    rank = np.argsort(order)
    latest_first = order[(is_eligible & (rows.user >= 0))[order]][::-1]
    last_rows = latest_first[find_run_starts(rows.user[latest_first])]
    last_row_by_user = np.full(rows.user_count + 1, -1)  # the extra entry is for anonymous rows, of user -1
    last_row_by_user[rows.user[last_rows]] = last_rows
    last = last_row_by_user[rows.user]
    is_earlier = (rank < rank[last]) & (pair != pair[last])
    is_test_user = (last >= 0) & np.isin(rows.user, rows.user[is_earlier])
    fold = np.where(is_test_user & ~is_earlier, _UNUSED, _TRAIN_ONLY)
    fold[last[is_test_user]] = 0
    return fold

"""Users who asked to be forgotten, known only by salted hashes of their ids."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from time import time as get_current_time

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array

MAX_UTC_OFFSET_SECONDS = 14 * 3600  # a time with no zone may be this far ahead of UTC (Line Islands)
_MAX_FUTURE_SECONDS = 366 * 86_400  # a later time is a typo, a placeholder or a counter, and proves nothing


@dataclass(frozen=True)
class ForgottenUsers:
    """The time of each request, by salted hash of the user id."""

    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    until: dict[str, float] = field(default_factory=dict)  # by hash: seconds since 1970

    def add_users(self, until: Mapping[str, float]) -> "ForgottenUsers":
        """Return a copy that also holds the ids in `until`, each with the later of its two cutoffs."""
        earlier = self.get_cutoffs(until)
        times = np.fmax(earlier, list(until.values())).tolist()
        return ForgottenUsers(
            self.salt, self.until | dict(zip(map(self._hash_id, until), times, strict=True))
        )

    def get_cutoffs(self, ids: Iterable[str]) -> Array:
        """Return the time up to which each of `ids` is forgotten; NaN if it is not."""
        return np.array([self.until.get(self._hash_id(user_id), np.nan) for user_id in ids], np.float64)

    def get_column_cutoffs(self, ids: pa.Array) -> Array:
        """Return the cutoff of each id in the Arrow array `ids`; NaN if it is not forgotten."""
        return self.get_cutoffs(ids.to_pylist()) if self.until else np.full(len(ids), np.nan)

    def find_covered_rows(self, user: pa.Array | pa.ChunkedArray, time: Array) -> Array:
        """Find the rows to exclude: those of a forgotten user, unless dated after the request.

        Args:
            user: (N,) ids.
            time: (N,) the earliest instant at which each row may have happened; NaN if unknown.

        Returns:
            An (N,) mask.
        """
        if not self.until:
            return np.zeros(len(user), bool)
        encoded = pa.chunked_array(user if isinstance(user, pa.ChunkedArray) else [user])
        encoded = encoded.dictionary_encode().combine_chunks()
        cutoffs = np.append(self.get_column_cutoffs(encoded.dictionary), np.nan)
        cutoff = cutoffs[encoded.indices.fill_null(-1).to_numpy()]
        return np.isfinite(cutoff) & ~((time > cutoff) & (time < get_current_time() + _MAX_FUTURE_SECONDS))

    def _hash_id(self, user_id: str) -> str:
        return hashlib.blake2b(user_id.encode(), digest_size=16, salt=bytes.fromhex(self.salt)).hexdigest()

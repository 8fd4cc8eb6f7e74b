"""Transfer of the workers' results to the driver, one part at a time.

A worker writes its parts to the checkpoint directory, so forgetting a user deletes them too. Where there is
none, or the worker cannot reach it, they go through the mailbox to the disk of the driver's node.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from safetensors.numpy import load

from engine.core.arrays import Arrays
from engine.core.errors import InputError
from engine.training.checkpoints import CheckpointStorage, serialize_arrays

PartLocation = str | range  # a part's path in the checkpoint directory, or where the mailbox keeps it


class PartsDeletedError(Exception):
    """Raised when another command, such as a forget, has cleared the directory that held the parts."""


@dataclass(frozen=True)
class PartStore:
    mailbox: Any
    storage: CheckpointStorage | None = None

    def put(self, part: Arrays, rank: int) -> PartLocation:
        """Store `part` from worker `rank`, and return its location."""
        if self.storage:
            name = f"{self.storage.run}/{uuid.uuid4().int}-worker{rank}.safetensors"
            with suppress(OSError, InputError):
                if self.storage.write_file(name, part):
                    return name
        return ray.get(self.mailbox.store_part.remote(serialize_arrays(part)))

    def get(self, location: PartLocation) -> Arrays:
        """Return the part at `location`, or raise `PartsDeletedError`."""
        if isinstance(location, str) and self.storage:
            try:
                return load(self.storage.read_file(location))
            except FileNotFoundError:
                if self.storage.has_marker():
                    raise
                raise PartsDeletedError from None
        return load(ray.get(self.mailbox.read_part.remote(location)))

"""Messages between the ingress and the stage replicas."""

import pickle
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from deployments.serve.errors import HTTPError
from engine.inference.payloads import Candidates
from engine.models.base import CriteriaPrediction


class Reroute(Enum):
    """Returned by the criteria stage instead of a response."""

    HEAVY = auto()  # send the request to the `heavy` deployment


@dataclass(frozen=True)
class Pickled[T]:
    """A payload that the ingress forwards between stages without deserializing it."""

    content: bytes

    @classmethod
    def from_payload(cls, payload: T) -> Pickled[T]:
        """Return `payload`, pickled."""
        return cls(pickle.dumps(payload, pickle.HIGHEST_PROTOCOL))

    def load_payload(self) -> T:
        """Return the unpickled payload."""
        return pickle.loads(self.content)


class CriteriaOutput(NamedTuple):
    candidates: Pickled[Candidates]  # for the rank stage
    prediction: Pickled[CriteriaPrediction]  # for the aggregate stage


class SerializedRecommendations(NamedTuple):
    user_status: str
    json: bytes  # conforms to `Recommendations`


RawRequest = tuple[str, bytes]  # the path and body of a POST
BatchResult = SerializedRecommendations | HTTPError | Reroute  # for one request of a batch

"""The service's options: the `args` of a Serve config, or `multicrit serve --set`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.core.errors import InputError, format_validation_error


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    bundle: str
    max_replicas: int = Field(8, ge=1, description="Maximum replicas per deployment")
    replica_cpus: float = Field(0, ge=0, description="CPUs reserved per replica")
    busy_share: float = Field(0.6, gt=0, le=1, description="Target utilization of one core per replica")
    scale_seconds: float = Field(15, ge=1, description="Upscale delay; the downscale delay is 4 times this")
    stored_megabytes: float = Field(64, ge=0, description="Precomputed recommendations per ingress replica")
    batch: int = Field(64, ge=1, description="Maximum requests per call to a stage")
    queue_length: int = Field(1024, ge=1, description="Maximum queued requests per ingress replica")
    queue_seconds: float = Field(1, gt=0, description="Queueing delay above which new requests get 503")

    @classmethod
    def from_mapping(cls, fields: Mapping[str, Any]) -> Options:
        """Return validated options from `fields`, or raise InputError."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InputError(f"Bad option for the service. {format_validation_error(error)}.") from None

"""Where and how a job trains. Nothing here changes its result beyond rounding, except `precision`."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from brainscale.config.loading import Section


class Compute(Section):
    launcher: Literal["ray", "direct"] = "ray"
    workers: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None
    zero_stage: int = Field(default=2, ge=0, le=3)
    precision: Literal["fp32", "bf16"] = "fp32"
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    offload: bool = False
    persistence_threshold: NonNegativeInt = 100_000
    read_ahead: PositiveInt = 2
    cache_mb: NonNegativeInt = 256
    encodings_mb: NonNegativeInt = 2048
    restarts: NonNegativeInt = 3
    lease_seconds: float = Field(default=60, ge=2)

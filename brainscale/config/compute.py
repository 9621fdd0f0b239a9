"""Where and how a job trains. Nothing here changes its result beyond rounding, except `precision`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from brainscale.config.loading import Section


def _count_or_range(value: Any) -> int | tuple[int, ...]:
    is_range = isinstance(value, list | tuple)
    counts = tuple(int(each) if str(each).isdecimal() else 0 for each in (value if is_range else [value] * 2))
    if len(counts) != 2 or not 0 < counts[0] <= counts[1]:
        raise ValueError(f"cannot read {value!r}. Write a count such as 4, or a range such as [2, 8].")
    return counts if is_range else counts[0]


Workers = Annotated[int | tuple[int, int], BeforeValidator(_count_or_range)]
Device = Literal["auto", "cpu", "cuda"]


class Compute(Section):
    launcher: Literal["ray", "direct"] = "ray"
    workers: Workers = 1
    device: Device = "auto"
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

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most."""
        return self.workers if isinstance(self.workers, tuple) else (self.workers, self.workers)

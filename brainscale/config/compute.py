"""The keys of a job's `compute` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from brainscale.config.loading import Section
from brainscale.config.spec import AS_LIST


def _count_or_range(value: Any) -> int | tuple[int, ...]:
    is_range = isinstance(value, list | tuple)
    counts = tuple(int(each) if str(each).isdecimal() else 0 for each in (value if is_range else [value] * 2))
    if len(counts) != 2 or not 0 < counts[0] <= counts[1]:
        raise ValueError(f"cannot read {value!r}. Write a count such as 4, or a range such as [2, 8].")
    return counts if is_range else counts[0]


Workers = Annotated[int | tuple[int, int], BeforeValidator(_count_or_range)]
Device = Literal["auto", "cpu", "cuda"]


class Compute(Section):
    """Where and how a job trains. Nothing here changes its result beyond rounding, except `precision`."""

    launcher: Literal["auto", "ray", "direct"] = "auto"
    """`ray` trains under Ray Train, which restarts workers that fail. `direct` uses this process, or
    torchrun's, and starts no Ray. `auto` trains one CPU worker in this process, and all else under Ray."""
    workers: Workers = 1
    """A count, or a range such as `[2, 8]`, within which training goes on as nodes come and go. On GPUs, each
    worker has one."""
    parallel_runs: PositiveInt = 1
    """How many folds and seeds train side by side under Ray, each with `workers` workers of its own."""
    device: Device = "auto"
    """`cpu` communicates by gloo, and `cuda` by NCCL. `auto` takes GPUs if there are any."""
    threads: PositiveInt | None = None
    """Per worker. Unset, the cores divided among the workers."""
    zero_stage: int = Field(default=2, ge=0, le=3)
    """What ZeRO partitions among the workers: nothing (0), the optimizer's state (1), the gradients too (2),
    or the parameters too (3)."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """`bf16` is autocast. Parameters, step sizes and the scan's state stay fp32."""
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    """The most samples per worker at once. `auto` measures what fits by a trial step, and takes half as
    many after running out of memory."""
    offload: bool = False
    """Keeps AdamW's moments and its copy of the weights in host memory, and updates on the CPU. It needs
    `zero_stage` 1, 2 or 3."""
    persistence_threshold: NonNegativeInt = 100_000
    """Under stage 3, parameters up to this size stay whole on every worker."""
    read_ahead: PositiveInt = 2
    """Steps of samples that a worker reads beyond the next. Raise it and `cache_mb` if `data_wait` in the
    metrics is large."""
    cache_mb: NonNegativeInt = 256
    """The size of each worker's cache of samples in memory, in MiB."""
    disk_cache_mb: NonNegativeInt = 8192
    """The size of each machine's cache of remote samples under `TMPDIR`, in MiB."""
    encodings_mb: NonNegativeInt = 2048
    """A frozen encoder's outputs are computed once if they fit in this many MiB per worker."""
    trace_steps: Annotated[list[PositiveInt], AS_LIST] = Field(default_factory=list)
    """The steps of each stage, such as `[20, 21]`, of which each worker writes a profiler's trace into the
    stage's `traces` folder."""
    collective_seconds: float = Field(default=900, ge=1)
    """A worker that has waited so long for another ends the attempt, and names the missing rank."""
    restarts: NonNegativeInt = 3
    """Under Ray, the run fails after this many restarts of its workers with no new step."""
    lease_seconds: float = Field(default=60, ge=2)
    """Another job may take over the output once this job has shown no sign of life for so long."""

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and self.zero_stage == 0:
            raise ValueError("offload needs ZeRO. Set zero_stage to 1, 2 or 3.")
        return self

    def splits_weights(self, workers: int) -> bool:
        """Whether each of these workers holds only a part of the weights."""
        return self.zero_stage == 3 and workers > 1

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most."""
        return self.workers if isinstance(self.workers, tuple) else (self.workers, self.workers)

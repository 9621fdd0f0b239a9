"""The micro-batch size: estimated on a CPU, measured on a GPU, and halved after a failure."""

import logging
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from brainscale import storage
from brainscale.config.compute import Compute
from brainscale.errors import UserError
from brainscale.jobs.stages import StagePlan
from brainscale.models.building import Model
from brainscale.training.criteria import Criterion
from brainscale.training.footprint import USABLE, footprint, worker_memory
from brainscale.training.loader import Layout, Loader
from brainscale.training.paging import standing_in
from brainscale.training.ranks import Ranks
from brainscale.training.sampler import GlobalBatch

log = logging.getLogger(__name__)

_FILE = "out-of-memory.json"
# NCCL, Triton and the driver, cuBLAS, and torch on a CPU raise a plain RuntimeError with these words.
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED|can't allocate memory")


class _Failure(BaseModel):
    """The smallest micro-batch that a stage has run out of memory with, and on what."""

    micro_batch_size: int
    memory: int
    precision: str


@dataclass(frozen=True)
class _Trial:
    """Runs a step's passes on this rank alone, with no optimizer. It is its own `ranks`."""

    device: torch.device
    bf16: bool
    rank: int = 0

    @property
    def ranks(self) -> "_Trial":
        return self

    def sum(self, values: Tensor) -> Tensor:
        return values.detach()

    def concatenate(self, values: Tensor) -> Tensor:
        return values.detach()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return function(*arguments)

    def backward(self, loss: Tensor) -> None:
        loss.backward()


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """What `work` adds to a GPU's memory at its peak. None on a CPU, where a trial could be fatal."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def _trial_bytes(
    plan: StagePlan, model: Model, criterion: Criterion, loader: Loader, bf16: bool
) -> float | None:
    """Of a micro-batch of the longest sample of each kind. Infinite where that does not fit."""
    trial = _Trial(loader.ranks.device, bf16)

    def work() -> None:
        for indices in plan.train_by_kind:
            longest = indices[plan.data.samples.length.iloc[indices].argmax()]
            for _, micro_batches in loader(
                [GlobalBatch(np.full(loader.layout.micro_batch_size, longest), 0)]
            ):
                model.train()
                criterion.step(trial, micro_batches)
                # Validation can take more, where training reads only a stretch of each window.
                model.eval()
                with torch.no_grad():
                    criterion.step(trial, micro_batches)

    buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}
    try:
        with standing_in(model, trial.device):
            return peak_bytes(work, trial.device)
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        return np.inf
    finally:
        model.eval().zero_grad()
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])


def _memory(ranks: Ranks) -> int:
    """Of the smallest worker."""
    on_this_machine = ranks.exchange(socket.gethostname()).count(socket.gethostname())
    return min(ranks.exchange(worker_memory(ranks.device, on_this_machine)))


def _after_failure(stage_url: str, memory: int, compute: Compute) -> int | None:
    """Half of what did not fit, unless the workers have since grown or the precision has changed."""
    url = storage.join(stage_url, _FILE)
    if not storage.exists(url):
        return None
    failure = _Failure.model_validate(storage.read_json(url))
    still_holds = memory <= failure.memory and compute.precision == failure.precision
    return failure.micro_batch_size // 2 if still_holds else None


def sized(
    loader: Loader,
    plan: StagePlan,
    model: Model,
    criterion: Criterion | None,
    compute: Compute,
    stage_url: str,
) -> Loader:
    """The loader with the largest micro-batches that fit every rank."""
    ranks, batch_size = loader.ranks, plan.config.samples_per_step
    if compute.micro_batch_size != "auto":
        return replace(loader, layout=Layout.of(batch_size, ranks.size, compute.micro_batch_size))
    device, memory = ranks.device.type, _memory(ranks)
    needs = footprint(
        model, plan.specs, len(plan.data), compute, batch_size, ranks.size, device, plan.keeps_best
    )
    size = Layout.of(batch_size, ranks.size, _after_failure(stage_url, memory, compute)).micro_batch_size
    estimated = needs.largest_micro_batch(size, memory, device)
    size = min(size, 4 * estimated)  # so that a trial's samples fit the host
    while size > 1:
        alone = replace(loader, layout=Layout(size, 1), ranks=replace(ranks, rank=0, size=1))
        bf16 = compute.precision == "bf16"
        measured = _trial_bytes(plan, model, criterion, alone, bf16) if criterion else None
        if measured is None:
            size = estimated
        if measured is None or needs.state + measured <= USABLE[device] * memory:
            break
        size //= 2
    layout = Layout.of(batch_size, ranks.size, min(ranks.exchange(size)))
    if layout.accumulation > 1:
        log.info(f"{plan.name} takes {layout.micro_batch_size} sample(s) at a time, to fit in memory")
    return replace(loader, layout=layout)


@contextmanager
def noting_lack_of_memory(loader: Loader, compute: Compute, stage_url: str) -> Iterator[None]:
    """The next start then takes half as many samples. The error goes on, so that Ray restarts the workers."""
    memory, size = _memory(loader.ranks), loader.layout.micro_batch_size
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        if size == 1:
            raise UserError(
                "A worker ran out of memory with one sample at a time. Use shorter windows, fewer units, a "
                "smaller preset, compute.precision: bf16 or compute.zero_stage: 3."
            ) from error
        if compute.micro_batch_size != "auto":
            raise UserError(
                f"compute.micro_batch_size: a worker ran out of memory with {size} samples. "
                "Lower it, or use auto."
            ) from error
        failure = _Failure(micro_batch_size=size, memory=memory, precision=compute.precision)
        storage.write_json(storage.join(stage_url, _FILE), failure.model_dump())
        log.error(
            f"A worker ran out of memory with {size} samples at a time. The next start takes {size // 2}."
        )
        raise

"""The micro-batch size: measured by a trial step, and halved after a failure."""

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn

from brainscale import storage
from brainscale.config.compute import Compute
from brainscale.errors import UserError
from brainscale.jobs.stages import StagePlan
from brainscale.training.buffers import restoring_buffers
from brainscale.training.criteria import Criterion
from brainscale.training.footprint import Trial, footprint, peak_bytes, worker_memory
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


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _trial_bytes(
    plan: StagePlan, model: nn.Module, criterion: Criterion, loader: Loader, bf16: bool, size: int
) -> float:
    """Measures a step on `size` copies of the longest sample of each kind. Infinite where that does not fit.

    The model is left as it was.
    """
    device = loader.ranks.device
    trial = Trial(device, bf16)
    alone = replace(loader, layout=Layout(size, 1), ranks=replace(loader.ranks, rank=0, size=1))
    longest = [indices[plan.data.samples.length.iloc[indices].argmax()] for indices in plan.train_by_kind]

    def step() -> None:
        for _, micro_batches in alone(GlobalBatch(np.full(size, index), 0) for index in longest):
            criterion.step(trial, micro_batches)

    try:
        with restoring_buffers(model), standing_in(model, device):
            return peak_bytes(step, model, device)
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        return np.inf
    finally:
        model.eval()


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
    model: nn.Module,
    criterion: Criterion,
    compute: Compute,
    stage_url: str,
) -> Loader:
    """The loader with the largest micro-batches that fit every rank."""
    ranks, batch_size = loader.ranks, plan.config.samples_per_step
    if compute.micro_batch_size != "auto":
        return replace(loader, layout=Layout.of(batch_size, ranks.size, compute.micro_batch_size))
    memory = _memory(ranks)
    needs = footprint(model, plan, compute, ranks.size)
    wanted = Layout.of(batch_size, ranks.size, _after_failure(stage_url, memory, compute)).micro_batch_size
    peak = partial(_trial_bytes, plan, model, criterion, loader, compute.precision == "bf16")
    size = needs.largest_micro_batch(wanted, memory, ranks.device.type, peak)
    layout = Layout.of(batch_size, ranks.size, min(ranks.exchange(size)))
    if layout.accumulation > 1:
        log.info(f"{plan.name} takes {layout.micro_batch_size} sample(s) at a time, to fit in memory")
    return replace(loader, layout=layout)


@contextmanager
def noting_lack_of_memory(loader: Loader, compute: Compute, stage_url: str) -> Iterator[None]:
    """The next start then takes half as many samples. The error goes on, and ends the workers."""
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

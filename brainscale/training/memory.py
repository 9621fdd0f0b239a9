"""A worker's memory, and the micro-batch that fits it."""

import logging
import math
import re
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from brainscale.config.compute import Compute
from brainscale.errors import UserError
from brainscale.runtime import storage
from brainscale.training.buffers import restoring_buffers
from brainscale.training.loader import GlobalBatch, Layout, Loader
from brainscale.training.loop import Criterion
from brainscale.training.paging import LEAST_PAGED_BYTES, standing_in
from brainscale.training.ranks import Ranks
from brainscale.training.stages import StagePlan

log = logging.getLogger(__name__)


# What a stage needs of a worker's memory: its state is counted, and the tensors of a step are measured.

# Python, torch, DeepSpeed and the other libraries.
_PROCESS_BYTES = 700 * 2**20
# The rest of the memory is left for the allocator's waste and, on a CPU, for other programs.
_USABLE = {"cpu": 0.6, "cuda": 0.75}


@dataclass(frozen=True)
class Footprint:
    """What one stage takes on one worker whatever its micro-batches, in bytes."""

    parameters: int
    state: int  # weights, gradients and AdamW's moments, with the copy that a checkpoint makes
    checkpoint: int  # of all workers
    host: int  # the process, and the samples that it reads ahead and caches

    def largest_micro_batch(self, wanted: int, memory: int, device: str, peak: Callable[[int], float]) -> int:
        """Finds how many samples, up to `wanted`, fit in `memory`. `peak` measures a step on so many.

        Twice the samples take at most twice the memory, so no size is tried that is not known to fit.
        """
        room = _USABLE[device] * memory - self.state - (self.host if device == "cpu" else 0)
        size = 1
        while size < wanted and (fitting := int(size * room / max(1, peak(size)))) > size:
            size = min(fitting, wanted)
        return size


def footprint(model: nn.Module, plan: StagePlan, compute: Compute, workers: int) -> Footprint:
    """Counts the memory that each of so many `workers` needs to train `model` in the stage of `plan`."""
    parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
    frozen = [each.nbytes for each in model.parameters() if not each.requires_grad]
    if compute.splits_weights(workers):
        frozen = [max(frozen, default=0), *(size for size in frozen if size < LEAST_PAGED_BYTES)]
    fixed = sum(frozen) + sum(each.nbytes for each in model.buffers())
    saved = 16 if plan.keeps_best else 12
    # ZeRO partitions the optimizer's float32 copy and moments, then the gradients, then the weights.
    # Stage 3 updates the weights without a copy, and its buckets take about 2 bytes a parameter.
    whole, partitioned = [(16, 0), (8, 12), (4, 16), (0, 18)][compute.zero_stage]
    state = parameters * (whole + (partitioned + saved) / workers) + fixed
    edge = 4 * plan.architecture.reads_graphs
    stored = max(
        spec.shape.windows * len(spec.units) * (2 * spec.shape.longest + edge * spec.shape.neighbours)
        for spec in plan.specs
    )
    samples, per_worker = len(plan.data), math.ceil(plan.config.samples_per_step / workers)
    read = stored * min(samples, (compute.read_ahead + 3) * per_worker)
    # The cache holds the samples that are read ahead too. Two steps' worth are stacked, as float32.
    cached = min(compute.cache_mb * 2**20, stored * samples)
    host = _PROCESS_BYTES + max(read, cached) + 4 * stored * per_worker
    return Footprint(parameters, int(state), saved * parameters, host)


class _Allocations(TorchDispatchMode):
    """Follows the bytes of the tensors that are made within it. torch keeps no such count for a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._total = 0
        self._live: set[int] = set()

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            for each in tree_leaves(result):
                if isinstance(each, Tensor) and each.layout == torch.strided:
                    self._add(each.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._live:
            self._live.add(id(storage))
            self._total += storage.nbytes()
            self.peak = max(self.peak, self._total)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key: int, size: int) -> None:
        self._live.remove(key)
        self._total -= size


def peak_bytes(step: Callable[[], object], model: nn.Module, device: torch.device) -> int:
    """Measures what `step` adds to a device's memory at its peak, in training or in validation.

    Validation can take more, where training reads only a stretch of each window. The gradients of `model`
    are dropped as they arrive, since they belong to `Footprint.state`.
    """

    def work() -> None:
        model.train()
        step()
        model.eval()
        with torch.no_grad():
            step()

    def drop_gradient(parameter: Tensor) -> None:
        parameter.grad = None

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.is_leaf:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(drop_gradient))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            work()
            return torch.cuda.max_memory_allocated(device) - before
        with _Allocations() as allocations:
            work()
        return allocations.peak


@dataclass(frozen=True)
class Trial:
    """A `Learner` that runs a step's passes on this rank alone, with no optimizer. It is its own `ranks`."""

    device: torch.device
    bf16: bool
    rank: int = 0
    size: int = 1

    @property
    def ranks(self) -> "Trial":
        return self

    def sum(self, values: Tensor) -> Tensor:
        return values.detach()

    def concatenate(self, values: Tensor) -> Tensor:
        return values.detach()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return function(*arguments)

    def backward(self, loss: Tensor) -> None:
        if torch.is_grad_enabled():
            loss.backward()


def _cgroup_limits() -> list[int]:
    """Slurm and Kubernetes limit a job through its control group, or through one above it."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for folder in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}{folder}/{name}").read_text()))
    return limits


def worker_memory(device: torch.device, on_this_machine: int) -> int:
    """The total and not what is free, so that a resumed run chooses the same micro-batches."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *_cgroup_limits()]) // on_this_machine


# The micro-batch size: measured by a trial step, and halved after a failure.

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
    """Measures a step on `size` samples of each kind, with its longest. Infinite where that does not fit.

    The model is left as it was.
    """
    device = loader.ranks.device
    trial = Trial(device, bf16)
    alone = replace(loader, layout=Layout(size, 1), ranks=replace(loader.ranks, rank=0, size=1))

    def chosen(indices: np.ndarray) -> GlobalBatch:
        # They lie far apart, where a head with context reads the most windows.
        places = np.linspace(0, len(indices) - 1, size).astype(int)
        places[0] = plan.data.samples.length.iloc[indices].argmax()
        return GlobalBatch(indices[places], 0)

    def step() -> None:
        for _, micro_batches in alone(map(chosen, plan.train_by_kind)):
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
    """Finds the memory of the smallest worker."""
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

"""What a stage will need of a worker's memory, and so how many samples it can take at once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from brainscale.config.compute import Compute
from brainscale.models.architecture import InputSpec
from brainscale.models.building import Model
from brainscale.models.memory import EDGE_BYTES, SIGNAL_BYTES, SampleMemory
from brainscale.training.paging import LEAST_PAGED_BYTES

# Python, torch, DeepSpeed and the other libraries.
_PROCESS_BYTES = 600 * 2**20
# For each edge of a graph that is not read: of this step's samples and of the next.
_HELD_EDGE_BYTES = 8
# The rest of the memory is left for the estimate's error and, on a CPU, for other programs.
USABLE = {"cpu": 0.6, "cuda": 0.75}


@dataclass(frozen=True)
class Footprint:
    """Of one stage on one worker, in bytes."""

    parameters: int
    state: int  # weights, gradients and AdamW's moments, with the copy that a checkpoint makes
    checkpoint: int  # of all workers
    host: int  # the process, and the samples that it reads ahead and caches
    samples: Sequence[SampleMemory]  # of each kind of input

    def on_device(self, samples: int) -> int:
        return self.state + max(each.of(samples) for each in self.samples)

    def largest_micro_batch(self, wanted: int, memory: int, device: str) -> int:
        room = USABLE[device] * memory - (self.host if device == "cpu" else 0)
        return next((size for size in range(wanted, 0, -1) if self.on_device(size) <= room), 1)


def _input_bytes(spec: InputSpec, per_value: int, per_edge: int) -> int:
    shape = spec.shape
    return shape.windows * len(spec.units) * (per_value * shape.longest + per_edge * shape.neighbours)


def footprint(
    model: Model,
    specs: Sequence[InputSpec],
    samples: int,
    compute: Compute,
    batch_size: int,
    workers: int,
    device: str,
    keeps_best: bool,
) -> Footprint:
    parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
    frozen = [each.nbytes for each in model.parameters() if not each.requires_grad]
    if compute.splits_weights(workers):
        frozen = [max(frozen, default=0), *(size for size in frozen if size < LEAST_PAGED_BYTES)]
    fixed = sum(frozen) + sum(each.nbytes for each in model.buffers())
    saved = 16 if keeps_best else 12
    # ZeRO partitions the optimizer's float32 copy and moments, then the gradients, then the weights.
    # Stage 3 updates the weights without a copy, and its buckets take about 2 bytes a parameter.
    whole, partitioned = [(16, 0), (8, 12), (4, 16), (0, 18)][compute.zero_stage]
    state = parameters * (whole + (partitioned + saved) / workers) + fixed
    stored = max(_input_bytes(spec, 2, 4) for spec in specs)
    per_worker = math.ceil(batch_size / workers)
    read = stored * min(samples, (compute.read_ahead + 3) * per_worker)
    # The cache holds the samples that are read ahead too. Two steps' worth are stacked, as float32.
    cached = min(compute.cache_mb * 2**20, stored * samples)
    host = _PROCESS_BYTES + max(read, cached) + 4 * stored * per_worker
    edge = EDGE_BYTES if model.config.reads_graphs else _HELD_EDGE_BYTES
    memory = [SampleMemory(0).plus(_input_bytes(spec, SIGNAL_BYTES, edge)) for spec in specs]
    return Footprint(parameters, int(state), saved * parameters, host, memory)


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

"""What a stage will need of a worker's memory, and so how many samples it can take at once.

The coefficients are fitted to CPU workers' peak resident memory, and `benchmarks/sizing.py` checks them.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn

from brainscale.config.compute import Compute
from brainscale.features.bands import BAND_EDGES
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture
from brainscale.models.btmamba import KEPT_VALUES
from brainscale.shards.cohorts import Cohorts

# Python, torch, DeepSpeed and the other libraries.
_PROCESS_BYTES = 850 * 2**20
# Bytes at a step's peak, for each value of the signal, each edge, and each value of a layer's tokens.
_SIGNAL, _EDGE, _TOKEN, _TANGENT = 32, 60, 16, 24
# For each unit and channel outside the layers, and for each cell and channel of an FST-Mamba block.
_UNIT, _CELL = 100, 45
# The GPU back ends keep a block's inner activations, which the CPU's computes again. Counted, not measured.
_GPU_TOKEN = 80
# The rest of the memory is left for the estimate's error and, on a CPU, for other programs.
_USABLE = {"cpu": 0.6, "cuda": 0.75}


@dataclass(frozen=True)
class Footprint:
    """Of one stage on one worker, in bytes."""

    parameters: int
    state: int  # weights, gradients and AdamW's moments, with the copy that a checkpoint makes
    checkpoint: int  # of all workers
    host: int  # the process, and the samples that it reads ahead and caches
    per_sample: int
    per_sample_kept: int  # which stops growing at `most_kept`, where blocks of units are computed again
    most_kept: int

    def on_device(self, samples: int) -> int:
        return self.state + samples * self.per_sample + min(samples * self.per_sample_kept, self.most_kept)

    def largest_micro_batch(self, wanted: int, memory: int, device: str) -> int:
        room = _USABLE[device] * memory - (self.host if device == "cpu" else 0)
        return next((size for size in range(wanted, 0, -1) if self.on_device(size) <= room), 1)


def _sample_bytes(
    architecture: Architecture, anatomy: Anatomy, neighbours: int, token: int
) -> tuple[int, int]:
    """What a sample always takes, and what the encoder of its series keeps."""
    config, shape = architecture.config, architecture.shape
    rows, trains = shape.windows * anatomy.units, architecture.has_encoder and architecture.mode == "full"
    always = rows * (_SIGNAL * shape.longest + _EDGE * neighbours)
    always += rows * config.width * (_UNIT + token * config.layers * trains) * architecture.has_encoder
    bands = len(BAND_EDGES) - 1 if shape.rate else 1
    always += _TANGENT * shape.windows * bands * anatomy.regions.count**2 * config.whitening
    if fst := architecture.fst:
        cells, frames = anatomy.components.count**2, shape.windows * shape.longest
        stages = enumerate(zip(fst.depths, fst.widths, strict=True))
        blocks = sum(depth * width * (cells / 4**stage + frames) for stage, (depth, width) in stages)
        always += int(_CELL * token / _TOKEN * fst.expand * blocks) + 12 * cells * frames
    tokens = rows * math.ceil(shape.longest / (config.patch or 1)) * config.width * config.layers
    return always, token * tokens * (trains and config.views != "network")


def footprint(
    model: nn.Module,
    architecture: Architecture,
    data: Cohorts,
    compute: Compute,
    batch_size: int,
    workers: int,
    device: str,
    keeps_best: bool,
) -> Footprint:
    anatomy = model.get_submodule("frontend.anatomy")
    assert isinstance(anatomy, Anatomy)
    parameters, neighbours = (
        sum(each.numel() for each in model.parameters()),
        data.spec["graph"]["neighbours"],
    )
    saved = 16 if keeps_best else 12
    # ZeRO partitions the optimizer's float32 copy and moments, then the gradients, then the weights.
    whole, partitioned = [(16, 0), (8, 12), (4, 16), (0, 24)][compute.zero_stage]
    state = parameters * (whole + (partitioned + saved) / workers) + sum(
        each.nbytes for each in model.buffers()
    )
    token = _TOKEN if device == "cpu" else _GPU_TOKEN
    values = architecture.shape.windows * anatomy.units * (architecture.shape.longest + 2 * neighbours)
    per_worker = math.ceil(batch_size / workers)
    read = 2 * values * min(len(data), (compute.read_ahead + 3) * per_worker)
    # The cache holds the samples that are read ahead too. Two steps' worth are stacked, as float32.
    host = (
        _PROCESS_BYTES
        + max(read, min(compute.cache_mb * 2**20, 2 * values * len(data)))
        + 8 * values * per_worker
    )
    per_sample = _sample_bytes(architecture, anatomy, neighbours, token)
    return Footprint(
        parameters, int(state), saved * parameters, host, *per_sample, token * KEPT_VALUES[device]
    )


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

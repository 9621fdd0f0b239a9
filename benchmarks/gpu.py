"""Times the Triton scan and a pretraining step beside mamba-ssm on one GPU, and checks resuming.

Usage: python benchmarks/gpu.py

It needs neither Ray nor Zarr. Without mamba-ssm, it gives our times alone.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

from brainscale import Batch
from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.config.model import PaperConfig
from brainscale.data.units import UnitSet
from brainscale.kernels import triton
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.building import build_model
from brainscale.models.encoder import sized
from brainscale.models.objective import MicroBatch
from brainscale.runtime import storage
from brainscale.training.loader import Layout
from brainscale.training.ranks import join_ranks, stay_on_loopback

try:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
except ImportError:
    selective_scan_fn = None

SCANS = [(200_000, 16, 3), (200_000, 64, 3), (2, 235_000, 2)]  # sequences, steps and the target
CHANNELS, STATES, SAMPLES, VOXELS, TIME, NEIGHBOURS, ROUNDS = 128, 16, 2, 235_000, 64, 30, 5


def seconds(work, device):
    """The median, after a round that compiles."""
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def scan_seconds(sequences, steps, device, ours):
    """Each side gets its own layout, and mamba-ssm a step size in bf16 as in its own block."""

    def normal(features, dtype=torch.bfloat16):
        shape = (sequences, steps, features) if ours else (sequences, features, steps)
        return torch.randn(shape, dtype=dtype, device=device)

    dt = normal(CHANNELS, torch.float32 if ours else torch.bfloat16).sub_(4)
    A, D = (
        -torch.arange(1.0, STATES + 1, device=device).repeat(CHANNELS, 1),
        torch.ones(CHANNELS, device=device),
    )
    inputs, upstream = (
        [normal(CHANNELS), dt, A, normal(STATES), normal(STATES), D, normal(CHANNELS)],
        normal(CHANNELS),
    )
    inputs = [each.requires_grad_() for each in inputs]

    def work():
        out = triton.selective_scan(*inputs) if ours else selective_scan_fn(*inputs, delta_softplus=True)
        torch.autograd.grad(out, inputs, upstream)

    return seconds(work, device)


def one_rank(device):
    stay_on_loopback()
    return join_ranks(device.index, torch.get_num_threads(), store=dist.HashStore(), rank=0, world_size=1)


class Pretraining:
    """The `small` preset on one random batch, in bf16."""

    def __init__(self, voxels, ranks, seed=0, **compute):
        from brainscale.training.engine import Engine  # after join_ranks, which tells DeepSpeed its device

        rng, shape = np.random.default_rng(0), Shape(1, TIME, TIME)
        config = sized(PaperConfig(width=32, bottleneck=16), shape)
        table = pd.DataFrame(rng.uniform(-70, 70, (voxels, 3)), columns=["x", "y", "z"])
        units = UnitSet(table.assign(name=table.index.astype(str), system=(table.index % 7).astype(str)))
        self.model = build_model(
            Architecture("pretrained", shape, config, objective="contrastive"), [units], seed
        )
        self.engine = Engine(
            self.model, Stage(batch_size=16), Compute(precision="bf16", **compute), Layout(SAMPLES, 1), ranks
        )
        self.weights = torch.full((SAMPLES,), 1 / SAMPLES, device=ranks.device)
        self.batch = Batch(
            torch.from_numpy(rng.standard_normal((SAMPLES, 1, voxels, TIME), np.float32)),
            torch.from_numpy(rng.integers(voxels, size=(SAMPLES, 1, voxels, NEIGHBOURS), dtype=np.int32)),
            torch.ones(SAMPLES, voxels, dtype=torch.bool),
            torch.full((SAMPLES,), TIME),
        ).to(ranks.device)

    def step(self, number=1):
        batch = replace(self.batch, seeds=tuple(range(number * SAMPLES, (number + 1) * SAMPLES)))
        loss = self.model.step(self.engine, [MicroBatch(batch, self.weights)])["loss"]
        return float(loss), self.engine.gradient_norm()

    def close(self):
        self.engine.close()


def step_seconds(voxels, ranks, backend):
    with patch.dict(os.environ, BRAINSCALE_SCAN=backend), closing(Pretraining(voxels, ranks)) as run:
        return seconds(run.step, ranks.device)


def resumes_bitwise(voxels, ranks, **compute):
    """Takes two more steps after a checkpoint, and again in a new engine that starts from other weights."""
    from brainscale.training import checkpoints
    from brainscale.training.engine import MOMENTS

    kinds = ["value", *MOMENTS]

    def finish(run):
        figures = [run.step(number) for number in (2, 3)]
        assert np.isfinite(figures).all(), figures
        return figures, checkpoints.pack_rank_file(run.engine.partitions(), kinds)[0]

    with closing(Pretraining(voxels, ranks, **compute)) as run:
        run.step(1)
        data, blocks = checkpoints.pack_rank_file(run.engine.partitions(), kinds)
        uninterrupted = finish(run)
    with tempfile.TemporaryDirectory() as folder, closing(Pretraining(voxels, ranks, 1, **compute)) as run:
        storage.write(url := f"{folder}/rank.safetensors", data)
        checkpoints.read_into(
            run.engine.partitions(), {url: checkpoints.describe_rank_file(data, blocks, kinds)}, kinds
        )
        run.engine.adopt_partitions(1)
        return finish(run) == uninterrupted


def compare(what, target, ours, theirs):
    peer = f"{1000 * theirs:.1f} ms | {theirs / ours:.2f}" if theirs else "not installed | "
    print(f"| {what} | {1000 * ours:.1f} ms | {peer} | {target} |", flush=True)


def report(device, scans=SCANS, voxels=VOXELS, backends=("triton", "mamba-ssm")):
    print("| forward and backward, bf16 | ours | mamba-ssm | times faster | target |\n" + "|---" * 5 + "|")
    for sequences, steps, target in scans:
        ours = scan_seconds(sequences, steps, device, True)
        theirs = selective_scan_fn and scan_seconds(sequences, steps, device, False)
        compare(f"Scan, {sequences:,} sequences of {steps:,} steps", target, ours, theirs)
    ranks = one_rank(device)
    ours = step_seconds(voxels, ranks, backends[0])
    compare(
        f"Pretraining step, {voxels:,} voxels",
        1.5,
        ours,
        selective_scan_fn and step_seconds(voxels, ranks, backends[1]),
    )
    print("\n| stop and resume, bf16 | bitwise |\n|---|---|")
    for stage, offload in [(2, False), (3, False), (3, True)]:
        same = resumes_bitwise(voxels, ranks, zero_stage=stage, offload=offload)
        print(f"| ZeRO-{stage}{', offloaded' * offload} | {'yes' if same else 'no'} |", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("torch sees no GPU. Check the driver with `brainscale doctor`.", file=sys.stderr)
        sys.exit(2)
    print(torch.cuda.get_device_name(0), end="\n\n")
    report(torch.device("cuda", 0))

"""Checks one GPU's scan, batches and resuming, and times the scan and a step beside mamba-ssm.

Usage: python -m benchmarks.gpu

It makes its own data, and needs no network, Ray or Zarr. Without mamba-ssm, it gives our times alone. It
fails if a check does, or after 8 minutes.
"""

import faulthandler
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import workloads
from brainscale import Batch
from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.data.store import Sample, no_graphs
from brainscale.kernels import check, triton
from brainscale.models.inputs import average_over
from brainscale.models.objective import MicroBatch
from brainscale.runtime import storage
from brainscale.training.loader import GlobalBatch, Layout, Loader
from brainscale.training.ranks import join_ranks, stay_on_loopback

try:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
except ImportError:
    selective_scan_fn = None

SCANS = [(200_000, 16, 3), (200_000, 64, 3), (2, 235_000, 2)]  # sequences, steps and the target
# Sequences, steps, width and channels: many short sequences, and long ones of many chunks.
CHECKED = [(3000, 3, 16, 32), (300, 64, 24, 48), (2, 4500, 32, 64)]
CHANNELS, STATES, SAMPLES, VOXELS, TIME, ROUNDS = 128, 16, 2, 235_000, 64, 5
# Resuming is checked on fewer voxels, which are still enough to take a whole brain's path.
RESUMED_VOXELS, TOLERANCE, MOST_SECONDS = 30_000, 1e-3, 480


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


def noise(voxels, seed=0):
    signal = np.random.default_rng(seed).standard_normal((1, voxels, TIME), np.float32).astype(np.float16)
    return Sample(str(seed), signal, no_graphs(signal), np.ones(voxels, bool), repetition_time=2.0)


def batches_arrive_whole(voxels, ranks):
    """The loader copies each batch while the device is still busy with the one before."""
    samples, steps = [noise(voxels, seed) for seed in range(4)], np.arange(12) % 4
    data = SimpleNamespace(repetition_times=lambda _: 2.0, kind_of=lambda _: SimpleNamespace(units=None))
    stream = SimpleNamespace(read=lambda groups: ([samples[index]] for (index,) in groups))
    expected, same = Batch.of(samples).to(ranks.device).signal, []
    loaded = Loader(data, stream, Layout(1, 1), ranks, 0)(GlobalBatch(each[None], 0) for each in steps)
    for batch, (micro,) in loaded:
        expected.flatten().sort()  # keeps the device behind the host
        same.append((micro.batch.signal[0] == expected[batch.indices[0]]).all())
    return len(same) == len(steps) and bool(torch.stack(same).all())


class Pretraining:
    """The default model on one random batch, in bf16. With `other`, it starts from other weights."""

    def __init__(self, voxels, ranks, other=False, **compute):
        from brainscale.training.engine import Engine  # after join_ranks, which tells DeepSpeed its device

        self.model = workloads.default_model(voxels, TIME).to(ranks.device).eval()
        samples, (spec,) = [noise(voxels, seed) for seed in range(SAMPLES)], self.model.encoder.specs
        average = average_over(Batch.of([each], (0,), device=ranks.device) for each in samples)
        self.model.encoder.fit(spec, average)
        self.model.prepare(spec, average)
        for parameter in self.model.parameters() if other else ():
            parameter.data.add_(0.01)
        self.engine = Engine(
            self.model.train(),
            Stage(batch_size=16),
            Compute(precision="bf16", **compute),
            Layout(SAMPLES, 1),
            ranks,
        )
        self.weights = torch.full((SAMPLES,), 1 / SAMPLES, device=ranks.device)
        self.batch = Batch.of(samples, device=ranks.device)

    def step(self, number=1):
        seeds = tuple(range(number * SAMPLES, (number + 1) * SAMPLES))
        batch = replace(self.batch, seeds=seeds, step_seed=number)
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
    with tempfile.TemporaryDirectory() as folder, closing(Pretraining(voxels, ranks, True, **compute)) as run:
        storage.write(url := f"{folder}/rank.safetensors", data)
        checkpoints.read_into(
            run.engine.partitions(), {url: checkpoints.describe_rank_file(data, blocks, kinds)}, kinds
        )
        run.engine.adopt_partitions(1)
        return finish(run) == uninterrupted


def compare(what, target, ours, theirs):
    peer = f"{1000 * theirs:.1f} ms | {theirs / ours:.2f}" if theirs else "not installed | "
    print(f"| {what} | {1000 * ours:.1f} ms | {peer} | {target} |", flush=True)


def checks(ranks, checked, voxels):
    """Yields what was checked, and whether it holds."""
    for sizes in checked:
        error = np.max([*check.errors(triton.block, *check.example(*sizes), ranks.device).values()])
        yield (
            f"Triton agrees with the reference on {sizes[0]:,} × {sizes[1]:,} steps, to {error:.0e}",
            error < TOLERANCE,
        )
    yield "Batches arrive unchanged", batches_arrive_whole(voxels, ranks)
    for stage, offload in [(2, False), (3, False), (3, True)]:
        same = resumes_bitwise(voxels, ranks, zero_stage=stage, offload=offload)
        yield f"Resuming in bf16 is bitwise under ZeRO-{stage}{', offloaded' * offload}", same


def report(device, checked=CHECKED, scans=SCANS, voxels=VOXELS, backends=("triton", "mamba-ssm")):
    """Returns whether all checks hold."""
    ranks, sound = one_rank(device), True
    print("| check | holds |\n|---|---|")
    with patch.dict(os.environ, BRAINSCALE_SCAN=backends[0]):
        for what, holds in checks(ranks, checked, min(voxels, RESUMED_VOXELS)):
            print(f"| {what} | {'yes' if holds else 'no'} |", flush=True)
            sound &= bool(holds)
    print("\n| forward and backward, bf16 | ours | mamba-ssm | times as fast | target |\n" + "|---" * 5 + "|")
    ours = step_seconds(voxels, ranks, backends[0])
    theirs = selective_scan_fn and step_seconds(voxels, ranks, backends[1])
    compare(f"Pretraining step of the default model, {SAMPLES} × {voxels:,} × {TIME}", "", ours, theirs)
    # The engine has made torch deterministic, which mamba-ssm's users would not.
    torch.use_deterministic_algorithms(False)
    for sequences, steps, target in scans:
        ours = scan_seconds(sequences, steps, device, True)
        theirs = selective_scan_fn and scan_seconds(sequences, steps, device, False)
        compare(f"Scan, {sequences:,} sequences of {steps:,} steps", target, ours, theirs)
    return sound


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("torch sees no GPU. Check the driver with `brainscale doctor`.", file=sys.stderr)
        sys.exit(2)
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    print(torch.cuda.get_device_name(0), end="\n\n")
    sys.exit(not report(torch.device("cuda", 0)))

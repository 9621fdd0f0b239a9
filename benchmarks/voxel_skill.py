"""Whether pretraining on a part of the voxels in each step learns as much as on all, in less CPU time.

Usage: python -m benchmarks.voxel_skill [STEPS ON ALL VOXELS] [STEPS ON A PART] [FRAMES]

Both are scored on all voxels of held-out simulated runs, in the 3 mm MNI mask.
"""

import sys
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.brains import Brain
from brainscale.config.job import Pretrain
from brainscale.models import masked
from brainscale.models.inputs import Batch
from brainscale.training.optimizer import learning_rate, parameter_groups

TRAIN, TEST, BATCH = 256, 16, 8


def batch_of(signals, seeds):
    samples, voxels, frames = signals.shape
    present, lengths = torch.ones(samples, voxels, dtype=torch.bool), torch.full((samples,), frames)
    return Batch(signals[:, None], torch.empty(0), present, lengths, tuple(seeds), np.full(samples, 2.0))


def trained(units, signals, steps):
    """Gives the CPU seconds, and the skill on the last samples."""
    model, stage = workloads.default_model(units, signals.shape[2]), Pretrain(lr=0.004, batch_size=BATCH)
    optimizer = torch.optim.AdamW(parameter_groups(model, stage), fused=True)
    rng, began = np.random.default_rng(0), time.process_time()
    for step in range(1, steps + 1):
        batch = batch_of(
            signals[rng.choice(len(signals) - TEST, BATCH, False)], rng.integers(2**31, size=BATCH)
        )
        model.losses(replace(batch, step_seed=step))["loss"].mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), stage.clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(stage, step, steps) * group["lr_factor"]
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.process_time() - began
    with torch.no_grad():
        terms = model.eval().losses(batch_of(signals[-TEST:], range(TEST)))
    return seconds, float(1 - terms["error"].sum() / terms["total"].sum())


def simulated(frames):
    brain = Brain(3)
    runs = (brain.run(seed, 8 * frames).reshape(8, frames, -1) for seed in range((TRAIN + TEST) // 8))
    return brain.units(), torch.cat([torch.from_numpy(each).mT for each in runs]).contiguous()


def main(on_all=200, on_parts=2000, frames=6):
    torch.set_num_threads(1)
    units, signals = simulated(frames)

    def row(name, steps):
        seconds, skill = trained(units, signals, steps)
        print(f"| {name} | {steps} | {seconds:.0f} | {skill:.3f} |", flush=True)

    print("| voxels in a step | steps | CPU seconds | held-out skill |\n" + "|---" * 4 + "|")
    row("A part", on_all)
    row("A part", on_parts)
    with patch.object(masked, "MOST_UNITS", len(units)):
        row(f"All {len(units):,}", on_all)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Counts what the host does for a GPU in a whole-brain step. It runs on fake tensors, and needs no GPU.

Usage: python -m benchmarks.launches
"""

from tests.fake_cuda.device import CUDA, OneRank, fake_gpu  # isort: skip

import torch

from benchmarks import workloads
from brainscale.models.inputs import sent
from brainscale.models.objective import MicroBatch

SAMPLES, VOXELS, TIME = 2, 235_000, 64
STEPS = {
    "Pretraining, the default": lambda: workloads.default_model(VOXELS, TIME),
    "Pretraining, the paper's": lambda: workloads.brainmamba(VOXELS, TIME),
    "A head on the default": lambda: workloads.head(workloads.default_model(VOXELS, TIME)),
    "A head on the paper's": lambda: workloads.head(workloads.brainmamba(VOXELS, TIME)),
}


def count(model, batch, precision):
    """Of the second step's forward and backward pass, since the first fills caches."""
    learner = OneRank(precision)
    with fake_gpu() as gpu:
        model = gpu.moved(model).train()
        micro = MicroBatch(batch.to(CUDA), sent(torch.full((SAMPLES,), 1 / SAMPLES), CUDA))
        for _ in range(2):
            model.zero_grad()
            gpu.reset()
            if hasattr(model, "step"):
                model.step(learner, [micro])
            else:
                learner.backward(learner.run(model, micro.batch).sum())
    return gpu


def main():
    print("| step | precision | operator calls | launches | sent to the GPU | tensors at the peak |")
    print("|---" * 6 + "|")
    batch = workloads.batch(SAMPLES, VOXELS, TIME)
    for name, build in STEPS.items():
        for precision in ("fp32", "bf16"):
            gpu = count(build(), batch, precision)
            figures = f"{gpu.calls:,} | {gpu.launches.total():,} | {gpu.sent / 1e3:,.0f} kB"
            print(f"| {name} | {precision} | {figures} | {gpu.peak / 2**30:.1f} GiB |", flush=True)


if __name__ == "__main__":
    main()

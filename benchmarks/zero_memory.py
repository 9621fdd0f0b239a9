"""Measures the memory of each worker for a model of 100 million parameters, on one CPU worker and on two.

Usage: python -m benchmarks.zero_memory [LAYERS]

"Held" is every tensor alive between steps: parameters, gradients, AdamW's state and DeepSpeed's buckets.
The peaks are of resident memory: once the model is built, after the steps, after the export, and after the
copy that a checkpoint makes. The 15 layers have 100 million parameters.
"""

import gc
import resource
import sys
import tempfile
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from brainscale import Batch, Mamba
from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.training import rank_files
from brainscale.training.host_memory import paged_weights
from brainscale.training.loader import Layout
from brainscale.training.partitions import MOMENTS
from brainscale.training.ranks import join_ranks, stay_on_loopback
from brainscale.training.weights_file import write_weights

WIDTH, STEPS = 1024, 2
LAYERS = int(sys.argv[1]) if sys.argv[1:] else 15


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Mamba(WIDTH) for _ in range(LAYERS)))

    def forward(self, batch):
        tokens = batch.signal
        for layer in self.layers:
            tokens = tokens + layer(tokens)
        return tokens


def held_bytes():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        tensors += [each.grad for each in tensors if each.grad is not None]
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()
    )


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def worker(rank, workers, folder, results):
    stay_on_loopback()
    ranks = join_ranks(
        None, 1, store=dist.FileStore(f"{folder}/store", workers), rank=rank, world_size=workers
    )
    from brainscale.training.engine import Engine  # after join_ranks, which tells DeepSpeed its device

    torch.manual_seed(0)
    libraries = peak_bytes()
    with paged_weights() if workers > 1 else nullcontext():
        model = Stack()
    built = peak_bytes()
    engine = Engine(model, Stage(batch_size=16), Compute(zero_stage=3), Layout(1, 1), ranks)
    for _ in range(STEPS):
        engine.backward(engine(Batch(torch.randn(1, 8, WIDTH), None, None, None)).square().mean())
    trained, weights = peak_bytes(), engine.weights()
    if rank:
        for _ in weights.values:
            pass
    else:
        write_weights(f"{folder}/model.safetensors", weights)
    parameters = sum(shape.numel() for shape in engine.shapes.values())
    held, exported = held_bytes(), peak_bytes()
    rank_files.pack(engine.partitions(), ["value", *MOMENTS])
    results.put((parameters, held, libraries, built, trained, exported, peak_bytes()))


def measure(workers):
    """The largest of each figure over the workers."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (workers, folder, results), workers)
    return [max(column) for column in zip(*(results.get() for _ in range(workers)), strict=True)]


def main():
    parameters, *alone = measure(1)
    _, *shared = measure(2)
    print("| | one worker | each of two | share |\n" + "|---" * 4 + "|")
    names = ["Held", "Libraries", "Peak, built", "Peak, trained", "Peak, exported", "Peak, checkpointed"]
    for name, one, two in zip(names, alone, shared, strict=True):
        print(f"| {name} | {one / 1e6:.0f} MB | {two / 1e6:.0f} MB | {two / one:.1%} |")
    print(f"\n{parameters:,} parameters")


if __name__ == "__main__":
    main()

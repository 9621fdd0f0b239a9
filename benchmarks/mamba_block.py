"""Times the Mamba block's forward and backward pass beside mambapy's.

Usage: python benchmarks/mamba_block.py
"""

import statistics
import time

import torch
from mambapy.mamba import MambaBlock, MambaConfig

from brainscale import Mamba

SHAPES = [(1024, 32, 32), (2, 11776, 32), (448, 56, 24)]
ROUNDS = 7


def seconds(block, x, threads):
    torch.set_num_threads(threads)
    block.zero_grad()
    x.grad = None
    gradient = torch.ones_like(x)
    start = time.perf_counter()
    block(x).backward(gradient)
    return time.perf_counter() - start


def main():
    print("| batch, length, d_model | mambapy, 1 thread | ours, 1 thread | ratio | ours, 2 threads |")
    print("|---|---|---|---|---|")
    for shape in SHAPES:
        ours, theirs = Mamba(shape[2]), MambaBlock(MambaConfig(d_model=shape[2], n_layers=1))
        theirs.load_state_dict(ours.state_dict())
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(ours(x), theirs(x), rtol=1e-4, atol=1e-5)
        # Interleaved, so that a busy moment costs both sides. The first round warms up.
        rounds = [
            (seconds(theirs, x, 1), seconds(ours, x, 1), seconds(ours, x, 2)) for _ in range(ROUNDS + 1)
        ]
        peer, one, two = (1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True))
        print(f"| {str(shape)[1:-1]} | {peer:.0f} ms | {one:.0f} ms | {peer / one:.1f} | {two:.0f} ms |")


if __name__ == "__main__":
    main()

"""Times the Mamba block's forward and backward pass beside mambapy's, and on two threads beside one.

Usage: python benchmarks/mamba_block.py
"""

import statistics
import time

import torch
from mambapy.mamba import MambaBlock, MambaConfig

from brainscale import Mamba

SHAPES = [(1024, 32, 32), (2, 11776, 32), (448, 56, 24)]
MORE_SHAPES = [(20000, 4, 32), (20000, 8, 16), (1, 235000, 32)]


def seconds(block, x, threads=1):
    torch.set_num_threads(threads)
    block.zero_grad()
    x, gradient = x.detach().requires_grad_(), torch.ones_like(x)
    start = time.perf_counter()
    block(x).backward(gradient)
    return time.perf_counter() - start


def medians(rounds, *runs):
    """Interleaved, so that a busy moment costs every side. One more round warms up."""
    times = [[seconds(*run) for run in runs] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*times[1:], strict=True)]


def saved_bytes(block, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        block(x.detach().requires_grad_())
    return sum(storage.nbytes() for storage in storages.values())


def sequential_seconds(block, x, enough):
    """Its backward pass is quadratic in the length, so it stops at a prefix that already takes `enough`."""
    length = 8
    while (taken := seconds(block, x[:, :length])) < enough and length < x.shape[1]:
        length += length // 2
    return taken, length >= x.shape[1]


def beside_mambapy(shape):
    ours, x = Mamba(shape[2]), torch.randn(shape)
    parallel, sequential = (MambaBlock(MambaConfig(shape[2], 1, pscan=mode)) for mode in (True, False))
    for block in (parallel, sequential):
        block.load_state_dict(ours.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(x), parallel(x), rtol=1e-4, atol=1e-5)
    peer, own = medians(3, (parallel, x), (ours, x))
    other, whole = sequential_seconds(sequential, x, 1.2 * peer)
    return (
        f"{1000 * peer:.0f} ms | {'' if whole else 'over '}{1000 * other:.0f} ms | {1000 * own:.0f} ms | "
        f"{min(peer, other) / own:.1f} | {saved_bytes(parallel, x) / saved_bytes(ours, x):.0f}"
    )


def on_two_threads(shape):
    block, x = Mamba(shape[2]), torch.randn(shape)
    one, two = medians(7, (block, x, 1), (block, x, 2))
    return f"{1000 * one:.0f} ms | {1000 * two:.0f} ms | {one / two:.2f}"


def main():
    print(
        "| batch, length, d_model | mambapy, parallel | sequential | ours | times faster | times less saved |"
    )
    print("|---" * 6 + "|")
    for shape in SHAPES:
        print(f"| {str(shape)[1:-1]} | {beside_mambapy(shape)} |", flush=True)
    print("\n| batch, length, d_model | 1 thread | 2 threads | times faster |\n" + "|---" * 4 + "|")
    for shape in SHAPES + MORE_SHAPES:
        print(f"| {str(shape)[1:-1]} | {on_two_threads(shape)} |", flush=True)


if __name__ == "__main__":
    main()

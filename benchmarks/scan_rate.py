"""Compares the forward scan's rate on full-size inputs with a bare loop of its arithmetic in the L1 cache.

Usage: python benchmarks/scan_rate.py

Both sides compute h = exp(Δ A) h + Δ x B and y = C h + D x on one thread. The bare loop has its sizes fixed
at compile time and no sequences, and is the faster of two orders of the same operations.
"""

import time

import numpy as np
from numba import njit

from brainscale.kernels.cpu import tiles
from brainscale.kernels.cpu.buffers import allocate
from brainscale.kernels.cpu.simd import LANES, LOG2E, exp2, item, load, store
from brainscale.kernels.cpu.threads import Plan

SHAPES = [(1024, 32, 64), (2, 11776, 64), (448, 56, 48), (2, 235000, 64)]
STATES, STEPS, REPEATS, ROUNDS = 16, 32, 8000, 9


def inputs(rows, channels, tile):
    state = (channels // LANES, STATES * LANES)
    shapes = [(rows, channels)] * 3 + [state, (rows, 2 * STATES), (1, channels), state, (tile, state[1])]
    x, delta, y, A, BC, D, h, decays = allocate(shapes)[1]
    for matrix, (low, high) in [(x, (-1, 1)), (delta, (0.001, 0.1)), (A, (-16, -1)), (BC, (-1, 1))]:
        matrix[:] = np.random.default_rng(0).uniform(low, high, matrix.shape)
    return x, delta, A, BC, D, h, y, decays


def bare_loop(decays_first):
    @njit(error_model="numpy")
    def loop(x, delta, A, BC, D, h, y, decays):
        for _ in range(REPEATS):
            for i in range(STEPS if decays_first else 0):
                rate = load(delta, (i, 0)) * LOG2E
                for n in range(0, STATES * LANES, LANES):
                    store(decays, (i, n), exp2(rate * load(A, (0, n))))
            for i in range(STEPS):
                x_i, delta_i = load(x, (i, 0)), load(delta, (i, 0))
                rate, drive, y_i = delta_i * LOG2E, delta_i * x_i, load(D, (0, 0)) * x_i
                for n in range(STATES):
                    at = (0, n * LANES)
                    decay = load(decays, (i, n * LANES)) if decays_first else exp2(rate * load(A, at))
                    h_n = decay * load(h, at) + drive * item(BC, (i, n))
                    store(h, at, h_n)
                    y_i = y_i + h_n * item(BC, (i, STATES + n))
                store(y, (i, 0), y_i)

    return loop


@njit
def whole_scan(bounds, length, x, delta, A, BC, D, h, y, decays):
    for tile in range(len(bounds) - 1):
        i, stop = bounds[tile], bounds[tile + 1]
        tiles.scan(x[i:stop], delta[i:], A, BC[i:], D, i % length, length, h, y[i:], decays)


def rate(updates, function, *arguments):
    start = time.thread_time()
    function(*arguments)
    return updates / (time.thread_time() - start) / 1e9


def main():
    loops, small = [bare_loop(False), bare_loop(True)], inputs(STEPS, LANES, STEPS)
    print("| batch, length, channels | scan, 10⁹ state updates a second | bare loop in L1 | share |")
    print("|---" * 4 + "|")
    for batch, length, channels in SHAPES:
        plan = Plan(batch, length, 1)
        large = plan.bounds(plan.tiles), length, *inputs(batch * length, channels, plan.rows)
        # A sequence's first step needs no decay, and is not counted.
        runs = [(batch * (length - 1) * channels * STATES, whole_scan, *large)]
        runs += [(REPEATS * STEPS * LANES * STATES, loop, *small) for loop in loops]
        ours, *bare = np.max([[rate(*run) for run in runs] for _ in range(ROUNDS)], 0)
        print(f"| {batch}, {length}, {channels} | {ours:.2f} | {max(bare):.2f} | {ours / max(bare):.0%} |")


if __name__ == "__main__":
    main()

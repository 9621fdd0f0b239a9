"""The compiled loops of the CPU back end, vectorised over channels.

Each works on the sequences and channels that it is handed, whose number is a multiple of `LANES`.
Parameters come with channels last. The scan keeps its state only every `CHUNK` steps, and the backward pass
recomputes the states of one chunk at a time, in the L1 cache.
"""

from typing import Any

import numpy as np
from numba import float32, njit, void

from brainscale.kernels.simd import LANES, LOG2E, exp2, item, load, sigmoid, softplus, splat, store, total

CHUNK = 16

Array = np.ndarray


def _kernel(*dimensions: int) -> Any:
    """Compiles once, for float32 arrays with any strides and these numbers of dimensions."""
    signature = void(*(float32[(slice(None),) * n] for n in dimensions))
    return njit(signature, nogil=True, cache=True, error_model="numpy")


@_kernel(3, 2, 1, 3)
def conv_forward(x: Array, weight: Array, bias: Array, out: Array) -> None:
    batch, length, channels = x.shape
    last = len(weight) - 1
    for b in range(batch):
        for t in range(length):
            for c in range(0, channels, LANES):
                u = load(bias, (c,))
                for lag in range(min(t, last) + 1):
                    u = u + load(weight, (last - lag, c)) * load(x, (b, t - lag, c))
                store(out, (b, t, c), u * sigmoid(u))


@_kernel(3, 2, 1, 3, 3, 2, 1)
def conv_backward(
    x: Array, weight: Array, bias: Array, d_out: Array, d_x: Array, d_weight: Array, d_bias: Array
) -> None:
    batch, length, channels = x.shape
    last = len(weight) - 1
    for b in range(batch):
        for t in range(length):
            for c in range(0, channels, LANES):
                u = load(bias, (c,))
                for lag in range(min(t, last) + 1):
                    u = u + load(weight, (last - lag, c)) * load(x, (b, t - lag, c))
                s = sigmoid(u)
                d_u = load(d_out, (b, t, c)) * s * (1.0 + u * (1.0 - s))
                store(d_bias, (c,), load(d_bias, (c,)) + d_u)
                store(d_x, (b, t, c), splat(0.0))
                for lag in range(min(t, last) + 1):
                    tap, past = (last - lag, c), (b, t - lag, c)
                    store(d_weight, tap, load(d_weight, tap) + d_u * load(x, past))
                    store(d_x, past, load(d_x, past) + d_u * load(weight, tap))


@_kernel(3, 3, 2, 3, 3, 1, 3, 3, 4)
def scan_forward(
    x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, z: Array, out: Array, kept: Array
) -> None:
    """`kept[b, k]` receives the state that enters chunk k + 1, as far as it has room."""
    batch, length, channels = x.shape
    states = len(A)
    h = np.empty((states, channels), np.float32)
    for b in range(batch):
        h[:] = 0
        for t in range(length):
            for c in range(0, channels, LANES):
                at = (b, t, c)
                x_t, z_t = load(x, at), load(z, at)
                delta = softplus(load(dt, at))
                rate, drive = delta * LOG2E, delta * x_t
                y = load(D, (c,)) * x_t
                for n in range(states):
                    h_t = exp2(rate * load(A, (n, c))) * load(h, (n, c)) + drive * item(B, (b, t, n))
                    store(h, (n, c), h_t)
                    y = y + h_t * item(C, (b, t, n))
                store(out, at, y * z_t * sigmoid(z_t))
            if t % CHUNK == CHUNK - 1 and t // CHUNK < kept.shape[1]:
                for n in range(states):
                    for c in range(0, channels, LANES):
                        store(kept, (b, t // CHUNK, n, c), load(h, (n, c)))


# fmt: off
@_kernel(3, 3, 2, 3, 3, 1, 3, 4, 3, 3, 3, 2, 3, 3, 1, 3)
def scan_backward(
    x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, z: Array, kept: Array, d_out: Array,
    d_x: Array, d_dt: Array, d_A: Array, d_B: Array, d_C: Array, d_D: Array, d_z: Array,
) -> None:
    # fmt: on
    batch, length, channels = x.shape
    states = len(A)
    carried = np.empty((states, channels), np.float32)  # the gradient of the state, from later steps
    h = np.empty((CHUNK + 1, states, LANES), np.float32)
    decays = np.empty((CHUNK, states, LANES), np.float32)
    # Per-lane sums over all channels, so that lanes are added up once per step and state.
    sums = np.empty((CHUNK, states, 2 * LANES), np.float32)
    deltas = np.empty((CHUNK, LANES), np.float32)
    d_ys = np.empty((CHUNK, LANES), np.float32)
    for b in range(batch):
        carried[:] = 0
        for chunk in range((length - 1) // CHUNK, -1, -1):
            first = chunk * CHUNK
            steps = min(CHUNK, length - first)
            sums[:steps] = 0
            for c in range(0, channels, LANES):
                for n in range(states):
                    store(h, (0, n, 0), load(kept, (b, chunk - 1, n, c)) if chunk else splat(0.0))
                for i in range(steps):
                    store(deltas, (i, 0), softplus(load(dt, (b, first + i, c))))
                for i in range(steps):
                    t = first + i
                    at = (b, t, c)
                    x_t, z_t, delta = load(x, at), load(z, at), load(deltas, (i, 0))
                    rate, drive = delta * LOG2E, delta * x_t
                    y = load(D, (c,)) * x_t
                    for n in range(states):
                        decay = exp2(rate * load(A, (n, c)))
                        h_t = decay * load(h, (i, n, 0)) + drive * item(B, (b, t, n))
                        store(decays, (i, n, 0), decay)
                        store(h, (i + 1, n, 0), h_t)
                        y = y + h_t * item(C, (b, t, n))
                    s = sigmoid(z_t)
                    gated = load(d_out, at) * s
                    store(d_z, at, gated * y * (1.0 + z_t * (1.0 - s)))
                    store(d_ys, (i, 0), gated * z_t)
                d_skip = splat(0.0)
                for i in range(steps - 1, -1, -1):
                    t = first + i
                    at = (b, t, c)
                    x_t, delta, d_y = load(x, at), load(deltas, (i, 0)), load(d_ys, (i, 0))
                    drive = delta * x_t
                    d_drive, d_delta = splat(0.0), splat(0.0)
                    for n in range(states):
                        d_h = load(carried, (n, c)) + d_y * item(C, (b, t, n))
                        store(sums, (i, n, 0), load(sums, (i, n, 0)) + d_h * drive)
                        store(sums, (i, n, LANES), load(sums, (i, n, LANES)) + d_y * load(h, (i + 1, n, 0)))
                        d_drive = d_drive + d_h * item(B, (b, t, n))
                        d_h = d_h * load(decays, (i, n, 0))
                        store(carried, (n, c), d_h)
                        d_exponent = d_h * load(h, (i, n, 0))
                        store(d_A, (n, c), load(d_A, (n, c)) + d_exponent * delta)
                        d_delta = d_delta + d_exponent * load(A, (n, c))
                    d_skip = d_skip + d_y * x_t
                    store(d_x, at, d_drive * delta + d_y * load(D, (c,)))
                    store(d_dt, at, (d_delta + d_drive * x_t) * sigmoid(load(dt, at)))
                store(d_D, (c,), load(d_D, (c,)) + d_skip)
            for i in range(steps):
                for n in range(states):
                    d_B[b, first + i, n] = total(load(sums, (i, n, 0)))
                    d_C[b, first + i, n] = total(load(sums, (i, n, LANES)))

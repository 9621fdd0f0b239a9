"""The compiled loops of a Mamba block on the CPU."""

import numpy as np

from brainscale.kernels.cpu.buffers import Activations, Gradients, Packed, Transposed
from brainscale.kernels.cpu.simd import (
    LANES,
    LOG2E,
    Matrix,
    add,
    add_rows,
    clear,
    exp2,
    item,
    kernel,
    load,
    matmul,
    sigmoid,
    softplus,
    splat,
    store,
    total,
)
from brainscale.runtime.jit import compiled

# The stages of a Mamba block on one tile, vectorised over channels.
#
# A tile has a row per step: either several whole sequences of `length` steps, or the part of one sequence
# that starts at step `position`. A state, like `A`, has a row per `LANES` channels, with a vector per state
# index. `BC` has B and then C in each row. Gradients of parameters are added to what is there.


@kernel
def convolve(x: Matrix, weight: Matrix, bias: Matrix, length: int, out: Matrix) -> None:
    """`x` may start with a halo of earlier steps, which `out` lacks."""
    halo, last = len(x) - len(out), len(weight) - 1
    for i in range(len(out)):
        lags = min(i % length + halo, last) + 1
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), load(bias, (0, c)) + load(weight, (last, c)) * load(x, (halo + i, c)))
        for lag in range(1, lags):
            for c in range(0, out.shape[1], LANES):
                term = load(weight, (last - lag, c)) * load(x, (halo + i - lag, c))
                store(out, (i, c), load(out, (i, c)) + term)


@kernel
def convolve_backward(
    x: Matrix, weight: Matrix, length: int, d_out: Matrix, d_x: Matrix, d_weight: Matrix
) -> None:
    """The halo of `d_x` is added to, and the rest is overwritten."""
    halo, last = len(x) - len(d_out), len(weight) - 1
    for i in range(len(d_out)):
        for lag in range(min(i % length + halo, last) + 1):
            for c in range(0, d_out.shape[1], LANES):
                tap, past, d_i = (last - lag, c), (halo + i - lag, c), load(d_out, (i, c))
                store(d_weight, tap, load(d_weight, tap) + d_i * load(x, past))
                store(d_x, past, (load(d_x, past) if lag else splat(0.0)) + d_i * load(weight, tap))


@kernel
def silu(x: Matrix, out: Matrix, slope: Matrix) -> None:
    """Gives the derivative too, if `slope` has rows."""
    for i in range(len(x)):
        for c in range(0, x.shape[1], LANES):
            x_i = load(x, (i, c))
            s = sigmoid(x_i)
            store(out, (i, c), x_i * s)
            if len(slope):
                store(slope, (i, c), s + x_i * s * (1.0 - s))


@kernel
def multiply(a: Matrix, b: Matrix, out: Matrix) -> None:
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), load(a, (i, c)) * load(b, (i, c)))


@kernel
def step_sizes(dt: Matrix, delta: Matrix) -> None:
    for i in range(len(dt)):
        for c in range(0, dt.shape[1], LANES):
            store(delta, (i, c), softplus(load(dt, (i, c))))


@kernel
def step_sizes_backward(dt: Matrix, d_delta: Matrix) -> None:
    """Turns `d_delta` into the gradient of `dt`."""
    for i in range(len(dt)):
        for c in range(0, dt.shape[1], LANES):
            store(d_delta, (i, c), load(d_delta, (i, c)) * sigmoid(load(dt, (i, c))))


@kernel
def _decay(delta: Matrix, A: Matrix, g: int, position: int, length: int, decays: Matrix) -> None:
    """Computes the decay of one vector of channels. Apart from the recurrence, this loop keeps its constants
    in registers."""
    for start in range(0, len(delta), length):
        # A sequence's first step has no state to decay.
        for i in range(start + (position == 0), min(start + length, len(delta))):
            rate = load(delta, (i, g * LANES)) * LOG2E
            for n in range(0, A.shape[1], LANES):
                store(decays, (i, n), exp2(rate * load(A, (g, n))))


# fmt: off
@kernel
def scan(
    x: Matrix, delta: Matrix, A: Matrix, BC: Matrix, D: Matrix, position: int, length: int,
    h: Matrix, y: Matrix, decays: Matrix,
) -> None:
    # fmt: on
    """Takes the state `h` through the tile."""
    states = A.shape[1] // LANES
    for g in range(len(A)):
        c, t = g * LANES, position
        _decay(delta[: len(x)], A, g, position, length, decays)
        for i in range(len(x)):
            x_i = load(x, (i, c))
            drive, y_i = load(delta, (i, c)) * x_i, load(D, (0, c)) * x_i
            for n in range(states):
                h_n = drive * item(BC, (i, n))
                if t:
                    h_n = h_n + load(decays, (i, n * LANES)) * load(h, (g, n * LANES))
                store(h, (g, n * LANES), h_n)
                y_i = y_i + h_n * item(BC, (i, states + n))
            store(y, (i, c), y_i)
            t = t + 1 if t + 1 < length else 0


@kernel
def scan_back(delta: Matrix, A: Matrix, BC: Matrix, d_y: Matrix, d_h: Matrix, decays: Matrix) -> None:
    """Takes the state's gradient back through a later part of one sequence, and computes nothing else."""
    states = A.shape[1] // LANES
    for g in range(len(A)):
        _decay(delta, A, g, 1, len(delta), decays)
        for i in range(len(delta) - 1, -1, -1):
            d_y_i = load(d_y, (i, g * LANES))
            for n in range(states):
                d_h_n = load(d_h, (g, n * LANES)) + d_y_i * item(BC, (i, states + n))
                store(d_h, (g, n * LANES), d_h_n * load(decays, (i, n * LANES)))


# fmt: off
@kernel
def scan_backward(
    x: Matrix, delta: Matrix, A: Matrix, BC: Matrix, D: Matrix, position: int, entering: Matrix, y: Matrix,
    d_y: Matrix, d_h: Matrix, d_x: Matrix, d_delta: Matrix, d_A: Matrix, d_BC: Matrix, d_D: Matrix,
    h: Matrix, decays: Matrix, sums: Matrix,
) -> None:
    # fmt: on
    """Recomputes `y` and the states from `entering`, and takes `d_h` back, within one sequence.

    `h` and `decays` are work space for one vector of channels. `sums`, zero before and after, collects the
    gradients of B and C lane by lane, so that lanes are added up once for all channels.
    """
    steps, states = len(x), A.shape[1] // LANES
    for g in range(len(A)):
        c = g * LANES
        _decay(delta[:steps], A, g, position, steps, decays)
        for n in range(states if position else 0):
            store(h, (0, n * LANES), load(entering, (g, n * LANES)))
        for i in range(steps):
            x_i, delta_i, d_y_i = load(x, (i, c)), load(delta, (i, c)), load(d_y, (i, c))
            drive, y_i = delta_i * x_i, load(D, (0, c)) * x_i
            first = position + i == 0
            for n in range(states):
                at, of_C = (i, n * LANES), (i, (states + n) * LANES)
                h_n = drive * item(BC, (i, n))
                if not first:
                    h_n = h_n + load(decays, at) * load(h, at)
                store(h, (i + 1, n * LANES), h_n)
                store(sums, of_C, load(sums, of_C) + d_y_i * h_n)
                y_i = y_i + h_n * item(BC, (i, states + n))
            store(y, (i, c), y_i)
        d_skip = splat(0.0)
        for i in range(steps - 1, -1, -1):
            x_i, delta_i, d_y_i = load(x, (i, c)), load(delta, (i, c)), load(d_y, (i, c))
            drive, d_drive, d_rate = delta_i * x_i, splat(0.0), splat(0.0)
            first = position + i == 0
            for n in range(states):
                at, own = (i, n * LANES), (g, n * LANES)
                d_h_n = load(d_h, own) + d_y_i * item(BC, (i, states + n))
                store(sums, at, load(sums, at) + d_h_n * drive)
                d_drive = d_drive + d_h_n * item(BC, (i, n))
                if first:
                    store(d_h, own, splat(0.0))
                else:
                    d_h_n = d_h_n * load(decays, at)
                    store(d_h, own, d_h_n)
                    d_exponent = d_h_n * load(h, at)
                    store(d_A, own, load(d_A, own) + d_exponent * delta_i)
                    d_rate = d_rate + d_exponent * load(A, own)
            d_skip = d_skip + d_y_i * x_i
            store(d_x, (i, c), d_drive * delta_i + d_y_i * load(D, (0, c)))
            store(d_delta, (i, c), d_rate + d_drive * x_i)
        store(d_D, (0, c), load(d_D, (0, c)) + d_skip)
    for i in range(steps):
        for n in range(2 * states):
            d_BC[i, n] = total(load(sums, (i, n * LANES)))
            store(sums, (i, n * LANES), splat(0.0))


# A whole Mamba block, forward and backward, one tile after another, so that activations stay in the cache.
#
# `tokens` has a row for each step of each sequence, and tile k is its rows `bounds[k]` to `bounds[k + 1]`.
# The backward pass recomputes each tile from `tokens` and from the state that entered it.

# Gradients are summed in two levels, so that rounding does not grow with the number of steps.
_TILES_PER_SUM = 32

_driver = compiled(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


@_driver
def _prepare(tokens: Matrix, start: int, stop: int, length: int, w: Packed, a: Activations) -> int:
    """Computes the inputs of the scan, and the gate. Returns how many earlier rows the convolution read."""
    rows, (taps, channels) = stop - start, w.conv_weight.shape
    halo = taps - 1 if start % length else 0
    xz, x = tokens[start - halo : stop], a.x[:rows]
    if len(w.in_proj):
        matmul(xz, w.in_proj, a.zero, a.xz[: len(xz)])
        xz = a.xz[: len(xz)]
    convolve(xz[:, :channels], w.conv_weight, w.conv_bias, length, x)
    silu(x, x, a.x_slope)
    silu(xz[halo:, channels:], a.gate, a.gate_slope)
    matmul(x[:, : len(w.x_proj)], w.x_proj, w.x_bias, a.selection)
    matmul(a.selection[:rows, : len(w.dt_weight)], w.dt_weight, w.dt_bias, a.dt)
    step_sizes(a.dt[:rows], a.delta)
    return halo


# fmt: off
@_driver
def forward(
    tokens: Matrix, bounds: np.ndarray, length: int, w: Packed, a: Activations,
    h: Matrix, kept: np.ndarray, out: Matrix, elapsed: Matrix,
) -> None:
    # fmt: on
    """Takes the state `h` through the tiles. `kept` receives, in order, each one that enters mid-sequence.

    If `out` has no rows, the step sizes are added to `elapsed` instead.
    """
    slot = 0
    for tile in range(len(bounds) - 1):
        start, stop = bounds[tile], bounds[tile + 1]
        rows, position = stop - start, start % length
        if position and len(kept):
            add(h, a.zero, kept[slot])
            slot += 1
        _prepare(tokens, start, stop, length, w, a)
        BC = a.selection[:, len(w.dt_weight) :]
        scan(a.x[:rows], a.delta, w.A, BC, w.D, position, length, h, a.y, a.decays)
        if not len(out):
            add_rows(a.delta[:rows], elapsed)
        elif len(w.out_proj):
            multiply(a.y, a.gate, a.y[:rows])
            matmul(a.y[:rows], w.out_proj, a.zero, out[start:stop])
        else:
            multiply(a.y, a.gate, out[start:stop])


@_driver
def _through_gate(d_out: Matrix, back: Transposed, a: Activations, d: Gradients) -> None:
    rows = len(d_out)
    if len(back.out_proj):
        matmul(d_out, back.out_proj, a.zero, d.gated)
    else:
        add(d_out, a.zero, d.gated[:rows])
    multiply(d.gated, a.gate, d.y[:rows])


# fmt: off
@_driver
def backward_state(
    tokens: Matrix, bounds: np.ndarray, length: int, w: Packed, back: Transposed,
    a: Activations, d: Gradients, d_out: Matrix, d_h: Matrix, elapsed: Matrix,
) -> None:
    # fmt: on
    """Takes the state's gradient back through tiles of one sequence, and sums the steps in `elapsed`."""
    for tile in range(len(bounds) - 2, -1, -1):
        start, stop = bounds[tile], bounds[tile + 1]
        _prepare(tokens, start, stop, length, w, a)
        _through_gate(d_out[start:stop], back, a, d)
        scan_back(a.delta[: stop - start], w.A, a.selection[:, len(w.dt_weight) :], d.y, d_h, a.decays)
        add_rows(a.delta[: stop - start], elapsed)


# fmt: off
@_driver
def backward(
    tokens: Matrix, bounds: np.ndarray, length: int, w: Packed, back: Transposed,
    a: Activations, d: Gradients, kept: np.ndarray, d_out: Matrix, d_h: Matrix, d_tokens: Matrix,
    d_halo: Matrix, d_w: Packed, recent: Matrix, summed: Matrix,
) -> None:
    """`d_halo` is left with what is still to be added to `d_tokens`, in the rows before the first tile.

    `recent` is the memory of `d_w`, and `summed` receives the weights' gradients in the same layout.
    """
    slot, halo, (rank, channels) = len(kept), 0, w.dt_weight.shape
    for tile in range(len(bounds) - 2, -1, -1):
        start, stop = bounds[tile], bounds[tile + 1]
        rows, position = stop - start, start % length
        later_halo, halo = halo, _prepare(tokens, start, stop, length, w, a)
        _through_gate(d_out[start:stop], back, a, d)
        slot -= position > 0
        for i in range(0, rows, length):
            scan_backward(
                a.x[i : min(rows, i + length)], a.delta[i:], w.A, a.selection[i:, rank:], w.D, position,
                kept[slot] if position else d_h, a.y[i:], d.y[i:], d_h, d.x[i:], d.delta[i:], d_w.A,
                d.selection[i:, rank:], d_w.D, d.states, a.decays, d.sums,
            )

        x = a.xz[: halo + rows, :channels] if len(w.in_proj) else tokens[start - halo : stop, :channels]
        d_xz, d_x, d_dt, d_selection = d.xz[: len(x)], d.x[:rows], d.delta[:rows], d.selection[:rows]
        clear(d_xz[:halo])
        multiply(d.gated, a.gate_slope, d.gated[:rows])
        multiply(d.gated, a.y, d_xz[halo:, channels:])
        if len(w.out_proj):
            multiply(a.y, a.gate, a.y[:rows])
            matmul(a.y[:rows].T, d_out[start:stop], d_w.out_proj, d_w.out_proj)

        step_sizes_backward(a.dt[:rows], d_dt)
        add_rows(d_dt, d_w.dt_bias)
        matmul(a.selection[:rows, :rank].T, d_dt, d_w.dt_weight, d_w.dt_weight)
        # The product fills whole lanes, so it is added to the gradients of B and C that share them.
        for i in range(rows):
            for j in range(rank):
                d_selection[i, j] = 0
        matmul(d_dt, back.dt_weight, d_selection, d_selection[:, : back.dt_weight.shape[1]])
        if len(w.x_proj):
            matmul(a.x[:rows].T, d_selection, d_w.x_proj, d_w.x_proj)
            matmul(d_selection[:, : len(back.x_proj)], back.x_proj, d_x, d_x)
        else:
            add_rows(d_selection, d_w.x_bias)

        multiply(d_x, a.x_slope, d_x)
        add_rows(d_x, d_w.conv_bias)
        convolve_backward(x, w.conv_weight, length, d_x, d_xz, d_w.conv_weight)
        own, overlap = d_tokens[start:stop], d_tokens[stop - later_halo : stop]
        if len(w.in_proj):
            matmul(tokens[start - halo : stop].T, d_xz, d_w.in_proj, d_w.in_proj)
            matmul(d_xz[halo:], back.in_proj, a.zero, own)
            add(overlap, d_halo, overlap)
            matmul(d_xz[:halo, :channels], back.in_proj, a.zero, d_halo)
        else:
            add(d_xz[halo:], a.zero, own)
            add(overlap, d_halo, overlap)
            add(d_xz, a.zero, d_halo[:halo])

        if tile % _TILES_PER_SUM == 0:
            add(summed, recent, summed)
            clear(recent)
# fmt: on

"""A whole Mamba block, forward and backward, one tile after another, so that activations stay in the cache.

`tokens` has a row for each step of each sequence, and tile k is its rows `bounds[k]` to `bounds[k + 1]`.
The backward pass recomputes each tile from `tokens` and from the state that entered it.
"""

import numpy as np

from brainscale.jit import compiled
from brainscale.kernels.cpu import stages
from brainscale.kernels.cpu.buffers import Activations, Gradients, Packed, Transposed
from brainscale.kernels.cpu.matrices import add, add_rows, clear, matmul
from brainscale.kernels.cpu.simd import Matrix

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
    stages.convolve(xz[:, :channels], w.conv_weight, w.conv_bias, length, x)
    stages.silu(x, x, a.x_slope)
    stages.silu(xz[halo:, channels:], a.gate, a.gate_slope)
    matmul(x[:, : len(w.x_proj)], w.x_proj, w.x_bias, a.selection)
    matmul(a.selection[:rows, : len(w.dt_weight)], w.dt_weight, w.dt_bias, a.dt)
    stages.step_sizes(a.dt[:rows], a.delta)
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
        stages.scan(a.x[:rows], a.delta, w.A, BC, w.D, position, length, h, a.y, a.decays)
        if not len(out):
            add_rows(a.delta[:rows], elapsed)
        elif len(w.out_proj):
            stages.multiply(a.y, a.gate, a.y[:rows])
            matmul(a.y[:rows], w.out_proj, a.zero, out[start:stop])
        else:
            stages.multiply(a.y, a.gate, out[start:stop])


@_driver
def _through_gate(d_out: Matrix, back: Transposed, a: Activations, d: Gradients) -> None:
    rows = len(d_out)
    if len(back.out_proj):
        matmul(d_out, back.out_proj, a.zero, d.gated)
    else:
        add(d_out, a.zero, d.gated[:rows])
    stages.multiply(d.gated, a.gate, d.y[:rows])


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
        stages.scan_back(a.delta[: stop - start], w.A, a.selection[:, len(w.dt_weight) :], d.y, d_h, a.decays)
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
            stages.scan_backward(
                a.x[i : min(rows, i + length)], a.delta[i:], w.A, a.selection[i:, rank:], w.D, position,
                kept[slot] if position else d_h, a.y[i:], d.y[i:], d_h, d.x[i:], d.delta[i:], d_w.A,
                d.selection[i:, rank:], d_w.D, d.states, a.decays, d.sums,
            )

        x = a.xz[: halo + rows, :channels] if len(w.in_proj) else tokens[start - halo : stop, :channels]
        d_xz, d_x, d_dt, d_selection = d.xz[: len(x)], d.x[:rows], d.delta[:rows], d.selection[:rows]
        clear(d_xz[:halo])
        stages.multiply(d.gated, a.gate_slope, d.gated[:rows])
        stages.multiply(d.gated, a.y, d_xz[halo:, channels:])
        if len(w.out_proj):
            stages.multiply(a.y, a.gate, a.y[:rows])
            matmul(a.y[:rows].T, d_out[start:stop], d_w.out_proj, d_w.out_proj)

        stages.step_sizes_backward(a.dt[:rows], d_dt)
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

        stages.multiply(d_x, a.x_slope, d_x)
        add_rows(d_x, d_w.conv_bias)
        stages.convolve_backward(x, w.conv_weight, length, d_x, d_xz, d_w.conv_weight)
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

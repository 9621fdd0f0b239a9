"""The weights and the work space of the CPU block, laid out for its loops."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from brainscale.kernels.cpu.simd import LANES, Matrix

_LINE = 16  # values in a cache line


def whole_lanes(size: int) -> int:
    return size + -size % LANES


def allocate(shapes: Iterable[tuple[int, ...]]) -> tuple[Matrix, list[Matrix]]:
    """Zeroed matrices that start on cache lines, and one row that spans them all."""
    shapes = list(shapes)
    # The spare line keeps matrices of one size from falling into the same cache sets.
    starts = [0, *accumulate((rows * columns // _LINE + 2) * _LINE for rows, columns in shapes)]
    memory = np.zeros(starts[-1] + _LINE, np.float32)
    memory = memory[-memory.ctypes.data // memory.itemsize % _LINE :][: starts[-1]]
    return memory[None], [
        memory[start : start + rows * columns].reshape(rows, columns)
        for start, (rows, columns) in zip(starts, shapes, strict=False)
    ]


def padded(matrices: list[Matrix]) -> list[Matrix]:
    """Copies whose rows are filled up to whole lanes."""
    _, copies = allocate((len(matrix), whole_lanes(matrix.shape[1])) for matrix in matrices)
    for copy, matrix in zip(copies, matrices, strict=True):
        copy[:, : matrix.shape[1]] = matrix
    return copies


class Packed(NamedTuple):
    """`reference.Weights`, or their gradients, with outputs along each row. What is absent has no rows."""

    in_proj: Matrix
    conv_weight: Matrix
    conv_bias: Matrix
    x_proj: Matrix
    x_bias: Matrix
    dt_weight: Matrix
    dt_bias: Matrix
    A: Matrix
    D: Matrix
    out_proj: Matrix


class Transposed(NamedTuple):
    """The projections as the backward pass multiplies by them."""

    in_proj: Matrix
    x_proj: Matrix
    dt_weight: Matrix
    out_proj: Matrix


class Activations(NamedTuple):
    """The activations of one tile. Each slope is the derivative of a SiLU."""

    zero: Matrix
    decays: Matrix  # of one vector of channels
    xz: Matrix
    selection: Matrix  # the low-rank step size, B and C
    x: Matrix
    dt: Matrix
    delta: Matrix
    gate: Matrix
    y: Matrix
    x_slope: Matrix
    gate_slope: Matrix


class Gradients(NamedTuple):
    """The gradients of one tile's activations, with the work space of `stages.scan_backward`."""

    xz: Matrix
    selection: Matrix
    x: Matrix
    delta: Matrix
    gated: Matrix
    y: Matrix
    states: Matrix
    sums: Matrix


def activations(weights: Packed, rows: int, slopes: bool) -> Activations:
    (taps, channels), selection = weights.conv_weight.shape, weights.x_bias.shape[1]
    widest = max(2 * channels, len(weights.in_proj), weights.A.shape[1])
    shapes = [
        (1, widest),
        (rows, weights.A.shape[1]),
        (rows + taps, 2 * channels),
        (rows, selection),
        *[(rows, channels)] * 5,
    ]
    return Activations(*allocate(shapes + [(rows * slopes, channels)] * 2)[1])


def gradients(weights: Packed, rows: int) -> Gradients:
    (taps, channels), selection, state = (
        weights.conv_weight.shape,
        weights.x_bias.shape[1],
        weights.A.shape[1],
    )
    shapes = [(rows + taps, 2 * channels), (rows, selection), *[(rows, channels)] * 4]
    return Gradients(*allocate([*shapes, (rows + 1, state), (rows, 2 * state)])[1])

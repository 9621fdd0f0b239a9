# mypy: ignore-errors
"""The operations that torch cannot translate to ONNX, or not precisely, in its standard operators.

onnxscript compiles the source of a `script` to a graph, so each loop stays one node.
"""

from collections.abc import Callable, Sequence

import torch
from onnxscript import DOUBLE, INT64, script
from onnxscript import opset18 as op

OPSET = op.version


@script(default_opset=op)
def _gauss_jordan(matrices: DOUBLE[...]) -> DOUBLE[...]:
    """Inverts without pivoting, which suits positive definite and triangular matrices."""
    size = op.Squeeze(op.Shape(matrices, start=-1))
    places = op.Range(0, size, 1)
    for step in range(size):
        at = op.Unsqueeze(step, [0])
        unit = op.CastLike(op.Equal(places, step), matrices)
        row = op.Gather(matrices, at, axis=-2)
        column = op.Gather(matrices, at, axis=-1) - op.Unsqueeze(unit, [1])
        matrices = matrices - column * ((row + unit) / op.Gather(row, at, axis=-1))
    return matrices


@script(default_opset=op)
def _lower_factor(matrices: DOUBLE[...]) -> DOUBLE[...]:
    """Cholesky's factor, a column at a time."""
    size = op.Squeeze(op.Shape(matrices, start=-1))
    places = op.Range(0, size, 1)
    factor = matrices - matrices
    for step in range(size):
        at = op.Unsqueeze(step, [0])
        row = op.Gather(matrices, at, axis=-2)
        root = op.Sqrt(op.Gather(row, at, axis=-1))
        column = op.Gather(matrices, at, axis=-1) / root
        factor = factor + column * op.CastLike(op.Equal(places, step), matrices)
        matrices = matrices - column * (row / root)
    return factor


def _in_double(function, matrices):
    return op.CastLike(function(op.Cast(matrices, to=DOUBLE.dtype)), matrices)


def _inverse(matrices, check_errors: bool = False):
    return _in_double(_gauss_jordan, matrices), op.Constant(value_int=0)


def _cholesky(matrices, upper: bool = False, check_errors: bool = False):
    assert not upper
    return _in_double(_lower_factor, matrices), op.Constant(value_int=0)


def _solve_triangular(matrices, values, upper: bool, left: bool = True, unitriangular: bool = False):
    assert left and not unitriangular
    return op.MatMul(_in_double(_gauss_jordan, matrices), values)


def _stable_sort(values, stable: bool = True, dim: int = -1, descending: bool = False):
    """TopK keeps equal values in their order. It takes no booleans."""
    count = op.Gather(op.Shape(values), [dim])
    ordered, order = op.TopK(op.Cast(values, to=DOUBLE.dtype), count, axis=dim, largest=descending)
    return op.CastLike(ordered, values), order


def _rfft(series, dim: Sequence[int], normalization: int, onesided: bool):
    """In float32, onnxruntime's transform of most lengths is off by 1e-4."""
    (axis,) = dim
    spectra = op.DFT(op.Unsqueeze(op.Cast(series, to=DOUBLE.dtype), [-1]), axis=axis, onesided=onesided)
    return op.Mul(op.CastLike(spectra, series), series.shape[axis] ** (-normalization / 2))


def _split(values, size: INT64, dim: int = 0):
    """Lists each part's size, since onnxscript's optimiser fails on one size that depends on the batch."""
    total = op.Gather(op.Shape(values), dim)
    return op.SplitToSequence(values, op.Min(size, op.Sub(total, op.Range(0, total, size))), axis=dim)


TRANSLATIONS: dict[Callable, Callable] = {
    torch.ops.aten.split.Tensor: _split,
    torch.ops.aten._fft_r2c.default: _rfft,
    torch.ops.aten.linalg_inv_ex.default: _inverse,
    torch.ops.aten.linalg_cholesky_ex.default: _cholesky,
    torch.ops.aten.linalg_solve_triangular.default: _solve_triangular,
    torch.ops.aten.sort.stable: _stable_sort,
}

"""The fused CPU back end: autograd and threads around the loops in `cpu_loops.py`."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from brainscale.kernels import cpu_loops
from brainscale.kernels.simd import LANES

# Below this many values per thread, waking the thread costs more than it saves.
_MIN_VALUES_PER_THREAD = 2**15


class _Tile(NamedTuple):
    """One thread's sequences and channels, and its row and column in the grid of tiles."""

    row: int
    column: int
    sequences: slice
    channels: slice

    def of(self, *tensors: Tensor) -> list[np.ndarray]:
        return [_array(tensor)[self.sequences, ..., self.channels] for tensor in tensors]

    def of_parameters(self, *tensors: Tensor) -> list[np.ndarray]:
        return [_array(tensor)[..., self.channels] for tensor in tensors]

    def of_sequences(self, *tensors: Tensor) -> list[np.ndarray]:
        return [_array(tensor)[self.sequences] for tensor in tensors]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _slices(size: int, parts: int, scale: int = 1) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(size * i // parts * scale for i in range(parts + 1))]


def _tiles(x: Tensor) -> list[_Tile]:
    """Splits by sequence, and by channel too where there are fewer sequences than threads."""
    batch, _, channels = x.shape
    threads = max(1, min(torch.get_num_threads(), x.numel() // _MIN_VALUES_PER_THREAD))
    rows = max(1, min(threads, batch))
    columns = min(threads // rows, channels // LANES)
    return [
        _Tile(row, column, sequences, lanes)
        for row, sequences in enumerate(_slices(batch, rows))
        for column, lanes in enumerate(_slices(channels // LANES, columns, LANES))
    ]


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="scan")


def _run(work: Callable[[_Tile], None], tiles: list[_Tile]) -> None:
    others = [_pool(os.getpid()).submit(work, tile) for tile in tiles[1:]]
    work(tiles[0])
    for other in others:
        other.result()


def _dense(tensor: Tensor) -> Tensor:
    """Float32 with a contiguous last axis, which is all that the loops ask for."""
    tensor = tensor.float()
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _whole_lanes(tensor: Tensor) -> Tensor:
    spare = -tensor.shape[-1] % LANES
    return _dense(F.pad(tensor, (0, spare)) if spare else tensor)


def _partial_sums(parts: int, *tensors: Tensor) -> list[Tensor]:
    """Threads add into separate copies, summed afterwards in a fixed order, so that results repeat."""
    return [tensor.new_zeros(parts, *tensor.shape) for tensor in tensors]


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = x.new_empty(x.shape)

        def work(tile: _Tile) -> None:
            cpu_loops.conv_forward(*tile.of(x), *tile.of_parameters(weight, bias), *tile.of(out))

        _run(work, _tiles(x))
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        x, weight, bias = ctx.saved_tensors
        tiles, d_out, d_x = _tiles(x), _dense(d_out), x.new_empty(x.shape)
        d_weight, d_bias = _partial_sums(tiles[-1].row + 1, weight, bias)

        def work(tile: _Tile) -> None:
            cpu_loops.conv_backward(
                *tile.of(x),
                *tile.of_parameters(weight, bias),
                *tile.of(d_out, d_x),
                *tile.of_parameters(d_weight[tile.row], d_bias[tile.row]),
            )

        _run(work, tiles)
        return d_x, d_weight.sum(0), d_bias.sum(0)


def _scan_arguments(tile: _Tile, tensors: Any) -> list[np.ndarray]:
    x, dt, A, B, C, D, z = tensors
    return [
        *tile.of(x, dt),
        *tile.of_parameters(A),
        *tile.of_sequences(B, C),
        *tile.of_parameters(D),
        *tile.of(z),
    ]


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        x, _, A = inputs[:3]
        out = x.new_empty(x.shape)
        chunks = (x.shape[1] - 1) // cpu_loops.CHUNK if any(ctx.needs_input_grad) else 0
        kept = x.new_empty(len(x), chunks, *A.shape)
        _run(
            lambda tile: cpu_loops.scan_forward(*_scan_arguments(tile, inputs), *tile.of(out, kept)),
            _tiles(x),
        )
        ctx.save_for_backward(*inputs, kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        *inputs, kept = ctx.saved_tensors
        x, _, A, B, C, D, _ = inputs
        tiles, d_out = _tiles(x), _dense(d_out)
        d_x, d_dt, d_z = (x.new_empty(x.shape) for _ in range(3))
        d_A, d_D = _partial_sums(tiles[-1].row + 1, A, D)
        d_B, d_C = _partial_sums(tiles[-1].column + 1, B, C)

        def work(tile: _Tile) -> None:
            gradients = d_x, d_dt, d_A[tile.row], d_B[tile.column], d_C[tile.column], d_D[tile.row], d_z
            cpu_loops.scan_backward(
                *_scan_arguments(tile, inputs), *tile.of(kept, d_out), *_scan_arguments(tile, gradients)
            )

        _run(work, tiles)
        return d_x, d_dt, d_A.sum(0), d_B.sum(0), d_C.sum(0), d_D.sum(0), d_z


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = _CausalConv.apply(_whole_lanes(x), _whole_lanes(weight.T), _whole_lanes(bias))
    return _trimmed(out, x)


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    x_, dt, A, D, z = (_whole_lanes(tensor) for tensor in (x, dt, A.T, D, z))
    return _trimmed(_SelectiveScan.apply(x_, dt, A, _dense(B), _dense(C), D, z), x)


def _trimmed(out: Tensor, like: Tensor) -> Tensor:
    return out if out.shape == like.shape else out[..., : like.shape[-1]]

"""The causal convolution and its SiLU. A program takes a tile of rows, whatever sequences they belong to."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from brainscale.kernels.triton.launching import launch, rows

_ROWS, _CHANNELS = 64, 32


@triton.jit
def _tile(length: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's tile number, its rows, their steps within their sequences, and its channels."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    tile = (tl.program_id(0) // blocks).to(tl.int64)
    within = tl.arange(0, ROWS)[:, None]
    t = ((tile * ROWS % length).to(tl.int32) + within) % length
    return tile, tile * ROWS + within, t, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


# fmt: off
@triton.jit(do_not_specialize=["count", "length"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, d_out: tl.tensor, partial: tl.tensor,
    count: tl.tensor, length: tl.tensor, X_STRIDE: tl.constexpr, BACKWARD: tl.constexpr,
    C: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """In the backward pass, `out` receives the gradient before the SiLU, and `partial` the tile's part of the
    gradients of the taps and then of the bias."""
    tile, row, t, c = _tile(length, C, ROWS, BLOCK)
    inside = (row < count) & (c < C)
    u = tl.zeros((ROWS, BLOCK), tl.float32) + tl.load(bias + c, c < C, 0.0)
    for lag in tl.static_range(TAPS):
        past = tl.load(x + (row - lag) * X_STRIDE + c, inside & (t >= lag), 0.0).to(tl.float32)
        u += past * tl.load(weight + (TAPS - 1 - lag) * C + c, c < C, 0.0)
    s = tl.sigmoid(u)
    if BACKWARD:
        d_u = tl.load(d_out + row * C + c, inside, 0.0).to(tl.float32) * s * (1 + u * (1 - s))
        tl.store(out + row * C + c, d_u, inside)
        own = partial + tile * ((TAPS + 1) * C) + c
        tl.store(own + TAPS * C, tl.sum(d_u, 0, keep_dims=True), c < C)
        for lag in tl.static_range(TAPS):
            past = tl.load(x + (row - lag) * X_STRIDE + c, inside & (t >= lag), 0.0).to(tl.float32)
            tl.store(own + (TAPS - 1 - lag) * C, tl.sum(d_u * past, 0, keep_dims=True), c < C)
    else:
        tl.store(out + row * C + c, (u * s).to(out.dtype.element_ty), inside)


# fmt: off
@triton.jit(do_not_specialize=["count", "length"])
def _spread_back(
    d_u: tl.tensor, weight: tl.tensor, d_x: tl.tensor, count: tl.tensor, length: tl.tensor,
    C: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """Each step gathers from the later steps that read it, so no two programs write to one place."""
    _, row, t, c = _tile(length, C, ROWS, BLOCK)
    inside = (row < count) & (c < C)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in tl.static_range(TAPS):
        later = tl.load(d_u + (row + lag) * C + c, inside & (t + lag < length), 0.0)
        total += later * tl.load(weight + (TAPS - 1 - lag) * C + c, c < C, 0.0)
    tl.store(d_x + row * C + c, total.to(d_x.dtype.element_ty), inside)


def _launch(kernel: Any, x: Tensor, weight: Tensor, *arguments: Any) -> None:
    taps, channels = weight.shape
    programs = triton.cdiv(len(x), _ROWS) * triton.cdiv(channels, _CHANNELS)
    launch(kernel, programs, x, weight, *arguments, C=channels, TAPS=taps, ROWS=_ROWS, BLOCK=_CHANNELS)


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, length: int) -> Tensor:
        out = x.new_empty(x.shape)
        _launch(_convolve, x, weight, bias, out, None, None, len(x), length, x.stride(0), False)
        ctx.save_for_backward(x, weight, bias)
        ctx.length = length
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        d_u, d_x, sizes = weight.new_empty(x.shape), x.new_empty(x.shape), (len(x), ctx.length)
        partial = weight.new_empty(triton.cdiv(len(x), _ROWS), len(weight) + 1, len(bias))
        _launch(_convolve, x, weight, bias, d_u, d_out.contiguous(), partial, *sizes, x.stride(0), True)
        _launch(_spread_back, d_u, weight, d_x, *sizes)
        summed = partial.sum(0)
        return d_x, summed[:-1], summed[-1], None


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = _CausalConv.apply(rows(x), weight.float().T.contiguous(), bias.float().contiguous(), x.shape[1])
    return out.view(x.shape)

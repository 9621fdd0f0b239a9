"""The block on fake tensors, which have a shape and no values. It allocates what a device's back end does."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.kernels import reference

# Wider projections do not fit the CPU's cache, and its back end leaves them to BLAS.
MAX_FUSED_PROJECTION = 2**16
# The type of device that fake tensors stand for. They all lie on the CPU, as there may be no other.
device: ContextVar[str | None] = ContextVar("simulated_device", default=None)


@contextmanager
def simulating(device_type: str) -> Iterator[None]:
    """Makes the models take the paths of a `cpu` or a `cuda` device. All their tensors must be fake."""
    token = device.set(device_type)
    try:
        yield
    finally:
        device.reset(token)


class _Kernel(torch.autograd.Function):
    """Any of our kernels: it keeps its inputs for the backward pass, and little else."""

    @staticmethod
    def forward(ctx: Any, width: int, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(*inputs[0].shape[:-1], width)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if each is None else torch.empty_like(each) for each in ctx.saved_tensors)


def _same_shape(x: Tensor, *others: Tensor) -> Tensor:
    return _Kernel.apply(x.shape[-1], x, *others)


def block(x: Tensor, weights: reference.Weights) -> Tensor:
    if device.get() == "cuda":
        return reference.block(x, weights, _same_shape, _same_shape)
    if weights.in_proj is None or weights.out_proj is None:
        return _Kernel.apply(len(weights.D), x, *weights)
    if weights.in_proj.numel() <= MAX_FUSED_PROJECTION:
        return _Kernel.apply(len(weights.out_proj), x, *weights)
    inner = block(F.linear(x, weights.in_proj), weights._replace(in_proj=None, out_proj=None))
    return F.linear(inner, weights.out_proj)

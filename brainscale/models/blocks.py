"""Work on a whole brain's units, a block of them at a time.

On a CPU, a step over every voxel is bound by memory, and not by arithmetic. A block's intermediate values
stay in the cache, and the backward pass computes them again instead of keeping them. A small set of units,
and any set on a GPU, goes through whole.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from brainscale.kernels import simulated

# A set goes through whole if it is within either bound.
WHOLE_UNITS, WHOLE_VALUES = 4096, 2**22
# In one tensor of a block, for each thread.
BLOCK_VALUES = 2**19
# A function's hidden layers are taken to be this wide, where its arguments are narrower.
_LEAST_WIDTH = 128

Result = TypeVar("Result")


class Affine(NamedTuple):
    """A linear layer as an argument. Its owner needs `zero3 = "fused"`, since the layer is never called."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, layer: nn.Module) -> "Affine":
        assert isinstance(layer, nn.Linear)
        return cls(layer.weight, layer.bias)

    def __call__(self, values: Tensor) -> Tensor:
        return F.linear(values, self.weight, self.bias)


def _unit_major(like: Tensor, units: int) -> Tensor:
    """Each unit's values lie together, so a block is one stretch of memory."""
    return like.new_empty(units, *like.shape[:-2], like.shape[-1]).movedim(0, -2)


def _widened(total: Tensor | None, part: Tensor) -> Tensor:
    """A sum over hundreds of blocks does not survive bf16."""
    if total is None:
        return part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
    return total.add_(part)


@dataclass(frozen=True)
class _Work:
    function: Callable[..., Any]
    structure: TreeSpec  # of the arguments
    by_unit: int  # how many of them come first and are cut into blocks
    units: int
    size: int
    summed: bool
    autocast: torch.dtype | None

    def blocks(self) -> list[tuple[Any, ...]]:
        # On fake tensors, two blocks take as much memory as all of them, in far less time.
        starts = range(0, self.units, self.size)[: 2 if simulated.device.get() else None]
        return [(..., slice(start, start + self.size), slice(None)) for start in starts]

    def cut(self, arguments: Sequence[Any], block: tuple[Any, ...]) -> list[Any]:
        return [each[block] for each in arguments[: self.by_unit]] + list(arguments[self.by_unit :])

    def __call__(self, arguments: list[Any]) -> tuple[Tensor, ...]:
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None, cache_enabled=False):
            results = self.function(*tree_unflatten(arguments, self.structure))
        return (results,) if isinstance(results, Tensor) else results


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *arguments: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        ctx.work = work
        ctx.save_for_backward(*arguments)
        ctx.set_materialize_grads(False)
        outputs: list[Any] = []
        for block in work.blocks():
            results = work(work.cut(arguments, block))
            if not outputs:
                outputs = [None if work.summed else _unit_major(each, work.units) for each in results]
            for number, result in enumerate(results):
                if work.summed:
                    outputs[number] = _widened(outputs[number], result)
                else:
                    outputs[number][block] = result
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        work, saved = ctx.work, ctx.saved_tensors
        wanted = [number for number, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        gradients: list[Any] = [None] * len(saved)
        for block in work.blocks():
            arguments = work.cut([None if each is None else each.detach() for each in saved], block)
            inputs = [arguments[number].requires_grad_() for number in wanted]
            with torch.enable_grad():
                results = work(arguments)
            outputs, given = [], []
            for result, gradient in zip(results, upstream, strict=True):
                if gradient is not None and result.requires_grad:
                    outputs.append(result)
                    given.append(gradient if work.summed else gradient[block])
            found = torch.autograd.grad(outputs, inputs, given, allow_unused=True)
            for number, part in zip(wanted, found, strict=True):
                if part is None:
                    continue
                if number >= work.by_unit:
                    gradients[number] = _widened(gradients[number], part)
                    continue
                if gradients[number] is None:
                    gradients[number] = _unit_major(part, work.units)
                gradients[number][block] = part
        return None, *gradients


def takes_blocks(units: int, values_per_unit: int, device: str) -> bool:
    if torch.compiler.is_exporting():  # for any batch size
        return False
    values = units * max(values_per_unit, _LEAST_WIDTH)
    return (simulated.device.get() or device) == "cpu" and units > WHOLE_UNITS and values > WHOLE_VALUES


def _run(function: Callable[..., Any], by_unit: Sequence[Tensor], shared: Sequence[Any], summed: bool) -> Any:
    units = by_unit[0].shape[-2]
    width = max(each.numel() for each in by_unit) // units
    if not takes_blocks(units, width, by_unit[0].device.type):
        return function(*by_unit, *shared)
    size = max(1, BLOCK_VALUES * torch.get_num_threads() // max(width, _LEAST_WIDTH))
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    arguments, structure = tree_flatten([*by_unit, *shared])
    return _InBlocks.apply(
        _Work(function, structure, len(by_unit), units, size, summed, autocast), *arguments
    )


def for_each_unit(function: Callable[..., Result], by_unit: Sequence[Tensor], *shared: Any) -> Result:
    """`function(*by_unit, *shared)`, for a function that treats each unit alone.

    `by_unit` and the results have the units on their last axis but one. `shared` are tensors, None, or
    tuples of those. A tensor that the function reads from anywhere else gets no gradient.
    """
    return _run(function, by_unit, shared, summed=False)


def summed_over_units(function: Callable[..., Result], by_unit: Sequence[Tensor], *shared: Any) -> Result:
    """As `for_each_unit`, for a function whose results are sums over the units."""
    return _run(function, by_unit, shared, summed=True)


# What follows from a model's weights alone. For a whole brain, it costs more than all else in a small batch.

_known: ContextVar[dict[Hashable, Any] | None] = ContextVar("known", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Marks a pass over samples in which no weight changes, and none needs a gradient."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def once_in_pass(function: Callable[..., Result], *arguments: object) -> Result:
    """`function(*arguments)`, which inside `fixed_weights` is computed only the first time."""
    known, key = _known.get(), (function, *arguments)
    if known is None:
        return function(*arguments)
    if key not in known:
        with torch.no_grad():
            known[key] = function(*arguments)
    return known[key]

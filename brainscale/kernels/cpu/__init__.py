"""The fused CPU back end: autograd around `tiles.py`. It is float32, and saves little but its input."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from brainscale.kernels import flops
from brainscale.kernels.cpu import buffers, tiles
from brainscale.kernels.cpu.buffers import Packed, Transposed, allocate, padded, whole_lanes
from brainscale.kernels.cpu.simd import LANES, Matrix
from brainscale.kernels.cpu.threads import Plan, side_by_side
from brainscale.kernels.reference import Weights
from brainscale.kernels.simulated import MAX_FUSED_PROJECTION

_NONE = np.empty((0, 0), np.float32)
_NO_STATES = np.empty((0, 0, 0), np.float32)


def _matrix(tensor: Tensor | None) -> Matrix:
    return _NONE if tensor is None else tensor.detach().numpy().reshape(-1, tensor.shape[-1])


def _pack(weights: Weights) -> Packed:
    channels, states = weights.A.shape
    w = Packed(
        *(_matrix(each).T if each is not None and each.ndim > 1 else _matrix(each) for each in weights)
    )
    A = w.A.reshape(states, -1, LANES).transpose(1, 0, 2).reshape(channels // LANES, -1)
    x_bias = w.x_bias if len(w.x_bias) else np.zeros((1, w.x_proj.shape[1]), np.float32)
    return Packed(*padded(list(w._replace(A=A, x_bias=x_bias))))


def _unpack(gradients: Packed, like: Weights) -> list[Tensor | None]:
    states = like.A.shape[1]
    A = gradients.A.reshape(-1, states, LANES).transpose(1, 0, 2).reshape(states, -1)
    return [
        None if weight is None else torch.from_numpy(matrix.T[: len(weight)].reshape(weight.shape).copy())
        for matrix, weight in zip(gradients._replace(A=A), like, strict=True)
    ]


def _handed_over(
    plan: Plan, w: Packed, backward: bool, summarise: Callable[[np.ndarray, Matrix, Matrix], None]
) -> list[Matrix]:
    """The state, or its gradient, with which each part starts.

    The scan is linear in its state. So runs of tiles are scanned from zero side by side, and then chained.
    """

    def from_zero(handover: tuple[int, range]) -> tuple[Matrix, Matrix]:
        _, (added, elapsed) = allocate([w.A.shape, w.D.shape])
        summarise(plan.bounds(handover[1]), added, elapsed)
        return np.exp(w.A * np.tile(elapsed.reshape(-1, LANES), w.A.shape[1] // LANES)), added

    _, starts = allocate([w.A.shape] * len(plan.parts))
    handovers, state = plan.handovers(backward), np.zeros_like(w.A)
    for (number, run), (decay, added) in zip(handovers, side_by_side(from_zero, handovers), strict=True):
        state = (
            decay * state + added if plan.is_inside_a_sequence(run.stop if backward else run.start) else added
        )
        starts[number - 1 if backward else number + 1][:] = state
    return starts


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: bool, x: Tensor, *tensors: Any) -> Tensor:
        weights, tokens = Weights(*tensors), _matrix(x)
        w, plan = _pack(weights), Plan(len(x), x.shape[1], weights.conv_weight.shape[1])
        out = x.new_empty(*x.shape[:2], len(weights.D if weights.out_proj is None else weights.out_proj))
        kept = x.new_empty(plan.continued(plan.tiles).stop * training, *w.A.shape)

        def run(bounds: np.ndarray, *results: np.ndarray) -> None:
            tiles.forward(tokens, bounds, plan.length, w, buffers.activations(w, plan.rows, False), *results)

        def work(job: tuple[range, Matrix]) -> None:
            part, h = job
            run(plan.bounds(part), h, kept.numpy()[plan.continued(part)], _matrix(out), _NONE)

        states = _handed_over(
            plan, w, False, lambda bounds, h, elapsed: run(bounds, h, _NO_STATES, _NONE, elapsed)
        )
        side_by_side(work, list(zip(plan.parts, states, strict=True)))
        ctx.save_for_backward(x, kept, *weights)
        ctx.packed, ctx.plan = w, plan
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, kept, *tensors = ctx.saved_tensors
        weights, d_x = Weights(*tensors), x.new_empty(x.shape)
        w, plan = ctx.packed, ctx.plan
        back = Transposed(*padded([_matrix(getattr(weights, name)) for name in Transposed._fields]))
        upstream, d_tokens, shapes = _matrix(d_out.contiguous()), _matrix(d_x), [each.shape for each in w]

        def inputs(bounds: np.ndarray) -> Sequence[Any]:
            space = buffers.activations(w, plan.rows, True), buffers.gradients(w, plan.rows)
            return _matrix(x), bounds, plan.length, w, back, *space

        def work(job: tuple[range, Matrix]) -> tuple[Matrix, Matrix]:
            (part, d_h), (recent, d_w) = job, allocate(shapes)
            _, (summed, d_halo) = allocate([recent.shape, (len(w.conv_weight) - 1, x.shape[2])])
            states, sums = kept.numpy()[plan.continued(part)], (Packed(*d_w), recent, summed)
            tiles.backward(*inputs(plan.bounds(part)), states, upstream, d_h, d_tokens, d_halo, *sums)
            return summed, d_halo

        d_states = _handed_over(
            plan, w, True, lambda bounds, *results: tiles.backward_state(*inputs(bounds), upstream, *results)
        )
        results = side_by_side(work, list(zip(plan.parts, d_states, strict=True)))
        # The threads' results are added in a fixed order, so that they repeat.
        total, d_w = allocate(shapes)
        for part, (summed, d_halo) in zip(plan.parts, results, strict=True):
            total += summed
            if plan.is_inside_a_sequence(part.start):
                start = plan.bounds(part)[0]
                d_tokens[start - len(d_halo) : start] += d_halo
        return None, d_x, *_unpack(Packed(*d_w), weights)


def _widened(tensor: Any, axis: int, halves: int = 1) -> Any:
    """Pads each half of an axis with zeros, to whole lanes."""
    if tensor is None or tensor.shape[axis] % (halves * LANES) == 0:
        return tensor
    split = tensor.movedim(axis, -1).unflatten(-1, (halves, -1))
    return F.pad(split, (0, whole_lanes(split.shape[-1]) - split.shape[-1])).flatten(-2).movedim(-1, axis)


def block(x: Tensor, weights: Weights) -> Tensor:
    if weights.in_proj is not None and weights.out_proj is not None:
        if weights.in_proj.numel() > MAX_FUSED_PROJECTION:
            inner = block(F.linear(x, weights.in_proj), weights._replace(in_proj=None, out_proj=None))
            return F.linear(inner, weights.out_proj)
        width, halves = len(weights.out_proj), 1
    else:
        width, halves = len(weights.D), 2
    w: Any = Weights._make(each if each is None else each.float() for each in weights)
    w = w._replace(
        in_proj=_widened(_widened(w.in_proj, 0, 2), 1),
        x_proj=_widened(w.x_proj, 1),
        out_proj=_widened(_widened(w.out_proj, 0), 1),
        **{
            name: _widened(getattr(w, name), 0)
            for name in ("conv_weight", "conv_bias", "dt_weight", "dt_bias", "A", "D")
        },
    )
    out = _Block.apply(torch.is_grad_enabled(), _widened(x.float(), 2, halves).contiguous(), *w)
    fused = weights.in_proj, weights.x_proj, weights.dt_weight, weights.out_proj
    out = flops.noted(out, 2 * sum(each.numel() for each in fused if each is not None))
    return (out if out.shape[2] == width else out[..., :width]).to(x.dtype)

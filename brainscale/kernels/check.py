"""Compares a back end with the reference, in its output and in every gradient."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from brainscale.kernels import reference
from brainscale.kernels.reference import Weights

Block = Callable[[Tensor, Weights], Tensor]

# Loose enough for matrix products in TF32. A faulty kernel is off by far more.
_TOLERANCE = 1e-2


def example(
    batch: int, length: int, width: int, channels: int, states: int = 16, taps: int = 4, rank: int = 2
) -> tuple[Tensor, Weights]:
    """A seeded input and weights, with decays slow enough that a lost state shows."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def linear(outputs: int, inputs: int) -> Tensor:
        return normal(outputs, inputs) / inputs**0.5

    return normal(batch, length, width), Weights(
        in_proj=linear(2 * channels, width),
        conv_weight=linear(channels, taps),
        conv_bias=normal(channels),
        x_proj=linear(rank + 2 * states, channels),
        x_bias=None,
        dt_weight=linear(channels, rank),
        dt_bias=normal(channels) - 2,
        A=-(normal(channels, states) - 1).exp(),
        D=normal(channels),
        out_proj=linear(width, channels),
    )


def results(
    block: Block, x: Tensor, weights: Weights, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """The output, and the gradients of a seeded loss."""
    given = {name: each for name, each in {"input": x, **weights._asdict()}.items() if each is not None}
    leaves = {name: each.detach().to(device, dtype).requires_grad_() for name, each in given.items()}
    out = block(leaves["input"], Weights._make(map(leaves.get, Weights._fields)))
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    gradients = torch.autograd.grad((out * upstream.to(device)).sum(), list(leaves.values()))
    return {"output": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def errors(block: Block, x: Tensor, weights: Weights, device: torch.device | str) -> dict[str, float]:
    """Gives the error of each of `results`, relative to its largest value in the reference in float64."""
    ours, exact = (
        results(block, x, weights, device),
        results(reference.block, x, weights, "cpu", torch.float64),
    )
    return {
        name: float((ours[name].cpu() - value).abs().max() / value.abs().max().clamp(min=1e-30))
        for name, value in exact.items()
    }


def disagreement(block: Block, device: torch.device) -> str | None:
    """What is wrong on a small input that spans several chunks, if anything is."""
    # A new thread is outside the caller's autocast, no_grad and activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(lambda: errors(block, *example(2, 70, 12, 48), device)).result()
    wrong = [name for name, error in found.items() if not error <= _TOLERANCE]
    return f"it disagrees with the reference in {', '.join(wrong)}" if wrong else None

"""Masks and scan orders. A causal scan ignores what comes last, so that is where masked tokens go."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from brainscale.config.model import ModelConfig
from brainscale.models.inputs import Batch
from brainscale.models.mamba import Mamba


def masked_mean(values: Tensor, mask: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """`mask` has one axis for each of the values' axes, and broadcasts along those that are kept."""
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def valid_first(order: Tensor, valid: Tensor) -> Tensor:
    """Moves the indices of masked tokens to the end of each row of `order`."""
    return order.gather(-1, (~valid).gather(-1, order).argsort(dim=-1, stable=True))


def take(tokens: Tensor, order: Tensor) -> Tensor:
    """Picks `order` (batch × count) from batch × tokens × features."""
    batch, count, features = tokens.shape
    rows = order + torch.arange(0, batch * count, count, device=order.device)[:, None]
    return tokens.reshape(-1, features).index_select(0, rows.flatten()).view(batch, -1, features)


def scan_in_order(scan: nn.Module, tokens: Tensor, order: Tensor) -> Tensor:
    """Scans batch × tokens × features along `order` (batch × sequences × length), then undoes the order."""
    flat = order.flatten(1)
    outputs = scan(take(tokens, flat).view(-1, order.shape[-1], tokens.shape[-1]))
    positions = torch.arange(flat.shape[1], device=flat.device).expand_as(flat)
    return take(outputs.reshape(*flat.shape, -1), torch.empty_like(flat).scatter_(1, flat, positions))


def dropout(values: Tensor, rate: float, batch: Batch, purpose: str, training: bool) -> Tensor:
    if not (training and rate):
        return values
    return values * (batch.uniform(purpose, *values.shape[1:]) >= rate) / (1 - rate)


@dataclass(frozen=True)
class Noise:
    """Adds uniform noise to features in training, which penalises a weight as ridge regression does.

    With no batch, or a `level` of 0, it adds none.
    """

    batch: Batch | None = None
    level: float = 0.0
    of_people: float = 1.0  # the share of that level for the noise that imitates how people differ

    def __call__(self, values: Tensor, purpose: str, spread: Tensor | float) -> Tensor:
        """`values` has a row for each window of each sample. `spread` is the noise's at a level of 1."""
        if self.batch is None or not self.level:
            return values
        # The second axis varies slowest, so that padding along it changes no other draw.
        windows = len(values) // len(self.batch.lengths)
        draws = self.batch.uniform(purpose, values.shape[1], windows, *values.shape[2:]).transpose(1, 2)
        return values + (draws.flatten(0, 1) - 0.5) * (math.sqrt(12) * self.level * spread)


NO_NOISE = Noise()


def recomputed(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Keeps only the arguments for the backward pass, which then runs `function` again."""
    if not torch.is_grad_enabled():
        return function(*tensors)
    return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False)


class NormedMamba(nn.Module):
    """Eq. 5 of BrainMamba: a Mamba block on normalised tokens."""

    zero3 = "fused"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.mamba = Mamba(config.width, config.state, expand=config.expand, selective=config.selective)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mamba(self.norm(tokens))


class Readout(nn.Module):
    """The Mamba readout: the last output of a scan along the units, or the sum of one each way."""

    def __init__(self, config: ModelConfig, bidirectional: bool, adds_mean: bool) -> None:
        super().__init__()
        self.adds_mean = adds_mean
        self.forwards = NormedMamba(config)
        self.backwards = NormedMamba(config) if bidirectional else None

    def forward(self, encodings: Tensor, order: Tensor, present: Tensor) -> Tensor:
        last = (present.sum(1, keepdim=True) - 1).clamp(min=0)
        summary = take(self.forwards(take(encodings, order)), last)[:, 0]
        if self.backwards:
            reverse = valid_first(order.flip(1), present)
            summary = summary + take(self.backwards(take(encodings, reverse)), last)[:, 0]
        return summary + masked_mean(encodings, present[..., None], 1) if self.adds_mean else summary

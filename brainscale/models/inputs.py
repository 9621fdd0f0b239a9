"""What the models are given: a batch of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class Encoded(NamedTuple):
    """All that a head reads from the encoder and its front end. What the model has no use for is empty."""

    views: Tensor  # batch × units × the views' widths
    order: Tensor  # batch × units
    means: Tensor  # batch × units
    tangent: Tensor  # batch × regions × (bands · regions)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not make the host wait."""
    if device.type == "cpu" or tensor.device.type != "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Batch:
    signal: Tensor  # batch × windows × units × time
    neighbours: Tensor  # batch × windows × units × k, -1 where there is none
    present: Tensor  # batch × units; False for a missing unit
    lengths: Tensor  # batch; the time points before the padding
    seeds: tuple[int, ...] | None = None  # one per sample while training, else None
    encoded: Encoded | None = None  # from a frozen encoder, where it was computed beforehand

    @classmethod
    def of(cls, samples: Sequence[Any], seeds: tuple[int, ...] | None = None) -> Self:
        """Stacks a store's samples, padding them to the longest."""
        lengths = [sample.signal.shape[-1] for sample in samples]
        signal = np.zeros((len(samples), *samples[0].signal.shape[:-1], max(lengths)), np.float32)
        for row, sample, length in zip(signal, samples, lengths, strict=True):
            row[..., :length] = sample.signal
        neighbours = np.stack([sample.neighbours for sample in samples])
        present = np.stack([sample.present for sample in samples])
        signals, graphs, masks = map(torch.from_numpy, (signal, neighbours, present))
        return cls(signals, graphs, masks, torch.tensor(lengths), seeds)

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {k: sent(v, device) for k, v in values.items() if isinstance(v, Tensor)}
        if self.encoded is not None:
            moved["encoded"] = Encoded(*(sent(part, device) for part in self.encoded))
        return replace(self, **moved)

    @property
    def in_time(self) -> Tensor:
        """Batch × time; False in the padding."""
        return torch.arange(self.signal.shape[-1], device=self.signal.device) < self.lengths[:, None]

    def masked_signal(self) -> Tensor:
        """The signal with zeros for missing units and padding, whatever they held."""
        return torch.where(self.present[:, None, :, None] & self.in_time[:, None, None], self.signal, 0)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Batch × shape random numbers that depend on each sample's seed, and not on its company."""
        assert self.seeds is not None
        generators = (np.random.default_rng([seed, *purpose.encode()]) for seed in self.seeds)
        noise = np.stack([generator.random(shape, np.float32) for generator in generators])
        return sent(torch.from_numpy(noise), self.signal.device)

"""What the models are given: a batch of samples, and the fixed layout of the units."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.features.components import anchor_distances, components


@dataclass(frozen=True)
class Batch:
    signal: Tensor  # batch × windows × units × time
    neighbours: Tensor  # batch × windows × units × k, -1 where there is none
    present: Tensor  # batch × units; False for a missing unit
    lengths: Tensor  # batch; the time points before the padding
    seeds: tuple[int, ...] | None = None  # one per sample while training, else None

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
        moved: dict[str, Any] = {k: v.to(device) for k, v in values.items() if isinstance(v, Tensor)}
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
        return torch.from_numpy(noise).to(self.signal.device)


@dataclass(frozen=True)
class Shape:
    """What a model needs to know of its training samples."""

    windows: int
    shortest: int
    longest: int


class Anatomy(nn.Module):
    """Each unit's system, component and positional encoding, saved with the weights."""

    system: Tensor
    component: Tensor
    position_code: Tensor

    def __init__(self, system: Tensor, component: Tensor, position_code: Tensor) -> None:
        super().__init__()
        self.register_buffer("system", system)
        self.register_buffer("component", component)
        self.register_buffer("position_code", position_code)
        self.units, self.systems, self.components = (
            len(system),
            int(system.max()) + 1,
            int(component.max()) + 1,
        )

    @classmethod
    def of(cls, positions: np.ndarray, systems: Sequence[str], component_count: int, anchors: int) -> Self:
        system = np.unique(np.asarray(systems, str), return_inverse=True)[1]
        return cls(
            torch.from_numpy(system),
            torch.from_numpy(components(positions, system, component_count)),
            torch.from_numpy(anchor_distances(positions, system, anchors)).float(),
        )

    def pool(self, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's mean over its present units, and whether it has any.

        values: batch × windows × units × features. Returns the same for components, and batch × components.
        """
        members = nn.functional.one_hot(self.component, self.components).T * present[:, None].to(values.dtype)
        counts = members.sum(-1)
        # A product, because scattered sums on a GPU do not repeat.
        return (members / counts.clamp(min=1)[..., None])[:, None] @ values, counts > 0

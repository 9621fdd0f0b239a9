"""The classical features of a sample, which a head's `linear` member and the baselines both read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.inputs import Average, Batch
from brainscale.models.whitening import EvokedResponse, TangentSpace

_MOST_BINS, _MOST_COURSE_VALUES = 20, 2**16
_FEWEST_REGIONS, _MOST_REGIONS = 64, 400


@dataclass(frozen=True)
class Bins:
    """Equal stretches that cover the shortest training window."""

    count: int  # in each window; 0 where the channels are too many for even one
    points: int

    @classmethod
    def of(cls, shape: Shape, channels: int) -> Self:
        most = min(shape.shortest, _MOST_BINS, _MOST_COURSE_VALUES // (channels * shape.windows))
        points = math.ceil(shape.shortest / max(most, 1))
        return cls(math.ceil(shape.shortest / points) if most else 0, points)

    @classmethod
    def of_course(cls, shape: Shape, channels: int) -> Self:
        """None, unless the windows start at events and there is more than their mean to tell."""
        bins = cls.of(shape, channels)
        return bins if shape.at_events and bins.count * shape.windows > 1 else cls(0, bins.points)

    def __call__(self, signal: Tensor) -> Tensor:
        """Batch × channels × bins of all windows, from batch × windows × channels × time."""
        fitted = F.pad(signal, (0, self.count * self.points - signal.shape[-1]))
        return fitted.unflatten(-1, (self.count, self.points)).mean(-1).transpose(1, 2).flatten(2)


def upper_cells(matrices: Tensor) -> Tensor:
    """Flattens the upper triangles of symmetric matrices. A cell above the diagonal stands for two."""
    size = matrices.shape[-1]
    rows, columns = torch.triu_indices(size, size, device=matrices.device)
    return matrices[..., rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))


def default_regions(shape: Shape) -> int:
    """Chooses how many clusters of units the covariance is taken between."""
    # A short stretch of fMRI says little of the covariance of many regions. Sensors are best left unpooled.
    return _MOST_REGIONS if shape.rate else min(max(2 * shape.longest, _FEWEST_REGIONS), _MOST_REGIONS)


def suitable_blocks(spec: InputSpec) -> list[str]:
    """Names the blocks of features that can say something about such samples."""
    shape = spec.shape
    suits = {
        "means": shape.has_means,
        "tangent": shape.has_connectivity,
        "time course": Bins.of_course(shape, len(spec.units)).count > 0,
    }
    return [name for name, suited in suits.items() if suited]


class ClassicalFeatures(nn.Module):
    """Computes blocks of classical features. It has no parameters, and is differentiable in the signal.

    Parameters
    ----------
    spec : InputSpec
        The units and the shape of the training samples.
    regions : int, optional
        The most clusters of units whose covariance is taken. Unset, it follows from the shape.
    blocks : sequence of str, optional
        The blocks to compute, in order. Unset, all that suit the data.

    Attributes
    ----------
    sizes : dict of str to int
        The blocks, in order, and the number of features in each.
    """

    def __init__(
        self, spec: InputSpec, regions: int | None = None, blocks: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        shape, units = spec.shape, len(spec.units)
        blocks = suitable_blocks(spec) if blocks is None else blocks
        self.windows = shape.windows
        self.anatomy = Anatomy.of(spec.units, regions=regions or default_regions(shape))
        regions = self.anatomy.regions.count
        self.evoked = EvokedResponse(units) if "means" in blocks else None
        self.tangent = TangentSpace(regions, shape) if "tangent" in blocks else None
        self.course = Bins.of_course(shape, units)
        sizes = {
            "means": units,
            "tangent": self.tangent.bands * regions * (regions + 1) // 2 if self.tangent else 0,
            "time course": units * shape.windows * self.course.count,
        }
        self.sizes = {name: sizes[name] for name in blocks if sizes[name]}

    def fit(self, average: Average) -> None:
        """Takes the statistics that the blocks need from the training samples. It reads no label."""
        if self.tangent:
            self.tangent.fit(average, self.anatomy)
        if self.evoked:
            self.evoked.fit(average)

    def forward(self, batch: Batch) -> Tensor:
        """Gives batch × features, with the blocks side by side in the order of `sizes`."""
        if batch.signal.shape[1:3] != (self.windows, self.anatomy.units):
            raise ValueError(
                f"This model takes {self.windows} window(s) of {self.anatomy.units} units per sample, "
                f"not {batch.signal.shape[1]} of {batch.signal.shape[2]}."
            )
        signal = batch.masked_signal()
        with torch.autocast(signal.device.type, enabled=False):
            return torch.cat([self._block(name, batch, signal).flatten(1) for name in self.sizes], 1)

    def _block(self, name: str, batch: Batch, signal: Tensor) -> Tensor:
        if name == "means" and self.evoked:
            return self.evoked(batch, signal).mean(1)
        if name == "tangent" and self.tangent:
            rows = self.tangent(batch, signal, self.anatomy).mean(1)
            return upper_cells(rows.unflatten(2, (self.tangent.bands, -1)).transpose(1, 2))
        return self.course(signal)

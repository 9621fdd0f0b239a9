"""Where a set of units lies: among themselves, and among the units that a model knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
import torch
import xxhash
from torch import Tensor

from brainscale.data.units import SAME_PLACE_MM, UnitSet, spatial_clusters
from brainscale.models.edges import Edges
from brainscale.models.inputs import sent

_CLUSTERS = 4096
_NEIGHBOURS, _INTERPOLATED = 8, 4
# An offset reaches about this share of the distance between known units.
_REACH = 0.6
_FAR_MM = 1000.0


def placed(units: UnitSet) -> np.ndarray:
    """A unit without a position gets one from its name, far from the head and from the others."""
    positions = units.positions.copy()
    for index in np.flatnonzero(np.isnan(positions).any(1)):
        digest = xxhash.xxh3_64_digest(str(units.names[index]).casefold().encode())
        positions[index] = _FAR_MM * (1 + np.frombuffer(digest, "<u2", 3) / 2**15)
    return positions


def anchors_of(units: UnitSet, most: int | None) -> UnitSet:
    """The places that have an offset of their own, in a model that trains on these units.

    They are the units themselves or, for more than `most` of them, the centres of their clusters.
    """
    if most is None or len(units) <= most:
        return units
    positions = pd.DataFrame(placed(units), columns=["x", "y", "z"])
    centres = positions.groupby(spatial_clusters(positions.to_numpy(), _CLUSTERS)).mean()
    return UnitSet(centres.assign(name=[f"centre {i}" for i in centres.index], system=""), units.modality)


def _nearest(points: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    return scipy.spatial.KDTree(points).query(queries, list(range(1, min(count, len(points)) + 1)))


def _spacing(points: np.ndarray) -> float:
    distinct = np.unique(points, axis=0)
    return max(float(np.median(_nearest(distinct, distinct, 2)[0][:, -1])), SAME_PLACE_MM)


def _same_unit(units: UnitSet, known: UnitSet) -> np.ndarray:
    """Each unit's row in `known`, or -1. Sensors go by name alone, as each head puts them elsewhere."""
    rows = {str(name).casefold(): row for row, name in enumerate(known.names)}
    match = np.array([rows.get(str(name).casefold(), -1) for name in units.names])
    if units.modality == "fmri":
        match[np.abs(placed(units) - placed(known)[match]).max(1) > SAME_PLACE_MM] = -1
    return match


def _interpolation(units: UnitSet, known: Sequence[UnitSet]) -> tuple[np.ndarray, np.ndarray]:
    """A known unit has its own offset. Any other has a mean of those near it, which fades with distance."""
    starts = np.cumsum([0, *map(len, known)])
    if units in known:
        return starts[known.index(units)] + np.arange(len(units))[:, None], np.ones((len(units), 1))
    points = np.concatenate([placed(each) for each in known])
    spacing = np.concatenate([np.full(len(each), _spacing(placed(each))) for each in known])
    distances, rows = _nearest(points, placed(units), _INTERPOLATED)
    shares = np.exp(-0.5 * (distances / (_REACH * spacing[rows])) ** 2)
    shares /= shares.sum(1, keepdims=True).clip(min=0.01)
    for start, each in zip(starts, known, strict=False):
        match = _same_unit(units, each)
        rows[match >= 0, 0] = start + match[match >= 0]
        shares[match >= 0] = np.eye(shares.shape[1])[0]
    return rows, shares


def _edges(positions: Tensor, sources: Tensor, spacing: float) -> tuple[Edges, Tensor]:
    lengths = (positions[sources] - positions[:, None]).norm(dim=2) / spacing
    return Edges(sources), lengths.clamp(max=10)


@dataclass(frozen=True, eq=False)
class Geometry:
    """Only the decoder reads the neighbours, so they are found when it first asks."""

    points: np.ndarray  # units × 3, in mm
    anchors: Tensor  # units × j: the rows of the offsets that make up each unit's own
    shares: Tensor  # the weights of those rows

    @classmethod
    def of(cls, units: UnitSet, known: Sequence[UnitSet], device: torch.device) -> Self:
        """`known` are the anchors of the sets that the model was built for, in the order of its offsets."""
        rows, shares = map(torch.from_numpy, _interpolation(units, known))
        return cls(placed(units), sent(rows, device), sent(shares.float(), device))

    @cached_property
    def positions(self) -> Tensor:
        return sent(torch.from_numpy(self.points).float(), self.anchors.device)

    @cached_property
    def spacing(self) -> float:
        """The typical distance to the nearest unit."""
        return _spacing(self.points)

    @cached_property
    def _around(self) -> np.ndarray:
        """The rows of each unit and of the others nearest to it."""
        return _nearest(self.points, self.points, _NEIGHBOURS + 1)[1]

    @cached_property
    def neighbours(self) -> tuple[Edges, Tensor]:
        """The edges from the nearest others, and their lengths as multiples of `spacing`."""
        # A unit is its own neighbour only where there is no other.
        rows = self._around[:, min(1, len(self.points) - 1) :]
        return _edges(self.positions, sent(torch.from_numpy(rows.copy()), self.anchors.device), self.spacing)

    def random_patches(self, count: int, size: int, seed: int) -> np.ndarray:
        """Count × size: the rows of the units around random ones. Patches may overlap."""
        centres = np.random.default_rng(seed).choice(len(self.points), count, replace=False)
        return self._around[np.sort(centres), :size]

    def part(self, patches: np.ndarray) -> "Part":
        """The units of these patches alone. A unit's neighbours are the others of its patch."""
        device, size = self.anchors.device, patches.shape[1]
        index = sent(torch.from_numpy(patches.flatten()), device)
        places = torch.arange(len(index), device=device)[:, None]
        others = places - places % size + (places + torch.arange(1, size, device=device)) % size
        positions = self.positions[index]
        edges = _edges(positions, others, self.spacing)
        return Part(positions, self.anchors[index], self.shares[index], edges)


class Part(NamedTuple):
    """What a model reads of a `Geometry`, for some of its units."""

    positions: Tensor
    anchors: Tensor
    shares: Tensor
    neighbours: tuple[Edges, Tensor]

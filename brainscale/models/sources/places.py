"""Each unit's weights, as a function of where it is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.features.unit_sets import UnitSet
from brainscale.models.blocks import Affine, for_each_unit
from brainscale.models.edges import weighted_rows
from brainscale.models.sources.geometry import Geometry, anchors_of, geometry_of

_WAVES, _LONGEST_MM, _SHORTEST_MM = 64, 400, 40
# The shortest waves start at this share of the longest's amplitude, so that the first filters are smooth.
_LEAST_AMPLITUDE = 0.2
# Adam moves every weight at one pace, and an offset has only its own unit to learn from.
_OFFSET_GAIN = 10.0
# Neighbouring voxels share their noise, so more units than this are no more evidence.
_INDEPENDENT_UNITS = 300
KEY_WIDTH = 8


class UnitWeights(NamedTuple):
    loadings: Tensor  # units × sources: how each source shows in each unit
    precision: Tensor  # units × 1: the inverse variance of what the sources leave
    code: Tensor  # units × the graph's width
    keys: Tensor  # units × (2 · KEY_WIDTH), from which an edge gets its weight
    geometry: Geometry


class Places(nn.Module):
    """An MLP of Fourier features of a unit's position, plus a learnt offset at each known unit."""

    zero3 = "fused"
    frequencies: Tensor
    amplitudes: Tensor

    def __init__(self, unit_sets: Sequence[UnitSet], sources: int, code_width: int) -> None:
        super().__init__()
        self.sizes = [sources, 1, code_width, 2 * KEY_WIDTH]
        self.known = [anchors_of(units) for units in dict.fromkeys(unit_sets)]
        self._geometries: dict[tuple[UnitSet, torch.device], Geometry] = {}
        size = sum(self.sizes)

        directions = nn.functional.normalize(torch.randn(3, _WAVES), dim=0)
        wavelengths = torch.logspace(math.log10(_LONGEST_MM), math.log10(_SHORTEST_MM), _WAVES)
        amplitudes = torch.logspace(0, math.log10(_LEAST_AMPLITUDE), _WAVES)
        self.register_buffer("frequencies", 2 * math.pi * directions / wavelengths)
        self.register_buffer("amplitudes", (amplitudes / amplitudes.norm()).repeat(2))

        self.linear = nn.Linear(2 * _WAVES, size)
        self.hidden = nn.Linear(2 * _WAVES, 2 * _WAVES)
        self.bend = nn.Linear(2 * _WAVES, size, bias=False)
        self.offsets = nn.Parameter(torch.zeros(sum(map(len, self.known)), size))
        nn.init.normal_(self.linear.weight)
        nn.init.normal_(self.hidden.weight)
        nn.init.zeros_(self.linear.bias)
        nn.init.zeros_(self.bend.weight)

    def geometry(self, units: UnitSet) -> Geometry:
        device = self.frequencies.device
        if (units, device) not in self._geometries:
            self._geometries[units, device] = geometry_of(units, self.known, device)
        return self._geometries[units, device]

    def offsets_at(self, units: UnitSet) -> Tensor:
        geometry = self.geometry(units)
        return weighted_rows(self.offsets, geometry.anchors, geometry.shares)

    def _weights_at(
        self, positions: Tensor, anchors: Tensor, shares: Tensor, offsets: Tensor, *layers: Affine
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        linear, hidden, bend = layers
        angles = positions.to(self.frequencies.dtype) @ self.frequencies
        waves = torch.cat([angles.sin(), angles.cos()], 1) * self.amplitudes
        smooth = linear(waves) + bend(nn.functional.gelu(hidden(waves)))
        weights = smooth.add(weighted_rows(offsets, anchors, shares), alpha=_OFFSET_GAIN)
        loadings, noise, code, keys = weights.split(self.sizes, 1)
        # At first the sources explain about as much as they leave. The bound keeps the solution well posed.
        precision = (4 * torch.tanh(0.3 / 4 * noise)).exp()
        return loadings * (0.5 / math.sqrt(self.sizes[0])), precision, code, keys

    def forward(self, units: UnitSet) -> UnitWeights:
        geometry = self.geometry(units)
        places = geometry.positions, geometry.anchors, geometry.shares
        layers = map(Affine.of, (self.linear, self.hidden, self.bend))
        with torch.autocast(self.frequencies.device.type, enabled=False):
            loadings, precision, code, keys = for_each_unit(self._weights_at, places, self.offsets, *layers)
        return UnitWeights(
            loadings, precision * (3 * min(1, _INDEPENDENT_UNITS / len(units))), code, keys, geometry
        )

"""The first step of the default encoder: from any units, with some values hidden, to a few sources.

Each unit's weights come from its position. The sources are the ridge regression of the visible values on
them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.data.units import UnitSet
from brainscale.kernels import simulated
from brainscale.models.blocks import Affine, for_each_unit, once_in_pass, summed_over_units, takes_blocks
from brainscale.models.edges import weighted_rows
from brainscale.models.geometry import Geometry, Part, anchors_of
from brainscale.models.inputs import require_repetition_times, sent

# Rates that differ by less than this share count as equal.
SAME_RATE = 0.01
_WAVES, _LONGEST_MM, _SHORTEST_MM = 64, 400, 40
# The shortest waves start at this share of the longest's amplitude, so that the first filters are smooth.
_LEAST_AMPLITUDE = 0.2
# Adam moves every weight at one pace, and an offset has only its own unit to learn from.
_OFFSET_GAIN = 10.0
# Neighbouring voxels share their noise, so more units than this are no more evidence.
_INDEPENDENT_UNITS = 300
KEY_WIDTH = 8
_SHORT_WINDOW = 16
# Gradient steps with momentum, which are stable for any mask and fastest with half of the units hidden.
_ITERATIONS, _STEP, _MOMENTUM = 4, 1.6, 0.35


@dataclass(frozen=True)
class Series:
    """One window in each row. Make it with `BrainMamba.series`, which removes all that is not visible."""

    values: Tensor  # rows × units × time; zero where not visible
    visible: Tensor  # the same shape; 1 or 0
    lengths: Tensor  # rows: the time points before the padding
    ratio: np.ndarray  # rows: the model's time step over the row's own
    units: UnitSet
    scale: Tensor  # what the signal was divided by
    traced_ratio: Tensor | None = None  # in an export, where `ratio` has only its bounds
    part: np.ndarray | None = None  # as in `Batch`


def step_ratio(time_step: float | None, seconds: np.ndarray, typical: float | None) -> np.ndarray:
    """Divides the model's time step by each sample's.

    `typical` is the repetition time of the model's training samples. Only a model that was trained without
    one takes samples without one.
    """
    if time_step is None:
        return np.ones(len(seconds))
    require_repetition_times(seconds, typical)
    ratio = time_step / np.nan_to_num(seconds, nan=time_step)
    return np.where(np.abs(ratio - 1) < SAME_RATE, 1.0, ratio)


def traced_ratio(time_step: float | None, seconds: Tensor | None, windows: int) -> Tensor | None:
    """`step_ratio` for each window, where the repetition times are an input of an exported graph."""
    if time_step is None or seconds is None:
        return None
    ratio = (seconds.new_tensor(time_step) / seconds).repeat_interleave(windows)
    return ratio.where((ratio - 1).abs() >= SAME_RATE, 1)


def laid_out(signal: Tensor) -> Tensor:
    """The same values. In memory, a short window has its units last, or every loop would be a few long."""
    return signal.mT.contiguous().mT if signal.shape[-1] < _SHORT_WINDOW else signal


def row_products(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix @ rows`, with no copy of rows that are `laid_out`. Short ones make one product together."""
    if rows.shape[-1] < _SHORT_WINDOW:
        return F.linear(rows.mT.contiguous(), matrix).mT
    return torch.bmm(matrix.expand(len(rows), -1, -1), rows)


def resampled_lengths(lengths: Tensor, ratio: np.ndarray, traced: Tensor | None = None) -> Tensor:
    if (ratio == 1).all():
        return lengths
    steps = sent(torch.from_numpy(ratio), lengths.device) if traced is None else traced
    return ((lengths - 1) / steps).long() + 1


def resample(
    values: Tensor, lengths: Tensor, ratio: np.ndarray, count: int, traced: Tensor | None = None
) -> Tensor:
    """Rows × time × channels at `count` points that are `ratio` of the old steps apart.

    It interpolates linearly, and toward a lower rate widens that triangle so that every point counts.
    """
    rows, time, channels = values.shape
    if (ratio == 1).all():
        return values if count == time else F.pad(values, (0, 0, 0, count - time))
    device = values.device
    reach = math.ceil(max(1, ratio.max()))
    steps = (sent(torch.from_numpy(ratio), device) if traced is None else traced)[:, None, None]
    centres = torch.arange(count, device=device)[:, None] * steps
    taps = centres.long() + torch.arange(1 - reach, reach + 1, device=device)
    weights = (1 - (taps - centres).abs() / steps.clamp(min=1)).clamp(min=0)
    weights = weights * ((taps >= 0) & (taps < lengths[:, None, None]))
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)
    index = taps.clamp(0, time - 1) + time * torch.arange(rows, device=device)[:, None, None]
    flat = weighted_rows(values.reshape(-1, channels), index.flatten(0, 1), weights.flatten(0, 1))
    return flat.view(rows, count, channels)


class UnitWeights(NamedTuple):
    loadings: Tensor  # units × sources: how each source shows in each unit
    precision: Tensor  # units × 1: the inverse variance of what the sources leave
    code: Tensor  # units × the graph's width
    keys: Tensor  # units × (2 · KEY_WIDTH), from which an edge gets its weight
    geometry: Geometry | Part


class CoordinateEmbedding(nn.Module):
    """An MLP of Fourier features of a unit's position, plus a learnt offset at each known unit."""

    zero3 = "fused"
    frequencies: Tensor
    amplitudes: Tensor

    def __init__(self, unit_sets: Sequence[UnitSet], config: BrainMambaConfig) -> None:
        super().__init__()
        self.sizes = [config.sources, 1, config.graph_width, 2 * KEY_WIDTH]
        self.known = [anchors_of(units, config.most_offsets) for units in dict.fromkeys(unit_sets)]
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
            self._geometries[units, device] = Geometry.of(units, self.known, device)
        return self._geometries[units, device]

    def offsets_at(self, units: UnitSet) -> Tensor:
        return self._offsets(self.geometry(units))

    def _weights_at(
        self, positions: Tensor, offsets: Tensor, *layers: Affine
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        linear, hidden, bend = layers
        angles = positions.to(self.frequencies.dtype) @ self.frequencies
        waves = torch.cat([angles.sin(), angles.cos()], 1) * self.amplitudes
        smooth = linear(waves) + bend(nn.functional.gelu(hidden(waves)))
        weights = smooth.add(offsets, alpha=_OFFSET_GAIN)
        loadings, noise, code, keys = weights.split(self.sizes, 1)
        # At first the sources explain about as much as they leave. The bound keeps the solution well posed.
        precision = (4 * torch.tanh(0.3 / 4 * noise)).exp()
        return loadings * (0.5 / math.sqrt(self.sizes[0])), precision, code, keys

    def forward(self, units: UnitSet, part: np.ndarray | None = None) -> UnitWeights:
        """`part` has the patches of units that are wanted. Unset, all are."""
        geometry = self.geometry(units)
        return once_in_pass(self._weights, geometry) if part is None else self._weights(geometry.part(part))

    def _offsets(self, geometry: Geometry | Part) -> Tensor:
        return weighted_rows(self.offsets, geometry.anchors, geometry.shares)

    def _weights(self, geometry: Geometry | Part) -> UnitWeights:
        layers = map(Affine.of, (self.linear, self.hidden, self.bend))
        with torch.autocast(self.frequencies.device.type, enabled=False):
            places = geometry.positions, self._offsets(geometry)
            loadings, precision, code, keys = for_each_unit(self._weights_at, places, *layers)
        return UnitWeights(
            loadings, precision * (3 * min(1, _INDEPENDENT_UNITS / len(loadings))), code, keys, geometry
        )


class Loadings(Protocol):
    @property
    def loadings(self) -> Tensor: ...

    @property
    def precision(self) -> Tensor: ...


def _filters(weights: Loadings) -> tuple[Tensor, Tensor]:
    """Gives the loadings times their precision, and the sources' covariance when every unit is visible."""
    weighted = weights.loadings * weights.precision
    gram = weighted.T @ weights.loadings
    return weighted, torch.linalg.inv_ex(gram + torch.eye(len(gram), device=gram.device)).inverse


def _projected(values: Tensor, weighted: Tensor) -> Tensor:
    return row_products(weighted.T, values)


def _projected_error(
    values: Tensor, visible: Tensor, negated: Tensor, weighted: Tensor, sources: Tensor
) -> Tensor:
    return row_products(weighted.T, values.addcmul(row_products(negated, sources), visible))


def _mask_numbers(visible: Tensor) -> Tensor:
    """From units × time, a number that is the same for units that are visible at the same moments."""
    bits = np.packbits(visible.numpy() > 0, axis=1)
    words = pd.DataFrame(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 8))).view(np.int64))
    return torch.tensor(words.groupby(list(words), sort=False).ngroup().to_numpy())


def _error_by_masks(
    visible_rows: Tensor, weights: Loadings, projected: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """`_projected_error` with no pass over the units. None where too few of them share each mask.

    Voxels are hidden in a few patterns, and those with one pattern act through one sources × sources matrix.
    """
    units, count = weights.loadings.shape
    numbers = [_mask_numbers(row) for row in visible_rows]
    if max(int(each.max()) for each in numbers) * count > units:
        return None
    scaled = weights.loadings * weights.precision.sqrt()
    masks, grams = [], []
    for visible, number in zip(visible_rows, numbers, strict=True):
        order, sizes = number.argsort(stable=True), number.bincount()
        masks.append(visible[order[sizes.cumsum(0) - 1], None])
        grams.append(
            torch.stack([part.T @ part for part in scaled.index_select(0, order).split(sizes.tolist())])
        )

    def error(sources: Tensor) -> Tensor:
        rows = zip(grams, masks, sources, strict=True)
        return projected - torch.stack([(gram @ row * mask).sum(0) for gram, mask, row in rows])

    return error


def estimate_sources(values: Tensor, visible: Tensor, weights: Loadings, refine: bool) -> Tensor:
    """Solves for rows × sources × time, from the `values` and `visible` of a `Series`.

    One set of filters solves it for all rows when every unit is visible. Otherwise that is a first guess,
    and `refine` corrects it by the error on the visible values. Both take time linear in the units.
    """
    loadings = weights.loadings
    with torch.autocast(values.device.type, enabled=False):
        weighted, covariance = once_in_pass(_filters, weights)
        projected = summed_over_units(_projected, (values, weighted))
        sources = row_products(covariance, projected)
        is_large = takes_blocks(len(loadings), values[:, 0].numel(), values.device.type)
        looks_at_masks = is_large and not simulated.device.get()  # fake tensors have no values
        if not refine or (looks_at_masks and visible.min() == 1):
            return sources
        error = _error_by_masks(visible, weights, projected) if looks_at_masks else None
        if error is None:
            error = partial(summed_over_units, _projected_error, (values, visible, -loadings, weighted))
        step = (_STEP * covariance).expand(len(values), -1, -1)
        velocity = step @ (error(sources) - sources)
        for _ in range(_ITERATIONS - 1):
            sources = sources + velocity
            velocity = velocity.baddbmm(step, error(sources) - sources, beta=_MOMENTUM)
        return sources + velocity

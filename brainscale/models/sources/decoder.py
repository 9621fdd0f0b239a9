"""From the encoder's view of the visible values to a prediction of all of them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.blocks import Affine, for_each_unit
from brainscale.models.devices import sent
from brainscale.models.inputs import Batch
from brainscale.models.sources.encoder import Analysis, SourceEncoder, UnitView
from brainscale.models.sources.places import KEY_WIDTH, UnitWeights
from brainscale.models.sources.series import Series, resample
from brainscale.models.sources.views import lr_factor

# The time points that the decoder works on at once, for fMRI and for EEG and MEG.
_FMRI_SPAN, _SENSOR_SPAN = 64, 512
# How many time points a unit's error is carried each way, in each of two hops.
_REACH = 6
_TILE = 64
_PRIOR_POINTS = 16


def span_of(modality: str) -> int:
    return _FMRI_SPAN if modality == "fmri" else _SENSOR_SPAN


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """It starts at zero, so that the prediction starts as what the sources explain."""
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), last)


def _layers(mlp: nn.Sequential) -> tuple[Affine, Affine]:
    return Affine.of(mlp[0]), Affine.of(mlp[2])


def _bands(kernels: Tensor, time: int) -> Tensor:
    """The banded matrices of symmetric kernels of the lags 0 to `_REACH`, which lie on the last axis."""
    margin = _REACH if time > _TILE else 0
    tile = min(time, _TILE)
    lags = np.abs(np.arange(-margin, tile + margin)[:, None] - np.arange(tile))
    # A product and not an index, whose gradient a GPU would have to sort.
    chooses = torch.from_numpy(lags.flatten() == np.arange(_REACH + 1)[:, None]).to(kernels.dtype)
    return (kernels @ sent(chooses, kernels.device)).unflatten(-1, lags.shape)


def _filtered(values: Tensor, band: Tensor) -> Tensor:
    """Rows × units × time, through each row's kernel.

    As products with a banded matrix, a tile of time at once, it is several times faster than a convolution.
    """
    time = values.shape[-1]
    if time <= _TILE:
        return values @ band
    tiles = F.pad(values, (_REACH, _REACH + -time % _TILE)).unfold(-1, _TILE + 2 * _REACH, _TILE)
    return (tiles.flatten(1, 2) @ band).view(*values.shape[:2], -1)[..., :time]


def _edge_weights(own: Tensor, theirs: Tensor, distances: Tensor, mlp: tuple[Affine, Affine]) -> Tensor:
    """Units × neighbours, from the keys at the two ends of each edge, and its length."""
    own_first, own_second = own[:, None].chunk(2, -1)
    first, second = theirs.unflatten(1, (-1, 2 * KEY_WIDTH)).chunk(2, -1)
    edges = torch.cat([(own_first * second).addcmul(own_second, first), distances[..., None]], -1)
    return mlp[1](F.gelu(mlp[0](edges))).squeeze(-1)


class _Shared(NamedTuple):
    """What the predictions of all units read."""

    of_unit: tuple[Affine, Affine]
    sources: Tensor  # rows × sources × time
    corrected: Tensor  # the same, with the series view's correction
    weighted: Tensor  # the same, each by how much it says that two moments are alike
    probes: Tensor  # rows × the graph's width × time
    bands: tuple[Tensor, ...]  # of the direct kernel, the first hop and the second
    inside: Tensor  # rows × 1 × time: 1 before the padding
    scale: Tensor


def _predict_units(
    values: Tensor,
    visible: Tensor,
    counts: Tensor,
    loadings: Tensor,
    encodings: Tensor,
    passed: Tensor,
    shared: _Shared,
) -> Tensor:
    adjustments = shared.of_unit[1](F.gelu(shared.of_unit[0](encodings)))
    gains, own_loadings = adjustments.split([3, adjustments.shape[-1] - 3], -1)
    overall, alike, nearby = (1 + gains).split(1, -1)
    # `baddbmm` adds a product with one pass over the values fewer.
    predicted = passed.baddbmm(loadings.expand(len(values), -1, -1), shared.corrected)
    predicted = predicted.baddbmm(own_loadings, shared.probes)

    error = values - predicted * visible
    slopes = error @ shared.weighted.mT * (alike / (10 * (counts + _PRIOR_POINTS)))
    direct, first_hop, second_hop = shared.bands
    through_hidden = _filtered(error, first_hop) * (shared.inside - visible)
    from_moments = _filtered(error, direct) + _filtered(through_hidden, second_hop)
    predicted = predicted.baddbmm(slopes, shared.sources).addcmul(nearby, from_moments)
    return predicted * (overall * shared.scale)


class Decoder(nn.Module):
    """To what the sources explain, it adds four corrections.

    The series view corrects the sources. Each unit's encoding corrects its loadings. The visible errors pass
    to the units nearby. And a unit's own visible errors pass to other moments that are near or alike.
    """

    zero3 = "fused"

    def __init__(self, encoder: SourceEncoder) -> None:
        super().__init__()
        config = encoder.config
        assert config.patch
        self.patch = config.patch
        self.unpatch = None
        if encoder.series_view:
            self.unpatch = nn.Linear(config.width, self.patch * config.sources, bias=False)
            self.unpatch.lr_factor = lr_factor(config.width)  # type: ignore[assignment]
            nn.init.zeros_(self.unpatch.weight)
        self.of_unit = _mlp(encoder.unit_width, 2 * config.graph_width, config.graph_width + 3)
        self.of_edge = _mlp(KEY_WIDTH + 1, 16, 1)
        self.of_lag = nn.Sequential(
            nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 3)
        )
        self.likeness = nn.Parameter(torch.zeros(config.sources, 1))

    def _from_neighbours(self, error: Tensor, weights: UnitWeights) -> Tensor:
        neighbours, distances = weights.geometry.neighbours, weights.geometry.distances
        ends = weights.keys, neighbours.gather(weights.keys).flatten(1), distances
        edges = for_each_unit(_edge_weights, ends, _layers(self.of_edge))
        passed = neighbours.sum(error.transpose(0, 1).flatten(1), edges)
        return passed.unflatten(1, (len(error), -1)).transpose(0, 1)

    def _kernels(self, series: Series) -> Tensor:
        """Rows × 3 × lags. As functions of the lag in the model's time steps, they hold at any rate."""
        step = 1 / series.ratio[:, None]
        lags = np.stack(np.broadcast_arrays(np.arange(_REACH + 1) * step, 2 * np.log(step)), -1)
        return self.of_lag(sent(torch.from_numpy(lags).to(series.values.dtype), series.values.device)).mT

    def _corrected(self, series: Series, analysis: Analysis) -> Tensor:
        if not (self.unpatch and analysis.series):
            return analysis.sources
        steps = self.unpatch(analysis.series.tokens).unflatten(2, (self.patch, -1)).flatten(1, 2)
        lengths = analysis.series.counts * self.patch
        return analysis.sources + resample(steps, lengths, 1 / series.ratio, analysis.sources.shape[-1]).mT

    def forward(self, series: Series, analysis: Analysis, units: UnitView) -> Tensor:
        """Rows × units × time, in the signal's own scale."""
        corrected = self._corrected(series, analysis)
        # What follows is bound by memory, so the casts to bf16 would cost more than they save.
        with torch.autocast(corrected.device.type, enabled=False):
            return self._from_sources(series, analysis, corrected, units)

    def _from_sources(self, series: Series, analysis: Analysis, corrected: Tensor, units: UnitView) -> Tensor:
        time = series.values.shape[-1]
        inside = torch.arange(time, device=series.values.device) < series.lengths[:, None, None]
        shared = _Shared(
            of_unit=_layers(self.of_unit),
            sources=analysis.sources,
            corrected=corrected,
            weighted=analysis.sources * (3 * self.likeness).exp(),
            probes=0.3 * units.probes.mT,
            bands=_bands(self._kernels(series), time).unbind(1),
            inside=inside.to(series.visible.dtype),
            scale=series.scale,
        )
        passed = self._from_neighbours(units.error, analysis.weights)
        signal = series.values, series.visible, units.counts
        return for_each_unit(
            _predict_units, (*signal, analysis.weights.loadings, units.encodings, passed), shared
        )


def _predicted(encoder: SourceEncoder, decoder: Decoder, series: Series) -> Tensor:
    # Each window stands alone, because windows may overlap.
    analysis = encoder.analyse(series, windows=1, refine=True)
    return decoder(series, analysis, encoder.unit_view(series, analysis))


def _spans(series: Series, starts: Tensor, span: int) -> Series:
    """A row for each of `starts` (rows × spans)."""
    rows = torch.arange(len(starts), device=starts.device)[:, None]
    values, visible = (
        each.unfold(2, span, 1)[rows, :, starts].flatten(0, 1) for each in (series.values, series.visible)
    )
    count = starts.shape[1]
    lengths = series.lengths.clamp(max=span).repeat_interleave(count)
    return replace(series, values=values, visible=visible, lengths=lengths, ratio=series.ratio.repeat(count))


def predict(
    encoder: SourceEncoder, decoder: Decoder, batch: Batch, hidden: Tensor, most_values: int | None = None
) -> Tensor:
    """The signal as predicted without its `hidden` values.

    A long window is cut into overlapping spans, so that each moment has some context on both sides. They
    go through the model `most_values` at a time. Unset, they go at once, as ZeRO-3 needs of every rank.
    """
    series = encoder.series(batch, hidden)
    rows, units, time = series.values.shape
    span = span_of(series.units.modality)
    if time <= span:
        return _predicted(encoder, decoder, series).reshape(batch.signal.shape)
    margin, device = span // 8, series.values.device
    hop = span - 2 * margin
    count = math.ceil((time - span) / hop) + 1
    starts = (hop * torch.arange(count, device=device)).minimum((series.lengths[:, None] - span).clamp(min=0))
    at_once = count if most_values is None else max(1, most_values // (rows * units * span))
    pieces = [
        _predicted(encoder, decoder, _spans(series, each, span)).unflatten(0, (rows, -1))
        for each in starts.split(at_once, 1)
    ]
    moments = torch.arange(time, device=device)
    owner = ((moments - margin) // hop).clamp(0, count - 1)
    places = owner * span + (moments - starts[:, owner]).clamp(max=span - 1)
    joined = torch.cat(pieces, 1).transpose(1, 2).flatten(2)
    return joined.gather(2, places[:, None].expand(-1, units, -1)).view(batch.signal.shape)

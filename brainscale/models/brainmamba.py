"""The default BrainMamba, from its input to its encodings.

    units -> sources -> series encoder (scans time)        -> the brain's encoding -> head
                     -> graph encoder (scans the sources)  -> each unit's encoding -> decoder

`sources.py` has the first step, `spectra.py` what is particular to EEG and MEG, and `masked.py` the decoder
and the pretraining. `brainmamba_head.py` has the head, which adds the finer graph of `region_graph.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.config.job import Finetune, Pretrain
from brainscale.config.model import BrainMambaConfig
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.blocks import Affine, for_each_unit
from brainscale.models.encoder import Amount, Encoder, Encoding, SampleRows, TargetKind, Transfer
from brainscale.models.inputs import Average, Batch
from brainscale.models.mamba import Mamba
from brainscale.models.prototypes import Prototypes
from brainscale.models.sequences import NO_NOISE, Noise, masked_mean, take
from brainscale.models.sources import (
    CoordinateEmbedding,
    Series,
    UnitWeights,
    estimate_sources,
    laid_out,
    resample,
    resampled_lengths,
    row_products,
    step_ratio,
    traced_ratio,
)
from brainscale.models.spectra import SensorTokens, Spectrogram
from brainscale.models.whitening import soft_log

# Wider layers step their matrices more slowly in proportion, so that one rate suits every size.
_BASE_WIDTH = 96
_TIME_WAVES, _SHORTEST_PERIOD, _LONGEST_PERIOD = 16, 3, 160
# New layers start small, so that the first steps train a nearly linear model.
_SMALL = 0.3
# A covariance is shrunk as if it had this many more time points of silence, and then gets this ridge.
_PRIOR_POINTS, _RIDGE = 16, 0.3
_READ_CHANNELS = 16
# Added to a window's mean square, so that a silent one is not magnified.
_QUIET = 0.1
# A signal is divided by a power of this. So standardised signals all stay as they are.
_SCALE_BASE = 8
_SCALE_SAMPLES = 32
# In seconds. fMRI without a repetition time is taken to have the typical one.
_FMRI_PATCH, _SENSOR_PATCH, _SPECTRAL_PATCH, _SHORTEST_STEP, _TYPICAL_STEP = 4.5, 0.1, 0.5, 0.004, 2.0
# The spread of a head's training noise: on a row of the graph's edges in all, with frequency bands and
# without, and on resting sources. More on the sources would hide how fast they fluctuate.
_BAND_EDGE_NOISE, _EDGE_NOISE, _RESTING_NOISE = 1.5, 0.8, 1.0
_PROTOTYPES = 256
# The time points that pretraining works on at once, for fMRI and for EEG and MEG.
_FMRI_SPAN, _SENSOR_SPAN = 64, 512
_SHORT_WINDOW, _STEPS_OF_ONE_CROP, _FEWEST_EPOCHS, _FEWEST_STEPS = 16, 10, 2, 200
# Of more units than this, a pretraining step takes a part. It then needs this many steps to learn each unit.
MOST_UNITS, _FEWEST_STEPS_ON_PARTS = 20_000, 2000
_EPOCHS_OF_ONE_SAMPLE, _FEW_SAMPLES, _ANOMALY_SAMPLES = 50, 256, 1500


def span_of(modality: str) -> int:
    return _FMRI_SPAN if modality == "fmri" else _SENSOR_SPAN


def _batch_size(samples: int) -> int:
    return min(max(2 ** round(math.log2(max(samples, 1)) / 2), 16), 64)


def lr_factor(width: int) -> float:
    return min(1.0, _BASE_WIDTH / width)


class TwoWayMamba(nn.Module):
    """A residual layer that scans forwards and backwards with one Mamba block."""

    zero3 = "fused"

    def __init__(self, width: int, layers: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mamba = Mamba(width, config.state, expand=config.expand, selective=config.selective)
        # Half of the channels start with the directions' difference, or the layer could not tell them apart.
        self.backward_gain = nn.Parameter(1 - 2.0 * (torch.arange(width) % 2))
        with torch.no_grad():
            self.mamba.out_proj.weight.mul_(_SMALL / math.sqrt(layers))

    def forward(self, tokens: Tensor, reverse: Tensor | None = None) -> Tensor:
        """Rows with padding need `reverse` (rows × tokens), which turns them round and leaves it last."""
        if reverse is None:
            reverse = torch.arange(tokens.shape[1] - 1, -1, -1, device=tokens.device).expand(len(tokens), -1)
        normed = self.norm(tokens)
        forwards, backwards = self.mamba(torch.cat([normed, take(normed, reverse)])).chunk(2)
        return (tokens + forwards).addcmul(take(backwards, reverse), self.backward_gain)


class Patches(NamedTuple):
    """The sources at the model's rate, filled up with zeros to whole patches."""

    sources: Tensor  # rows × sources × time
    seen: Tensor  # rows × patches × time steps: the share of the units that are visible
    steps: Tensor  # rows: the time steps before the padding
    real: Tensor  # rows × patches: False in the padding


def in_patches(sources: Tensor, series: Series, patch: int) -> Patches:
    """Brings rows × sources × time to the model's rate."""
    steps = resampled_lengths(series.lengths, series.ratio, series.traced_ratio)
    count = math.ceil((int((sources.shape[-1] - 1) / series.ratio.min()) + 1) / patch)
    inside = torch.arange(count * patch, device=steps.device) < steps[:, None]
    sources, seen = (
        resample(each.mT, series.lengths, series.ratio, count * patch, series.traced_ratio).mT
        * inside[:, None]
        for each in (sources, series.visible.mean(1, keepdim=True))
    )
    return Patches(sources, seen.view(-1, count, patch), steps, inside[:, ::patch])


# A head's change to the tokens, before they are scanned.
Blend = Callable[[Tensor], Tensor]


class SeriesView(NamedTuple):
    tokens: Tensor  # rows × patches × width
    counts: Tensor  # rows: the patches before the padding
    summary: Tensor  # rows × width


class SeriesEncoder(nn.Module):
    """Makes a token of each patch of all sources, and scans the tokens in time."""

    def __init__(self, config: BrainMambaConfig, is_resting: bool) -> None:
        super().__init__()
        assert config.patch
        self.patch, self.is_resting, width = config.patch, is_resting, config.width
        self.lr_factor = lr_factor(width)
        self.embed = (
            SensorTokens(config)
            if config.spectra
            else nn.Linear(self.patch * config.sources, width, bias=False)
        )
        self.embed_hidden = nn.Linear(self.patch, width, bias=False)
        self.embed_time = nn.Linear(2 * _TIME_WAVES, 2 * width)
        self.layers = nn.ModuleList(TwoWayMamba(width, config.layers, config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        if isinstance(self.embed, nn.Linear):
            nn.init.orthogonal_(self.embed.weight)
        nn.init.zeros_(self.embed_hidden.weight)
        nn.init.zeros_(self.embed_time.bias)
        with torch.no_grad():
            self.embed_time.weight.mul_(_SMALL)

    def forward(
        self, patches: Patches, spectrogram: Tensor | None, windows: int, noise: Noise, blend: Blend | None
    ) -> SeriesView:
        sources, seen, steps, real = patches
        if self.is_resting:  # or a head would learn each training recording's course by heart
            spread = (sources.detach().square().mean(1).sum(1) / steps).sqrt()[:, None, None]
            sources = noise(sources.mT, "sources", _RESTING_NOISE * spread).mT
        if spectrogram is None:
            tokens = self.embed(sources.mT.reshape(*real.shape, -1))
        else:
            with torch.autocast(sources.device.type, enabled=False):
                tokens = self.embed(sources, spectrogram, steps, noise)
        if blend:
            tokens = blend(tokens)

        index, counts = torch.arange(real.shape[1], device=steps.device), real.sum(1)
        # A sample's later windows continue its clock.
        clock = index[None]
        if windows > 1:
            clock = clock + (torch.arange(len(counts), device=steps.device) % windows * counts)[:, None]
        fastest, slowest = (math.log10(2 * math.pi / each) for each in (_SHORTEST_PERIOD, _LONGEST_PERIOD))
        speeds = torch.logspace(fastest, slowest, _TIME_WAVES, device=steps.device, dtype=sources.dtype)
        angles = clock[..., None] * speeds
        shift, gain = self.embed_time(torch.cat([angles.sin(), angles.cos()], -1)).chunk(2, -1)

        tokens = tokens + self.embed_hidden(1 - seen) + shift
        reverse = torch.where(real, counts[:, None] - 1 - index, index)
        for layer in self.layers:
            tokens = layer(tokens, reverse)
        tokens = self.norm(tokens)
        # With a gain for each moment, the mean can weigh what happens by when it does.
        return SeriesView(tokens, counts, masked_mean(tokens * (1 + gain), real[..., None], 1))


class GraphView(NamedTuple):
    nodes: Tensor  # rows × sources × the graph's width
    summary: Tensor  # rows × `summary_width`


class GraphEncoder(nn.Module):
    """The sources are the nodes, and the window's own covariance weighs the edges, in each of `bands`.

    Each layer passes messages along the edges and then scans the nodes.
    """

    def __init__(self, config: BrainMambaConfig, bands: int) -> None:
        super().__init__()
        width, layers = config.graph_width, math.ceil(config.layers / 4)
        self.lr_factor = lr_factor(width)
        self.read = min(width, _READ_CHANNELS)
        self.summary_width = config.sources * self.read
        # As long as the series' summary, so that neither view learns faster.
        self.gain = math.sqrt(config.width / self.summary_width)
        self.embed = nn.Linear(bands * config.sources + 1, width, bias=False)
        self.identity = nn.Parameter(torch.zeros(config.sources, width))
        self.messages = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.layers = nn.ModuleList(TwoWayMamba(width, layers, config) for _ in range(layers))
        nn.init.orthogonal_(self.embed.weight, 3.0)

    def forward(self, sources: Tensor, series: Series, by_band: Tensor | None, noise: Noise) -> GraphView:
        """`by_band` is rows × bands × sources × sources. Without it, one covariance serves all bands."""
        # The graph is so small that the casts to bf16 would cost more than they save.
        with torch.autocast(sources.device.type, enabled=False):
            return self._view(sources, series, by_band, noise)

    def _view(self, sources: Tensor, series: Series, covariance: Tensor | None, noise: Noise) -> GraphView:
        seen, count = series.visible.amax(1, keepdim=True), sources.shape[1]
        means = masked_mean(sources, seen, 2)[..., None]
        spread = _EDGE_NOISE if covariance is None else _BAND_EDGE_NOISE
        if covariance is None:
            centred = (sources - means) * seen
            covariance = (centred @ centred.mT / (seen.sum(2, keepdim=True) + _PRIOR_POINTS))[:, None]
        power = covariance.diagonal(0, 2, 3).mean((1, 2))[:, None, None, None]
        identity = torch.eye(count, device=sources.device)
        by_band = soft_log((covariance / (power + _RIDGE) * (1 + _RIDGE)).add(identity, alpha=_RIDGE))
        by_band = noise(by_band, "edges", spread / math.sqrt(count))
        rows = by_band.transpose(1, 2).flatten(2) / math.sqrt(by_band.shape[1])
        nodes, edges = self.embed(torch.cat([rows, means], 2)) + self.identity, by_band.mean(1)
        for message, layer in zip(self.messages, self.layers, strict=True):
            nodes = layer(nodes.add(message(edges @ nodes), alpha=_SMALL))
        return GraphView(nodes, self.gain * nodes[..., : self.read].flatten(1))


class Analysis(NamedTuple):
    weights: UnitWeights
    sources: Tensor  # rows × sources × time
    patches: Patches
    series: SeriesView | None
    graph: GraphView | None

    def summary(self) -> Tensor:
        """Gives the two encoders' summaries side by side."""
        return torch.cat([view.summary for view in (self.series, self.graph) if view], 1)


class UnitView(NamedTuple):
    encodings: Tensor  # rows × units × `unit_width`
    error: Tensor  # rows × units × time: what the sources leave of the visible values
    counts: Tensor  # rows × units × 1: of the visible values
    probes: Tensor  # rows × time × the graph's width: the mixtures of sources that each unit was set against
    amplitude: Tensor  # rows × 1 × 1: what the encodings are relative to


def _statistics(values: Tensor, visible: Tensor) -> Tensor:
    """Gives, of each unit's visible values: their count, their sum, and the sum of their squares."""
    sums = visible.sum(2), values.sum(2), torch.linalg.vecdot(values, values)
    return torch.stack(sums, 2)


def _describe_units(
    values: Tensor,
    visible: Tensor,
    statistics: Tensor,
    loadings: Tensor,
    code: Tensor,
    lengths: Tensor,
    sources: Tensor,
    probes: Tensor,
    amplitude: Tensor,
    embed: Affine,
    context: Tensor | None,
    nodes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    error = values.addcmul(row_products(loadings, -sources), visible)
    count, total, squares = statistics.split(1, 2)
    power, points = amplitude.square(), count + 1
    means = torch.cat([total, error.sum(2, keepdim=True)], 2) / (points * amplitude)
    spread = 0.5 * (squares / (points * power) + 0.05).log()
    own = embed(torch.cat([means, spread, count / lengths[:, None, None] - 1], 2))
    own = own.add(error @ (probes / power) / (count + 4), alpha=3).add(code, alpha=0.3)
    if context is not None:
        own = own.add(context[:, None], alpha=0.1)
    if nodes is not None:  # which hold the sources' means, and so grow with a loud window
        own = torch.cat([own, row_products(loadings, nodes / amplitude.clamp(min=1))], 2)
    return own, error


class UnitEncoder(nn.Module):
    """Describes each unit by how it departs from what the sources explain, and by its place in the graph."""

    zero3 = "fused"

    def __init__(self, config: BrainMambaConfig, has_series: bool) -> None:
        super().__init__()
        self.instance_norm = config.instance_norm
        self.probe = nn.Linear(config.sources, config.graph_width, bias=False)
        self.embed = nn.Linear(4, config.graph_width)
        self.context = nn.Linear(config.width, config.graph_width, bias=False) if has_series else None

    def forward(self, series: Series, analysis: Analysis) -> UnitView:
        with torch.autocast(series.values.device.type, enabled=False):
            return self._view(series, analysis)

    def _view(self, series: Series, analysis: Analysis) -> UnitView:
        probes = self.probe(analysis.sources.mT)
        context = None
        if self.context and analysis.series:
            context = self.context(analysis.series.summary.to(probes.dtype))
        signal = series.values, series.visible
        statistics = for_each_unit(_statistics, signal)
        count, _, squares = statistics.sum(1, keepdim=True).split(1, 2)
        amplitude = (squares / (count + 1) + _QUIET).sqrt() if self.instance_norm else torch.ones_like(count)
        encodings, error = for_each_unit(
            _describe_units,
            (*signal, statistics, analysis.weights.loadings, analysis.weights.code),
            series.lengths,
            analysis.sources,
            probes,
            amplitude,
            Affine.of(self.embed),
            context,
            analysis.graph.nodes if analysis.graph else None,
        )
        return UnitView(encodings, error, statistics[..., :1].detach(), probes, amplitude)


class BrainMamba(Encoder):
    """Its weights depend on position and on seconds, so one model takes any units at any rate."""

    takes_any_units: ClassVar[bool] = True
    objective = "masked"
    variants: ClassVar = {
        "brainmamba": "brainscale.models.brainmamba_head:BrainMambaHead",
        "unit-anomaly": "brainscale.models.masked:PredictionErrorHead",
        "probe": "brainscale.models.probe:SourceFeatures",
    }
    config: BrainMambaConfig
    scales: Tensor

    def __init__(self, config: BrainMambaConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__(config, specs)
        self.places = CoordinateEmbedding([spec.units for spec in specs], config)
        is_resting = all(spec.shape.is_resting for spec in specs)
        self.series_view = SeriesEncoder(config, is_resting) if config.views != "network" else None
        wants_graph = config.views == "both" and any(spec.shape.has_connectivity for spec in specs)
        self.spectrogram = Spectrogram(config) if config.spectra else None
        bands = len(self.spectrogram.bands) if self.spectrogram else 1
        self.graph_view = GraphEncoder(config, bands) if wants_graph or config.views == "network" else None
        self.unit_view = UnitEncoder(config, self.series_view is not None)
        self.register_buffer("scales", torch.ones(len(specs)))
        self.unit_width = config.graph_width * (2 if self.graph_view else 1)
        self.brain_width = config.width if self.series_view else 0
        self.brain_width += self.graph_view.summary_width if self.graph_view else 0
        self.states = nn.ModuleDict(
            {
                str(number): Prototypes(spec.shape, config.sources, config.states, 2 * config.sources)
                for number, spec in enumerate(specs)
                if config.states and spec.shape.at_events
            }
        )
        self.state_width = 2 * config.sources if self.states else 0
        self.brain_width += self.state_width

    @classmethod
    def sized(cls, config: BrainMambaConfig, shape: Shape) -> BrainMambaConfig:
        step = config.time_step or (shape.repetition_time and max(shape.repetition_time, _SHORTEST_STEP))
        spectra = bool(shape.rate) if config.spectra is None else config.spectra
        if spectra and not shape.rate:
            raise UserError("model.spectra is for EEG and MEG. Remove it.")
        seconds = _SPECTRAL_PATCH if spectra else _SENSOR_PATCH if shape.rate else _FMRI_PATCH
        sizes = {
            "time_step": step,
            "spectra": spectra,
            "patch": config.patch or max(1, round(seconds / (step or _TYPICAL_STEP))),
            "states": _PROTOTYPES if config.states is None else config.states,
        }
        if config.spectra is None and shape.channels:
            sizes["sources"] = min(config.sources, 2 * shape.channels)
        return config.model_copy(update=sizes)

    @classmethod
    def pretrain_defaults(cls, config: BrainMambaConfig, stage: Pretrain, amount: Amount) -> dict[str, Any]:
        # Windows of a few time points need more of them in a step.
        is_short = amount.time_points < _SHORT_WINDOW * amount.samples
        batch_size = stage.batch_size or (_batch_size(amount.samples) if is_short else 16)
        # A long recording holds several crops. More of them, or a larger model, repay more steps.
        crops = max(amount.samples, amount.time_points / span_of(amount.modality))
        size = config.width * config.layers / _BASE_WIDTH
        steps = max(
            _STEPS_OF_ONE_CROP * crops**0.45 * math.sqrt(size), _FEWEST_EPOCHS * amount.samples / batch_size
        )
        fewest = _FEWEST_STEPS_ON_PARTS if amount.units > MOST_UNITS else _FEWEST_STEPS
        return {"steps": max(10 * math.ceil(steps / 10), fewest), "lr": 0.004, "batch_size": batch_size}

    @classmethod
    def head_defaults(
        cls, config: BrainMambaConfig, head: Finetune, kind: TargetKind, amount: Amount
    ) -> dict[str, Any]:
        samples = max(amount.samples, 1)
        if kind == "units":
            return {"epochs": math.ceil(_ANOMALY_SAMPLES / samples), "lr": 0.01, "batch_size": 16}
        if head.mode == "probe":
            return super().head_defaults(config, head, kind, amount)
        epochs = _EPOCHS_OF_ONE_SAMPLE / samples**0.25
        values = {"lr": 0.006, "batch_size": _batch_size(samples), "encoder_lr": 1.0}
        if head.model == "fst-mamba":  # whose steps cost several times as much
            return values | {"epochs": math.ceil(epochs / 2)}
        # Spatial filters soon separate a few trials, and cross-entropy would then teach them no more.
        loss = {"loss": "squared"} if kind == "classes" and amount.are_fmri_trials else {}
        if amount.time_points < _SHORT_WINDOW * samples or samples < _FEW_SAMPLES:  # such epochs are cheap
            epochs *= 2
        return values | loss | {"epochs": math.ceil(epochs), "mode": "full"}

    def number_of(self, units: UnitSet | None) -> int:
        """Which of `specs` has these units. Any others go with the first."""
        return next((number for number, spec in enumerate(self.specs) if spec.units == units), 0)

    def fit(self, spec: InputSpec, average: Average) -> None:
        def power(batch: Batch) -> Tensor:
            values = batch.signal.shape[1] * batch.present.sum().clamp(min=1) * batch.lengths[0]
            return batch.masked_signal().double().square().sum() / values

        spread = math.sqrt(average(power, _SCALE_SAMPLES)) or 1.0
        self.scales[self.specs.index(spec)] = float(_SCALE_BASE) ** round(math.log(spread, _SCALE_BASE))

    def amplitude(self, units: UnitSet) -> float:
        return float(self.scales[self.number_of(units)])

    def prototypes(self, number: int) -> Prototypes | None:
        return cast(Prototypes, self.states[str(number)]) if str(number) in self.states else None

    def finish(self, spec: InputSpec, rows: SampleRows) -> None:
        states = self.prototypes(self.specs.index(spec))
        if states is None:
            return

        def course(batch: Batch) -> Tensor:
            series = self.series(batch)
            sources = estimate_sources(series.values, series.visible, self.places(spec.units), refine=True)
            return states.course(sources.unflatten(0, batch.signal.shape[:2]))

        states.fit(rows(course, states.most_samples))

    def learnt(self) -> list[str]:
        return [*super().learnt(), *self.states.state_dict(prefix="states.")]

    def _expected_prototype(self, sources: Tensor, batch: Batch) -> Tensor:
        """Gives batch × `state_width`, from batch × windows × sources × time."""
        states = self.prototypes(self.number_of(batch.units))
        return states(sources, batch.lengths) if states else sources.new_zeros(len(sources), self.state_width)

    def series(self, batch: Batch, hidden: Tensor | None = None) -> Series:
        """The one way into the model. `hidden` broadcasts to the signal, and marks what to leave out."""
        units = batch.units or self.specs[0].units
        size, windows, count, _ = batch.signal.shape
        if batch.part is None and count != len(units):
            raise ValueError(f"The batch has {count} units, not {len(units)}. Give it `units`.")
        visible = batch.present[:, None, :, None] & batch.in_time[:, None, None]
        visible = laid_out((visible if hidden is None else visible & ~hidden).expand_as(batch.signal))
        number = self.number_of(units)
        scale, typical = self.scales[number], self.specs[number].shape.repetition_time
        seconds = np.full(size, np.nan) if batch.repetition_time is None else batch.repetition_time
        values = torch.where(visible, laid_out(batch.signal), 0).div_(scale).flatten(0, 1)
        return Series(
            values,
            visible.flatten(0, 1).to(values.dtype),
            batch.lengths.repeat_interleave(windows),
            step_ratio(self.config.time_step, seconds, typical).repeat(windows),
            units,
            scale,
            traced_ratio(self.config.time_step, batch.traced_time, windows),
            batch.part,
        )

    def analyse(
        self, series: Series, windows: int, refine: bool, noise: Noise = NO_NOISE, blend: Blend | None = None
    ) -> Analysis:
        """Finds the sources, and passes them through the series encoder and the graph encoder."""
        assert self.config.patch
        weights = self.places(series.units, series.part)
        sources = estimate_sources(series.values, series.visible, weights, refine)
        patches = in_patches(sources, series, self.config.patch)
        spectrogram = by_band = None
        if self.spectrogram:
            with torch.autocast(sources.device.type, enabled=False):
                spectrogram = self.spectrogram(patches.sources)
                by_band = self.spectrogram.covariances(spectrogram, patches.real) if self.graph_view else None
        return Analysis(
            weights,
            sources,
            patches,
            self.series_view(patches, spectrogram, windows, noise, blend) if self.series_view else None,
            self.graph_view(sources, series, by_band, noise) if self.graph_view else None,
        )

    def _brain(self, batch: Batch, series: Series) -> tuple[Tensor, Analysis]:
        by_window = batch.signal.shape[:2]
        # In training, a missing unit is just one more that has been dropped out.
        analysis = self.analyse(series, by_window[1], refine=not self.training)
        views = analysis.summary().unflatten(0, by_window).mean(1)
        state = self._expected_prototype(analysis.sources.unflatten(0, by_window), batch)
        return torch.cat([views, state], 1), analysis

    def brain(self, batch: Batch) -> Tensor:
        """Gives the brain's encoding alone. On voxels, the units' encodings take most of `forward`."""
        return self._brain(batch, self.series(batch))[0]

    def forward(self, batch: Batch) -> Encoding:
        series = self.series(batch)
        brain, analysis = self._brain(batch, series)
        units = self.unit_view(series, analysis).encodings.unflatten(0, batch.signal.shape[:2]).mean(1)
        return Encoding(units * batch.present[..., None], brain)

    @torch.no_grad()
    def load_from(self, source: Encoder, same_cleaning: bool) -> Transfer:
        """Every weight carries over. A new unit starts with the offset that the old model would give it."""
        assert isinstance(source, BrainMamba)
        transfer = super().load_from(source, same_cleaning)
        self.places.frequencies.copy_(source.places.frequencies)
        self.places.offsets.copy_(torch.cat([source.places.offsets_at(each) for each in self.places.known]))
        for number, spec in enumerate(self.specs):
            ours, theirs = self.prototypes(number), source.prototypes(source.number_of(spec.units))
            if ours and theirs and ours.suits(theirs):
                ours.load_state_dict(theirs.state_dict())
        known = sum(
            int((source.places.geometry(spec.units).shares.amax(1) == 1).sum()) for spec in self.specs
        )
        total = sum(len(spec.units) for spec in self.specs)
        counts = {"keep their own weights": known, "get weights from their positions": total - known}
        summary = " ".join(f"{count} of {total} units {how}." for how, count in counts.items() if count)
        return Transfer(list(dict.fromkeys([*transfer.loaded, "places.offsets"])), transfer.fitted, summary)

"""The default encoder: from any units to sources, through the two views, and back to each unit."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.features.unit_sets import UnitSet
from brainscale.models.architecture import InputSpec
from brainscale.models.blocks import Affine, for_each_unit, takes_blocks
from brainscale.models.encoder import Encoder, Encoding, SampleRows, Transfer
from brainscale.models.inputs import Average, Batch
from brainscale.models.memory import TOKEN_BYTES, SampleMemory
from brainscale.models.sources.places import Places, UnitWeights
from brainscale.models.sources.ridge import estimate_sources
from brainscale.models.sources.series import Series, row_products, step_ratio
from brainscale.models.sources.states import States
from brainscale.models.sources.views import GraphEncoder, GraphView, SeriesEncoder, SeriesView

# A signal is divided by a power of this. So standardised signals all stay as they are.
_SCALE_BASE = 8
_SCALE_SAMPLES = 32
# Bytes for each value of the signal, and for each cell of the sources' covariance.
_VALUE_BYTES, _CELL_BYTES = 8, 40
# For each unit: for each source or channel, and for the hidden layers of its weights where those are kept.
_CHANNEL_BYTES, _PLACE_BYTES = 12, 2000


class Analysis(NamedTuple):
    weights: UnitWeights
    sources: Tensor  # rows × sources × time
    series: SeriesView | None
    graph: GraphView | None


class UnitView(NamedTuple):
    encodings: Tensor  # rows × units × `unit_width`
    error: Tensor  # rows × units × time: what the sources leave of the visible values
    counts: Tensor  # rows × units × 1: of the visible values
    probes: Tensor  # rows × time × the graph's width: the mixtures of sources that each unit was set against


def _statistics(values: Tensor, visible: Tensor) -> Tensor:
    """Of each unit's visible values: their count, their mean, and the log of their spread."""
    count = visible.sum(2, keepdim=True)
    points = count + 1
    power = torch.linalg.vecdot(values, values)[..., None] / points
    return torch.cat([count, values.sum(2, keepdim=True) / points, 0.5 * (power + 0.05).log()], 2)


def _describe_units(
    values: Tensor,
    visible: Tensor,
    statistics: Tensor,
    loadings: Tensor,
    code: Tensor,
    lengths: Tensor,
    sources: Tensor,
    probes: Tensor,
    embed: Affine,
    context: Tensor | None,
    nodes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    error = values.addcmul(row_products(loadings, -sources), visible)
    count, mean, spread = statistics.split(1, 2)
    described = [mean, error.sum(2, keepdim=True) / (count + 1), spread, count / lengths[:, None, None] - 1]
    own = embed(torch.cat(described, 2)).add(error @ probes / (count + 4), alpha=3).add(code, alpha=0.3)
    if context is not None:
        own = own.add(context[:, None], alpha=0.1)
    if nodes is not None:
        own = torch.cat([own, row_products(loadings, nodes)], 2)
    return own, error


class UnitEncoder(nn.Module):
    """Describes each unit by how it departs from what the sources explain, and by its place in the graph."""

    zero3 = "fused"

    def __init__(self, config: BrainMambaConfig, has_series: bool) -> None:
        super().__init__()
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
        encodings, error = for_each_unit(
            _describe_units,
            (*signal, statistics, analysis.weights.loadings, analysis.weights.code),
            series.lengths,
            analysis.sources,
            probes,
            Affine.of(self.embed),
            context,
            analysis.graph.nodes if analysis.graph else None,
        )
        return UnitView(encodings, error, statistics[..., :1].detach(), probes)


class SourceEncoder(Encoder):
    """Its weights depend on position and on seconds, so one model takes any units at any rate."""

    takes_any_units: ClassVar[bool] = True
    scales: Tensor

    def __init__(self, config: BrainMambaConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__(config, specs)
        self.places = Places([spec.units for spec in specs], config.sources, config.graph_width)
        self.series_view = SeriesEncoder(config) if config.views != "network" else None
        wants_graph = config.views == "both" and any(spec.shape.has_connectivity for spec in specs)
        self.graph_view = GraphEncoder(config) if wants_graph or config.views == "network" else None
        self.unit_view = UnitEncoder(config, self.series_view is not None)
        self.register_buffer("scales", torch.ones(len(specs)))
        self.unit_width = config.graph_width * (2 if self.graph_view else 1)
        self.brain_width = config.width if self.series_view else 0
        self.brain_width += self.graph_view.summary_width if self.graph_view else 0
        self.states = nn.ModuleDict(
            {
                str(number): States(spec.shape, config.sources, config.states, 2 * config.sources)
                for number, spec in enumerate(specs)
                if config.states and spec.shape.at_events
            }
        )
        self.state_width = 2 * config.sources if self.states else 0
        self.brain_width += self.state_width

    def number_of(self, units: UnitSet | None) -> int:
        """Which of `specs` has these units. Any others go with the first."""
        return next((number for number, spec in enumerate(self.specs) if spec.units == units), 0)

    def fit(self, spec: InputSpec, average: Average) -> None:
        def power(batch: Batch) -> Tensor:
            values = batch.signal.shape[1] * batch.present.sum().clamp(min=1) * batch.lengths[0]
            return batch.masked_signal().double().square().sum() / values

        spread = math.sqrt(average(power, _SCALE_SAMPLES)) or 1.0
        self.scales[self.specs.index(spec)] = float(_SCALE_BASE) ** round(math.log(spread, _SCALE_BASE))

    def _states(self, number: int) -> States | None:
        return cast(States, self.states[str(number)]) if str(number) in self.states else None

    def finish(self, spec: InputSpec, rows: SampleRows) -> None:
        states = self._states(self.specs.index(spec))
        if states is None:
            return

        def course(batch: Batch) -> Tensor:
            sources = estimate_sources(self.series(batch), self.places(spec.units), refine=True)
            return states.course(sources.unflatten(0, batch.signal.shape[:2]))

        states.fit(rows(course, states.most_samples))

    def learnt(self) -> list[str]:
        return [*super().learnt(), *self.states.state_dict(prefix="states.")]

    def state_of(self, sources: Tensor, batch: Batch) -> Tensor:
        """Batch × `state_width`, from batch × windows × sources × time."""
        states = self._states(self.number_of(batch.units))
        return states(sources, batch.lengths) if states else sources.new_zeros(len(sources), self.state_width)

    def series(self, batch: Batch, hidden: Tensor | None = None) -> Series:
        """The one way into the model. `hidden` broadcasts to the signal, and marks what to leave out."""
        units = batch.units or self.specs[0].units
        size, windows, count, _ = batch.signal.shape
        if count != len(units):
            raise ValueError(f"The batch has {count} units, not {len(units)}. Give it `units`.")
        visible = batch.present[:, None, :, None] & batch.in_time[:, None, None]
        visible = (visible if hidden is None else visible & ~hidden).expand_as(batch.signal)
        number = self.number_of(units)
        scale, typical = self.scales[number], self.specs[number].shape.repetition_time
        seconds = np.full(size, np.nan) if batch.repetition_time is None else batch.repetition_time
        values = torch.where(visible, batch.signal, 0).div_(scale).flatten(0, 1)
        return Series(
            values,
            visible.flatten(0, 1).to(values.dtype),
            batch.lengths.repeat_interleave(windows),
            step_ratio(self.config.time_step, seconds, typical).repeat(windows),
            units,
            scale,
        )

    def analyse(self, series: Series, windows: int, refine: bool) -> Analysis:
        weights = self.places(series.units)
        sources = estimate_sources(series, weights, refine)
        return Analysis(
            weights,
            sources,
            self.series_view(sources, series, windows) if self.series_view else None,
            self.graph_view(sources, series) if self.graph_view else None,
        )

    def _summarised(self, batch: Batch) -> tuple[Series, Analysis, Tensor]:
        size, windows = batch.signal.shape[:2]
        series = self.series(batch)
        # In training, a missing unit is just one more that has been dropped out.
        analysis = self.analyse(series, windows, refine=not self.training)
        views = torch.cat([view.summary for view in (analysis.series, analysis.graph) if view], 1)
        return series, analysis, views.unflatten(0, (size, windows)).mean(1)

    def forward(self, batch: Batch, views_only: bool = False) -> Encoding:
        """With `views_only`, it gives the two views' summaries, and neither the state nor the units."""
        series, analysis, views = self._summarised(batch)
        if views_only:
            return Encoding(views.new_zeros(len(views), 0, 0), views)
        by_window = batch.signal.shape[:2]
        state = self.state_of(analysis.sources.unflatten(0, by_window), batch)
        units = self.unit_view(series, analysis).encodings.unflatten(0, by_window).mean(1)
        return Encoding(units * batch.present[..., None], torch.cat([views, state], 1))

    @torch.no_grad()
    def load_from(self, source: Encoder, same_cleaning: bool) -> Transfer:
        """Every weight carries over. A new unit starts with the offset that the old model would give it."""
        assert isinstance(source, SourceEncoder)
        transfer = super().load_from(source, same_cleaning)
        self.places.frequencies.copy_(source.places.frequencies)
        self.places.offsets.copy_(torch.cat([source.places.offsets_at(each) for each in self.places.known]))
        for number, spec in enumerate(self.specs):
            ours, theirs = self._states(number), source._states(source.number_of(spec.units))
            if ours and theirs and ours.suits(theirs):
                ours.load_state_dict(theirs.state_dict())
        known = sum(
            int((source.places.geometry(spec.units).shares.amax(1) == 1).sum()) for spec in self.specs
        )
        total = sum(len(spec.units) for spec in self.specs)
        counts = {"keep their own weights": known, "get weights from their positions": total - known}
        summary = " ".join(f"{count} of {total} units {how}." for how, count in counts.items() if count)
        return Transfer(list(dict.fromkeys([*transfer.loaded, "places.offsets"])), transfer.fitted, summary)

    def memory(self, spec: InputSpec, device: str, trains: bool) -> SampleMemory:
        config, shape = self.config, spec.shape
        ratio = (config.time_step or 1) / (shape.repetition_time or config.time_step or 1)
        patches = math.ceil(shape.longest / ratio / (config.patch or 1))
        tokens = patches * config.width + config.sources * config.graph_width
        # Each layer scans both ways, and keeps its input as well.
        layers = 3 * TOKEN_BYTES[device] * tokens * (config.layers if trains else 1)
        units = len(spec.units)
        own = units * (_VALUE_BYTES * shape.longest + _CHANNEL_BYTES * self.unit_width)
        places = 0 if takes_blocks(units, shape.longest, device) else _PLACE_BYTES
        shared = units * (_CHANNEL_BYTES * config.sources + places)
        return SampleMemory(shape.windows * (layers + own + _CELL_BYTES * config.sources**2), shared=shared)

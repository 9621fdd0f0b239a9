"""The default encoder's pretraining: an objective that hides values, and a decoder that predicts them.

The same prediction fills gaps, and finds anomalous units.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from brainscale.config import plugins
from brainscale.data.units import spatial_clusters
from brainscale.errors import UserError
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.blocks import Affine, for_each_unit, once_in_pass, summed_over_units
from brainscale.models.brainmamba import (
    MOST_UNITS,
    Analysis,
    BrainMamba,
    UnitView,
    in_patches,
    lr_factor,
    span_of,
)
from brainscale.models.encoder import Encoder, SampleRows
from brainscale.models.gaussian import GaussianPredictor
from brainscale.models.geometry import placed
from brainscale.models.heads import Head, zeroed
from brainscale.models.inputs import Average, Batch, Features, sent
from brainscale.models.objective import Objective, Terms
from brainscale.models.sequences import NO_NOISE, Noise, masked_mean
from brainscale.models.sources import KEY_WIDTH, Series, UnitWeights, estimate_sources, resample, row_products
from brainscale.models.spectra import WAVE_BINS, SensorTokens, log_power

# How many time points a unit's error is carried each way, in each of two hops.
_REACH = 6
_TILE = 64
_PRIOR_POINTS = 16
# More units than this are hidden in that many clusters, since a voxel's neighbours would give it away.
_MOST_CLUSTERS = 400
# Beyond `MOST_UNITS`, a training step takes this share of the units, in patches of this many. In a patch, a
# unit has its neighbours. Larger ones lower the skill, since they cover the brain less evenly.
_SHARE_OF_UNITS, _PATCH_UNITS = 1 / 16, 8
# A crop has this many blocks of at least this many time points, and this many stretches that may be gaps.
_BLOCKS, _SHORTEST_BLOCK, _STRETCHES = 4, 16, 8
# The shares of the training samples that lose stretches of all units, and that lose whole units.
_WITH_GAPS, _WITH_WHOLE_UNITS = 0.2, 0.15
# Added to a sample's mean square, so that a quiet sample does not dominate the loss.
_QUIET = 0.1
_WAVE_WEIGHT = 2.0
_PREDICTED_VALUES = 2**22
_ROUNDS, _STATISTICS, _HIDDEN_WIDTH, _CLEAN_SAMPLES = 5, 16, 32, 128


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
    predicted = (passed + row_products(loadings, shared.corrected)).baddbmm(own_loadings, shared.probes)

    error = values - predicted * visible
    if error.shape[2] <= shared.sources.shape[1]:  # the cheaper order of the same product
        from_alike = error @ (shared.weighted.mT @ shared.sources)
    else:
        from_alike = error @ shared.weighted.mT @ shared.sources
    direct, first_hop, second_hop = shared.bands
    through_hidden = _filtered(error, first_hop) * (shared.inside - visible)
    from_moments = _filtered(error, direct) + _filtered(through_hidden, second_hop)
    predicted = predicted.addcmul(alike / (10 * (counts + _PRIOR_POINTS)), from_alike)
    predicted = predicted.addcmul(nearby, from_moments)
    return predicted * (overall * shared.scale)


class Decoder(nn.Module):
    """To what the sources explain, it adds four corrections.

    The series view corrects the sources. Each unit's encoding corrects its loadings. The visible errors pass
    to the units nearby. And a unit's own visible errors pass to other moments that are near or alike.
    """

    zero3 = "fused"

    def __init__(self, encoder: BrainMamba) -> None:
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

    def _edges(self, weights: UnitWeights) -> Tensor:
        neighbours, distances = weights.geometry.neighbours
        ends = weights.keys, neighbours.gather(weights.keys).flatten(1), distances
        return for_each_unit(_edge_weights, ends, _layers(self.of_edge))

    def _from_neighbours(self, error: Tensor, weights: UnitWeights) -> Tensor:
        neighbours, _ = weights.geometry.neighbours
        passed = neighbours.sum(error.transpose(0, 1).flatten(1), once_in_pass(self._edges, weights))
        return passed.unflatten(1, (len(error), -1)).transpose(0, 1)

    def _kernels(self, series: Series) -> Tensor:
        """Rows × 3 × lags. As functions of the lag in the model's time steps, they hold at any rate."""
        step = 1 / series.ratio[:, None]
        lags = np.stack(np.broadcast_arrays(np.arange(_REACH + 1) * step, 2 * np.log(step)), -1)
        return self.of_lag(sent(torch.from_numpy(lags).to(series.values.dtype), series.values.device)).mT

    def _corrected(self, series: Series, analysis: Analysis, amplitude: Tensor) -> Tensor:
        if not (self.unpatch and analysis.series):
            return analysis.sources
        steps = self.unpatch(analysis.series.tokens).unflatten(2, (self.patch, -1)).flatten(1, 2)
        lengths = analysis.series.counts * self.patch
        correction = resample(steps, lengths, 1 / series.ratio, analysis.sources.shape[-1]).mT
        return analysis.sources + amplitude * correction

    def forward(self, series: Series, analysis: Analysis, units: UnitView) -> Tensor:
        """Rows × units × time, in the signal's own scale."""
        corrected = self._corrected(series, analysis, units.amplitude)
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
            weighted=analysis.sources * ((3 * self.likeness).exp() / units.amplitude.square()),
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


def _predicted(
    encoder: BrainMamba, decoder: Decoder, series: Series, noise: Noise = NO_NOISE
) -> tuple[Tensor, Analysis]:
    # Each window stands alone, because windows may overlap.
    analysis = encoder.analyse(series, windows=1, refine=True, noise=noise)
    return decoder(series, analysis, encoder.unit_view(series, analysis)), analysis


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
    encoder: BrainMamba, decoder: Decoder, batch: Batch, hidden: Tensor, most_values: int | None = None
) -> Tensor:
    """The signal as predicted without its `hidden` values.

    A long window is cut into overlapping spans, so that each moment has some context on both sides. They
    go through the model `most_values` at a time. Unset, they go at once, as ZeRO-3 needs of every rank.
    """
    series = encoder.series(batch, hidden)
    rows, units, time = series.values.shape
    span = span_of(series.units.modality)
    if time <= span:
        return _predicted(encoder, decoder, series)[0].reshape(batch.signal.shape)
    margin, device = span // 8, series.values.device
    hop = span - 2 * margin
    count = math.ceil((time - span) / hop) + 1
    starts = (hop * torch.arange(count, device=device)).minimum((series.lengths[:, None] - span).clamp(min=0))
    at_once = count if most_values is None else max(1, most_values // (rows * units * span))
    pieces = [
        _predicted(encoder, decoder, _spans(series, each, span))[0].unflatten(0, (rows, -1))
        for each in starts.split(at_once, 1)
    ]
    moments = torch.arange(time, device=device)
    owner = ((moments - margin) // hop).clamp(0, count - 1)
    places = owner * span + (moments - starts[:, owner]).clamp(max=span - 1)
    joined = torch.cat(pieces, 1).transpose(1, 2).flatten(2)
    return joined.gather(2, places[:, None].expand(-1, units, -1)).view(batch.signal.shape)


def _squared_error(predicted: Tensor, signal: Tensor, scored: Tensor) -> Tensor:
    return (predicted - signal).where(scored, 0).square().sum((1, 2))


def _squares_and_count(signal: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    return signal.where(scored, 0).square().sum((1, 2)), scored.sum((1, 2), dtype=signal.dtype)


class Masked(Objective):
    """The loss is the share of the hidden values' variance that the prediction leaves unexplained.

    With `model.spectra`, the tokens get a head's noise, and two more terms. `spectrum_loss` is the error of
    each token's guess at the log spectrum of its patch, as far as that was hidden. The phase of a hidden
    rhythm is mostly lost, but its power is not, and only the scans can bring it from other patches.
    `wave_loss` is that of its guess at the slow waves. Without it, the tokens would forget evoked responses.

    Validation hides blocks alone, and logs the share that is explained, or skill, against two linear
    predictors: `gaussian_skill` across units, and `linear_skill`, the better of that and one across time too.
    """

    class Options(plugins.Options):
        hidden: float = Field(default=0.5, gt=0, le=0.8)
        """The share of the blocks that validation hides. Training hides from a fifth to 1.4 times as many."""

    encoder: BrainMamba

    @classmethod
    def check(cls, encoder: type[Encoder]) -> None:
        if encoder.objective != "masked":
            raise UserError(
                "pretrain.objective: masked needs an encoder from which values can be hidden. Use "
                "model.encoder: sources, or another objective."
            )

    def __init__(self, encoder: Encoder, options: Any = None) -> None:
        super().__init__(encoder, options or self.Options())
        self.decoder = Decoder(self.encoder)
        specs, config = self.encoder.specs, self.encoder.config
        self.guess = None
        if config.spectra and self.encoder.series_view:
            assert config.patch
            self.guess = zeroed(nn.Linear(config.width, config.patch + WAVE_BINS * config.sources))
            self.guess.lr_factor = lr_factor(config.width)  # type: ignore[assignment]
        self.crops = [min(spec.shape.longest, span_of(spec.units.modality)) for spec in specs]
        self.linear = nn.ModuleList(
            GaussianPredictor(len(spec.units), crop) for spec, crop in zip(specs, self.crops, strict=True)
        )
        self._clusters: dict[tuple[int, torch.device], Tensor] = {}
        # A validation sample always has the same mask, so the linear predictors need see it only once.
        self._linear_errors: dict[tuple[int, ...], Tensor] = {}

    def prepare(self, spec: InputSpec, average: Average) -> None:
        number = self.encoder.specs.index(spec)
        if number == self.encoder.number_of(spec.units):
            self._predictor(number).fit(average, self.encoder.scales[number], spec.shape.longest)

    def _predictor(self, number: int) -> GaussianPredictor:
        predictor = self.linear[number]
        assert isinstance(predictor, GaussianPredictor)
        return predictor

    def forward(self, batch: Batch) -> Tensor:
        return self.encoder.brain(batch)

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The signal as the model predicts it. `hidden` broadcasts to it, and marks what is not read."""
        return predict(self.encoder, self.decoder, batch, hidden, _PREDICTED_VALUES)

    def _some_units(self, batch: Batch, number: int) -> Batch:
        """A whole brain's voxels repeat each other, so many steps on a few teach more than one on all."""
        units = self.encoder.specs[number].units
        if not self.training or batch.step_seed is None or len(units) <= MOST_UNITS:
            return batch
        count = math.ceil(_SHARE_OF_UNITS * len(units) / _PATCH_UNITS)
        geometry = self.encoder.places.geometry(units)
        return batch.of_part(geometry.random_patches(count, _PATCH_UNITS, batch.step_seed))

    def _crop(self, batch: Batch, time: int) -> Batch:
        """A stretch of one window. A second window might overlap it, and show what is hidden."""
        size, windows = batch.signal.shape[:2]
        if windows > 1:
            chosen = (batch.uniform("window").double() * windows).long()
            batch = replace(
                batch, signal=batch.signal[torch.arange(size, device=chosen.device), chosen, None]
            )
        return batch.cropped(time)

    def _cluster_of_unit(self, number: int, batch: Batch) -> Tensor:
        device = batch.signal.device
        if (number, device) not in self._clusters:
            clusters = spatial_clusters(placed(self.encoder.specs[number].units), _MOST_CLUSTERS)
            self._clusters[number, device] = sent(torch.from_numpy(clusters), device)
        cluster = self._clusters[number, device]
        return (
            cluster if batch.part is None else cluster[sent(torch.from_numpy(batch.part), device).flatten()]
        )

    def _hidden(self, batch: Batch, number: int) -> Tensor:
        """Batch × units × time."""
        units, time = len(self.encoder.specs[number].units), batch.signal.shape[3]
        moments = torch.arange(time, device=batch.signal.device)
        block = moments // max(_SHORTEST_BLOCK, -(-time // _BLOCKS))
        draws = batch.uniform("blocks", min(units, _MOST_CLUSTERS), _BLOCKS)
        cluster = self._cluster_of_unit(number, batch)
        if not self.training:
            return (draws < self.options.hidden)[..., block].index_select(1, cluster)
        plan = batch.uniform("plan", 2 + _STRETCHES)[:, None]
        kind, amount, stretches = plan.split([1, 1, _STRETCHES], 2)
        draws = torch.where(kind > 1 - _WITH_WHOLE_UNITS, draws[..., :1], draws)
        share = self.options.hidden * (0.2 + 1.2 * amount.sqrt())
        gaps = (stretches < 0.4)[..., moments * _STRETCHES // time]
        return torch.where(kind < _WITH_GAPS, gaps, (draws < share)[..., block]).index_select(1, cluster)

    def _token_losses(self, batch: Batch, scored: Tensor, analysis: Analysis) -> Terms:
        """The targets are the units' mean power and the sources' waves. `scored` marks the hidden values."""
        assert self.guess and self.encoder.spectrogram and self.encoder.series_view and analysis.series
        whole, spectrogram = self.encoder.series(batch), self.encoder.spectrogram
        embed = self.encoder.series_view.embed
        assert isinstance(embed, SensorTokens)
        with torch.no_grad(), torch.autocast(scored.device.type, enabled=False):
            hidden = replace(whole, visible=scored.to(whole.values.dtype))
            units, shares, _, _ = in_patches(whole.values, hidden, spectrogram.patch)
            power = masked_mean(spectrogram(units).square().sum(-1), batch.present[..., None, None], 1)
            sources = estimate_sources(whole.values, whole.visible, analysis.weights, refine=False)
            sources, _, steps, real = in_patches(sources, whole, spectrogram.patch)
            waves = embed.slow_waves(sources, steps).mT.reshape(*real.shape, -1)
            waves = waves * (masked_mean(waves.square().mean(2), real, 1)[:, None, None] + 1e-6).rsqrt()
        spectra, slow = self.guess(analysis.series.tokens).split([power.shape[2], waves.shape[2]], 2)
        return {
            "spectrum_loss": masked_mean((spectra - log_power(power)).square().mean(2), shares.mean(2), 1),
            "wave_loss": _WAVE_WEIGHT * masked_mean((slow - waves).square().mean(2), real, 1),
        }

    def losses(self, batch: Batch) -> Terms:
        number = self.encoder.number_of(batch.units)
        batch = self._crop(self._some_units(batch, number), self.crops[number])
        hidden = self._hidden(batch, number)
        exists = batch.present[..., None] & batch.in_time[:, None]
        given = batch.signal[:, 0], hidden & exists
        scale = self.encoder.scales[number]
        variance = scale.square()

        def squared_error(predicted: Tensor) -> Tensor:
            return summed_over_units(_squared_error, (predicted, *given)) / variance

        series = self.encoder.series(batch, hidden[:, None])
        noise = Noise(batch, 1.0) if self.guess and self.training else NO_NOISE
        predicted, analysis = _predicted(self.encoder, self.decoder, series, noise)
        error = squared_error(predicted)
        squares, count = summed_over_units(_squares_and_count, given)
        total, count = squares / variance, count.clamp(min=1)
        terms = {"loss": error / total.add(count, alpha=_QUIET)}
        if self.guess:
            of_tokens = self._token_losses(batch, given[1], analysis)
            terms = {"loss": sum(of_tokens.values(), terms["loss"]), **of_tokens}
        if self.training:
            return terms
        terms |= {"error": error / count, "total": total / count}
        predictor = self._predictor(number)
        if predictor.patterns.numel():  # a loaded model has none
            key = number, *(batch.seeds or ())
            linear = self._linear_errors.get(key)
            if linear is None:
                truth = batch.masked_signal()[:, 0] / scale
                predictions = predictor.predict(truth, (exists & ~hidden).to(truth.dtype))
                linear = torch.stack([squared_error(each * scale) / count for each in predictions])
            if batch.seeds:
                self._linear_errors[key] = linear
            terms |= {"across_units": linear[0], "across_time": linear[1]}
        return terms

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        total = means["total"] or 1.0
        return {
            "skill": 1 - means["error"] / total,
            "gaussian_skill": 1 - means["across_units"] / total,
            "linear_skill": 1 - min(means["across_units"], means["across_time"]) / total,
        }


def _comparison(actual: Tensor, predicted: Tensor, mask: Tensor) -> list[Tensor]:
    """Gives, for each unit: the log power of the signal, the prediction and the error, and how well they
    agree."""
    powers = [masked_mean(each.square(), mask, (1, 3)) for each in (actual, predicted, actual - predicted)]
    powers = [each + 1e-4 for each in powers]
    correlation = masked_mean(actual * predicted, mask, (1, 3)) / (powers[0] * powers[1]).sqrt()
    return [*(each.log() for each in powers), (0.995 * correlation).atanh()]


class PredictionErrorHead(Head):
    """Batch × units: the logit that each unit is anomalous, from how well the other units predict it."""

    encoder: BrainMamba
    usual: Tensor
    spread: Tensor

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        self.decoder = Decoder(self.encoder).requires_grad_(architecture.mode == "full")
        self.register_buffer("usual", torch.zeros(len(spec.units), _STATISTICS))
        self.register_buffer("spread", torch.ones(len(spec.units), _STATISTICS))
        self.output: nn.Module = nn.Linear(_STATISTICS, 1)
        if architecture.mode != "probe":
            hidden = nn.Linear(_STATISTICS, _HIDDEN_WIDTH)
            self.output = nn.Sequential(hidden, nn.GELU(), nn.Linear(_HIDDEN_WIDTH, 1))

    def statistics(self, batch: Batch) -> Tensor:
        """Batch × units × statistics. The units are hidden in turns, each with a share of the others."""
        turn = torch.arange(batch.signal.shape[2], device=batch.signal.device)[:, None] % _ROUNDS
        actual = batch.masked_signal()
        predicted = torch.zeros_like(actual)
        for each in range(_ROUNDS):
            predicted = predicted.where(
                turn != each, predict(self.encoder, self.decoder, batch, turn == each)
            )
        actual, predicted = actual / self.encoder.scales[0], predicted / self.encoder.scales[0]
        mask = batch.in_time[:, None, None].expand(-1, actual.shape[1], -1, -1)
        changes = _comparison(actual.diff(), predicted.diff(), mask[..., 1:])
        own = torch.stack([*_comparison(actual, predicted, mask), *changes], -1)
        # A noisy recording is not anomalous in every unit.
        return torch.cat([own, own - masked_mean(own, batch.present[..., None], 1)[:, None]], -1)

    def prepare(self, average: Average, rows: SampleRows) -> None:
        """Fits each unit's usual statistics on clean samples."""

        def moments(batch: Batch) -> Tensor:
            found = self.statistics(batch)[0]
            return torch.stack([torch.ones_like(found), found, found.square()]) * batch.present[0, :, None]

        count, first, second = average(moments, _CLEAN_SAMPLES)
        mean, square = first / count.clamp(min=1e-9), second / count.clamp(min=1e-9)
        self.usual.copy_(mean)
        self.spread.copy_((square - mean.square()).clamp(min=0.01).sqrt())

    def forward(self, batch: Batch, features: Features | None = None) -> Tensor:
        logits = self.output((self.statistics(batch) - self.usual) / self.spread)[..., 0]
        return logits.to(self.usual.dtype) + self.architecture.centre

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units, brain, _ = self.encoder(batch)
        return brain, units

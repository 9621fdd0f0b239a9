"""The default BrainMamba's head: how it reads the encoder, and how it augments its training samples."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.brainmamba import BrainMamba, in_patches, lr_factor
from brainscale.models.encoder import Encoding, SampleRows
from brainscale.models.heads import BrainHead, zeroed
from brainscale.models.inputs import Average, Batch
from brainscale.models.region_graph import RegionGraph
from brainscale.models.sequences import NO_NOISE, Noise
from brainscale.models.sources import Series, row_products
from brainscale.models.spectra import SpectralPeaks
from brainscale.models.whitening import EvokedResponse

# So many samples are mixed in, each up to this many times as strong as the one that they are added to. The
# sum of several is close to Gaussian noise, while one alone would look like a second class.
_MIXED, _MIXING_GAIN = 4, 1.1
_MIXING_VALUES, _FEWEST_TO_MIX = 2**23, 8
# Long fMRI that starts at no event trains on a stretch of this many time points, which is new at each step.
_RESTING_CROP = 96
# The training noise on the log amplitude of EEG and MEG, which skulls and electrodes change.
_GAIN_NOISE = 0.3
# Noise that imitates how people differ leaves a head only the fine detail, which it takes this many samples
# to learn. With fewer, that noise falls with the root of their number.
_SAMPLES_FOR_DETAIL = 400
# Beyond this many training samples for each source, a head's noise falls with the root of their number.
_SAMPLES_OF_A_SOURCE = 20
# A head's units step at its whole rate with this many units or samples for each source, within these bounds.
_MANY_FOR_A_SOURCE, _SLOWEST_UNITS, _FASTEST_UNITS = 125, 0.1, 4.0
# Only trials up to this many seconds have peaks. In longer windows, those mostly told people apart.
_LONGEST_TRIAL = 16
# The first length of a spatial filter, and its multiple of the head's rate.
_FILTER_LENGTH, _FILTER_RATE = 0.05, 30.0
# So that a step changes the filters' outputs equally on any number of units, their gain is 1 for this many.
_FILTER_UNITS = 4500
# Beside the filters, and beside the regions at rest, the output layer reads the encoder weakly. Else it
# separates a few samples at once, and no gradient is left to shape those.
_READOUT_GAIN = 0.3
# The share of the training samples whose regions are left out. Else those alone would soon fit the labels,
# and the encoder would learn nothing.
_WITHOUT_REGIONS = 0.3


class SpatialFilters(nn.Module):
    """Makes tokens of task fMRI from the units themselves, with a learnt weight for each unit and channel.

    The sources follow what varies most, which in a trial is mostly noise. So the filters read the units
    without the patterns in which they fluctuate within a window. Those are found without any label.

    Training steps the filters by plain momentum. Adam's scaling would move a quiet unit's weight as far as
    that of one which responds.
    """

    by_momentum = True
    spread: Tensor
    source_share: Tensor

    def __init__(self, units: int, width: int, patch: int) -> None:
        super().__init__()
        self.patch, self.gain = patch, math.sqrt(_FILTER_UNITS / units)
        self.lr_factor = _FILTER_RATE
        self.whitening = EvokedResponse(units)
        self.weight = nn.Parameter(torch.randn(width, units) * (_FILTER_LENGTH / math.sqrt(_FILTER_UNITS)))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("source_share", torch.ones(()))

    def fit(self, average: Average, enough: int) -> None:
        """With fewer samples than `enough`, it turns down the sources' tokens, which would overfit."""

        def power(batch: Batch) -> Tensor:
            visible = batch.present[..., None] & batch.in_time[:, None]
            values = self.whitening.whitened(batch.masked_signal()[0], visible)
            return values.square().sum((1, 2)).mean() / visible.sum().clamp(min=1)

        self.whitening.fit(average)
        self.spread.fill_(math.sqrt(average(power)) or 1.0)
        self.source_share.fill_(min(1.0, math.sqrt(average.count / enough)))

    def forward(self, series: Series, tokens: Tensor) -> Tensor:
        """Blends its own tokens with the sources', which are rows × patches × width."""
        with torch.autocast(tokens.device.type, enabled=False):
            values = self.whitening.whitened(series.values * series.scale, series.visible) / self.spread
            filtered = row_products(self.gain * self.weight, values)
            own = in_patches(filtered, series, self.patch).sources.unflatten(2, (-1, self.patch)).mean(3)
        return own.mT + self.source_share * tokens


class BrainMambaHead(BrainHead):
    """A linear map of the brain's encoding, and of what the head adds to an encoder that is not frozen.

    trials of fMRI        `SpatialFilters`
    trials of EEG or MEG  `SpectralPeaks`
    other long windows    `RegionGraph`

    A window that is too short for any of these has its class in a pattern, and gets other samples mixed in
    as noise. The network then learns to look past what people share, as a discriminant does by whitening. A
    long window loses some units in training, and what is read of it gets noise.
    """

    encoder: BrainMamba
    to_mix: Tensor

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        self.encoder.unit_view.requires_grad_(False)  # the answer does not depend on it
        self.register_buffer("to_mix", torch.empty(0), persistent=False)
        # Trained on the prototypes as well, the layers learn less beside them. The probe reads them.
        width = self.brain_width - self.encoder.state_width
        self.noise = Noise(level=self.encoder.config.feature_noise)
        self.filters: SpatialFilters | None = None
        self.regions: RegionGraph | None = None
        self.peaks: SpectralPeaks | None = None
        if not self.is_frozen:
            width += self._add_part()
        self.output = zeroed(nn.Linear(width, architecture.outputs))

    def _add_part(self) -> int:
        """Adds the part that suits the windows, and counts the values that it gives the output layer."""
        encoder, config, shape, units = self.encoder, self.encoder.config, self.spec.shape, self.spec.units
        seconds = shape.longest / shape.rate if shape.rate else math.inf
        if shape.is_fmri_trial:
            if config.spatial_filters and encoder.series_view:
                self.filters = SpatialFilters(len(units), config.width, encoder.series_view.patch)
        elif shape.at_events and seconds <= _LONGEST_TRIAL:
            self.peaks = SpectralPeaks(config, seconds) if encoder.spectrogram else None
        elif config.region_graph and encoder.graph_view and shape.has_connectivity and len(units) > 1:
            self.regions = RegionGraph(self.spec, config)
        return sum(part.width for part in (self.peaks, self.regions) if part)

    def _unit_lr(self, samples: int) -> float:
        """Chooses the share of the rate for the units' weights, which overfit if they step fast.

        A pattern among many units needs more, since a source averages over all of them. Many short windows
        can afford more.
        """
        shape, many = self.spec.shape, _MANY_FOR_A_SOURCE * self.encoder.config.sources
        by_units = 0 if shape.is_resting or self.filters else min(len(self.spec.units) / many, _FASTEST_UNITS)
        by_samples = 0 if shape.has_connectivity else min(samples / many, 1)
        return max(_SLOWEST_UNITS, by_units, by_samples)

    def prepare(self, average: Average, rows: SampleRows) -> None:
        shape, config = self.spec.shape, self.encoder.config
        unit_lr = config.unit_lr or self._unit_lr(average.count)
        self.encoder.places.lr_factor = unit_lr  # type: ignore[assignment]
        # It would learn a few courses of task fMRI by heart. At rest, a weak readout holds that back
        # instead, since only at the full rate do the scans learn how fast the sources fluctuate.
        if self.encoder.series_view and not shape.rate and not shape.is_resting:
            self.encoder.series_view.lr_factor = lr_factor(config.width) * min(1.0, unit_lr)
        share = min(1.0, _SAMPLES_OF_A_SOURCE * config.sources / average.count)
        of_people = math.sqrt(min(1.0, average.count / _SAMPLES_FOR_DETAIL))
        self.noise = Noise(level=config.feature_noise * math.sqrt(share), of_people=of_people)
        if self.regions:
            self.regions.fit(average)
        if self.filters:
            self.filters.fit(average, _MANY_FOR_A_SOURCE * config.sources)
        if self.is_frozen or shape.has_connectivity or self.filters:
            return
        most = max(_FEWEST_TO_MIX, _MIXING_VALUES // (shape.windows * len(self.spec.units) * shape.longest))
        found = rows(
            lambda batch: F.pad(batch.masked_signal(), (0, shape.longest - batch.signal.shape[-1])), most
        )
        self.to_mix = found.to(self.to_mix.device)

    @property
    def dropout(self) -> float:
        """Samples that are mixed in are noise enough, and whitening would magnify a dropped unit."""
        return 0.0 if len(self.to_mix) or self.filters else self.config.dropout

    def forget_samples(self) -> None:
        self.to_mix = self.to_mix.new_empty(0)

    def _augmented(self, batch: Batch) -> Tensor:
        if not len(self.to_mix):
            if not self.dropout or batch.signal.shape[2] == 1:  # of which nothing would be left
                return batch.signal
            kept = batch.uniform("units", 1, batch.signal.shape[2], 1) >= self.dropout
            return batch.signal * kept / (1 - self.dropout)
        which, gains = batch.uniform("background", 2, _MIXED).unbind(1)
        gains = _MIXING_GAIN * (2 * gains - 1)[..., None, None, None]
        others = (gains * self.to_mix[(which.double() * len(self.to_mix)).long()]).sum(1)
        others = F.pad(others, (0, batch.signal.shape[-1] - others.shape[-1]))
        return (batch.signal + others) / (1 + gains.square().sum(1)).sqrt()

    def _for_training(self, batch: Batch) -> Batch:
        shape = self.spec.shape
        if shape.is_resting and shape.longest > _RESTING_CROP:
            batch = batch.cropped(_RESTING_CROP)
        signal = self._augmented(batch)
        if self.encoder.spectrogram:  # this noise does not fade with many samples
            gains = Noise(batch, self.encoder.config.feature_noise * self.noise.of_people)
            signal = signal * gains(signal.new_zeros(len(signal), 1, 1, 1), "gain", _GAIN_NOISE).exp()
        return replace(batch, signal=signal)

    def encode(self, batch: Batch, *others: Tensor) -> Encoding:
        trains = self.encoder.training
        noise = replace(self.noise, batch=batch) if trains else NO_NOISE
        series = self.encoder.series(self._for_training(batch) if trains else batch)
        blend = partial(self.filters, series) if self.filters else None
        # In training, a missing unit is just one more that has been dropped out.
        analysis = self.encoder.analyse(series, batch.signal.shape[1], not trains, noise, blend)
        is_weak = self.filters or (self.regions and self.spec.shape.is_resting)
        brain = analysis.summary() * (_READOUT_GAIN if is_weak else 1)
        if self.peaks:
            with torch.autocast(brain.device.type, enabled=False):
                peaks = self.peaks(analysis.patches.sources, analysis.patches.steps, noise)
            brain = torch.cat([brain, peaks], 1)
        brain = brain.unflatten(0, batch.signal.shape[:2]).mean(1)
        if self.regions:
            regions = self.regions(batch, noise)
            if trains:
                regions = regions * (batch.uniform("regions kept", 1) >= _WITHOUT_REGIONS)
            brain = torch.cat([brain, regions], 1)
        return Encoding(brain.new_zeros(len(brain), 0, 0), brain)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units, brain, _ = self.encoder(batch)
        return brain, units

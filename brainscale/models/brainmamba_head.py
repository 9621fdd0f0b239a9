"""The default BrainMamba's head: how it reads the encoder, and how it augments its training samples."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.architecture import Architecture, InputSpec, Shape
from brainscale.models.brainmamba import FEWEST_TO_WHITEN, BrainMamba, in_patches, lr_factor
from brainscale.models.encoder import Encoding, SampleRows
from brainscale.models.heads import BrainHead, zeroed
from brainscale.models.inputs import Average, Batch
from brainscale.models.sequences import Noise
from brainscale.models.sources import Series, row_products
from brainscale.models.spectra import SpectralPeaks
from brainscale.models.whitening import EvokedResponse

# A sample that is mixed in is up to this many times as strong as the one that it is added to.
_MIXING_GAIN = 2.5
_MIXING_VALUES, _FEWEST_TO_MIX = 2**23, 8
# Long fMRI that starts at no event trains on a stretch of this many time points, which is new at each step.
_RESTING_CROP = 96
# The same on the log amplitude of EEG and MEG, which skulls and electrodes change. This one does not fade.
_GAIN_NOISE = 0.3
# Beyond this many training samples for each source, a head's noise falls with the root of their number.
_SAMPLES_OF_A_SOURCE = 20
# A head's units step at its whole rate with this many units or samples for each source, within these bounds.
_MANY_FOR_A_SOURCE, _SLOWEST_UNITS, _FASTEST_UNITS = 125, 0.1, 4.0
# Only trials up to this many seconds have peaks. In longer windows, those mostly told people apart.
_LONGEST_TRIAL = 16
# In seconds. A longer window of fMRI says more by its covariance than by its course.
_LONGEST_BLOCK = 30
# The first length of a spatial filter, and the training noise on what it reads, which has a spread of 1.
_FILTER_LENGTH, _FILTER_NOISE = 0.2, 1.0
# Adam moves every weight at one pace. So the filters' gain falls with the units, and is 1 for this many.
_FILTER_UNITS = 4500
# Beside the filters, the output layer reads weakly. Else it separates a few samples at once, and no gradient
# is left to shape the filters.
_READOUT_GAIN = 0.3


def _is_fmri_trial(shape: Shape) -> bool:
    seconds = shape.longest * (shape.repetition_time or math.inf)
    is_short = not shape.has_connectivity or (shape.at_events and seconds <= _LONGEST_BLOCK)
    return is_short and not shape.rate and shape.longest >= FEWEST_TO_WHITEN


class SpatialFilters(nn.Module):
    """Makes tokens of task fMRI from the units themselves, with a learnt weight for each unit and channel.

    The sources follow what varies most, which in a trial is mostly noise. So the filters read the units
    without the patterns in which they fluctuate within a window. Those are found without any label.
    """

    spread: Tensor
    source_share: Tensor

    def __init__(self, units: int, width: int, patch: int) -> None:
        super().__init__()
        self.patch, self.gain = patch, math.sqrt(_FILTER_UNITS / units)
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

    def forward(self, series: Series, noise: Noise, tokens: Tensor) -> Tensor:
        """Blends its own tokens with the sources', which are rows × patches × width."""
        with torch.autocast(tokens.device.type, enabled=False):
            values = self.whitening.whitened(series.values * series.scale, series.visible) / self.spread
            values = noise(values.mT, "filters", _FILTER_NOISE).mT
            filtered = row_products(self.gain * self.weight, values * series.visible)
            own = in_patches(filtered, series, self.patch).sources.unflatten(2, (-1, self.patch)).mean(3)
        return own.mT + self.source_share * tokens


class BrainMambaHead(BrainHead):
    """A linear map of the brain's encoding. It augments its training samples in one of two ways.

    A window that is too short for connectivity or for `SpatialFilters` has its class in a pattern, and gets
    another sample mixed in as noise. The network then learns to look past what people share, as a
    discriminant does by whitening. Any other window loses some units, and what is read of it gets noise.

    Unless the encoder is frozen, task fMRI also passes through `SpatialFilters`, and with `model.spectra` the
    map also reads a trial's spectral peaks.
    """

    encoder: BrainMamba
    to_mix: Tensor

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        self.encoder.unit_view.requires_grad_(False)  # the answer does not depend on it
        self.register_buffer("to_mix", torch.empty(0), persistent=False)
        # Trained on the prototypes as well, the layers learn less beside them. The probe reads them.
        width = self.brain_width - self.encoder.state_width
        self.peaks, self.noise_level = None, self.encoder.config.feature_noise
        seconds = spec.shape.longest / spec.shape.rate if spec.shape.rate else math.inf
        is_trial = spec.shape.at_events and seconds <= _LONGEST_TRIAL
        if self.encoder.spectrogram and is_trial and not self.is_frozen:
            self.peaks = SpectralPeaks(self.encoder.config, seconds)
            width += self.peaks.width
        config, self.filters = self.encoder.config, None
        if (
            config.spatial_filters
            and _is_fmri_trial(spec.shape)
            and self.encoder.series_view
            and not self.is_frozen
        ):
            self.filters = SpatialFilters(len(spec.units), config.width, self.encoder.series_view.patch)
        self.output = zeroed(nn.Linear(width, architecture.outputs))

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
        # It would learn a few courses of task fMRI by heart. At rest, `series_gain` holds that back instead,
        # since only at the full rate do the scans learn how fast the sources fluctuate.
        if self.encoder.series_view and not shape.rate and not shape.is_resting:
            self.encoder.series_view.lr_factor = lr_factor(config.width) * min(1.0, unit_lr)
        share = min(1.0, _SAMPLES_OF_A_SOURCE * config.sources / average.count)
        self.noise_level = config.feature_noise * math.sqrt(share)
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
        """A sample that is mixed in is noise enough."""
        return 0.0 if len(self.to_mix) else self.config.dropout

    def forget_samples(self) -> None:
        self.to_mix = self.to_mix.new_empty(0)

    def _augmented(self, batch: Batch) -> Tensor:
        if not len(self.to_mix) and batch.signal.shape[2] == 1:  # nothing would be left
            return batch.signal
        if not len(self.to_mix):
            kept = batch.uniform("units", 1, batch.signal.shape[2], 1) >= self.config.dropout
            return batch.signal * kept / (1 - self.config.dropout)
        which, gain = batch.uniform("background", 2).unbind(1)
        chosen = self.to_mix[(which.double() * len(self.to_mix)).long()]
        other = F.pad(chosen, (0, batch.signal.shape[-1] - chosen.shape[-1]))
        gain = _MIXING_GAIN * (2 * gain - 1)[:, None, None, None]
        return (batch.signal + gain * other) / (1 + gain.square()).sqrt()

    def encode(self, batch: Batch, *others: Tensor) -> Encoding:
        if self.encoder.training:
            shape = self.spec.shape
            if shape.is_resting and shape.longest > _RESTING_CROP:
                batch = batch.cropped(_RESTING_CROP)
            signal = self._augmented(batch)
            if self.encoder.spectrogram:
                gains = Noise(batch, self.encoder.config.feature_noise)
                signal = signal * gains(signal.new_zeros(len(signal), 1, 1, 1), "gain", _GAIN_NOISE).exp()
            batch = replace(batch, signal=signal)
        noise = Noise(batch, self.noise_level * self.encoder.training)
        series, windows = self.encoder.series(batch), batch.signal.shape[1]
        blend = partial(self.filters, series, noise) if self.filters else None
        # In training, a missing unit is just one more that has been dropped out.
        analysis = self.encoder.analyse(series, windows, not self.encoder.training, noise, blend)
        series_gain = self.encoder.config.series_gain if self.spec.shape.is_resting else 1.0
        brain = analysis.summary(series_gain) * (_READOUT_GAIN if self.filters else 1)
        if self.peaks:
            with torch.autocast(brain.device.type, enabled=False):
                peaks = self.peaks(analysis.patches.sources, analysis.patches.steps, noise)
            brain = torch.cat([brain, peaks], 1)
        brain = brain.unflatten(0, batch.signal.shape[:2]).mean(1)
        return Encoding(brain.new_zeros(len(brain), 0, 0), brain)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units, brain, _ = self.encoder(batch)
        return brain, units

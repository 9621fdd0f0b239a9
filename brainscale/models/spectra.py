"""What the default BrainMamba reads of EEG and MEG: rhythms, slow waves, and narrow peaks.

All of it is computed from the sources at the model's rate, which hold nothing that was hidden.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.data.bands import BAND_EDGES
from brainscale.models.sequences import Noise, masked_mean
from brainscale.models.whitening import inverses

# Power falls about as 1 / f. It is weighted to be flat, and stays as it is at this many Hz.
_PIVOT_HZ = 8
_MOST_FILTERS = 8
# Added to a power before its logarithm is taken.
_FLOOR = 1e-3
# The slow waves of a patch, in this many bins of time.
WAVE_BINS = 5
# Added to a window's covariance before it whitens the slow waves, as a multiple of the mean variance.
_WAVE_RIDGE = 3.0
# The spread of the training noise. That of a spectrum is divided by the root of the count of patches.
_WAVE_NOISE, _SPECTRUM_NOISE, _PEAK_NOISE = 2.5, 3.0, 0.7
# People differ in the smooth shape of their spectra. So many cosines, this strong, imitate that.
_SHAPES, _SHAPE_NOISE = 8, 0.25
_PEAK_BAND_HZ, _PEAK_RIDGE, _BEAMS = 16, 0.05, 4
# Adam moves every weight at one pace, and the few frequencies that matter must outgrow all the others.
_GATE_GAIN = 10.0
_PEAK_GAIN = 1.5


def _orthogonal(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.orthogonal_(torch.empty(rows, columns)))


def _with_ridge(covariance: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Gives covariances at a mean variance of 1, with `ridge` added, and what they were divided by."""
    power = covariance.diagonal(0, -2, -1).mean(-1)[..., None, None] + _FLOOR**2
    identity = torch.eye(covariance.shape[-1], device=covariance.device)
    return (covariance / power).add(identity, alpha=ridge), power


class Spectrogram(nn.Module):
    """The Fourier coefficients around each patch, in a Hann window of two patches. It has no weights.

    It maps rows × channels × time to rows × channels × patches × frequencies × (cosine, sine).
    """

    basis: Tensor

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        assert config.patch and config.time_step
        self.patch, frame = config.patch, 2 * config.patch
        self.hertz = np.arange(1, self.patch + 1) / (frame * config.time_step)
        # How many frequencies each band has. The last goes on to the highest.
        sizes = np.bincount(np.digitize(self.hertz.round(1), BAND_EDGES[1:-1]))
        self.bands = sizes[sizes > 0].tolist()
        angles = np.outer(np.arange(frame), np.arange(1, self.patch + 1)) * math.pi / self.patch
        taper = np.hanning(frame + 2)[1:-1]
        weights = np.outer(taper / np.linalg.norm(taper), np.sqrt(self.hertz / _PIVOT_HZ))
        basis = np.stack([np.cos(angles), np.sin(angles)], -1) * weights[..., None]
        self.register_buffer("basis", torch.tensor(basis, dtype=torch.float32).flatten(1), persistent=False)

    def forward(self, series: Tensor) -> Tensor:
        before = self.patch // 2
        frames = F.pad(series, (before, self.patch - before)).unfold(2, 2 * self.patch, self.patch)
        return (frames.contiguous() @ self.basis).unflatten(-1, (-1, 2))

    def covariances(self, coefficients: Tensor, real: Tensor) -> Tensor:
        """Gives rows × bands × channels × channels, over the patches that are `real` (rows × patches)."""
        weights = (real / real.sum(1, keepdim=True).to(coefficients.dtype)).sqrt()[:, None, :, None, None]
        bands = [(band * weights).flatten(2) for band in coefficients.split(self.bands, 3)]
        return torch.stack([band @ band.mT / size for band, size in zip(bands, self.bands, strict=True)], 1)


def log_power(power: Tensor) -> Tensor:
    """Gives the logarithm of a power, on a scale where EEG of unit variance has a spread of about 1."""
    return (power + _FLOOR).log() / 2 + 0.5


class SensorTokens(nn.Module):
    """Embeds each patch's slow waves, and the log spectra of a few learnt spatial filters.

    The waves are whitened by the window's own covariance. That silences whatever is noisy in that trial and
    that person, which no fixed filter can.
    """

    zero3 = "fused"
    bins: Tensor
    shapes: Tensor

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        assert config.patch
        self.patch = config.patch
        filters = min(_MOST_FILTERS, math.ceil(config.sources / 2))
        self.filters = _orthogonal(filters, config.sources)
        self.waves = nn.Linear(config.sources * WAVE_BINS, config.width, bias=False)
        self.spectra = nn.Linear(filters * self.patch, config.width, bias=False)
        nn.init.orthogonal_(self.waves.weight)
        means = F.adaptive_avg_pool1d(torch.eye(self.patch), WAVE_BINS)
        self.register_buffer("bins", means, persistent=False)
        angles = math.pi * torch.arange(_SHAPES)[:, None] * (torch.arange(self.patch) / self.patch).sqrt()
        self.register_buffer("shapes", angles.cos(), persistent=False)

    def slow_waves(self, sources: Tensor, steps: Tensor) -> Tensor:
        """Gives rows × sources × bins of time, from the sources and each row's length."""
        covariance, power = _with_ridge(sources @ sources.mT / steps[:, None, None], _WAVE_RIDGE)
        whitening = inverses(covariance) * (1 + _WAVE_RIDGE) * power.rsqrt()
        return whitening @ (sources.unflatten(2, (-1, self.patch)) @ self.bins).flatten(2)

    def forward(self, sources: Tensor, coefficients: Tensor, steps: Tensor, noise: Noise) -> Tensor:
        """Gives rows × patches × width, from the sources, their `Spectrogram`, and each row's length."""
        waves = self.slow_waves(sources, steps)
        counts = (steps / self.patch).ceil().to(waves.dtype)[:, None, None]
        spread = (waves.detach().square().sum(2, keepdim=True).mean(1, keepdim=True) / counts).sqrt()
        waves = noise(waves.mT, "waves", _WAVE_NOISE / math.sqrt(WAVE_BINS) * spread)
        waves = waves.reshape(len(waves), -1, self.waves.in_features)

        filtered = torch.bmm(self.filters.expand(len(sources), -1, -1), coefficients.flatten(2))
        cosine, sine = filtered.unflatten(2, coefficients.shape[2:]).unbind(-1)
        spectra = log_power(cosine.square() + sine.square()).transpose(1, 2)
        # The noise is the same in all patches, or the mean over them would remove it.
        rough = noise(torch.zeros_like(spectra[:, 0]), "spectra", _SPECTRUM_NOISE * counts.rsqrt())
        smooth = rough.new_zeros(len(rough), 1 + len(self.filters), _SHAPES)
        smooth = noise(smooth, "shapes", _SHAPE_NOISE * noise.of_people)
        offsets = rough + (smooth[:, :1] + smooth[:, 1:]) @ self.shapes
        return self.waves(waves) + self.spectra((spectra + offsets[:, None]).flatten(2))


class SpectralPeaks(nn.Module):
    """How far each frequency stands out from its band, at the resolution of a whole trial.

    A steady rhythm, such as the response to a flickering light, is too narrow for the patches' spectra. Each
    of a few beams has a learnt pattern, and in each band it takes the filter that passes that pattern with
    the least power in this window (a minimum-variance beamformer).

    Parameters
    ----------
    config : BrainMambaConfig
    seconds : float
        The length of the training windows. A longer one is cut into frames of that length.
    """

    def __init__(self, config: BrainMambaConfig, seconds: float) -> None:
        super().__init__()
        assert config.time_step
        self.frame = max(2, round(seconds / config.time_step))
        resolution = 1 / (self.frame * config.time_step)
        self.width = max(1, min(self.frame // 2, round(BAND_EDGES[-1] / resolution)))
        self.band = max(1, round(_PEAK_BAND_HZ / resolution))
        channels = min(_MOST_FILTERS, config.sources)
        self.filters = _orthogonal(channels, config.sources)
        self.patterns = _orthogonal(channels, min(_BEAMS, channels))
        self.shares = nn.Parameter(torch.zeros(self.patterns.shape[1]))
        self.gates = nn.Parameter(torch.zeros(self.width))

    def forward(self, sources: Tensor, steps: Tensor, noise: Noise) -> Tensor:
        """Gives rows × `width`, from rows × sources × time and each row's length."""
        filtered = torch.bmm(self.filters.expand(len(sources), -1, -1), sources)
        # Differences flatten the spectrum, or slow drifts would leak into every frequency.
        inside = torch.arange(1, filtered.shape[2], device=steps.device) < steps[:, None, None]
        changes = filtered.diff() * inside
        frames = F.pad(changes, (0, -changes.shape[2] % self.frame)).unflatten(2, (-1, self.frame))
        spectra = torch.view_as_real(torch.fft.rfft(frames, norm="ortho"))[:, :, :, 1 : self.width + 1]
        spectra = F.pad(spectra, (0, 0, 0, -self.width % self.band)).unflatten(3, (-1, self.band))
        bands = spectra.permute(0, 3, 1, 4, 2, 5).flatten(3)  # rows × bands × channels × coefficients
        covariance, _ = _with_ridge(bands @ bands.mT, _PEAK_RIDGE)
        beams = (inverses(covariance) @ self.patterns).mT @ bands
        heights = beams.square().unflatten(3, (self.band, -1)).sum(4)
        exists = (torch.arange(heights.shape[1] * self.band, device=steps.device) < self.width).view(
            1, -1, 1, self.band
        )
        heights = heights / (masked_mean(heights, exists, 3)[..., None] + _FLOOR**2)
        peaks = ((3 * self.shares).softmax(0) @ heights).flatten(1)[:, : self.width] - 1
        return _PEAK_GAIN * noise(peaks, "peaks", _PEAK_NOISE) * (_GATE_GAIN * self.gates).exp()

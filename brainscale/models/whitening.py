"""Whitened descriptions of a sample. They have no learnt weights, and are fitted on training samples."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.data.bands import BAND_EDGES
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Shape
from brainscale.models.inputs import Average, Batch, Product
from brainscale.models.sequences import masked_mean

# Added to the eigenvalues, as a share of their mean. fMRI has few time points per region, and in EEG and MEG
# the weak directions are the local sources.
_FMRI_RIDGE, _SENSOR_RIDGE, _NOISE_RIDGE = 0.3, 0.03, 0.3
# The noise has as many patterns as fit in this many values, within these bounds.
_NOISE_VALUES, _NOISE_RANKS = 2**23, (32, 256)
_FURTHER_PASSES = 2
_LARGEST_BATCHED = 100


def inverses(matrices: Tensor) -> Tensor:
    """Inverts a batch of matrices, without making the host wait for a GPU.

    After `torch.set_num_threads`, MKL fails on a batch of large matrices, so a CPU takes those one by one.
    """
    is_large = matrices.is_cpu and matrices.shape[-1] > _LARGEST_BATCHED
    if not is_large or torch.compiler.is_exporting() or not matrices.numel():
        return torch.linalg.inv_ex(matrices).inverse
    each = matrices.reshape(-1, *matrices.shape[-2:])
    return torch.stack([torch.linalg.inv_ex(matrix).inverse for matrix in each]).view(matrices.shape)


def soft_log(matrices: Tensor) -> Tensor:
    """2 (M - I) / (M + I), which is the matrix logarithm near the identity, and bounded far from it.

    It predicts as well as the logarithm, with one inverse in place of an eigendecomposition. So it has a
    gradient at repeated eigenvalues, and does not make the host wait for a GPU.
    """
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    return (2 * identity).add(inverses(matrices + identity), alpha=-4)


def of_eigenvalues(matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.double())
    return (vectors * function(values)[..., None, :]) @ vectors.mT


def leading_patterns(
    average: Average, series: Callable[[Batch], Tensor], like: Tensor, most: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Subspace iteration on the mean of `series @ series.T`, which it never forms for many units.

    It gives an orthonormal basis with the shape and the device of `like`, which is units × patterns, and
    the variances and axes within that basis.
    """
    units, rank = like.shape

    def times_covariance(basis: Tensor, batch: Batch) -> Product:
        values = series(batch)
        return Product(values, values.T if rank == units else values.T @ basis)

    start = torch.randn(units, rank, generator=torch.Generator().manual_seed(0))
    basis = (torch.eye(rank) if rank == units else start).to(like.device, torch.float64)
    product = average(partial(times_covariance, basis.to(like.dtype)), most)
    for _ in range(0 if rank == units else _FURTHER_PASSES):
        basis = torch.linalg.qr(product).Q
        product = average(partial(times_covariance, basis.to(like.dtype)), most)
    variances, axes = torch.linalg.eigh(basis.T @ product)
    return basis, variances, axes


def centred_in_time(series: Tensor, batch: Batch) -> Tensor:
    mask = batch.in_time[:, None, None]
    return (series - masked_mean(series, mask, -1)[..., None]) * mask


def frame_spectra(centred: Tensor, batch: Batch, taper: Tensor, points: int | None = None) -> Tensor:
    """Cuts each series into frames as in Welch's method, and gives their Fourier coefficients.

    Time becomes frames × frequencies × 2 real numbers, whose squares add up over the frames to the mean
    power. The frames that count are those that lie inside a sample, and at least its first. They are as long
    as `taper`, and padded to `points`.
    """
    frame = len(taper)
    padding, hop = (0, max(0, frame - centred.shape[-1])), frame // 2
    inside = F.pad(batch.in_time, padding).unfold(1, frame, hop).all(-1)
    inside[:, 0] = True
    weights = (inside / inside.sum(1, keepdim=True).to(taper.dtype)).sqrt()[:, None, None, :, None]
    frames = F.pad(centred, padding).unfold(-1, frame, hop) * taper * weights
    return torch.view_as_real(torch.fft.rfft(frames, points, norm="forward"))


def frame_points(shape: Shape, seconds: float = 1.0) -> int:
    """Counts the time points in a frame of this duration, or in the shortest window if that is less."""
    assert shape.rate
    return max(2, min(round(seconds * shape.rate), shape.shortest))


def band_bins(points: int, rate: float, edges: Sequence[float]) -> list[slice]:
    """Finds each band among the frequencies of a transform of `points`. A band with none is left out."""
    bins = np.searchsorted(np.fft.rfftfreq(points, 1 / rate), edges).tolist()
    return [slice(low, high) for low, high in pairwise(bins) if high > low]


class TangentSpace(nn.Module):
    """The regions' covariance as its logarithm relative to the training samples' mean. For EEG and MEG there
    is one for each frequency band. Whitening lets weak connections count as much as the strong ones."""

    ridge: Tensor
    root: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, regions: int, shape: Shape) -> None:
        super().__init__()
        self.frame, self.bins = 0, []
        if shape.rate:
            self.frame = frame_points(shape)
            self.bins = band_bins(self.frame, shape.rate, BAND_EDGES)
        self.bands = len(self.bins) or 1
        self.register_buffer("ridge", torch.ones(self.bands, 1, 1))
        self.register_buffer("root", torch.eye(regions).repeat(self.bands, 1, 1))
        self.register_buffer("centre", torch.zeros(self.bands, regions, regions))
        self.register_buffer("scale", torch.ones(()))

    def covariances(self, pooled: Tensor, batch: Batch) -> Tensor:
        """From batch × windows × regions × time to batch × windows × bands × regions × regions."""
        centred = centred_in_time(pooled, batch)
        if not self.bins:
            return (centred @ centred.mT / batch.lengths[:, None, None, None])[:, :, None]
        taper = torch.hann_window(self.frame, dtype=centred.dtype, device=centred.device)
        spectra = frame_spectra(centred, batch, taper)
        bands = (spectra[..., bins, :].flatten(3) for bins in self.bins)
        return torch.stack([band @ band.mT for band in bands], 2)

    def _regularised(self, covariances: Tensor) -> Tensor:
        return covariances / self.ridge + torch.eye(self.root.shape[-1], device=self.root.device)

    def _logarithm(self, covariances: Tensor, has_units: Tensor) -> Tensor:
        logarithm = soft_log(self.root @ self._regularised(covariances) @ self.root) - self.centre
        return logarithm * (has_units[:, :, None] & has_units[:, None])[:, None, None] / self.scale

    def forward(self, batch: Batch, signal: Tensor, anatomy: Anatomy) -> Tensor:
        """Batch × windows × regions × (bands · regions), with a mean square of 1 on the training samples."""
        pooled, has_units = anatomy.regions(signal, batch.present)
        return self._logarithm(self.covariances(pooled, batch), has_units).transpose(2, 3).flatten(3)

    def fit(self, average: Average, anatomy: Anatomy) -> None:
        def covariances(batch: Batch) -> Tensor:
            return self.covariances(anatomy.regions(batch.masked_signal(), batch.present)[0], batch)[0]

        def moments(batch: Batch) -> Tensor:
            logarithm = self._logarithm(
                covariances(batch)[None], anatomy.regions(batch.signal, batch.present)[1]
            )
            return torch.stack([logarithm[0].mean(0), logarithm[0].square().mean(0)])

        variance = average(lambda batch: covariances(batch).diagonal(0, -2, -1).mean((0, 2)))
        ridge = (_SENSOR_RIDGE if self.bins else _FMRI_RIDGE) * variance
        self.ridge.copy_(ridge.where(ridge > 0, 1)[:, None, None])
        # The log-Euclidean mean, which one noisy recording cannot dominate.
        mean = average(
            lambda batch: of_eigenvalues(
                self._regularised(covariances(batch)), lambda values: values.clamp(min=1).log()
            ).mean(0)
        )
        self.root.copy_(of_eigenvalues(mean, lambda values: (-values / 2).exp()))
        self.centre.zero_(), self.scale.fill_(1)
        first, second = average(moments)
        self.centre.copy_(first)
        self.scale.copy_((second - first.square()).mean().clamp(min=1e-6).sqrt())


class EvokedResponse(nn.Module):
    """Each unit's mean in a window, without the patterns in which the units fluctuate together anyway.

    The noise's covariance is of low rank beside a diagonal, so the cost is linear in the units.
    """

    level: Tensor
    spread: Tensor
    noise: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.register_buffer("level", torch.zeros(units))
        self.register_buffer("spread", torch.ones(()))
        rank = min(units, int(np.clip(_NOISE_VALUES // units, *_NOISE_RANKS)))
        self.register_buffer("noise", torch.zeros(units, rank))

    def forward(self, batch: Batch, signal: Tensor) -> Tensor:
        """Batch × windows × units, in standard deviations of the signal."""
        present = batch.present[:, None]
        means = (signal.sum(-1) / batch.lengths[:, None, None] - self.level) / self.spread * present
        return (means - means @ self.noise @ self.noise.T) * present

    def whitened(self, values: Tensor, visible: Tensor) -> Tensor:
        """Does the same to each time point of rows × units × time."""
        frames = (values - self.level[:, None]).div_(self.spread).mul_(visible).mT.contiguous()
        return (frames - frames @ self.noise @ self.noise.T).mul_(visible.mT).mT

    def fit(self, average: Average) -> None:
        def moments(batch: Batch) -> Tensor:
            signal, length = batch.masked_signal(), batch.lengths[0]
            variance = centred_in_time(signal, batch).square().sum(-1)
            return (
                torch.stack([signal.sum(-1).mean((0, 1)), variance.mean((0, 1)), batch.present[0] * length])
                / length
            )

        level, variance, share = average(moments)
        self.level.copy_(level / share.clamp(min=1e-9))
        self.spread.copy_(variance.mean().sqrt().where(variance.any(), 1))

        def series(batch: Batch) -> Tensor:
            joined = centred_in_time(batch.masked_signal(), batch)[0].transpose(0, 1).flatten(1)
            return joined / (self.spread * joined.shape[1] ** 0.5)

        basis, values, vectors = leading_patterns(average, series, self.noise)
        # The root of the part to take out. As a matrix function it does not depend on eigenvectors' signs.
        values = values.clamp(min=0)
        removed = 1 - ((values[0] + _NOISE_RIDGE) / (values + _NOISE_RIDGE)).sqrt()
        self.noise.copy_(basis @ (vectors * removed.sqrt()) @ vectors.T)

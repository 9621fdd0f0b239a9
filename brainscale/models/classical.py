"""The classical features of a sample, which a head's `linear` member and the baselines both read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.data.bands import BAND_EDGES
from brainscale.data.units import positions_of, spatial_clusters
from brainscale.models.anatomy import Anatomy, unit_length
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.inputs import Average, Batch
from brainscale.models.whitening import (
    EvokedResponse,
    TangentSpace,
    band_bins,
    centred_in_time,
    frame_points,
    frame_spectra,
)

_MOST_BINS, _MOST_COURSE_VALUES = 20, 2**16
_FEWEST_REGIONS, _MOST_REGIONS = 64, 400
# In Hz. The range ends below the mains' hum, which tells recordings apart and says nothing of the brain.
_LOWEST, _HIGHEST = BAND_EDGES[0], BAND_EDGES[-1]
# Band power has every sensor, so the spectrum needs only a few clusters of them.
_SPECTRUM_CLUSTERS = 8
# As a share of the usual power. It keeps the logarithm of a flat signal finite.
_LEAST_POWER = 1e-4
# Frames of this length resolve 0.2 Hz.
_SINUSOID_SECONDS = 5
# Added to the eigenvalues of the sensors' covariance, as a share of their mean.
_SINUSOID_RIDGE = 0.01
# These say in finer steps of frequency what the tangent's bands say.
FINE_BLOCKS = ("spectrum", "sinusoids")


@dataclass(frozen=True)
class Bins:
    """Equal stretches that cover the shortest training window."""

    count: int  # in each window; 0 where the channels are too many for even one
    points: int

    @classmethod
    def of(cls, shape: Shape, channels: int) -> Self:
        most = min(shape.shortest, _MOST_BINS, _MOST_COURSE_VALUES // (channels * shape.windows))
        points = math.ceil(shape.shortest / max(most, 1))
        return cls(math.ceil(shape.shortest / points) if most else 0, points)

    @classmethod
    def of_course(cls, shape: Shape, channels: int) -> Self:
        """None, unless the windows start at events and there is more than their mean to tell."""
        bins = cls.of(shape, channels)
        return bins if shape.at_events and bins.count * shape.windows > 1 else cls(0, bins.points)

    def __call__(self, signal: Tensor) -> Tensor:
        """Batch × channels × bins of all windows, from batch × windows × channels × time."""
        fitted = F.pad(signal, (0, self.count * self.points - signal.shape[-1]))
        return fitted.unflatten(-1, (self.count, self.points)).mean(-1).transpose(1, 2).flatten(2)


def upper_cells(matrices: Tensor) -> Tensor:
    """Flattens the upper triangles of symmetric matrices. A cell above the diagonal stands for two."""
    size = matrices.shape[-1]
    rows, columns = torch.triu_indices(size, size, device=matrices.device)
    return matrices[..., rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))


class LogPower(nn.Module):
    """Welch's log power in bands of frequency, both absolute and relative to that of all the bands.

    Parameters
    ----------
    shape : Shape
        The shape of the training samples, which have a rate.
    edges : sequence of float
        The bounds of the bands, in Hz.
    cluster : Tensor of shape (units,)
        Each unit's cluster. The logarithms are averaged within a cluster.
    """

    usual: Tensor
    members: Tensor

    def __init__(self, shape: Shape, edges: Sequence[float], cluster: Tensor) -> None:
        super().__init__()
        assert shape.rate
        self.frame = frame_points(shape)
        self.bins = band_bins(self.frame, shape.rate, edges)
        self.register_buffer("usual", torch.ones(len(cluster), len(self.bins) + 1))
        self.register_buffer("members", F.one_hot(cluster).T.float())
        self.size = 2 * len(self.members) * len(self.bins)

    def _power(self, batch: Batch, signal: Tensor) -> Tensor:
        """Gives batch × units × the bands and then their sum."""
        taper = torch.hann_window(self.frame, dtype=signal.dtype, device=signal.device)
        power = frame_spectra(centred_in_time(signal, batch), batch, taper).square().sum((3, 5)).mean(1)
        bands = torch.stack([power[..., bins].sum(-1) for bins in self.bins], -1)
        return torch.cat([bands, bands.sum(-1, keepdim=True)], -1)

    def fit(self, average: Average) -> None:
        """Finds each unit's geometric mean power, which one artefact cannot dominate."""

        def moments(batch: Batch) -> Tensor:
            power = self._power(batch, batch.masked_signal())[0]
            return torch.stack([power.where(power > 0, 1).log(), power > 0])

        logarithm, share = average(moments)
        self.usual.copy_((logarithm / share).exp().where(share > 0, 0))

    def forward(self, batch: Batch, signal: Tensor) -> Tensor:
        """Gives batch × clusters × twice the bands. A cluster without units has its usual power."""
        known = self.usual > 0  # not for a unit that all training samples lack
        logs = (self._power(batch, signal) / self.usual.where(known, 1) + _LEAST_POWER).log()
        members = self.members * (batch.present & known[:, -1])[:, None]
        bands, total = (members @ logs / members.sum(2, keepdim=True).clamp(min=1)).tensor_split([-1], 2)
        return torch.cat([bands, bands - total], 2)

    def by_unit(self, values: Tensor) -> Tensor:
        """Shares the sum of each cluster's values, one for each feature, among its units."""
        members = self.members.to(values)
        return values.reshape(len(members), -1).sum(1) / members.sum(1) @ members


class SinusoidCorrelations(nn.Module):
    """The canonical correlations of the sensors with a sine and a cosine, at every 0.2 Hz.

    They find a steady rhythm, such as the response to a flickering light, whatever its phase and its pattern
    over the sensors. Each frequency has two, and the feature is their root mean square.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        assert shape.rate
        self.frame, self.points = (
            frame_points(shape, _SINUSOID_SECONDS),
            round(_SINUSOID_SECONDS * shape.rate),
        )
        (self.bins,) = band_bins(self.points, shape.rate, (_LOWEST, _HIGHEST))
        self.size = self.bins.stop - self.bins.start

    def forward(self, batch: Batch, signal: Tensor) -> Tensor:
        """Gives batch × frequencies."""
        # Differences flatten the spectrum, in which slow drifts would otherwise hold most of the variance.
        changes = centred_in_time(signal.diff(prepend=signal[..., :1]), batch)
        power = changes.square().mean(2).sum(-1) / batch.lengths[:, None]
        changes = changes * power.where(power > 0, 1).rsqrt()[..., None, None]
        covariance = changes @ changes.mT / batch.lengths[:, None, None, None]
        ridge = _SINUSOID_RIDGE * torch.eye(signal.shape[2], device=signal.device)
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky_ex(covariance + ridge).L, changes, upper=False
        )
        spectra = frame_spectra(whitened, batch, signal.new_ones(self.frame), self.points)[..., self.bins, :]
        squares = spectra.square().sum((2, 3, 5)).mean(1) * (self.points / self.frame) ** 2
        return (squares + 1e-8).sqrt()  # whose gradient is finite for a flat signal


def default_regions(shape: Shape) -> int:
    """Chooses how many clusters of units the covariance is taken between."""
    # A short stretch of fMRI says little of the covariance of many regions. Sensors are best left unpooled.
    return _MOST_REGIONS if shape.rate else min(max(2 * shape.longest, _FEWEST_REGIONS), _MOST_REGIONS)


def suitable_blocks(spec: InputSpec) -> list[str]:
    """Names the blocks of features that can say something about such samples.

    It leaves out "correlations" and "band power", because the tangent holds what they say.
    """
    shape = spec.shape
    # Sensors that are sampled too slowly for any band have no spectral features.
    rate = shape.rate or 0
    has_bands = rate > 0 and shape.has_connectivity and bool(band_bins(frame_points(shape), rate, BAND_EDGES))
    suits = {
        "means": shape.has_means,
        "tangent": shape.has_connectivity,
        "time course": Bins.of_course(shape, len(spec.units)).count > 0,
        "spectrum": has_bands,
        "sinusoids": has_bands and shape.shortest >= rate,
    }
    return [name for name, suited in suits.items() if suited]


class ClassicalFeatures(nn.Module):
    """Computes blocks of classical features. It has no parameters, and is differentiable in the signal.

    Parameters
    ----------
    spec : InputSpec
        The units and the shape of the training samples.
    regions : int, optional
        The most clusters of units whose covariance is taken. Unset, it follows from the shape.
    blocks : sequence of str, optional
        The blocks to compute, in order: any of "means", "tangent", "time course", "correlations",
        "band power", "spectrum" and "sinusoids". Unset, those that `suitable_blocks` names.

    Attributes
    ----------
    sizes : dict of str to int
        The blocks, in order, and the number of features in each.
    """

    def __init__(
        self, spec: InputSpec, regions: int | None = None, blocks: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        shape, units = spec.shape, len(spec.units)
        blocks = suitable_blocks(spec) if blocks is None else blocks
        self.windows = shape.windows
        self.anatomy = Anatomy.of(spec.units, regions=regions or default_regions(shape))
        regions = self.anatomy.regions.count
        self.evoked = EvokedResponse(units) if "means" in blocks else None
        self.tangent = TangentSpace(regions, shape) if "tangent" in blocks else None
        self.course = Bins.of_course(shape, units)
        self.band_power = self.spectrum = None
        with torch.device("cpu"):  # the clusters are values, also where the model is built on the meta device
            if "band power" in blocks:
                self.band_power = LogPower(shape, BAND_EDGES, torch.arange(units))
            if "spectrum" in blocks:
                cluster = spatial_clusters(positions_of(spec.units.table), _SPECTRUM_CLUSTERS)
                self.spectrum = LogPower(shape, range(_LOWEST, _HIGHEST + 1), torch.from_numpy(cluster))
        self.sinusoids = SinusoidCorrelations(shape) if "sinusoids" in blocks else None
        sizes = {
            "means": units,
            "tangent": self.tangent and self.tangent.bands * regions * (regions + 1) // 2,
            "time course": units * shape.windows * self.course.count,
            "correlations": regions * (regions - 1) // 2,
            "band power": self.band_power and self.band_power.size,
            "spectrum": self.spectrum and self.spectrum.size,
            "sinusoids": self.sinusoids and self.sinusoids.size,
        }
        self.sizes = {name: size for name in blocks if (size := sizes[name])}

    def fit(self, average: Average, evoked: EvokedResponse | None = None) -> None:
        """Takes the statistics that the blocks need from the training samples. It reads no label.

        `evoked` is one that has been fitted on the same samples already.
        """
        if self.tangent:
            self.tangent.fit(average, self.anatomy)
        if self.evoked and evoked:
            self.evoked.load_state_dict(evoked.state_dict())
        elif self.evoked:
            self.evoked.fit(average)
        for part in filter(None, (self.band_power, self.spectrum)):
            part.fit(average)

    def forward(self, batch: Batch) -> Tensor:
        """Gives batch × features, with the blocks side by side in the order of `sizes`."""
        return torch.cat([self.block(name, batch) for name in self.sizes], 1)

    def block(self, name: str, batch: Batch) -> Tensor:
        """Gives batch × features of the block with this `name`, which is one of those in `sizes`."""
        if batch.signal.shape[1:3] != (self.windows, self.anatomy.units):
            raise ValueError(
                f"This model takes {self.windows} window(s) of {self.anatomy.units} units per sample, "
                f"not {batch.signal.shape[1]} of {batch.signal.shape[2]}."
            )
        blocks: dict[str, Callable[[Batch, Tensor], Tensor] | None] = {
            "means": self._means,
            "tangent": self._tangent,
            "time course": lambda _, signal: self.course(signal),
            "correlations": self._correlations,
            "band power": self.band_power,
            "spectrum": self.spectrum,
            "sinusoids": self.sinusoids,
        }
        compute = blocks[name]
        assert compute
        with torch.autocast(batch.signal.device.type, enabled=False):
            return compute(batch, batch.masked_signal()).flatten(1)

    def by_place(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Adds up `values`, which has one for each feature, by where the features come from.

        Returns
        -------
        units : Tensor of shape (units,)
            The sums for single units. A feature of several units is shared equally among them.
        pairs : Tensor of shape (regions, regions)
            The sums for pairs of regions, half on each side of the diagonal. It is empty if no block has any.
        """
        count = self.anatomy.regions.count if self.sizes.keys() & {"tangent", "correlations"} else 0
        units, pairs = values.new_zeros(self.anatomy.units), values.new_zeros(count, count)
        for name, block in zip(self.sizes, values.split([*self.sizes.values()]), strict=True):
            if name in ("tangent", "correlations"):
                rows, columns = torch.triu_indices(count, count, int(name == "correlations"))
                pairs[rows, columns] += block.reshape(-1, len(rows)).sum(0)
            elif power := {"band power": self.band_power, "spectrum": self.spectrum}.get(name):
                units += power.by_unit(block)
            elif name == "sinusoids":
                units += block.sum() / len(units)
            else:
                units += block.reshape(len(units), -1).sum(1)
        return units, (pairs + pairs.T) / 2

    def _means(self, batch: Batch, signal: Tensor) -> Tensor:
        assert self.evoked
        return self.evoked(batch, signal).mean(1)

    def _tangent(self, batch: Batch, signal: Tensor) -> Tensor:
        assert self.tangent
        rows = self.tangent(batch, signal, self.anatomy).mean(1)
        return upper_cells(rows.unflatten(2, (self.tangent.bands, -1)).transpose(1, 2))

    def _correlations(self, batch: Batch, signal: Tensor) -> Tensor:
        regions = unit_length(self.anatomy.regions(signal, batch.present)[0], batch.in_time[:, None, None])
        rows, columns = torch.triu_indices(regions.shape[2], regions.shape[2], 1, device=signal.device)
        return (regions @ regions.mT).mean(1)[:, rows, columns]

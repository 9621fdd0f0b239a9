"""What the `probe` member reads of the default encoder, as it was before fine-tuning."""

import copy

import torch
from torch import Tensor

from brainscale.models.brainmamba import BrainMamba
from brainscale.models.classical import Bins, upper_cells
from brainscale.models.encoder import Encoder
from brainscale.models.ensemble import ProbeFeatures
from brainscale.models.inputs import Average, Batch
from brainscale.models.sources import estimate_sources
from brainscale.models.whitening import centred_in_time, inverses, of_eigenvalues, soft_log

# Added to a covariance of the sources, as shares of their mean variance.
_NOISE_RIDGE, _GRAPH_RIDGE, _WINDOW_RIDGE = 0.3, 0.3, 3.0
# The spread of what the sources leave, where that of their noise is 1.
_RESIDUAL_SPREAD = 0.6


class SourceFeatures(ProbeFeatures):
    """It keeps the units' weights that the head started with, and reads up to four blocks through them.

    means:  each source's mean, whitened by the sources' noise, and the mean of what they leave of each unit
    course: the same in bins of time. A long window's own covariance whitens its sources instead, which
            silences whatever is noisy in that trial and that person.
    graph:  the logarithm of the sources' covariance
    states: the expected prototype

    None of these passes through a Mamba layer.
    """

    scales: Tensor
    loadings: Tensor
    precision: Tensor
    whitening: Tensor
    to_units: Tensor
    power: Tensor
    residual_spread: Tensor

    def __init__(self, encoder: BrainMamba) -> None:
        (spec,) = encoder.specs
        shape, units, sources = spec.shape, len(spec.units), encoder.config.sources
        channels = sources if shape.has_connectivity else sources + units
        course = Bins.of_course(shape, channels)
        sizes = {
            "means": sources + units if shape.has_means else 0,
            "course": channels * shape.windows * course.count,
            "graph": sources * (sources + 1) // 2 if shape.has_connectivity else 0,
            "states": encoder.state_width,
        }
        super().__init__(sizes)
        self.shape, self.course = shape, course
        self.prototypes = copy.deepcopy(encoder.prototypes(0))
        self.register_buffer("scales", torch.ones(1))
        self.register_buffer("loadings", torch.zeros(units, sources))
        self.register_buffer("precision", torch.ones(units, 1))
        self.register_buffer("whitening", torch.eye(sources))
        # It gives the sources the lengths and angles that their patterns have among the units.
        self.register_buffer("to_units", torch.eye(sources))
        self.register_buffer("power", torch.ones(()))
        self.register_buffer("residual_spread", torch.ones(()))

    def _analysed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The signal and its sources, each as batch × windows × channels × time."""
        signal = batch.masked_signal() / self.scales
        visible = (
            (batch.present[:, None, :, None] & batch.in_time[:, None, None])
            .expand_as(signal)
            .to(signal.dtype)
        )
        sources = estimate_sources(signal.flatten(0, 1), visible.flatten(0, 1), self, refine=True)
        return signal, sources.unflatten(0, signal.shape[:2])

    def _residual(self, signal: Tensor, sources: Tensor, present: Tensor) -> Tensor:
        """Both are batch × channels × moments."""
        return (signal - self.loadings @ sources) * self.precision.sqrt() * present[..., None]

    def _whitened(self, signal: Tensor, sources: Tensor, present: Tensor) -> Tensor:
        residual = self._residual(signal, sources, present) * (_RESIDUAL_SPREAD / self.residual_spread)
        return torch.cat([self.whitening @ sources, residual], 1).flatten(1)

    @torch.no_grad()
    def fit(self, encoder: Encoder, average: Average) -> None:
        assert isinstance(encoder, BrainMamba)
        self.prototypes = copy.deepcopy(encoder.prototypes(0))
        self.scales.copy_(encoder.scales)
        weights = encoder.places(encoder.specs[0].units)
        self.loadings.copy_(weights.loadings)
        self.precision.copy_(weights.precision)
        count = self.loadings.shape[1]

        def moments(batch: Batch) -> Tensor:
            signal, sources = self._analysed(batch)
            residual = self._residual(signal[0], sources[0], batch.present).square().mean()
            noise = _covariance(sources, batch)[0].mean(0)
            return torch.cat([noise.flatten(), residual[None]])

        def usable(variance: Tensor) -> Tensor:
            return variance.where(variance > 0, 1)

        noise, residual = average(moments).split(count**2)
        noise = noise.view(count, count)
        power = usable(noise.diagonal().mean())
        to_units = of_eigenvalues(self.loadings.T @ self.loadings, lambda values: values.clamp(min=0).sqrt())
        self.power.copy_(power)
        self.residual_spread.copy_(usable(residual[0]).sqrt())
        self.whitening.copy_(of_eigenvalues(noise, lambda values: (values + _NOISE_RIDGE * power).rsqrt()))
        self.to_units.copy_(to_units * usable((to_units @ noise @ to_units).diagonal().mean()).rsqrt())

    def forward(self, batch: Batch) -> Tensor:
        with torch.autocast(batch.signal.device.type, enabled=False):
            signal, sources = self._analysed(batch)
            identity = torch.eye(sources.shape[2], device=sources.device)
            blocks = []
            if "means" in self.sizes:
                lengths = batch.lengths[:, None, None]
                of_units, of_sources = (each.sum(3, True).mean(1) / lengths for each in (signal, sources))
                blocks.append(self._whitened(of_units, of_sources, batch.present))
            if "course" in self.sizes and self.shape.has_connectivity:
                among_units = self.to_units @ sources
                covariance = among_units @ among_units.mT / batch.lengths[:, None, None, None]
                precision = inverses(covariance + _WINDOW_RIDGE * identity)
                blocks.append(self.course(precision @ among_units).flatten(1))
            elif "course" in self.sizes:
                blocks.append(self._whitened(self.course(signal), self.course(sources), batch.present))
            if "graph" in self.sizes:
                edges = soft_log(_covariance(sources, batch) / self.power + _GRAPH_RIDGE * identity)
                blocks.append(upper_cells(edges.mean(1)))
            if self.prototypes:
                blocks.append(self.prototypes(sources, batch.lengths))
            return torch.cat(blocks, 1)


def _covariance(sources: Tensor, batch: Batch) -> Tensor:
    """Within each window."""
    centred = centred_in_time(sources, batch)
    return centred @ centred.mT / batch.lengths[:, None, None, None]

"""The linear predictors that a pretrained network is set against."""

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.models.inputs import Average, Batch

# The covariance keeps as many patterns as fit in this many values, within these bounds.
_PATTERN_VALUES, _RANKS, _PASSES = 2**23, (32, 1024), 3
# It is fitted on about this many time points, from a number of samples within these bounds.
_FITTED_POINTS, _SAMPLES = 2**15, (128, 4096)
# Added to the covariances, as shares of the variance. The first grows with the units per fitted time point.
_LEAST_RIDGE, _RIDGE_PER_UNIT, _TIME_RIDGE = 1e-3, 0.3, 0.3
_ITERATIONS = 30


class GaussianPredictor(nn.Module):
    """The conditional mean of hidden values under the training samples' covariance.

    `across_units` takes each time point alone. `across_time` takes the covariance of two values to be the
    product of their units' and their time points'. Its buffers are not saved.
    """

    patterns: Tensor
    variances: Tensor
    floor: Tensor
    time_precision: Tensor

    def __init__(self, units: int, time: int) -> None:
        super().__init__()
        self.units, self.time = units, time
        for name in ("patterns", "variances", "floor", "time_precision"):
            self.register_buffer(name, torch.empty(0), persistent=False)

    def fit(self, average: Average, scale: Tensor, longest: int) -> None:
        rank = min(self.units, int(np.clip(_PATTERN_VALUES // self.units, *_RANKS)))
        most = int(np.clip(_FITTED_POINTS // longest, *_SAMPLES))

        def rows(batch: Batch) -> Tensor:
            return batch.masked_signal()[0, 0] / scale

        def times_covariance(batch: Batch) -> Tensor:
            values = rows(batch)
            projected = values.T if rank == self.units else values.T @ basis.to(values.dtype)
            return values @ projected / batch.lengths[0]

        def of_time(batch: Batch) -> Tensor:
            values = nn.functional.pad(rows(batch), (0, self.time - batch.signal.shape[-1]))
            return values.T @ values / self.units

        # Subspace iteration, which never forms the covariance of many units.
        start = torch.randn(self.units, rank, generator=torch.Generator().manual_seed(0))
        product = (torch.eye(rank) if rank == self.units else start).to(scale.device, torch.float64)
        for _ in range(1 if rank == self.units else _PASSES):
            basis = product if rank == self.units else torch.linalg.qr(product).Q
            product = average(times_covariance, most)
        variances, vectors = torch.linalg.eigh(basis.T @ product)

        in_time = average(of_time, _SAMPLES[0])
        variance = in_time[0, 0].clamp(min=1e-12)
        left = (variance - variances.sum() / self.units).clamp(min=0) * (rank < self.units)
        ridge = max(_LEAST_RIDGE, _RIDGE_PER_UNIT * rank / (min(most, average.count) * longest))
        identity = torch.eye(self.time, device=scale.device)
        self.patterns = (basis @ vectors).to(scale.dtype)
        self.variances = variances.clamp(min=0).to(scale.dtype)
        self.floor = (left + ridge * variance).to(scale.dtype)
        self.time_precision = torch.linalg.inv(in_time / variance + _TIME_RIDGE * identity).to(scale.dtype)

    def _times_precision(self, values: Tensor) -> Tensor:
        shares = self.variances / (self.variances + self.floor)
        return values - self.patterns @ (shares[:, None] * (self.patterns.T @ values))

    def _filled(self, guess: Tensor, unknown: Tensor, in_time: bool) -> Tensor:
        """Conjugate gradients toward the most probable unknown values. Each sample has its own steps."""
        axes = (1, 2) if in_time else (1,)

        def apply(values: Tensor) -> Tensor:
            return self._times_precision(values @ self.time_precision if in_time else values) * unknown

        def dot(first: Tensor, second: Tensor) -> Tensor:
            return (first * second).sum(axes, keepdim=True).clamp(min=1e-20)

        direction = residual = -apply(guess)
        for _ in range(_ITERATIONS):
            applied = apply(direction)
            before = dot(residual, residual)
            step = before / dot(direction, applied)
            guess = guess + step * direction
            residual = residual - step * applied
            direction = residual + dot(residual, residual) / before * direction
        return guess

    def predict(self, values: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts samples × units × time from the visible values: across units, and across time too.

        This is not `forward`, because ZeRO-3 makes collectives of a module's calls, and a rank that has
        cached the result makes none.
        """
        with torch.autocast(values.device.type, enabled=False):
            across_units = self._filled(values * visible, 1 - visible, in_time=False)
            return across_units, self._filled(across_units, 1 - visible, in_time=True)

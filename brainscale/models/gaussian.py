"""The linear predictors that a pretrained network is set against."""

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.kernels import simulated
from brainscale.models.inputs import Average, Batch
from brainscale.models.whitening import leading_patterns

# The covariance keeps as many patterns as fit in this many values, within these bounds.
_PATTERN_VALUES, _RANKS = 2**23, (32, 1024)
# It is fitted on about this many time points, from a number of samples within these bounds.
_FITTED_POINTS, _SAMPLES = 2**15, (128, 4096)
# Added to the covariances, as shares of the variance. The first grows with the units per fitted time point.
_LEAST_RIDGE, _RIDGE_PER_UNIT, _TIME_RIDGE = 1e-3, 0.3, 0.3
# It iterates this often, or until the squared residual has fallen to this share.
_ITERATIONS, _SOLVED = 30, 1e-10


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

        def series(batch: Batch) -> Tensor:
            return rows(batch) / batch.lengths[0].to(scale.dtype).sqrt()

        def of_time(batch: Batch) -> Tensor:
            values = nn.functional.pad(rows(batch), (0, self.time - batch.signal.shape[-1]))
            return values.T @ values / self.units

        basis, variances, vectors = leading_patterns(average, series, scale.new_empty(self.units, rank), most)
        in_time = average(of_time, _SAMPLES[0])
        variance = in_time[0, 0].clamp(min=1e-12)
        left = (variance - variances.sum() / self.units).clamp(min=0) * (rank < self.units)
        ridge = max(_LEAST_RIDGE, _RIDGE_PER_UNIT * rank / (min(most, average.count) * longest))
        identity = torch.eye(self.time, device=scale.device)
        self.patterns = (basis @ vectors).to(scale.dtype)
        self.variances = variances.clamp(min=0).to(scale.dtype)
        self.floor = (left + ridge * variance).to(scale.dtype)
        self.time_precision = torch.linalg.inv(in_time / variance + _TIME_RIDGE * identity).to(scale.dtype)

    def _times_precision(self, frames: Tensor) -> Tensor:
        shares, flat = self.variances / (self.variances + self.floor), frames.flatten(0, 1)
        return flat.addmm(flat @ self.patterns * shares, self.patterns.T, alpha=-1).view_as(frames)

    def _filled(self, guess: Tensor, unknown: Tensor, in_time: bool) -> Tensor:
        """Conjugate gradients toward the most probable unknown values, of samples × time × units.

        Each sample has its own steps.
        """
        # Only a real CPU can look at the residual without waiting.
        may_stop = guess.is_cpu and not simulated.device.get()

        def apply(frames: Tensor) -> Tensor:
            return self._times_precision(self.time_precision @ frames if in_time else frames).mul_(unknown)

        def dot(first: Tensor, second: Tensor) -> Tensor:
            each = (first * second).sum(2, keepdim=True)
            return (each.sum(1, keepdim=True) if in_time else each).clamp(min=1e-20)

        residual = -apply(guess)
        guess, direction = guess.clone(), residual.clone()
        first = squares = dot(residual, residual)
        for _ in range(_ITERATIONS):
            applied = apply(direction)
            step = squares / dot(direction, applied)
            guess.addcmul_(step, direction)
            residual.addcmul_(step, applied, value=-1)
            before, squares = squares, dot(residual, residual)
            if may_stop and (squares <= (_SOLVED * first).clamp(min=1e-20)).all():
                break
            direction.mul_(squares / before).add_(residual)
        return guess

    def predict(self, values: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts samples × units × time from the visible values: across units, and across time too.

        This is not `forward`, because ZeRO-3 makes collectives of a module's calls, and a rank that has
        cached the result makes none.
        """
        with torch.autocast(values.device.type, enabled=False):
            known, unknown = (values * visible).mT.contiguous(), (1 - visible).mT.contiguous()
            across_units = self._filled(known, unknown, in_time=False)
            return across_units.mT, self._filled(across_units, unknown, in_time=True).mT

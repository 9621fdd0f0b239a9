"""Time series of which some values may be hidden, and their change from one sampling rate to another."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.errors import UserError
from brainscale.features.unit_sets import UnitSet
from brainscale.models.devices import sent
from brainscale.models.edges import weighted_rows

# Rates that differ by less than this share count as equal.
SAME_RATE = 0.01


@dataclass(frozen=True)
class Series:
    """One window in each row. Make it with `SourceEncoder.series`, which removes all that is not visible."""

    values: Tensor  # rows × units × time; zero where not visible
    visible: Tensor  # the same shape; 1 or 0
    lengths: Tensor  # rows: the time points before the padding
    ratio: np.ndarray  # rows: the model's time step over the row's own
    units: UnitSet
    scale: Tensor  # what the signal was divided by


def step_ratio(time_step: float | None, seconds: np.ndarray, typical: float | None) -> np.ndarray:
    """Divides the model's time step by each sample's.

    `typical` is the repetition time of the model's training samples. Only a model that was trained without
    one takes samples without one.
    """
    if time_step is None:
        return np.ones(len(seconds))
    if typical and np.isnan(seconds).any():
        raise UserError(
            "A sample has no repetition time, which this model needs. Give the batch its repetition_time in "
            "seconds, or shard with source.repetition_time."
        )
    ratio = time_step / np.nan_to_num(seconds, nan=time_step)
    return np.where(np.abs(ratio - 1) < SAME_RATE, 1.0, ratio)


def row_products(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix @ rows`. Left to broadcast, torch would copy the rows or the result to put time first."""
    return torch.bmm(matrix.expand(len(rows), -1, -1), rows)


def resampled_lengths(lengths: Tensor, ratio: np.ndarray) -> Tensor:
    if (ratio == 1).all():
        return lengths
    return ((lengths - 1) / sent(torch.from_numpy(ratio), lengths.device)).long() + 1


def resample(values: Tensor, lengths: Tensor, ratio: np.ndarray, count: int) -> Tensor:
    """Rows × time × channels at `count` points that are `ratio` of the old steps apart.

    It interpolates linearly, and toward a lower rate widens that triangle so that every point counts.
    """
    rows, time, channels = values.shape
    if (ratio == 1).all():
        return values if count == time else F.pad(values, (0, 0, 0, count - time))
    device = values.device
    reach = math.ceil(max(1, ratio.max()))
    steps = sent(torch.from_numpy(ratio), device)[:, None, None]
    centres = torch.arange(count, device=device)[:, None] * steps
    taps = centres.long() + torch.arange(1 - reach, reach + 1, device=device)
    weights = (1 - (taps - centres).abs() / steps.clamp(min=1)).clamp(min=0)
    weights = weights * ((taps >= 0) & (taps < lengths[:, None, None]))
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)
    index = taps.clamp(0, time - 1) + time * torch.arange(rows, device=device)[:, None, None]
    flat = weighted_rows(values.reshape(-1, channels), index.flatten(0, 1), weights.flatten(0, 1))
    return flat.view(rows, count, channels)

"""Pearson correlations inside the models: static and dynamic."""

import torch
from torch import Tensor

from brainscale.models.anatomy import Anatomy
from brainscale.models.inputs import Batch
from brainscale.models.sequences import masked_mean

# A series that varies by less than this share of its size is constant, up to float32 rounding.
_ROUNDING = 1e-6


def unit_length(series: Tensor, mask: Tensor) -> Tensor:
    """Centred and scaled along the last axis, so that dot products are correlations. Zero where constant."""
    centred = (series - masked_mean(series, mask, -1)[..., None]) * mask
    length = centred.norm(dim=-1, keepdim=True)
    varies = length > _ROUNDING * series.norm(dim=-1, keepdim=True)
    return centred * varies / torch.where(varies, length, 1)


def dynamic_connectivity(batch: Batch, anatomy: Anatomy, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """dFNC in a window that slides by one time point, through each of a sample's windows in turn.

    Returns batch × frames × components × components, and masks of the frames and of the components.
    A sample shorter than the window has one frame, over all of it.
    """
    with torch.autocast(batch.signal.device.type, enabled=False):
        pooled, has_units = anatomy.components(batch.masked_signal(), batch.present)
        window, windows = min(window, pooled.shape[-1]), pooled.shape[1]
        observed = batch.in_time.unfold(1, window, 1)
        frames = (
            unit_length(pooled.unfold(-1, window, 1), observed[:, None, None]).transpose(2, 3).flatten(1, 2)
        )
        complete = observed.all(-1)
        complete[:, 0] = True
        return frames @ frames.mT, complete.repeat(1, windows), has_units

"""The fixed layout of the units, and the connectivity between its parts."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.data.units import UnitSet, anchor_distances, positions_of
from brainscale.data.units import components as clusters
from brainscale.models.inputs import Batch
from brainscale.models.sequences import masked_mean

# The fixed layout of the units, which is saved with the weights.


class Pooling(nn.Module):
    """Means over groups of units, in time and memory that do not grow with the number of groups."""

    members: Tensor

    def __init__(self, group: Tensor) -> None:
        super().__init__()
        sizes = group.bincount()
        self.count = len(sizes)
        # Groups × the largest size, filled up with the index after the last unit. A gather and a sum
        # repeat on a GPU, where a scattered sum does not.
        members = group.argsort(stable=True).split(sizes.tolist())
        table = nn.utils.rnn.pad_sequence(list(members), batch_first=True, padding_value=len(group))
        self.register_buffer("members", table, persistent=False)

    def forward(self, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's mean over its present units, and whether it has any.

        values: batch × windows × units × features, zero for missing units. Returns the same for groups, and
        batch × groups.
        """
        counts = F.pad(present, (0, 1))[:, self.members].sum(-1)
        gathered = F.pad(values, (0, 0, 0, 1)).index_select(2, self.members.flatten())
        sums = gathered.unflatten(2, self.members.shape).sum(3)
        return sums / counts.clamp(min=1)[:, None, :, None], counts > 0


class Anatomy(nn.Module):
    """Each unit's system, component, region and positional encoding.

    Components are the few rows of FST-Mamba's matrix. Regions are finer, and span the tangent space.
    """

    system: Tensor
    component: Tensor
    region: Tensor
    position_code: Tensor

    def __init__(self, system: Tensor, component: Tensor, region: Tensor, position_code: Tensor) -> None:
        super().__init__()
        self.register_buffer("system", system)
        self.register_buffer("component", component)
        self.register_buffer("region", region)
        self.register_buffer("position_code", position_code)
        self.units, self.systems = len(system), int(system.max()) + 1
        self.components, self.regions = Pooling(component), Pooling(region)
        self.register_load_state_dict_post_hook(_pool_as_loaded)

    @classmethod
    def of(cls, units: UnitSet, *, components: int = 56, regions: int = 400, anchors: int = 8) -> Self:
        """Lays out `units` in at most this many `components` and `regions`, with `anchors` in each system."""
        positions = positions_of(units.table)
        system = np.unique(np.asarray(units.systems, str), return_inverse=True)[1]
        with torch.device("cpu"):  # these are values, also where the model is built on the meta device
            return cls(
                torch.from_numpy(system),
                torch.from_numpy(clusters(positions, system, components)),
                torch.from_numpy(clusters(positions, system, regions)),
                torch.from_numpy(anchor_distances(positions, system, anchors)).float(),
            )


def _pool_as_loaded(anatomy: Anatomy, _: object) -> None:
    """A saved model keeps its own groups."""
    anatomy.components, anatomy.regions = Pooling(anatomy.component), Pooling(anatomy.region)


# Pearson correlations inside the models: static and dynamic.

# A series that varies by less than this share of its size is constant, up to float32 rounding.
_ROUNDING = 1e-6


def unit_length(series: Tensor, mask: Tensor) -> Tensor:
    """Centred and scaled along the last axis, so that dot products are correlations. Zero where constant."""
    centred = (series - masked_mean(series, mask, -1)[..., None]) * mask
    length = centred.norm(dim=-1, keepdim=True)
    varies = length > _ROUNDING * series.norm(dim=-1, keepdim=True)
    return centred * varies / torch.where(varies, length, 1)


def _frames(batch: Batch, anatomy: Anatomy, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives batch × frames × components × window at `unit_length`, and `dynamic_connectivity`'s masks."""
    pooled, has_units = anatomy.components(batch.masked_signal(), batch.present)
    window, windows = min(window, pooled.shape[-1]), pooled.shape[1]
    observed = batch.in_time.unfold(1, window, 1)
    frames = unit_length(pooled.unfold(-1, window, 1), observed[:, None, None]).transpose(2, 3).flatten(1, 2)
    complete = observed.all(-1)
    complete[:, 0] = True
    return frames, complete.repeat(1, windows), has_units


def dynamic_connectivity(batch: Batch, anatomy: Anatomy, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """dFNC in a window that slides by one time point, through each of a sample's windows in turn.

    Returns batch × frames × components × components, and masks of the frames and of the components.
    A sample shorter than the window has one frame, over all of it.
    """
    with torch.autocast(batch.signal.device.type, enabled=False):
        frames, in_time, present = _frames(batch, anatomy, window)
        return frames @ frames.mT, in_time, present


class ConnectivityMeans(NamedTuple):
    """The two means of dFNC, which are all that FST-Mamba reads of it, and their masks."""

    cells: Tensor  # batch × components × components: the mean over time
    frames: Tensor  # batch × frames: the mean over the cells
    in_time: Tensor  # batch × frames
    present: Tensor  # batch × components

    @classmethod
    def of_dfnc(cls, dfnc: Tensor, in_time: Tensor, present: Tensor) -> Self:
        pairs = present[:, None, :, None] & present[:, None, None]
        means = masked_mean(dfnc, in_time[..., None, None], 1), masked_mean(dfnc, pairs, (2, 3))
        return cls(*means, in_time, present)

    @classmethod
    def of(cls, batch: Batch, anatomy: Anatomy, window: int) -> Self:
        """The same means of `dynamic_connectivity`, which it does not form, since that is most of a step."""
        with torch.autocast(batch.signal.device.type, enabled=False):
            frames, in_time, present = _frames(batch, anatomy, window)
            series = (frames * in_time[..., None, None]).transpose(1, 2).flatten(2)
            cells = series @ series.mT / in_time.sum(1)[:, None, None]
            overall = masked_mean(frames, present[:, None, :, None], 2)
            return cls(cells, overall.square().sum(2), in_time, present)

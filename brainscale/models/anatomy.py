"""The fixed layout of the units, which is saved with the weights."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.features.components import anchor_distances, components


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

    @classmethod
    def of(
        cls, positions: np.ndarray, systems: Sequence[str], component_count: int, regions: int, anchors: int
    ) -> Self:
        system = np.unique(np.asarray(systems, str), return_inverse=True)[1]
        return cls(
            torch.from_numpy(system),
            torch.from_numpy(components(positions, system, component_count)),
            torch.from_numpy(components(positions, system, regions)),
            torch.from_numpy(anchor_distances(positions, system, anchors)).float(),
        )

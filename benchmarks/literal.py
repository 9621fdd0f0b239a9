"""The models as they would be written without our kernels: on mambapy's blocks, and FST-Mamba whole."""

import torch
import torch.nn.functional as F
from mambapy.mamba import MambaBlock, MambaConfig
from torch import nn

from brainscale.models.fst_mamba import Masks, connectivity_orders, quadrants, temporal_orders
from brainscale.models.mamba import Mamba, SelectiveSSM
from brainscale.models.rope import rope, sym_rope


class _Unprojected(MambaBlock):
    """What lies between the block's two projections."""

    def forward(self, xz):
        x, z = xz.chunk(2, -1)
        x = F.silu(self.conv1d(x.mT)[..., : x.shape[1]].mT)
        return self.ssm(x, z) * F.silu(z)


def on_mambapy(model):
    """Replaces every block, keeping its weights."""
    for parent in list(model.modules()):
        for name, ours in list(parent.named_children()):
            if isinstance(ours, SelectiveSSM):
                (channels, states), whole = ours.A_log.shape, isinstance(ours, Mamba)
                width = ours.in_proj.in_features if whole else channels
                config = MambaConfig(width, 1, ours.dt_proj.in_features, states, channels // width)
                theirs = (MambaBlock if whole else _Unprojected)(config)
                if not whole:
                    del theirs.in_proj, theirs.out_proj
                theirs.load_state_dict(ours.state_dict())
                setattr(parent, name, theirs)
    return model


class LiteralFSTMamba(nn.Module):
    """Carries batch × frames × components × components × channels from block to block, as in Figure 2."""

    def __init__(self, fst):
        super().__init__()
        self.fst = fst

    def forward(self, dfnc, in_time, present):
        fst, padding = self.fst, (0, -present.shape[1] % self.fst.multiple) * 2
        z, cells = (
            fst.embed(F.pad(dfnc, padding)[..., None]),
            F.pad(present[:, :, None] & present[:, None], padding),
        )
        positions, frame_orders = in_time.cumsum(1) - 1, temporal_orders(in_time)
        for number, stage in enumerate(fst.stages):
            if number:
                merged = quadrants((z * cells[:, None, ..., None]).flatten(0, 1)).unflatten(0, z.shape[:2])
                z, cells = (
                    F.linear(merged, fst.merges[number - 1].weight),
                    quadrants(cells[..., None]).any(-1),
                )
            orders = [connectivity_orders(cells, step, stage.config) for step in (None, stage.step)]
            for index, block in enumerate(stage.blocks):
                space, time = (
                    z.mean(1),
                    (z * cells[:, None, ..., None]).sum((2, 3)) / cells.sum((1, 2))[:, None, None],
                )
                if index == 0:
                    space, time = sym_rope(space), rope(time, positions)
                space, time = block(space, time, orders[index % 2], frame_orders)
                if index == len(stage.blocks) - 1:
                    space, time = sym_rope(space), rope(time, positions, inverse=True)
                z = space[:, None] * torch.sigmoid(time)[:, :, None, None]
        return fst.norm(Masks(cells, in_time).over_cells(z.mean(1))[:, 0])

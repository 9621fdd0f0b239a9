"""BrainMamba's encoder (Behrouz and Hashemi 2024): two views of each unit, and a readout of the brain."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.anatomy import Anatomy
from brainscale.models.bnmamba import BNMamba, Graphs, functional_order, random_order
from brainscale.models.btmamba import BTMamba, patch_mask, patches
from brainscale.models.frontend import Frontend, Inputs
from brainscale.models.inputs import Batch
from brainscale.models.sequences import NormedMamba, masked_mean, take, valid_first


class Encoding(NamedTuple):
    views: Tensor  # batch × units × views × width: the paper's H, then Upsilon; zero for missing units
    order: Tensor  # batch × units: the functional order in the last window


class AcrossWindows(nn.Module):
    """Section 4.3: scans each unit's encodings over a sample's windows, and keeps the last."""

    def __init__(self, config: BrainMambaConfig, windows: int) -> None:
        super().__init__()
        self.scan = NormedMamba(config) if windows > 1 else None
        self.norm = nn.LayerNorm(config.width)

    def forward(self, encodings: Tensor) -> Tensor:
        last = encodings[:, -1]
        if self.scan is not None:
            last = last + self.scan(encodings.transpose(1, 2).flatten(0, 1))[:, -1].view_as(last)
        return self.norm(last)


class Tokenizer(nn.Module):
    """The paper's Phi: each unit's positional encoding beside its mean patch, and then our additions."""

    def __init__(self, config: BrainMambaConfig, frontend: Frontend) -> None:
        super().__init__()
        assert config.patch
        self.patch, width, components = config.patch, config.width, frontend.anatomy.components.count
        self.embed = nn.Linear(config.anchors + self.patch, width)
        self.profile = nn.Linear(components, width, bias=False) if config.profiles else None
        self.tangent = nn.Linear(frontend.tangent_width, width, bias=False) if config.whitening else None
        self.mean = nn.Linear(1, width, bias=False) if config.whitening else None

    def forward(self, inputs: Inputs, batch: Batch, anatomy: Anatomy) -> Tensor:
        mean_patch = masked_mean(patches(inputs.signal, self.patch), patch_mask(batch, self.patch), 3)
        position = anatomy.position_code.expand(*mean_patch.shape[:2], -1, -1)
        tokens = self.embed(torch.cat([position, mean_patch], -1))
        if self.profile:  # the embedding of each unit's correlations, which are never formed
            tokens = tokens + inputs.shapes @ self.profile(inputs.components.mT)
        if self.tangent and self.mean:
            tokens = tokens + self.tangent(inputs.tangent).index_select(2, anatomy.region)
            tokens = tokens + self.mean(inputs.means[..., None])
        return tokens


class Encoder(nn.Module):
    """Everything before Eq. 9."""

    def __init__(self, config: BrainMambaConfig, frontend: Frontend) -> None:
        super().__init__()
        assert config.patch
        self.config, units = config, frontend.anatomy.units
        self.identity = (
            nn.Parameter(0.3 * torch.randn(units, config.width)) if config.unit_embeddings else None
        )
        if config.views != "series":
            self.tokenizer, self.bn = Tokenizer(config, frontend), BNMamba(config)
            self.bn_windows = AcrossWindows(config, frontend.windows)
        if config.views != "network":
            self.bt = BTMamba(units, config.patch, config)
            self.bt_windows = AcrossWindows(config, frontend.windows)

    def forward(self, inputs: Inputs, batch: Batch, anatomy: Anatomy) -> Encoding:
        graphs, views = Graphs(batch), []
        functional = self.config.order == "functional"
        order = functional_order(batch, graphs, anatomy) if functional else random_order(batch)
        if self.config.views != "series":
            tokens = self.tokenizer(inputs, batch, anatomy)
            tokens = tokens if self.identity is None else tokens + self.identity
            views.append(self.bn_windows(self.bn(tokens.flatten(0, 1), graphs, order).view_as(tokens)))
        if self.config.views != "network":
            views.append(self.bt_windows(self.bt(inputs, batch, self.identity)))
        last_order = order.view(batch.signal.shape[:3])[:, -1]
        return Encoding(torch.stack(views, 2) * batch.present[..., None, None], last_order)


class Readout(nn.Module):
    """The Mamba readout: the last output of a scan each way along the functional order."""

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        self.pooling = config.pooling
        self.forwards = NormedMamba(config)
        self.backwards = NormedMamba(config) if config.readout == "bidirectional" else None

    def forward(self, encodings: Tensor, order: Tensor, present: Tensor) -> Tensor:
        last = (present.sum(1, keepdim=True) - 1).clamp(min=0)
        summary = take(self.forwards(take(encodings, order)), last)[:, 0]
        if self.backwards:
            reverse = valid_first(order.flip(1), present)
            summary = summary + take(self.backwards(take(encodings, reverse)), last)[:, 0]
        return summary + masked_mean(encodings, present[..., None], 1) if self.pooling == "mean" else summary

"""The encoder of version 0.1: the paper's, with whitened inputs, profiles and a vector for each unit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.config.model import ModelConfig
from brainscale.data.units import match_units
from brainscale.migrations.settings import PerUnitConfig
from brainscale.models import paper
from brainscale.models.anatomy import Anatomy, unit_length
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.classical import default_regions
from brainscale.models.contrastive import Contrastive
from brainscale.models.encoder import Encoder, Transfer
from brainscale.models.inputs import Average, Batch
from brainscale.models.objective import Terms
from brainscale.models.sequences import Readout, take
from brainscale.models.whitening import EvokedResponse, TangentSpace

_LEAST_RELIABILITY = 0.02
# A window's mean varies about half as much as the signal does.
_MEAN_GAIN = 2.0


class Frontend(nn.Module):
    """Each unit's whitened mean and the regions' tangent, each weighted by its reliability."""

    weights: Tensor

    def __init__(self, config: ModelConfig, spec: InputSpec, whitens: bool = True, anchors: int = 8) -> None:
        super().__init__()
        regions = config.regions or default_regions(spec.shape)
        self.anatomy = Anatomy.of(spec.units, components=config.components, regions=regions, anchors=anchors)
        self.tangent = TangentSpace(self.anatomy.regions.count, spec.shape) if whitens else None
        self.evoked = EvokedResponse(len(spec.units)) if whitens else None
        self.tangent_width = self.tangent.bands * self.anatomy.regions.count if self.tangent else 0
        self.register_buffer("weights", torch.ones(2))

    def fit(self, average: Average) -> None:
        if self.tangent and self.evoked:
            self.tangent.fit(average, self.anatomy)
            self.evoked.fit(average)
            self.weights.fill_(1)
            self.weights.copy_(self._reliabilities(average))

    @torch.no_grad()
    def adopt(self, other: "Frontend") -> bool:
        """Takes what another has fitted on the same units, unless its regions or frequency bands differ."""
        own, theirs = self.state_dict(), other.state_dict()
        if any(name not in theirs or theirs[name].shape != value.shape for name, value in own.items()):
            return False
        if self.tangent and other.tangent and self.tangent.frame != other.tangent.frame:
            return False
        if not torch.equal(self.anatomy.region, other.anatomy.region):
            return False
        for name, value in own.items():
            if not name.startswith("anatomy."):
                value.copy_(theirs[name])
        return True

    def _reliabilities(self, average: Average) -> Tensor:
        """How well a sample's two halves agree on its means and on its tangent (Spearman and Brown)."""

        def moments(batch: Batch) -> Tensor:
            half = max(1, int(batch.lengths[0]) // 2)
            parts = (batch.masked_signal()[..., start : start + half] for start in (0, half))
            halved = replace(batch, lengths=batch.lengths.clamp(max=half))
            first, second = (
                torch.cat([each[0].flatten(1) for each in self(replace(halved, signal=part))], 1)
                for part in parts
            )
            return torch.stack([first, second, first * second, (first.square() + second.square()) / 2]).mean(
                1
            )

        first, second, product, square = average(moments)
        spreads = torch.stack([product - first * second, square - (first.square() + second.square()) / 2])
        sizes = [self.anatomy.units, spreads.shape[1] - self.anatomy.units]
        shared, total = torch.stack([each.mean(1) for each in spreads.split(sizes, 1)], 1)
        found = 2 * shared.clamp(min=0) / (total + shared.clamp(min=0)).clamp(min=1e-12)
        # An estimate of zero may be the luck of a few samples, so the tangent is never shut out.
        return found.maximum(found.new_tensor([0, _LEAST_RELIABILITY]))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives batch × windows × units, and batch × windows × regions × (bands · regions)."""
        assert self.evoked and self.tangent
        signal = batch.masked_signal()
        with torch.autocast(signal.device.type, enabled=False):
            means, tangent = self.evoked(batch, signal), self.tangent(batch, signal, self.anatomy)
        return means * self.weights[0], tangent * self.weights[1]


class _MeanMessages(paper.MessagePassing):
    def forward(self, tokens: Tensor, graphs: paper.Graphs) -> Tensor:
        return tokens + (super().forward(tokens, graphs) - tokens) / graphs.degree[..., None].clamp(min=1)


class _Tokenizer(paper.Tokenizer):
    def __init__(self, config: PerUnitConfig, frontend: Frontend) -> None:
        super().__init__(config)
        width, components = config.width, frontend.anatomy.components.count
        self.profile = nn.Linear(components, width, bias=False) if config.profiles else None
        self.tangent = nn.Linear(frontend.tangent_width, width, bias=False) if config.whitening else None
        self.mean = nn.Linear(1, width, bias=False) if config.whitening else None


class PerUnitEncoder(paper.PaperBrainMamba):
    variants: ClassVar = {"contrastive": "brainscale.migrations.per_unit:Reconstructing"}
    by_unit: ClassVar = paper.PaperBrainMamba.by_unit | {"identity": 0}
    config: PerUnitConfig
    tokenizer: _Tokenizer

    def __init__(self, config: PerUnitConfig, specs: Sequence[InputSpec]) -> None:
        Encoder.__init__(self, config, specs)
        assert config.patch
        (spec,) = specs
        units, self.unit_width = len(spec.units), config.view_count * config.width
        self.frontend = Frontend(config, spec, config.whitening, config.anchors)
        self.identity = (
            nn.Parameter(0.3 * torch.randn(units, config.width)) if config.unit_embeddings else None
        )
        if config.views != "series":
            self.tokenizer = _Tokenizer(config, self.frontend)
            self.bn = paper.BNMamba(
                config, _MeanMessages if config.messages == "mean" else paper.MessagePassing
            )
            self.bn_windows = paper.AcrossWindows(config, spec.shape.windows)
        if config.views != "network":
            self.bt = paper.BTMamba(units, config.patch, config)
            self.bt_windows = paper.AcrossWindows(config, spec.shape.windows)
            if self.bt.mixer and config.mixer == "residual":
                nn.init.zeros_(self.bt.mixer.up.weight)

    @classmethod
    def sized(cls, config: PerUnitConfig, shape: Shape) -> PerUnitConfig:
        regions = config.regions or default_regions(shape)
        return super().sized(config, shape).model_copy(update={"regions": regions})

    @property
    def anatomy(self) -> Anatomy:  # type: ignore[override]
        return self.frontend.anatomy

    def fit(self, spec: InputSpec, average: Average) -> None:
        self.frontend.fit(average)

    def tokens(self, signal: Tensor, batch: Batch) -> Tensor:
        tokens, layers, in_time = super().tokens(signal, batch), self.tokenizer, batch.in_time[:, None, None]
        if layers.profile:  # the embedding of each unit's correlations, which are never formed
            components = unit_length(self.anatomy.components(signal, batch.present)[0], in_time)
            tokens = tokens + unit_length(signal, in_time) @ layers.profile(components.mT)
        if layers.tangent and layers.mean:
            means, tangent = self.frontend(batch)
            tokens = tokens + layers.tangent(tangent).index_select(2, self.anatomy.region)
            tokens = tokens + layers.mean(means[..., None])
        return tokens if self.identity is None else tokens + self.identity

    def series(self, signal: Tensor, across: Tensor, batch: Batch) -> Tensor:
        if self.bt.mixer:
            signal = self.bt.mixer(across, batch) + signal * (self.config.mixer == "residual")
        mask = paper.patch_mask(batch, self.bt.variates.patch)
        return self.bt.variates(
            signal, mask if self.config.pooling == "mean" else paper.last_patch(mask), self.identity
        )

    def new_readout(self) -> Readout:
        return Readout(self.config, self.config.readout == "bidirectional", self.config.pooling == "mean")

    @torch.no_grad()
    def load_from(self, source: Encoder, same_cleaning: bool) -> Transfer:
        """Weights that belong to a component or a region follow it to its match too."""
        assert isinstance(source, PerUnitEncoder)
        groups = {"tokenizer.profile.weight": "component", "tokenizer.tangent.weight": "region"}
        own = {name: weight for name, weight in self.named_parameters() if name in groups}
        initial = {name: weight.clone() for name, weight in own.items()}
        transfer = super().load_from(source, same_cleaning)
        loaded = [name for name in transfer.loaded if name not in groups]
        match, _ = match_units(source.specs[0].units.table, self.specs[0].units.table)
        for name, weight in own.items():
            before, after = (getattr(each.anatomy, groups[name]) for each in (source, self))
            matched, count = _match_groups(match, before, after), int(before.max()) + 1
            if paper.copy_matched(source.get_parameter(name), weight.copy_(initial[name]), matched, count, 1):
                loaded.append(name)
        return Transfer(loaded, transfer.fitted and self.frontend.adopt(source.frontend), transfer.summary)


def _match_groups(units: np.ndarray, old: Tensor, new: Tensor) -> np.ndarray:
    """For each new group, the old one that holds most of its matched units."""
    votes = np.zeros((int(new.max()) + 1, int(old.max()) + 1))
    np.add.at(votes, (new.numpy()[units >= 0], old.numpy()[units[units >= 0]]), 1)
    return np.where(votes.any(1), votes.argmax(1), -1)


class Reconstructing(Contrastive):
    """Beside Eq. 10, each view must give back the unit's whitened inputs, through noise."""

    encoder: PerUnitEncoder
    config: PerUnitConfig

    def __init__(self, encoder: Encoder, options: object = None) -> None:
        super().__init__(encoder, options)
        config = self.config
        self.loss_weights = config.contrastive, config.reconstruction
        self.decoders = nn.ModuleList(
            nn.Linear(config.width, 1 + self.encoder.frontend.tangent_width)
            for _ in range(config.view_count if config.reconstruction else 0)
        )

    def unit_losses(self, units: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        if not self.decoders:
            return super().unit_losses(units, chosen, batch)
        if self.training:
            units = units + (batch.uniform("noise", *units.shape[1:]) - 0.5) * 12**0.5 * self.config.noise
        means, tangent = self.encoder.frontend(batch)
        means = _MEAN_GAIN * means.mean(1).gather(1, chosen)[:, :, None]
        rows = take(tangent.mean(1), self.encoder.anatomy.region[chosen])[:, :, None]
        decoded = torch.stack(
            [decode(view) for decode, view in zip(self.decoders, units.unbind(2), strict=True)], 2
        )
        return ((decoded[..., 0] - means).square() + (decoded[..., 1:] - rows).square().mean(-1)).mean(-1)

    def terms(self, contrastive: Tensor, own_loss: Tensor) -> Terms:
        loss = self.loss_weights[0] * contrastive + self.loss_weights[1] * own_loss
        return {"loss": loss, "contrastive": contrastive, "reconstruction": own_loss}

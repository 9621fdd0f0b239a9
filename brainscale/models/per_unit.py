"""BrainMamba's encoder as in Behrouz and Hashemi (2024): two views of each unit, on one set of units."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.features.components import same_units
from brainscale.features.unit_sets import match_units
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import InputSpec
from brainscale.models.bnmamba import BNMamba, Graphs, functional_order, random_order
from brainscale.models.btmamba import BLOCK_VALUES, KEPT_VALUES, BTMamba, patch_mask, patches
from brainscale.models.encoder import Encoder, Encoding, Transfer
from brainscale.models.frontend import Frontend, Inputs
from brainscale.models.inputs import Average, Batch
from brainscale.models.memory import TOKEN_BYTES, UNIT_BYTES, SampleMemory
from brainscale.models.sequences import NormedMamba, masked_mean

# The weights with an entry for each unit, component or region, and the axis that holds them.
_BY_PLACE = {
    "identity": ("unit", 0),
    "bt.mixer.up.weight": ("unit", 0),
    "bt.mixer.down.weight": ("unit", 1),
    "tokenizer.profile.weight": ("component", 1),
    "tokenizer.tangent.weight": ("region", 1),
}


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


class PerUnitEncoder(Encoder):
    """Everything before Eq. 9. A unit's encoding is the paper's H beside its Upsilon."""

    frontend: Frontend

    def __init__(self, config: BrainMambaConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__(config, specs)
        assert config.patch
        (spec,) = specs
        units, windows = len(spec.units), spec.shape.windows
        self.unit_width = config.view_count * config.width
        assert config.regions
        anatomy = Anatomy.of(
            spec.units, components=config.components, regions=config.regions, anchors=config.anchors
        )
        self.frontend = Frontend(config, anatomy, spec.shape)
        self.identity = (
            nn.Parameter(0.3 * torch.randn(units, config.width)) if config.unit_embeddings else None
        )
        if config.views != "series":
            self.tokenizer = Tokenizer(config, self.frontend)
            self.bn = BNMamba(config)
            self.bn_windows = AcrossWindows(config, windows)
        if config.views != "network":
            self.bt = BTMamba(units, config.patch, config)
            self.bt_windows = AcrossWindows(config, windows)

    def fit(self, spec: InputSpec, average: Average) -> None:
        self.frontend.fit(average)

    def forward(self, batch: Batch, inputs: Inputs | None = None) -> Encoding:
        inputs = inputs or self.frontend(batch)
        anatomy = self.frontend.anatomy
        graphs = Graphs(batch)
        if self.config.order == "functional":
            order = functional_order(batch, graphs, anatomy, shuffle=self.training)
        else:
            order = random_order(batch, shuffle=self.training)
        views = []
        if self.config.views != "series":
            tokens = self.tokenizer(inputs, batch, anatomy)
            tokens = tokens if self.identity is None else tokens + self.identity
            views.append(self.bn_windows(self.bn(tokens.flatten(0, 1), graphs, order).view_as(tokens)))
        if self.config.views != "network":
            views.append(self.bt_windows(self.bt(inputs, batch, self.identity)))
        last_order = order.view(batch.signal.shape[:3])[:, -1]
        return Encoding(units=torch.cat(views, 2) * batch.present[..., None], order=last_order)

    @torch.no_grad()
    def load_from(self, source: Encoder, same_cleaning: bool) -> Transfer:
        """Weights that belong to a unit, component or region follow it to its match."""
        assert isinstance(source, PerUnitEncoder)
        old_units, new_units = source.specs[0].units.table, self.specs[0].units.table
        before, after = source.frontend.anatomy, self.frontend.anatomy
        match, named = match_units(old_units, new_units)
        places = {
            "unit": (match, before.units),
            "component": (_match_groups(match, before.component, after.component), before.components.count),
            "region": (_match_groups(match, before.region, after.region), before.regions.count),
        }
        old = source.state_dict()
        loaded = []
        for name, weight in self.named_parameters():
            if name in _BY_PLACE:
                place, axis = _BY_PLACE[name]
                if _copy_matched(old[name], weight, *places[place], axis):
                    loaded.append(name)
            elif name in old:
                weight.copy_(old[name])
                loaded.append(name)
        fitted = same_cleaning and same_units(old_units, new_units) and self.frontend.adopt(source.frontend)
        found = int((match >= 0).sum())
        summary = (
            f"Of {len(match)} units, {named} were matched by name and {found - named} by position, and "
            f"{len(match) - found} are new."
        )
        return Transfer(loaded, fitted, summary)

    def memory(self, spec: InputSpec, device: str, trains: bool) -> SampleMemory:
        config, token = self.config, TOKEN_BYTES[device]
        rows = spec.shape.windows * len(spec.units)
        always = rows * config.width * (UNIT_BYTES + token * config.layers * trains)
        tokens = rows * math.ceil(spec.shape.longest / (config.patch or 1)) * config.width * config.layers
        kept = token * tokens if trains and config.views != "network" else 0
        most_kept = token * max(KEPT_VALUES[device], BLOCK_VALUES[device])
        return SampleMemory(always + self.frontend.sample_bytes(), kept, most_kept)


def _match_groups(units: np.ndarray, old: Tensor, new: Tensor) -> np.ndarray:
    """For each new group, the old one that holds most of its matched units."""
    votes = np.zeros((int(new.max()) + 1, int(old.max()) + 1))
    np.add.at(votes, (new.numpy()[units >= 0], old.numpy()[units[units >= 0]]), 1)
    return np.where(votes.any(1), votes.argmax(1), -1)


def _copy_matched(old: Tensor, new: Tensor, match: np.ndarray, old_count: int, axis: int) -> bool:
    """An axis can hold the places once for each frequency band."""
    old, new = old.unflatten(axis, (-1, old_count)), new.unflatten(axis, (-1, len(match)))
    if old.shape[axis] != new.shape[axis] or not (found := torch.from_numpy(match >= 0)).any():
        return False
    values = old.index_select(axis + 1, torch.from_numpy(match)[found])
    # Weights along axis 1 are summed over the places, and that sum should keep its size.
    new.index_copy_(axis + 1, found.nonzero()[:, 0], values * (old_count / int(found.sum()) if axis else 1))
    return True

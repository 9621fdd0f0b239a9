"""Carrying a trained encoder's weights over to a new model, whose units may be others."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from brainscale.features.components import SAME_PLACE_MM, same_units
from brainscale.inference.model_folder import Trained
from brainscale.models.anatomy import Anatomy
from brainscale.models.heads import Head
from brainscale.recordings.formats.common import AXES

_CARRIED = ("encoder.", "readout.")
# The weights with an entry for each unit, component or region, and the axis that holds them.
_BY_PLACE = {
    "encoder.identity": ("unit", 0),
    "encoder.bt.mixer.up.weight": ("unit", 0),
    "encoder.bt.mixer.down.weight": ("unit", 1),
    "encoder.tokenizer.profile.weight": ("component", 1),
    "encoder.tokenizer.tangent.weight": ("region", 1),
}


def _by_position(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The nearest old unit, unless it is further away than neighbours are in the coarser of the two sets."""
    from scipy.spatial import KDTree

    spacings = [np.median(KDTree(each).query(each, 2)[0][:, 1]) for each in (old, new) if len(each) > 1]
    distance, nearest = KDTree(old).query(new)
    return np.where(distance <= max([SAME_PLACE_MM, *spacings]), nearest, -1)


def match_units(old: pd.DataFrame, new: pd.DataFrame) -> tuple[np.ndarray, int]:
    """The old unit for each new one, or -1, and how many were matched by name and not by position."""
    if same_units(old, new):
        return np.arange(len(new)), len(new)
    here, there = new[AXES].to_numpy(float), old[AXES].to_numpy(float)
    numbers = dict(zip(old.name.str.casefold(), range(len(old)), strict=True))
    match = new.name.str.casefold().map(numbers).fillna(-1).to_numpy(int, copy=True)
    # A number or a voxel's index means something else in another atlas or grid.
    arbitrary = new.name.str.fullmatch(r"\d+|voxel_.*").to_numpy(bool)
    match[arbitrary & ~(np.abs(here - there[match]) <= SAME_PLACE_MM).all(1)] = -1
    named = int((match >= 0).sum())
    old_kind, new_kind = (
        each["type"].to_numpy(str) if "type" in each else np.full(len(each), "") for each in (old, new)
    )
    for kind in np.unique(new_kind):
        olds = np.flatnonzero((old_kind == kind) & np.isfinite(there).all(1))
        news = np.flatnonzero((new_kind == kind) & np.isfinite(here).all(1))
        if len(olds) and len(news):
            nearest = np.r_[olds, -1][_by_position(there[olds], here[news])]
            match[news] = np.where(match[news] < 0, nearest, match[news])
    return match, named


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


@dataclass(frozen=True)
class Transfer:
    kept_whitening: bool
    summary: str


def _same_frontend(old: nn.Module, new: nn.Module) -> bool:
    states = old.state_dict(), new.state_dict()
    if any(states[0][name].shape != value.shape for name, value in states[1].items()):
        return False
    frames = (getattr(each.tangent, "frame", 0) for each in (old, new))
    return len(set(frames)) == 1 and torch.equal(*(state["anatomy.region"] for state in states))


@torch.no_grad()
def carry_over(source: Trained, model: Head, units: pd.DataFrame, same_cleaning: bool) -> Transfer:
    old, new = source.module.state_dict(), model.state_dict()
    before: Anatomy = source.module.frontend.anatomy
    after: Anatomy = model.frontend.anatomy
    match, named = match_units(source.units.table, units)
    places = {
        "unit": (match, before.units),
        "component": (_match_groups(match, before.component, after.component), before.components.count),
        "region": (_match_groups(match, before.region, after.region), before.regions.count),
    }
    loaded = []
    for name in (name for name in new if name.startswith(_CARRIED) and name in old):
        if name in _BY_PLACE:
            place, axis = _BY_PLACE[name]
            loaded += [name] * _copy_matched(old[name], new[name], *places[place], axis)
        else:
            new[name].copy_(old[name])
            loaded.append(name)
    kept = (
        same_cleaning
        and same_units(source.units.table, units)
        and _same_frontend(source.module.frontend, model.frontend)
    )
    for name in (name for name in new if kept and name.startswith("frontend.") and ".anatomy." not in name):
        new[name].copy_(old[name])
    fresh = (name.split(".") for name in new if name not in loaded and not name.startswith("frontend."))
    parts = dict.fromkeys(".".join(name[: 2 if name[0] == "encoder" else 1]) for name in fresh)
    found = int((match >= 0).sum())
    summary = (
        f"loaded {sum(new[name].numel() for name in loaded):,} weights from {source.url}. "
        f"Of {len(units)} units, {named} were matched by name and {found - named} by position, and "
        f"{len(units) - found} are new. "
        f"New parts: {', '.join([*parts, *['whitening'] * (model.config.whitening and not kept)])}."
    )
    return Transfer(kept, summary)

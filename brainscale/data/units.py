"""Sets of units, their groups, and their matching."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.runtime import storage

# Groups of units by position: systems, components and anchors. No randomness, so every worker agrees.

_DEFAULT_SYSTEMS = 7
UNASSIGNED = "unassigned"
# Up to this many units (ICA time courses, channels) are components already.
_FEW_UNITS = 64
SAME_PLACE_MM = 0.5


def positions_of(units: pd.DataFrame) -> np.ndarray:
    """Units without a position stand on a line through the brain, in their own order."""
    positions = units[["x", "y", "z"]].to_numpy(float, copy=True)
    unknown = np.isnan(positions).any(1)
    positions[unknown] = np.outer(np.linspace(-70, 70, unknown.sum()), [0, 1, 0])
    return positions


def same_units(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Names alone do not tell: a voxel's is its index in some grid, and a parcel's may be a number."""
    if first.name.tolist() != second.name.tolist():
        return False
    apart = np.abs(first[["x", "y", "z"]].to_numpy(float) - second[["x", "y", "z"]].to_numpy(float))
    # Sensors are where each head put them.
    return "type" in first or not (apart > SAME_PLACE_MM).any()


def spatial_clusters(positions: np.ndarray, count: int) -> np.ndarray:
    """Compact clusters of near-equal size, by cutting the widest axis again and again."""
    count = min(count, len(positions))
    cluster = np.zeros(len(positions), np.int64)
    if count > 1:
        order = np.argsort(positions[:, np.ptp(positions, axis=0).argmax()], kind="stable")
        low, high = np.split(order, [len(order) * (count // 2) // count])
        cluster[low] = spatial_clusters(positions[low], count // 2)
        cluster[high] = spatial_clusters(positions[high], count - count // 2) + count // 2
    return cluster


def complete_systems(units: pd.DataFrame, systems: pd.Series) -> pd.Series:
    """Clusters the units without a system into further systems, about as large as the given ones.

    Nothing says where a unit without a position belongs, so it stays unassigned.
    """
    positions = units[["x", "y", "z"]].to_numpy(float)
    given, blank = systems.count(), systems.isna().to_numpy() & np.isfinite(positions).all(1)
    count = round(systems.nunique() * blank.sum() / given) if given else _DEFAULT_SYSTEMS
    systems = systems.copy()
    names = np.array([f"cluster-{index + 1}" for index in range(max(count, 1))], object)
    systems[blank] = names[spatial_clusters(positions[blank], count)]
    return systems.fillna(UNASSIGNED)


def components(positions: np.ndarray, system: np.ndarray, count: int) -> np.ndarray:
    """Each unit's component. Components lie within a system, and are numbered system by system."""
    if len(positions) <= max(count, _FEW_UNITS):
        return np.argsort(np.argsort(system, kind="stable"))
    sizes = np.bincount(system)
    if len(sizes) > count:
        return spatial_clusters(positions, count)
    shares = np.ones(len(sizes), np.int64)
    for _ in range(count - len(sizes)):
        shares[(sizes / shares).argmax()] += 1
    component = np.empty(len(positions), np.int64)
    for index, first in enumerate(shares.cumsum() - shares):
        component[system == index] = first + spatial_clusters(positions[system == index], shares[index])
    return component


def components_of(units: pd.DataFrame, count: int) -> np.ndarray:
    system = np.unique(units.system.to_numpy(str), return_inverse=True)[1]
    return components(positions_of(units), system, count)


def summing_matrix(component: np.ndarray) -> "scipy.sparse.csr_array":
    """Components × units: its product with a signal adds up each component's units."""
    return scipy.sparse.csr_array((np.ones(len(component)), (component, np.arange(len(component)))))


def anchor_distances(positions: np.ndarray, system: np.ndarray, count: int) -> np.ndarray:
    """Each unit's distance to `count` well-spread units of its system, in radii of the brain."""
    distances = np.empty((len(positions), count))
    for index in np.unique(system):
        members = positions[system == index]
        nearest = np.linalg.norm(members - members.mean(0), axis=1)
        for anchor in range(count):
            distance = np.linalg.norm(members - members[nearest.argmax()], axis=1)
            distances[system == index, anchor] = distance
            nearest = np.minimum(nearest, distance) if anchor else distance
    return distances / (np.sqrt(positions.var(0).sum()) or 1.0)


# A set of units as a model sees it, and the matching of one set to another.

_AXES = ["x", "y", "z"]


@dataclass(frozen=True, eq=False)
class UnitSet:
    """The units of a store. Two sets with the same `key` are equal, so a set can key a cache.

    Parameters
    ----------
    table : DataFrame
        A row for each unit: `name`, `x`, `y` and `z` in mm, `system`, and for EEG and MEG `type`.
    modality : str
        "fmri", "eeg" or "meg".

    Examples
    --------
    >>> store = brainscale.open_store("stores/haxby")
    >>> brainscale.UnitSet(store.units, store.modality).positions.shape
    (530, 3)
    """

    table: pd.DataFrame
    modality: str = "fmri"

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def names(self) -> list[str]:
        return self.table.name.tolist()

    @cached_property
    def positions(self) -> np.ndarray:
        """Units × 3 in mm, NaN where unknown."""
        return self.table[_AXES].to_numpy(float)

    @cached_property
    def systems(self) -> list[str]:
        return self.table.system.tolist()

    @cached_property
    def key(self) -> str:
        """The same in every process and on every machine."""
        places = np.nan_to_num(self.positions, nan=1e6).astype("<f4")
        return storage.digest([self.modality, self.names, self.systems, storage.checksum(places.tobytes())])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnitSet) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)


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
    here, there = new[_AXES].to_numpy(float), old[_AXES].to_numpy(float)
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

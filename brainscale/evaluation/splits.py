"""Splitting samples into training, validation and test sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.config.job import Job, Split
from brainscale.data.cohorts import Cohorts
from brainscale.data.fingerprints import fingerprints, first_copies
from brainscale.errors import UserError
from brainscale.evaluation.targets import Target, label_column
from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical, label_key, labels

# The groups that a split keeps whole: the user's column, joined where two groups hold the same recording.


def complete_column(samples: pd.DataFrame, name: str, key: str) -> pd.Series:
    cells = label_column(samples, name, key)
    if cells.isna().any():
        raise UserError(
            f"{key}: {cells.name} is blank for {samples.path[cells.isna()].iloc[0]}. Fill it in, or leave "
            "that recording out with source.where."
        )
    return labels(cells)


def sample_groups(split: Split, samples: pd.DataFrame) -> pd.Series:
    """Each sample's value of `split.group`."""
    return complete_column(samples, split.group, "split.group")


def _originals(data: Cohorts) -> np.ndarray:
    """For each recording, the first that has the same content. Plans have no content to compare yet."""
    if sum(len(store.recordings) for store in data.stores) < len(data.recordings):
        return np.arange(len(data.recordings))
    return first_copies(fingerprints(data.stores))


def linked_groups(split: Split, data: Cohorts) -> pd.Series:
    """Each sample's group. Groups that hold copies of one recording all take the first one's name."""
    return joined_by_copies(sample_groups(split, data.samples), data.samples.recording, _originals(data))


def joined_by_copies(own: pd.Series, recordings: pd.Series, originals: np.ndarray) -> pd.Series:
    """`own` and `recordings` are by sample. `originals` gives each recording the first with its content."""
    group, names = pd.factorize(own, sort=True)
    held = pd.DataFrame({"group": group, "recording": recordings}).drop_duplicates()
    held["original"] = originals[held.recording]
    # A split may cut one recording into groups, such as blocks. Only a second recording is a copy.
    copied = held[held.groupby("original").recording.transform("nunique") > 1]
    links = (copied.group, copied.groupby("original").group.transform("first"))
    graph = scipy.sparse.coo_array((np.ones(len(copied)), links), shape=(len(names), len(names)))
    component = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return own.map(pd.Series(names, names).groupby(component).transform("first"))


def check_people_apart(recorded: pd.DataFrame, groups: pd.Series) -> None:
    """Version 0.1 took `study/0001` and `study/1` for two people. A run that parted them cannot be mended."""
    if groups.name != "subject" or recorded.group.isin(groups).all():
        return
    dataset, _, subject = (cells for _, cells in recorded.group.str.rpartition("/").items())
    for _, rows in recorded.groupby([dataset.map(canonical), subject.map(subject_key)]):
        if rows.fold.nunique() > 1:
            raise UserError(
                f"output: this run's split has one person in two folds, as {' and '.join(rows.group)}, so "
                "its test is not fair. Use a new output."
            )


# Swaps groups between folds so that a class with few groups is in as many folds as it can be.


def class_presence(group: np.ndarray, targets: Sequence[Target]) -> np.ndarray:
    """Groups × the classes of all heads, from each sample's group number.

    For a regression head, having a label counts as its one class.
    """
    columns = [np.zeros((group.max() + 1, 0), bool)]
    for target in targets:
        labelled = ~np.isnan(target.values)
        codes = target.values[labelled].astype(int) if target.classes else 0
        present = np.zeros((group.max() + 1, len(target.classes or [None])), bool)
        present[group[labelled], codes] = True
        columns.append(present[:, present.any(0)])
    return np.concatenate(columns, axis=1)


def spread_classes(
    fold: np.ndarray, classes: np.ndarray, priority: list[int], first_trains: bool = False
) -> np.ndarray:
    """Each group's fold, once a class of n groups is in the first n folds of `priority`, where that can be.

    The groups are in dealing order. Folds keep their sizes, and nothing moves if no fold lacks a class.
    """
    rank = np.argsort(priority)[fold]
    sizes = classes.sum(0)
    # A class of one group cannot be both learnt and tested, so only training asks for it.
    needed = (np.arange(len(priority))[:, None] < sizes) & (first_trains | (sizes > 1))
    counts = np.stack([classes[rank == k].sum(0) for k in range(len(priority))])
    for receiver, wanted in zip(*np.nonzero(needed & (counts == 0)), strict=True):
        if counts[receiver, wanted]:  # it came with another class
            continue
        spare = ~(classes & (needed & (counts == 1))[rank]).any(1)
        # A later fold may lose a class to an earlier one, but only training may take all of a class.
        takes_last = (classes & (sizes > 1) & (counts[receiver] == sizes - 1)).any(1)
        takes_last &= not (first_trains and receiver == 0)
        donors = np.flatnonzero(classes[:, wanted] & ~takes_last & (spare | (rank > receiver)))
        partners = np.flatnonzero(spare & (rank == receiver))
        if not len(donors) or not len(partners):
            continue
        donor = donors[np.lexsort((-rank[donors], ~spare[donors]))[0]]
        # The nearest in dealing order has the most similar label, which keeps the folds stratified.
        partner = partners[np.abs(partners - donor).argmin()]
        change = classes[donor].astype(int) - classes[partner]
        counts[receiver] += change
        counts[rank[donor]] -= change
        rank[[donor, partner]] = rank[[partner, donor]]
    return np.array(priority)[rank]


# Which samples train, validate and test. A group is never on two sides.

# One training group in this many validates, unless a fold is named.
_VALIDATION_EVERY = 6
COLUMNS = ["group", "fold", "split"]


@dataclass(frozen=True)
class Folds:
    """Groups that share a recording are dealt as one, under the name of the first of them."""

    fold: pd.Series  # of each dealt group, in dealing order
    classes: np.ndarray  # dealt groups × the classes of all heads: whether the group has that class
    dealt_as: pd.Series  # of each of the user's groups

    @property
    def names(self) -> list[str]:
        return sorted(set(self.fold))


def _dealing_order(groups: pd.Series, target: Target | None, seed: int) -> pd.Index:
    """The groups in a seeded order, sorted by label, so that dealing them out in turn stratifies."""
    strata = pd.Series(target.values if target else 0.0, groups.index).groupby(groups).mean()
    shuffled = strata.iloc[np.random.default_rng(seed).permutation(len(strata))]
    return shuffled.sort_values(kind="stable").index


def _evenly(order: pd.Index, count: int) -> pd.Index:
    return order[((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(int)]


def group_folds(
    split: Split, data: Cohorts, targets: Sequence[Target], seed: int, recorded: pd.DataFrame | None = None
) -> Folds:
    """Each group's fold. The groups in `recorded`, the split table of a run that has begun, keep theirs."""
    own = sample_groups(split, data.samples)
    groups = linked_groups(split, data)
    if recorded is not None:
        check_people_apart(recorded, own)
        kept = own.map(recorded.set_index("group").fold)
        # A run keeps its split even if that parted two copies. The scores then leave out the tested one.
        groups = own.groupby([groups, kept], dropna=False).transform("min")
    order = _dealing_order(groups, next(iter(targets), None), seed)
    classes = class_presence(order.get_indexer(groups), targets)
    if isinstance(split.folds, int):
        fold = pd.Series(_generated_folds(split, split.folds, classes), order).astype("str")
    else:
        fold = _given_folds(split.folds, data.samples, own, groups)[order]
    if recorded is not None:
        fold = kept.groupby(groups).first()[order].fillna(fold)
    return Folds(fold, classes, groups.groupby(own).first())


def _generated_folds(split: Split, count: int, classes: np.ndarray) -> np.ndarray:
    if not 2 <= count <= len(classes):
        raise UserError(
            f"split.folds is {count}, and {split.group} has {len(classes)} group(s), where those that "
            "share a recording count as one. Use from 2 folds to one per group, or another split.group."
        )
    # The folds depend on which one is tested only where it would otherwise lack a class.
    fold = spread_classes(np.arange(len(classes)) % count, classes, list(range(count)))
    tested = [k for k in range(count) if str(k) == label_key(split.test)]
    if tested and not classes[fold == tested[0]].any(0).all():
        fold = spread_classes(fold, classes, list(dict.fromkeys([*tested, *range(count)])))
    return fold


def _given_folds(column: str, samples: pd.DataFrame, own: pd.Series, groups: pd.Series) -> pd.Series:
    cells = complete_column(samples, column, "split.folds")
    folds = cells.groupby(own).unique()
    if len(cut := folds[folds.map(len) > 1]):
        raise UserError(
            f"split.folds: {own.name} {cut.index[0]} is in folds {' and '.join(cut.iloc[0])}. "
            "Give each group one fold, or use another split.group."
        )
    folds = cells.groupby(groups).unique()
    if len(cut := folds[folds.map(len) > 1]):
        members = " and ".join(own[groups == cut.index[0]].unique())
        raise UserError(
            f"split.folds: {own.name} {members} hold identical recordings, and are in folds "
            f"{' and '.join(cut.iloc[0])}. Give them one fold, or leave the copy out with source.where."
        )
    return cells.groupby(groups).first()


def _drawn_validation(classes: np.ndarray) -> np.ndarray:
    """Says, for the groups that are not tested, in dealing order: whether each validates."""
    groups = len(classes)
    # Evenly spaced in dealing order, and two where possible, so that both ends of the labels occur.
    count = max(round(groups / _VALIDATION_EVERY), min(2, groups // 2))
    side = np.zeros(groups, int)
    side[_evenly(pd.RangeIndex(groups), count)] = 1
    return spread_classes(side, classes, [0, 1], first_trains=True) == 1


def assign(split: Split, folds: Folds) -> pd.DataFrame:
    """The table of group, fold and split."""

    def members(key: str, fold: str) -> np.ndarray:
        inside = (folds.fold.map(label_key) == label_key(fold)).to_numpy()
        if not inside.any():
            raise UserError(f"split.{key}: there is no fold {fold}. The folds are {', '.join(folds.names)}.")
        return inside

    test = members("test", split.test)
    validation = np.zeros(len(test), bool)
    if split.validation is None:
        validation[~test] = _drawn_validation(folds.classes[~test])
    elif split.validates:
        validation = members("validation", split.validation)
    if (test & validation).any():
        raise UserError(f"split.validation is the test fold, {split.test}. Name another fold.")
    if (split.validates and not validation.any()) or (test | validation).all():
        raise UserError(
            "split: too few groups are left to both train and validate. Use more folds or groups."
        )
    role = np.select([test, validation], ["test", "validation"], "train")
    dealt = pd.DataFrame({"fold": folds.fold, "split": role})
    table = dealt.loc[folds.dealt_as].assign(group=folds.dealt_as.index)
    return table[COLUMNS].sort_values("group", ignore_index=True)


def partition(
    split: Split | None, table: pd.DataFrame | None, samples: pd.DataFrame
) -> dict[str, np.ndarray]:
    """The indices of the train, validation and test samples."""
    role = np.full(len(samples), "train")
    if split is not None and table is not None:
        role = sample_groups(split, samples).map(table.set_index("group").split).to_numpy()
    return {name: np.flatnonzero(role == name) for name in ("train", "validation", "test")}


def head_parts(
    job: Job, name: str, target: Target, parts: dict[str, np.ndarray], samples: pd.DataFrame
) -> dict[str, np.ndarray]:
    """The samples that a head has labels for. A share of the labels is a share of the groups."""
    labelled, share = (
        {part: target.labelled(indices) for part, indices in parts.items()},
        job.finetune[name].labels,
    )
    for part in ("train", "validation") if share < 1 else ():
        if len(rows := labelled[part]):
            groups = sample_groups(job.split or Split(), samples).iloc[rows]
            order = _dealing_order(groups, replace(target, values=target.values[rows]), job.split_seed)
            labelled[part] = rows[
                groups.isin(_evenly(order, max(min(2, len(order)), round(share * len(order)))))
            ]
    _check_head(name, target, {part: labelled[part] for part in parts if len(parts[part])}, samples)
    return labelled


def held_out_part(target: Target, train: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """About a sixth of the training groups' samples, or none where a class would be left with no others."""
    own = pd.Series(groups[train])
    if own.nunique() < 3:  # then stretches stand in for groups
        own = pd.Series(np.arange(len(train)) * _VALIDATION_EVERY // len(train))
    labels = replace(target, values=target.values[train])
    order = _dealing_order(own, labels, seed)
    held = own.isin(order[_drawn_validation(class_presence(order.get_indexer(own), [labels]))]).to_numpy()
    needed = len(np.unique(labels.values)) if target.classes else 2
    return train[held] if len(np.unique(labels.values[~held])) >= needed else train[:0]


def _check_head(name: str, target: Target, labelled: dict[str, np.ndarray], samples: pd.DataFrame) -> None:
    if empty := [part for part, indices in labelled.items() if not len(indices)]:
        raise UserError(
            f"finetune.{name}.target: no {empty[0]} sample has a label. Check the table, or the split."
        )
    if target.level != "unit" and len(np.unique(target.values[labelled["train"]])) < 2:
        raise UserError(f"finetune.{name}.target has one value in all training samples. Use another split.")
    subjects = pd.concat([samples.subject.iloc[indices].drop_duplicates() for indices in labelled.values()])
    if target.level == "subject" and subjects.duplicated().any():
        raise UserError(
            f"finetune.{name}.target describes participants, but split.group puts subject "
            f"{subjects[subjects.duplicated()].iloc[0]} on two sides. Group by subject or family."
        )

"""Which samples train, validate and test. A group is never on two sides."""

from dataclasses import replace

import numpy as np
import pandas as pd

from brainscale.config.job import Job, Split
from brainscale.errors import UserError
from brainscale.evaluation.targets import Target, label_column
from brainscale.recordings.tables import label_key, labels

# One training group in this many validates, unless a fold is named.
_VALIDATION_EVERY = 6
COLUMNS = ["group", "fold", "split"]


def sample_groups(split: Split, samples: pd.DataFrame) -> pd.Series:
    return _complete_column(samples, split.group, "split.group")


def _complete_column(samples: pd.DataFrame, name: str, key: str) -> pd.Series:
    cells = label_column(samples, name, key)
    if cells.isna().any():
        raise UserError(
            f"{key}: {cells.name} is blank for {samples.path[cells.isna()].iloc[0]}. Fill it in, or leave "
            "that recording out with source.where."
        )
    return labels(cells)


def _dealing_order(groups: pd.Series, target: Target | None, seed: int) -> pd.Index:
    """The groups in a seeded order, sorted by label, so that dealing them out in turn stratifies."""
    strata = pd.Series(target.values if target else 0.0, groups.index).groupby(groups).mean()
    shuffled = strata.iloc[np.random.default_rng(seed).permutation(len(strata))]
    return shuffled.sort_values(kind="stable").index


def _evenly(order: pd.Index, count: int) -> pd.Index:
    return order[((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(int)]


def group_folds(split: Split, samples: pd.DataFrame, target: Target | None, seed: int) -> pd.Series:
    """Each group's fold, in dealing order."""
    groups = sample_groups(split, samples)
    order = _dealing_order(groups, target, seed)
    if isinstance(split.folds, int):
        if not 2 <= split.folds <= len(order):
            raise UserError(
                f"split.folds is {split.folds}, and {groups.name} has {len(order)} group(s). Use from 2 "
                "folds to one per group, or another split.group."
            )
        return pd.Series(np.arange(len(order)) % split.folds, order).astype("str")
    folds = _complete_column(samples, split.folds, "split.folds").groupby(groups)
    if len(cut := folds.unique()[folds.nunique() > 1]):
        raise UserError(
            f"split.folds: {groups.name} {cut.index[0]} is in folds {' and '.join(cut.iloc[0])}. "
            "Give each group one fold, or use another split.group."
        )
    return folds.first()[order]


def assign(split: Split, folds: pd.Series) -> pd.DataFrame:
    """The table of group, fold and split."""

    def members(key: str, fold: str) -> pd.Series:
        if not (inside := folds.map(label_key) == label_key(fold)).any():
            raise UserError(
                f"split.{key}: there is no fold {fold}. The folds are {', '.join(sorted(set(folds)))}."
            )
        return inside

    test = members("test", split.test)
    if not split.validates:
        validation = np.zeros(len(folds), bool)
    elif split.validation is None:
        rest = folds.index[~test]
        # Evenly spaced in dealing order, and two where possible, so that both ends of the labels occur.
        count = max(round(len(rest) / _VALIDATION_EVERY), min(2, len(rest) // 2))
        validation = folds.index.isin(_evenly(rest, count))
    else:
        validation = members("validation", split.validation).to_numpy()
    if (test & validation).any():
        raise UserError(f"split.validation is the test fold, {split.test}. Name another fold.")
    if (split.validates and not validation.any()) or (test | validation).all():
        raise UserError(
            "split: too few groups are left to both train and validate. Use more folds or groups."
        )
    role = np.select([test, validation], ["test", "validation"], "train")
    table = pd.DataFrame({"group": folds.index, "fold": folds.to_numpy(), "split": role})
    return table.sort_values("group", ignore_index=True)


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
            order = _dealing_order(groups, replace(target, values=target.values[rows]), job.seed)
            labelled[part] = rows[
                groups.isin(_evenly(order, max(min(2, len(order)), round(share * len(order)))))
            ]
    _check_head(name, target, {part: labelled[part] for part in parts if len(parts[part])}, samples)
    return labelled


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

"""Whom a model was trained on, and the guard against testing it on them.

A model folder is shared, so it holds only the names of data sets and fingerprints of recordings. Ids stay in
the run. They are hashed there, as version 0.1's models had them, so that those can be carried on.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune, Split
from brainscale.data.cohorts import Cohorts
from brainscale.data.fingerprints import fingerprints
from brainscale.errors import UserError
from brainscale.evaluation.splits import sample_groups
from brainscale.inference.model_config import Config, read_private
from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical, find_column, label_key, labels

Fingerprints = Sequence[frozenset[str]] | Mapping[int, frozenset[str]]  # by the number of the recording
Hashes = dict[str, set[str]]
# A value that this many subjects have is no id.
_COMMON = 3


@dataclass(frozen=True)
class Provenance:
    """The training data of a model and of those that it started from. A data set without a name is ""."""

    recordings: set[str] = field(default_factory=set)
    subjects: Hashes = field(default_factory=dict)  # by data set
    groups: Hashes = field(default_factory=dict)  # by the split's column, unless that is the subject
    unlisted: set[str] = field(default_factory=set)  # the data sets whose people `subjects` may lack
    sizes: list[dict[str, Any]] = field(default_factory=list)  # of each data set, at each stage
    # Columns of `groups` that are not known for all that was seen. They can refuse a subject, but clear none.
    incomplete: set[str] = field(default_factory=set)
    within_subject: set[str] = field(default_factory=set)  # columns of `groups`, such as run

    @classmethod
    def of(cls, url: str, config: Config) -> "Provenance":
        shared = config["seen"]
        if "subjects" in shared:  # version 0.1
            return cls(subjects=_sets(shared["subjects"]), groups=_sets(shared["groups"]))
        moved = cls(set(shared["recordings"]), unlisted=set(shared["datasets"]), sizes=shared["sizes"])
        private = read_private(url, config)
        if private is None:
            return moved
        people = private["people"]
        return replace(
            moved,
            subjects=_sets(people["subjects"]),
            groups=_sets(people["groups"]),
            unlisted=set(people["unlisted"]),
            incomplete=set(people.get("incomplete", ())),
            within_subject=set(people.get("within_subject", ())),
        )

    def without_ids(self) -> "Provenance":
        """What is known of a model that has left its run."""
        return Provenance(self.recordings, unlisted=self.unlisted.union(self.subjects), sizes=self.sizes)

    def shared(self) -> dict[str, Any]:
        """For the model's config.json."""
        datasets = sorted(self.without_ids().unlisted)
        return {"datasets": datasets, "sizes": self.sizes, "recordings": sorted(self.recordings)}

    def people(self) -> dict[str, Any]:
        """For the run."""
        return {
            "subjects": {name: sorted(hashes) for name, hashes in sorted(self.subjects.items())},
            "groups": {name: sorted(hashes) for name, hashes in self.groups.items()},
            "unlisted": sorted(self.unlisted),
            "incomplete": sorted(self.incomplete),
            "within_subject": sorted(self.within_subject),
        }


def _sets(lists: dict[str, list[str]]) -> Hashes:
    return {name: set(hashes) for name, hashes in lists.items()}


def _hash(dataset: str, *keys: str) -> str:
    return hashlib.sha256(json.dumps([dataset, *keys]).encode()).hexdigest()[:16]


def members_of(people: pd.DataFrame, recordings: pd.Series, groups: pd.Series | str = "") -> pd.DataFrame:
    """A row for each sample, from its `dataset` and `subject`, in spellings that can be compared."""
    members = people.assign(name=people.subject, group=groups, recording=recordings)
    keys: dict[str, Callable[[str], str]] = {"dataset": canonical, "subject": subject_key, "group": label_key}
    for column, key in keys.items():
        members[column] = members[column].map({cell: key(cell) for cell in members[column].unique()})
    return members


def groups_in(samples: pd.DataFrame, name: str) -> pd.Series | str:
    """Each sample's value of a column, which is "" where the cell is blank or the column is absent."""
    column = find_column(samples, name)
    return labels(samples[column]).fillna("") if column else ""


def _members(data: Cohorts, groups: pd.Series | str = "") -> pd.DataFrame:
    return members_of(data.people(), data.samples.recording, groups)


def _with_groups(earlier: Provenance, data: Cohorts, split: Split | None, indices: np.ndarray) -> Provenance:
    """A column that any stage was split by is recorded from then on, wherever the data have it."""
    columns = {*earlier.groups, canonical(split.group) if split else "subject"} - {"subject"}
    groups, incomplete, within_subject = {}, set(earlier.incomplete), set(earlier.within_subject)
    for column in sorted(columns):
        members = _members(data, groups_in(data.samples, column))
        used = members.iloc[indices].drop_duplicates()
        groups[column] = set(earlier.groups.get(column, ()))
        for row in used[used.group != ""].itertuples():
            groups[column] |= {_hash(row.dataset, row.subject, row.group), _hash(row.dataset, "", row.group)}
        if (used.group == "").any() or (earlier.subjects and column not in earlier.groups):
            incomplete.add(column)
        if members[members.group != ""].groupby(["dataset", "subject"]).group.nunique().max() > 1:
            within_subject.add(column)
    return replace(earlier, groups=groups, incomplete=incomplete, within_subject=within_subject)


def record(data: Cohorts, split: Split | None, indices: np.ndarray, before: Provenance | None) -> Provenance:
    """`before` is that of the model which this one started from."""
    members = _members(data).iloc[indices].drop_duplicates()
    earlier = _with_groups(before or Provenance(), data, split, indices)
    subjects = {name: set(hashes) for name, hashes in earlier.subjects.items()}
    sizes = list(earlier.sizes)
    as_written = {canonical(name): name for name in data.people().dataset.unique()}
    for dataset, rows in members.groupby("dataset"):
        subjects.setdefault(dataset, set()).update(_hash(dataset, subject) for subject in rows.subject)
        counts = {"subjects": rows.subject.nunique(), "recordings": rows.recording.nunique()}
        sizes.append({"dataset": as_written[dataset]} | counts)
    contents = fingerprints(data.stores)
    recordings = earlier.recordings.union(*(contents[number] for number in members.recording.unique()))
    return replace(earlier, recordings=recordings, subjects=subjects, sizes=sizes)


def common_conditions(head: Finetune, samples: pd.DataFrame) -> dict[str, list[str]]:
    """The part of a head's `where` that a shared model may keep, since its columns single nobody out."""
    return {
        name: conditions
        for name, conditions in head.where.items()
        if samples.subject.groupby(samples[find_column(samples, name)]).nunique().min() >= _COMMON
    }


def _may_be(dataset: str, other: str) -> bool:
    """A data set without a name may be any other."""
    return dataset == other or not (dataset and other)


def require_unseen(
    url: str,
    seen: Provenance,
    tested: pd.DataFrame,
    contents: Fingerprints | None,
    disjoint: bool,
    declaration: str,
    trained: pd.DataFrame | None = None,
    column: str = "subject",
) -> None:
    """Refuses a model that was trained on one of the `tested` members, or may have been.

    `contents` is None until the recordings have been read. `declaration` is how the user says `disjoint`.
    A subject who is also among the `trained` members, by a split on `column`, is judged by the test groups.
    """
    groups = seen.groups.get(canonical(column), set())
    can_clear = bool(groups) and canonical(column) not in seen.incomplete
    divided = set() if trained is None else set(zip(trained.dataset, trained.subject, strict=True))
    shared_recordings = set() if trained is None else set(trained.recording)
    by_id, by_content, by_group = [], [], []
    for row in tested.drop_duplicates().itertuples():
        # `disjoint` settles whether a nameless data set is this one, and nothing that is known.
        datasets = [name for name in seen.subjects if _may_be(name, row.dataset)]
        datasets = [name for name in datasets if not disjoint or (name and row.dataset)]
        known = [name for name in datasets if _hash(name, row.subject) in seen.subjects[name]]
        is_divided = (row.dataset, row.subject) in divided
        groups_decide = bool(known and can_clear and is_divided)
        if groups_decide:
            known = [name for name in known if _hash(name, row.subject, row.group) in groups]
        if known:
            by_id.append(row.name)
        elif not is_divided and any(_hash(name, "", row.group) in groups for name in datasets):
            by_group.append(row.name)
        if groups_decide and row.recording in shared_recordings:
            continue
        if contents is not None and contents[row.recording] & seen.recordings:
            by_content.append(row.name)
    unfair = "so the test would not be fair. Train it without them."
    if by_content:
        raise UserError(f"{url} was trained on recordings of {_counted(by_content)}, {unfair}")
    otherwise = (
        f"If they are other people, give each study its own source.dataset or, where one has none, "
        f"{declaration}."
    )
    if by_id:
        raise UserError(f"{url} was trained on {_counted(by_id)}, {unfair} {otherwise}")
    if by_group:
        raise UserError(f"{url} was trained on the {column} of {_counted(by_group)}, {unfair} {otherwise}")
    unknown = sorted(name for name in seen.unlisted for own in tested.dataset.unique() if _may_be(name, own))
    if unknown and not disjoint:
        dataset = f"the data set {unknown[-1]}" if unknown[-1] else "a data set without a name"
        raise UserError(
            f"{url} was trained on {dataset}, which these test subjects may belong to, and only the run that "
            f"trained it knows on whom. Name the model inside that run or, if it saw none of them, "
            f"{declaration}."
        )


def _counted(names: list[str]) -> str:
    return f"{len(set(names))} test subject(s), such as {names[0]}"


def require_fair_test(
    url: str, config: Config, data: Cohorts, split: Split, parts: dict[str, np.ndarray], disjoint: bool
) -> None:
    """`require_unseen`, for a job that starts from the model."""
    members = _members(data, sample_groups(split, data.samples))
    is_sharded = sum(len(store.recordings) for store in data.stores) == len(data.recordings)
    require_unseen(
        url,
        Provenance.of(url, config),
        members.iloc[parts["test"]],
        fingerprints(data.stores) if is_sharded else None,
        disjoint,
        "set `disjoint: true` next to init",
        members.iloc[parts["train"]],
        split.group,
    )

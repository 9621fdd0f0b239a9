"""Whom a model was trained on. It keeps hashes, so that it can be shared without participants' ids."""

import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.job import Split
from brainscale.evaluation.splits import sample_groups
from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical, label_key
from brainscale.shards.cohorts import Cohorts

# `subjects` by data set name. Where the split's groups are parts of a subject, such as runs, `groups` too.
Seen = dict[str, Any]


def _hash(dataset: str, *keys: str) -> str:
    return hashlib.sha256(json.dumps([dataset, *keys]).encode()).hexdigest()[:16]


def _members(data: Cohorts, split: Split | None, indices: np.ndarray) -> pd.DataFrame:
    people = data.people().assign(group=sample_groups(split, data.samples) if split else "")
    members = people.iloc[indices].drop_duplicates()
    keys = {"dataset": canonical, "subject": subject_key, "group": label_key}
    return members.assign(
        name=members.subject, **{name: members[name].map(key) for name, key in keys.items()}
    )


def record(data: Cohorts, split: Split | None, indices: np.ndarray, before: Seen | None) -> Seen:
    """`before` is that of the model which this one started from."""
    members, column = _members(data, split, indices), canonical(split.group) if split else None
    subjects = {name: set(hashes) for name, hashes in (before["subjects"] if before else {}).items()}
    for dataset, subject, *_ in members.to_numpy():
        subjects.setdefault(dataset, set()).add(_hash(dataset, subject))
    groups = {}
    if column not in (None, "subject") and (before is None or column in before["groups"]):
        own = {_hash(dataset, subject, group) for dataset, subject, group, _ in members.to_numpy()}
        groups[column] = sorted(own.union(before["groups"][column] if before else ()))
    return {"subjects": {name: sorted(hashes) for name, hashes in sorted(subjects.items())}, "groups": groups}


def seen_in_test(seen: Seen, data: Cohorts, split: Split, parts: dict[str, np.ndarray]) -> list[str]:
    """The test subjects that a model was trained on. A data set without a name may be any other.

    A subject whom this split itself puts on both sides is judged by the test groups, if the model kept them.
    """
    subjects = {name: set(hashes) for name, hashes in seen["subjects"].items()}
    groups = set(seen["groups"].get(canonical(split.group), ()))
    training = {
        (dataset, subject) for dataset, subject, *_ in _members(data, split, parts["train"]).to_numpy()
    }
    found = []
    for dataset, subject, group, name in _members(data, split, parts["test"]).to_numpy():
        for theirs in (each for each in subjects if each == dataset or not (each and dataset)):
            by_group = groups and (dataset, subject) in training
            if (
                _hash(theirs, subject, group) in groups
                if by_group
                else _hash(theirs, subject) in subjects[theirs]
            ):
                found.append(name)
    return list(dict.fromkeys(found))

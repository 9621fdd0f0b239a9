"""Finished jobs side by side: each head's scores, and its difference from a head of an earlier job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.job import Finetune, Job
from brainscale.errors import UserError
from brainscale.evaluation.summary import Scores, Trials
from brainscale.evaluation.targets import Target
from brainscale.inference.model_config import Config, require_config
from brainscale.jobs.record import Record, read_record, recorded_split
from brainscale.jobs.tested import GROUPS, HeadFolder
from brainscale.recordings.tables import canonical, label_key
from brainscale.tasks import TASKS, task_class

_ROW_NAMES = ["subject", "key", "unit"]


@dataclass(frozen=True)
class FinishedHead:
    run: str  # its job's label
    name: str
    scores: Scores
    config: Config
    settings: Finetune
    folders: dict[tuple[int, str], HeadFolder]  # by seed and fold

    @property
    def question(self) -> list[Any]:
        """Two heads answer one question if this is equal."""
        described = [self.config[key] for key in ("classes", "positive", "level", "names")]
        return [self.settings.task, canonical(self.settings.target or ""), *described]

    @cached_property
    def trials(self) -> Trials:
        trials = Trials()
        for (seed, fold), folder in self.folders.items():
            trials.add(seed, fold, folder.tested(fold, folder.predictions))
        return trials

    @cached_property
    def intervals(self) -> dict[str, list[float] | None]:
        """Worked out anew, since the scores.json of an earlier version has narrower ones."""
        return self.trials.scores()["interval"]

    @property
    def test_groups(self) -> dict[str, set[str]]:
        return {fold: set(tested.groups) for fold, tested in self.trials.folds.items()}

    def truth(self) -> pd.DataFrame:
        """The labels of the test rows, by the rows' names."""
        tables = {fold: folder.predictions for (_, fold), folder in self.folders.items()}
        table = pd.concat(tables.values())
        names = [name for name in _ROW_NAMES if name in table]
        return table.set_index(names).filter(regex="^target(_|$)")


@dataclass(frozen=True)
class FinishedJob:
    label: str
    url: str
    record: Record
    test_groups: dict[str, frozenset[str]]  # by fold
    heads: list[FinishedHead]


@dataclass(frozen=True)
class Pair:
    head: FinishedHead
    against: FinishedHead | None
    difference: dict[str, list[float] | None]  # each metric's interval


def _run_folders(url: str, job: Job) -> dict[tuple[int, str], str]:
    """By seed and fold."""
    assert job.split is not None
    found = {}
    for seed in job.seeds:
        folder = storage.join(url, f"seed-{seed}") if isinstance(job.seed, list) else url
        if job.split.test != "all":
            found[seed, label_key(job.split.test)] = folder
            continue
        for name in storage.names(folder):
            if name.startswith("fold-"):
                found[seed, label_key(name.removeprefix("fold-"))] = storage.join(folder, name)
    return found


def _read_head(
    label: str, url: str, job: Job, name: str, resample_seed: int, allow_code: bool
) -> FinishedHead | None:
    scores_url = storage.join(url, "finetune", name, "scores.json")
    urls = {key: storage.join(folder, "finetune", name) for key, folder in _run_folders(url, job).items()}
    if not storage.exists(scores_url) or not all(
        storage.exists(f"{each}/scores.json") for each in urls.values()
    ):
        return None
    first = next(iter(urls.values()))
    if not storage.exists(storage.join(first, GROUPS)):
        raise UserError(
            f"{url} was scored by version 0.1, against a weaker baseline. Score it again with "
            f"`brainscale run {url}/job.yaml`, which trains nothing."
        )
    config, settings = require_config(storage.join(first, "model")), job.finetune[name]
    if settings.task not in TASKS and not allow_code:
        raise UserError(
            f"{url} is scored by the class {settings.task}, and importing it would run its code. "
            "If you trust that code, pass --allow-code."
        )
    target = Target(np.empty(0), config["classes"], config["level"], config["positive"], config["names"])
    task = task_class(settings.task)(name, settings, target)
    folders = {key: HeadFolder(each, task, resample_seed) for key, each in urls.items()}
    return FinishedHead(label, name, storage.read_json(scores_url), config, settings, folders)


def _labels(urls: list[str]) -> list[str]:
    """The fewest last parts of the URLs that tell them apart."""
    if len(set(urls)) < len(urls):
        raise UserError("A run is named twice. Name each once.")
    parts = 1
    while len({tuple(url.split("/")[-parts:]) for url in urls}) < len(urls):
        parts += 1
    return [storage.redact("/".join(url.split("/")[-parts:])) for url in urls]


def read_jobs(urls: Sequence[str], allow_code: bool = False) -> list[FinishedJob]:
    """Refuses jobs that did not test the same groups in the same folds."""
    urls = [storage.absolute(url).rstrip("/") for url in urls]
    jobs: list[FinishedJob] = []
    for label, url in zip(_labels(urls), urls, strict=True):
        record = read_record(url)
        if record is None or record.job.split is None:
            raise UserError(f"{url} has no scores. Name the output of a job that has a split and has run.")
        # All are resampled alike, whatever their own seeds.
        seed = (jobs[0].record if jobs else record).job.split_seed
        heads = [_read_head(label, url, record.job, name, seed, allow_code) for name in record.job.finetune]
        if not any(heads):
            raise UserError(f"{url} has no head that is finished in every fold and seed. Run its job first.")
        splits = {fold: recorded_split(each) for (_, fold), each in _run_folders(url, record.job).items()}
        groups = {
            fold: frozenset(table.group[table.split == "test"])
            for fold, table in splits.items()
            if table is not None
        }
        jobs.append(FinishedJob(label, url, record, groups, [head for head in heads if head]))
        _check_same_split(jobs[0], jobs[-1])
    return jobs


def _check_same_split(first: FinishedJob, other: FinishedJob) -> None:
    columns = {canonical(job.record.job.split.group) for job in (first, other) if job.record.job.split}
    if len(columns) > 1 or first.test_groups != other.test_groups:
        raise UserError(
            f"{first.url} and {other.url} have different splits, so their scores cannot be paired. "
            "Give both the same data, the same first head and the same split, with split.seed set."
        )


def _check_same_labels(first: FinishedHead, other: FinishedHead) -> None:
    ours, theirs = first.truth().align(other.truth(), join="inner")
    if changed := int((ours != theirs).any(axis=1).sum()):
        raise UserError(
            f"{first.run}/{first.name} and {other.run}/{other.name} have different labels for {changed} test "
            "row(s), so their scores cannot be paired. Run both jobs again on the same labels."
        )


def pairs(jobs: Sequence[FinishedJob]) -> Iterator[Pair]:
    """Each head, against the earliest head of an earlier job that answers its question on the same groups.

    One of the same name comes first.
    """
    earlier: list[FinishedHead] = []
    for job in jobs:
        for head in job.heads:
            alike = [
                each
                for each in earlier
                if each.question == head.question and each.test_groups == head.test_groups
            ]
            if not alike:
                yield Pair(head, None, {})
                continue
            against = next((each for each in alike if each.name == head.name), alike[0])
            _check_same_labels(against, head)
            yield Pair(head, against, head.trials.minus(against.trials))
        earlier += job.heads

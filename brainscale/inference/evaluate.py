"""`evaluate`: a head's scores on a labelled cohort that it was not trained on."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from brainscale.config.job import Finetune
from brainscale.config.loading import validate
from brainscale.data.fingerprints import first_copies
from brainscale.data.store import Sample
from brainscale.errors import UserError
from brainscale.evaluation.baselines import SavedBaseline
from brainscale.evaluation.confounds import design_matrix, warn_of_unknown
from brainscale.evaluation.intervals import Scores, Trials, against, one_test
from brainscale.evaluation.scores import headline
from brainscale.evaluation.splits import complete_column, joined_by_copies
from brainscale.evaluation.targets import Target, label_column, merged_labels, selected
from brainscale.evaluation.tasks import Task
from brainscale.inference.data_source import DataSource
from brainscale.inference.model_config import read_baseline
from brainscale.inference.model_folder import Trained
from brainscale.inference.predict import Inference, named_rows
from brainscale.inference.provenance import groups_in, members_of, require_unseen
from brainscale.models.architecture import NETWORK
from brainscale.models.context import Neighbours
from brainscale.models.inputs import Batch, require_repetition_times
from brainscale.recordings.tables import canonical, find_column, label_key
from brainscale.runtime.seeds import derived_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """A head's scores on a cohort.

    Attributes
    ----------
    level : {"subject", "sample", "unit"}
        What was scored.
    n, groups : int
        How many were scored, and in how many groups.
    test : dict of float
        Each metric's value, or None where it is undefined.
    interval : dict of list
        Each metric's 95% interval, from resampling the groups.
    metric : str
        The main metric.
    members : dict
        Each member's `weight`, `test` and `interval`, and the paired interval of the head's `difference`.
    baseline : dict or None
        The same for the training run's baseline, with its `name`. None where the model's folder has none.
    predictions : DataFrame
        A row for each that was scored, with `target` and `prediction`.
    """

    level: str
    n: int
    groups: int
    test: dict[str, float | None]
    interval: dict[str, list[float] | None]
    metric: str
    members: Scores
    baseline: Scores | None
    predictions: pd.DataFrame

    def scores(self) -> dict[str, Any]:
        """As in a run's scores.json."""
        return {name: value for name, value in vars(self).items() if name != "predictions" and value}


def _head(
    model: Trained, samples: pd.DataFrame, target: str | None, where: Mapping, merge: Mapping
) -> Finetune:
    """The head's own settings, for this cohort's columns."""
    own = model.task().head
    conditions = {name: each for name, each in own.where.items() if find_column(samples, name)}
    if own.target and (target or merge):  # this cohort has its own words for the classes
        conditions = {
            name: each for name, each in conditions.items() if canonical(name) != canonical(own.target)
        }
    conditions |= where
    settled = {canonical(name) for name in [*conditions, own.target or ""]}
    for name in model.config["selected_by"]:
        if canonical(name) not in settled:
            log.warning(f"The head was trained on a selection by {name}. To select here too, use --where.")
    merged = {name: [*own.merge.get(name, [])] for name in own.merge}
    for name, labels in merge.items():
        merged.setdefault(name, []).extend([labels] if isinstance(labels, str) else labels)
    changes = {"target": target or own.target, "where": conditions, "merge": merged}
    return validate(Finetune, own.model_dump() | changes, "evaluate")


def _classes(trained: Target, head: Finetune, samples: pd.DataFrame, others_left_out: bool) -> np.ndarray:
    """Each sample's index among the model's classes, which this cohort need not have all of."""
    assert head.target and trained.classes
    cells = merged_labels(label_column(samples, head.target, "--target"), head.merge)
    cells = cells.where(selected("evaluate", head, samples))
    numbers = {label_key(name): number for number, name in enumerate(trained.classes)}
    codes = cells.map(lambda label: numbers.get(label_key(label)), na_action="ignore").astype(float)
    unknown = sorted(cells[codes.isna()].dropna().unique())
    if unknown and not (others_left_out and codes.nunique() == len(numbers)):
        raise UserError(
            f"{cells.name} has the label {unknown[0]}, and the model's classes are "
            f"{', '.join(trained.classes)}. Say which it is, as --merge CLASS={unknown[0]}, or leave it out, "
            f"as --where '{cells.name}=!={unknown[0]}'."
        )
    return codes.to_numpy()


def _task(model: Trained, source: DataSource, head: Finetune) -> Task:
    """The model's task, with this cohort's truth."""
    trained, samples = model.task(), source.samples
    if head.task == "classification":
        # A head that chose among its own cohort's labels passes over the others here too.
        chose = canonical(trained.head.target or "") in map(canonical, model.config["selected_by"])
        target = replace(trained.target, values=_classes(trained.target, head, samples, chose))
    else:
        if head.task == "regression":
            label_column(samples, str(head.target), "--target")
        target = trained.read_target("evaluate", head, samples, source.participant_columns)
    level = trained.target.level
    if level == "subject" and pd.Series(target.values).groupby(_people(source)).nunique().max() > 1:
        level = "sample"  # the label changes within a person
    task = type(trained)("evaluate", head, replace(target, level=level))
    task.adapt(model.architecture)
    return task


def _people(source: DataSource) -> np.ndarray:
    return source.samples.groupby(["subject", *source.namesakes]).ngroup().to_numpy()


def _of_same_people(source: DataSource, indices: np.ndarray) -> np.ndarray:
    """Every recording of a scored person counts, labelled or not."""
    people = _people(source)
    return np.isin(people, people[indices])


def _require_outside(
    model: Trained, source: DataSource, indices: np.ndarray, group: str, disjoint: bool, read: bool
) -> None:
    samples, seen = source.samples, model.seen
    tested = _of_same_people(source, indices)
    contents = source.fingerprints(samples.recording[tested].unique()) if read else None
    # A new person's run 1 has nothing to do with the runs 1 that were trained on.
    columns = {*seen.groups} - (seen.within_subject - {canonical(group)})
    for column in sorted(columns) or ["subject"]:
        members = members_of(source.people, samples.recording, groups_in(samples, column))[tested]
        require_unseen(model.url, seen, members, contents, disjoint, "pass --disjoint", column=column)


def _linked(source: DataSource, groups: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Groups that hold copies of one recording are one."""
    tested = _of_same_people(source, indices)
    recordings, numbers = pd.factorize(source.samples.recording[tested].to_numpy())
    contents = source.fingerprints(numbers)
    originals = first_copies([contents[number] for number in numbers])
    linked = groups.copy()
    linked[tested] = joined_by_copies(pd.Series(groups[tested]), pd.Series(recordings), originals)
    return linked


class _Tested(NamedTuple):
    """The results of a batch."""

    truth: list[np.ndarray]
    outputs: dict[str, np.ndarray]  # by method: `model`, each member, and `baseline`
    present: np.ndarray | None  # for a head that scores units
    fingerprints: dict[int, frozenset[str]]


def _members(model: Trained) -> dict[str, float]:
    """Gives the weights of those that are scored."""
    return {model.member: 1.0} if model.member else model.require_head().weights


class _Test:
    """The pass."""

    def __init__(self, head: Finetune, inference: Inference) -> None:
        self._model, self._source = inference.model, inference.source
        self._task = _task(self._model, self._source, head)
        self._neighbours = Neighbours.of(self._model.architecture, self._source.samples)
        self._confounds = design_matrix(self._model.architecture.confounds, self._source.samples)
        saved = read_baseline(self._model.url, self._model.config)
        self._baseline = saved and SavedBaseline(saved[1], self._model.unit_set)

    def _predictions(self, batch: Batch, confounds: np.ndarray) -> dict[str, np.ndarray]:
        head, sent = self._model.require_head(), batch.to(self._model.device)
        require_repetition_times(batch.repetition_time, head.spec.shape.repetition_time)
        outputs = {
            name: head.deconfounded(head.members[name](sent), confounds, name)
            for name in _members(self._model)
        }
        outputs["model"] = head.combine(outputs)
        found = {name: self._task.predictions(each.double()).cpu().numpy() for name, each in outputs.items()}
        return found | ({"baseline": self._baseline(batch, confounds)} if self._baseline else {})

    @torch.no_grad()
    def __call__(self, indices: np.ndarray) -> Iterator[_Tested]:
        task, truths = self._task, []

        def example(sample: Sample, index: int) -> Sample:
            given, truth = task.example(sample, index, derived_seed(0, sample.key))
            truths.append(truth)
            return given

        for chosen, batch in self._source.batches(indices, example, self._neighbours):
            present = batch.present.numpy() if task.target.level == "unit" else None
            outputs = self._predictions(batch, self._confounds[chosen])
            yield _Tested(truths.copy(), outputs, present, self._source.learnt(chosen))
            truths.clear()


def _scores(model: Trained, task: Task, trials: dict[str, Trials]) -> Scores:
    own, members = trials["model"], _members(model)
    scores = {"level": task.target.level, **own.sizes(), **own.scores(), "baseline": None}
    scores["metric"] = headline(scores, task.target.positive is not None)
    scores["members"] = {name: {"weight": members[name]} | against(own, trials[name]) for name in members}
    if saved := read_baseline(model.url, model.config):
        scores["baseline"] = {"name": saved[0]} | against(own, trials["baseline"])
        if len(members) > 1:
            scores["baseline"][NETWORK] = against(trials[NETWORK], trials["baseline"], NETWORK)
    return scores


def evaluate_model(
    inference: Inference,
    target: str | None = None,
    where: Mapping[str, Any] | None = None,
    merge: Mapping[str, Any] | None = None,
    group: str = "subject",
    disjoint: bool = False,
) -> Evaluation:
    model, source = inference.model, inference.source
    samples = source.samples
    task = _task(model, source, _head(model, samples, target, where or {}, merge or {}))
    # A user's task need not apply `where` itself.
    indices = task.target.labelled(np.flatnonzero(selected("evaluate", task.head, samples)))
    if not len(indices):
        raise UserError(f"No sample has a value of {task.head.target}. Check --target and --where.")
    if left_out := len(samples) - len(indices):
        log.info(f"evaluate leaves out {left_out} sample(s) that have no label or are not selected")
    groups = _people(source)
    if canonical(group) != "subject":
        groups = pd.factorize(complete_column(samples, group, "--group"))[0]
    _require_outside(model, source, indices, group, disjoint, read=source.is_store)
    warn_of_unknown(model.architecture.confounds, samples.iloc[indices])

    batches = list(inference.shown("evaluate", partial(_Test, task.head), indices))
    for batch in batches:
        source.learn(batch.fingerprints)
    if not source.is_store:  # raw recordings are known by content only now
        _require_outside(model, source, indices, group, disjoint, read=True)
    groups = _linked(source, groups, indices)

    truth = np.array([each for batch in batches for each in batch.truth], float)
    groups, level = groups[indices], task.target.level
    trials = {}
    for method in sorted(batches[0].outputs, key=lambda name: name == "model"):  # whose rows are kept
        outputs = np.concatenate([batch.outputs[method] for batch in batches])
        if level == "unit":
            mask = np.concatenate([batch.present for batch in batches if batch.present is not None])
            rows, true, outputs = task.rows(samples.iloc[indices], source.units.table, mask, truth, outputs)
            row_groups = groups.repeat(mask.sum(1))
        else:
            rows, outputs = named_rows(model, source, indices, level, outputs)
            means = named_rows(model, source, indices, level, np.c_[groups, truth])[1]
            row_groups, true = means[:, 0], means[:, 1:].reshape(-1, *truth.shape[1:])
        trials[method] = one_test(task, row_groups, true, outputs, seed=0)
    scores = _scores(model, task, trials)
    return Evaluation(**scores, predictions=task.table(rows, outputs, true))

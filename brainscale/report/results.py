"""Scoring each head's test predictions, beside its baselines."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from brainscale.config.job import Job
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.evaluation.baselines import Baseline, Baselines, covariate_model, read_covariates
from brainscale.evaluation.confounds import design_matrix, fit_confounds, read_confounds
from brainscale.evaluation.intervals import Scores, Tested, Trials, against, mean_of
from brainscale.evaluation.permutations import p_value
from brainscale.evaluation.scores import headline, number
from brainscale.evaluation.splits import head_parts, linked_groups, partition
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import Parts, Task, read_task
from brainscale.inference.card import write_card
from brainscale.inference.model_config import FORMAT_VERSION, read_config, record_scores
from brainscale.models.architecture import NETWORK, InputSpec
from brainscale.recordings.tables import from_tsv, label_key, to_tsv
from brainscale.report.text import LOWER_IS_BETTER
from brainscale.runtime import storage
from brainscale.runtime.seeds import derived_seed
from brainscale.training.record import read_staleness
from brainscale.training.run import Run
from brainscale.training.run_folder import control_stages, member_table, permutation_stage, read_permutations
from brainscale.training.stages import shape_of

# Reads a finished head's tables of test predictions back, with the group of each row.

# A row for each row of predictions.tsv: its `group`, and whether it is `scored`.
GROUPS = "groups.tsv"


@dataclass(frozen=True)
class HeadFolder:
    """One run's `finetune/NAME`."""

    url: str
    task: Task
    seed: int  # of the resamples

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return from_tsv(storage.read(storage.join(self.url, "predictions.tsv")))

    @cached_property
    def _groups(self) -> pd.DataFrame:
        return from_tsv(storage.read(storage.join(self.url, GROUPS)))

    @property
    def is_scored(self) -> np.ndarray:
        return (self._groups.scored == "1").to_numpy()

    def tested(self, fold: str, table: pd.DataFrame | str) -> Tested:
        """From a table with the rows of the predictions, or from its URL."""
        if isinstance(table, str):
            table = from_tsv(storage.read(table))
        truth, outputs = self.task.read_table(table[self.is_scored])
        groups = self._groups.group.to_numpy(str)[self.is_scored]
        return Tested(self.task, groups, truth, outputs, derived_seed(self.seed, label_key(fold)))


# What a head is scored against on one fold: the classical baselines, and its covariates alone.


@dataclass(frozen=True)
class Comparison:
    name: str
    table: pd.DataFrame  # with the rows and columns of the head's predictions.tsv
    choice: dict[str, float | None] = field(default_factory=dict)  # what the inner cross-validation found
    saved: Callable[[], bytes] | None = None  # gives the fitted method, for the model's folder


@dataclass(frozen=True)
class HeadComparisons:
    methods: dict[str, Comparison]  # `baseline`, and `covariates` if the head has any
    candidates: dict[str, Comparison]  # all that the baseline was chosen from, by their features


def _fitted(parts: Parts) -> np.ndarray:
    return np.concatenate([parts["train"], parts["validation"]])


def baselines_of(data: Cohorts, train: np.ndarray) -> Baselines:
    """Sets up the baselines for these training samples."""
    return Baselines(data, InputSpec(data.kind_of(train[0]).units, shape_of(data, train)), train)


class FoldComparisons:
    """They do not depend on the seed, and the heads share their features, so each is worked out once."""

    def __init__(self, job: Job, data: Cohorts, parts: Parts, groups: np.ndarray) -> None:
        self._job, self._data, self._parts, self._groups = job, data, parts, groups
        self._baselines = baselines_of(data, _fitted(parts))
        self._known: dict[str, HeadComparisons] = {}

    def of(self, task: Task, covariates: pd.DataFrame) -> HeadComparisons:
        if task.name not in self._known:
            parts = head_parts(self._job, task.name, task.target, self._parts, self._data.samples)
            own = task.baseline(self._job, self._data, parts)
            found = (
                HeadComparisons({"baseline": Comparison(*own)}, {}) if own else self._classical(task, parts)
            )
            if len(covariates.columns):
                found.methods["covariates"] = self._covariates(task, covariates, parts)
            self._known[task.name] = found
        return self._known[task.name]

    def _classical(self, task: Task, parts: Parts) -> HeadComparisons:
        fit, test = _fitted(parts), parts["test"]
        # With a share of the labels, the head sees nothing of the other groups, and nor may its baseline.
        baselines = self._baselines if task.head.labels == 1 else baselines_of(self._data, fit)
        by_column: dict[bytes, list[Baseline]] = {}
        samples, balance = self._data.samples, task.head.balance
        confounds = design_matrix(fit_confounds(read_confounds(task, samples), fit), samples)

        def comparison(features: str | None) -> Comparison:
            """Makes the baseline of these features, or else of the best for each of the target's columns."""
            used = []

            def method(target: Target) -> tuple[str, np.ndarray]:
                column = target.values.tobytes()
                if column not in by_column:
                    by_column[column] = baselines.predict(target, fit, test, self._groups, balance, confounds)
                used.append(next(each for each in by_column[column] if features in (None, each.features)))
                return used[-1].name, used[-1].outputs

            name, table = task.predicted_by(method, self._data, test)
            if len(used) > 1:
                return Comparison(name, table)
            choice = {"penalty": used[0].penalty, "inner_loss": number(used[0].loss)}
            # A task of the user's makes its own columns of a method's outputs.
            saved = None if task.target.names else partial(baselines.saved, used[0])
            return Comparison(name, table, choice, saved)

        best = comparison(None)
        # Whether trees are tried depends on a column's classes.
        tried = [[each.features for each in found] for found in by_column.values()]
        shared = [features for features in tried[0] if all(features in others for others in tried)]
        return HeadComparisons({"baseline": best}, {features: comparison(features) for features in shared})

    def _covariates(self, task: Task, covariates: pd.DataFrame, parts: Parts) -> Comparison:
        method, table = task.predicted_by(
            lambda target: covariate_model(covariates, target, _fitted(parts), parts["test"]),
            self._data,
            parts["test"],
        )
        return Comparison(f"{method} on {', '.join(covariates)}", table)


# Each head's scores.json: for each run, for each seed's folds, and for the whole job.

# Scores that an earlier version worked out in another way are worked out again.
_VERSION = 4
_SIMPLER = ("baseline", "covariates")


@dataclass
class _ScoredRun:
    """A head that is finished in one run."""

    run: Run
    folder: HeadFolder
    weights: str  # a digest of the head's
    controls: dict[str, str]  # the stages of those that are finished
    members: dict[str, float]  # those that have been tested, with their weights
    permuted: list[Scores]  # the scores of its permutations, once all are finished
    inputs: str  # a digest of all that decides the scores
    scores: Scores | None = None

    @property
    def fold(self) -> str:
        assert self.run.job.split is not None
        return self.run.job.split.test


def _recorded(url: str) -> Scores:
    return storage.read_json(url) if storage.exists(url) else {}


def _remove_attribution(head: str) -> None:
    for name in storage.names(head):
        if name.startswith(("attribution.", "attribution-")):
            storage.remove(storage.join(head, name))


def _named_by_fold(names: list[str]) -> str:
    counts = Counter(names)
    if len(counts) == 1:
        return names[0]
    return "; ".join(f"{name} in {count} of {len(names)} folds" for name, count in counts.most_common())


def _permutation_test(scores: Scores, runs: list[_ScoredRun]) -> Scores:
    """Sets the main score against each permutation's mean over the same folds and seeds."""
    metric, draws = scores["metric"], list(zip(*(each.permuted for each in runs), strict=True))

    def null(member: str | None) -> list[float | None]:
        return [
            mean_of([each["members"][member] if member else each["test"] for each in draw])[metric]
            for draw in draws
        ]

    def with_p_value(found: Scores, member: str | None) -> Scores:
        return found | {"p_value": p_value(found["test"][metric], null(member), metric in LOWER_IS_BETTER)}

    members = {name: with_p_value(each, name) for name, each in scores["members"].items()}
    return with_p_value(scores, None) | {"members": members, "permutations": null(None)}


class _HeadResults:
    def __init__(self, job: Job, name: str, data: Cohorts, groups: np.ndarray, stale: list[str]) -> None:
        self.stale = stale
        self.job, self.name, self.data, self.groups = job, name, data, groups
        self.task = read_task(name, job.head(name), data.samples, data.participant_columns)
        self.covariates = read_covariates(name, job.head(name), data.samples)
        self.confounds = read_confounds(self.task, data.samples)
        self.scored: list[_ScoredRun] = []
        self._tests: dict[tuple[str, str], Tested] = {}

    def _finished(self, run: Run) -> _ScoredRun | None:
        own = f"finetune/{self.name}"
        controls = control_stages(self.job, self.name)
        configs = {stage: read_config(run.url(stage, "model")) for stage in [own, *controls.values()]}
        weights = {stage: storage.digest(config["checksums"]) for stage, config in configs.items() if config}
        if own not in weights:
            return None
        controls = {control: stage for control, stage in controls.items() if stage in weights}
        labels = storage.checksum(self.task.target.truth.tobytes() + to_tsv(self.covariates))
        count = self.task.head.permutations
        permuted = read_permutations(run.url(permutation_stage(self.name)))[:count]
        permuted = permuted if len(permuted) == count else []
        inputs = storage.digest([_VERSION, weights, controls, labels, *permuted])
        folder = HeadFolder(run.url(own), self.task, self.job.split_seed)
        config = configs[own]
        assert config is not None
        members = config["architecture"]["members"]
        if len(members) > 1 and config["format_version"] < FORMAT_VERSION:  # which tested only the ensemble
            members = {}
        return _ScoredRun(run, folder, weights[own], controls, members, permuted, inputs)

    def score_run(self, run: Run, comparisons: FoldComparisons) -> None:
        each = self._finished(run)
        if each is None:
            return
        self.scored.append(each)
        url = storage.join(each.folder.url, "scores.json")
        before = _recorded(url)
        if before.get("scored") == each.inputs:
            each.scores = self._kept(url, before, run)
            return
        found = comparisons.of(self.task, self.covariates)
        run.lease.check()
        self._write_tables(each, found)
        if not before or before.get("weights", each.weights) != each.weights:
            _remove_attribution(each.folder.url)  # of an earlier model
        each.scores = self._summary([each], {method: [one.name] for method, one in found.methods.items()})
        each.scores["baselines"] = {
            features: {"name": one.name, "test": each.folder.tested(each.fold, one.table).score, **one.choice}
            for features, one in found.candidates.items()
        }
        each.scores |= {"weights": each.weights, "scored": each.inputs}
        record_scores(storage.join(each.folder.url, "model"), each.scores, found.methods["baseline"].saved)
        write_card(storage.join(each.folder.url, "model"))
        storage.write_json(url, each.scores)

    def _kept(self, url: str, before: Scores, run: Run) -> Scores:
        """Scores that need no new work. What has changed in their data since is noted anew."""
        scores = {key: value for key, value in before.items() if key != "stale"}
        if self.stale:
            scores["stale"] = self.stale
        if scores != before:
            run.lease.check()
            storage.write_json(url, scores)
        return scores

    def _first_samples(self, each: _ScoredRun) -> np.ndarray:
        """For each row of the predictions, the index of its first sample."""
        test = partition(each.run.job.split, each.run.split, self.data.samples)["test"]
        # Two cohorts can have files of one name, and so samples of one key.
        columns = ["subject"] if self.task.target.level == "subject" else ["subject", "key"]
        first = self.data.samples.iloc[test][columns].assign(sample=test).drop_duplicates(columns)
        samples = each.folder.predictions[columns].merge(first, "left")["sample"]
        if samples.isna().any():
            raise UserError(
                f"{each.folder.url} holds predictions for samples that are not in the test split. "
                "Delete that folder to train the head again."
            )
        return samples.to_numpy()

    def _write_tables(self, each: _ScoredRun, found: HeadComparisons) -> None:
        for method, comparison in found.methods.items():
            storage.write(storage.join(each.folder.url, f"{method}.tsv"), to_tsv(comparison.table))
        parts = partition(each.run.job.split, each.run.split, self.data.samples)
        groups = pd.Series(self.groups[self._first_samples(each)])
        # Only a split that version 0.1 drew can have a copy of a test recording among those it trains on.
        seen = groups.isin(self.groups[np.concatenate([parts["train"], parts["validation"]])])
        if seen.all():
            raise UserError(
                f"output: every test group of {each.run.job.output} shares a recording with one that was "
                "trained on. Use a new output."
            )
        table = pd.DataFrame({"group": groups, "scored": (~seen).astype(int)})
        storage.write(storage.join(each.folder.url, GROUPS), to_tsv(table))

    def _test(self, each: _ScoredRun, method: str, member: str | None) -> Tested:
        """Kept, so that its resamples are scored once for the fold, the seed and the job."""
        if method in _SIMPLER:
            key, url = (each.fold, method), storage.join(each.folder.url, f"{method}.tsv")
        else:
            table = member_table(member) if member and len(each.members) > 1 else "predictions.tsv"
            url = each.run.url(each.controls.get(method, f"finetune/{self.name}"), table)
            key = (each.fold, url)
        if key not in self._tests:
            self._tests[key] = each.folder.tested(each.fold, url)
        return self._tests[key]

    def _trials(self, runs: list[_ScoredRun], method: str, member: str | None = None) -> Trials:
        """Gathers the tests of `model`, a control or a simpler method, or of one member of the first two."""
        trials = Trials()
        for each in runs:
            seed = (runs[0] if method in _SIMPLER else each).run.job.training_seed
            trials.add(seed, each.fold, self._test(each, method, member))
        return trials

    def _summary(self, runs: list[_ScoredRun], names: dict[str, list[str]]) -> Scores:
        """`names` says what each simpler method is in each fold."""
        own = self._trials(runs, "model")
        scores = {"level": self.task.target.level, **own.sizes(), **own.scores()}
        scores["metric"] = headline(scores, self.task.target.positive is not None)
        members = [name for name in runs[0].members if all(name in each.members for each in runs)]
        scores["members"] = {
            name: {"weight": float(np.mean([each.members[name] for each in runs]))}
            | against(own, self._trials(runs, "model", name))
            for name in members
        }
        network = self._trials(runs, "model", NETWORK) if len(members) > 1 else None

        def compared(method: str) -> Scores:
            """The network of an ensemble is also set against the method, or against a control's network."""
            found = against(own, self._trials(runs, method))
            if network:
                found[NETWORK] = against(network, self._trials(runs, method, NETWORK), "network")
            return found

        for method in names:
            scores[method] = {"name": _named_by_fold(names[method]), **compared(method)}
        finished = [name for name in runs[0].controls if all(name in each.controls for each in runs)]
        controls = {}
        if "random_encoder" in finished:
            is_head = runs[0].controls["random_encoder"] == f"finetune/{self.name}"
            controls["random_encoder"] = compared("random_encoder") | {"is_head": is_head}
            if "no_scans" in finished and members:
                # It has no pretraining, so it differs in the scans alone from the network that has none.
                random = self._trials(runs, "random_encoder", NETWORK)
                title = "network" if is_head else "network from random weights"
                controls["no_scans"] = against(random, self._trials(runs, "no_scans"), title) | {
                    "is_head": False
                }
        folds = list({each.fold: each for each in runs}.values())
        optional = {
            "stale": self.stale,
            "controls": controls,
            "left_out": sum(int((~each.folder.is_scored).sum()) for each in folds),
            "confounds": list(self.confounds),
            "by": {
                name: self._by(cells, runs)
                for table in (self.covariates, self.confounds)
                for name, cells in table.select_dtypes(exclude="number").items()
            },
        }
        if all(each.permuted for each in runs) and scores["test"][scores["metric"]] is not None:
            scores |= _permutation_test(scores, runs)
        return scores | {key: value for key, value in optional.items() if value}

    def _by(self, cells: pd.Series, runs: list[_ScoredRun]) -> Scores:
        """Within each category, on the rows of all folds together, as the mean over the seeds."""
        folds = {each.fold: each for each in runs}.values()
        samples = np.concatenate([self._first_samples(each)[each.folder.is_scored] for each in folds])
        category = cells.to_numpy()[samples]
        members = pd.Series(category).groupby(category).indices
        found: Scores = {value: {"n": len(rows)} for value, rows in members.items()}
        for key, method in (("test", "model"), ("baseline", "baseline")):
            trials = self._trials(runs, method)
            truth = np.concatenate([each.truth for each in trials.folds.values()])
            by_seed = [
                np.concatenate([each.outputs for each in one.values()]) for one in trials.tests.values()
            ]
            for value, rows in members.items():
                found[value][key] = mean_of([self.task.score(truth[rows], each[rows]) for each in by_seed])
        return found

    def score_together(self, output: str, runs: list[Run]) -> Scores | None:
        """Writes the means over these runs, once the head is finished in all of them."""
        url = storage.join(output, "finetune", self.name, "scores.json")
        by_output = {each.run.job.output: each for each in self.scored}
        if output in by_output:
            return by_output[output].scores
        runs[0].lease.check()
        if any(run.job.output not in by_output for run in runs):
            storage.remove(url)  # the means of other seeds, or of an earlier model
            return None
        scored = [by_output[run.job.output] for run in runs]
        inputs = storage.digest([[each.run.job.training_seed, each.fold, each.inputs] for each in scored])
        before = _recorded(url)
        if before.get("scored") == inputs:
            return self._kept(url, before, runs[0])
        folds = {each.fold: each.scores or {} for each in scored}
        first = next(iter(folds.values()))
        names = {key: [fold[key]["name"] for fold in folds.values()] for key in _SIMPLER if key in first}
        scores = self._summary(scored, names) | {"baselines": _candidates(folds), "scored": inputs}
        storage.write_json(url, scores)
        return scores


def _candidates(folds: dict[str, Scores]) -> Scores:
    """The mean score of every baseline that was tried, from each fold's scores."""
    by_features: dict[str, dict[str, Scores]] = defaultdict(dict)
    for fold, scores in folds.items():
        for features, candidate in scores["baselines"].items():
            by_features[features][fold] = candidate
    return {
        features: {
            "name": _named_by_fold([each["name"] for each in found.values()]),
            "test": mean_of([each["test"] for each in found.values()]),
            "folds": {fold: each["test"] for fold, each in found.items()},
        }
        for features, found in by_features.items()
    }


def job_scores(job: Job, runs: list[Run], data: Cohorts) -> dict[str, Scores]:
    """Scores the heads that are finished in every fold and seed."""
    if job.split is None or not job.finetune:
        return {}
    groups = linked_groups(job.split, data).to_numpy()
    stale = read_staleness(job.output)
    heads = [_HeadResults(job, name, data, groups, stale) for name in job.finetune]
    by_fold, by_seed = defaultdict(list), defaultdict(list)
    for run in runs:
        by_fold[run.job.split and run.job.split.test].append(run)
        by_seed[run.job.training_seed].append(run)
    # Fold by fold, so that one fold's features are held at a time.
    for same_fold in by_fold.values():
        first = same_fold[0]
        parts = partition(first.job.split, first.split, data.samples)
        comparisons = FoldComparisons(first.job, data, parts, groups)
        for head in heads:
            for run in same_fold:
                head.score_run(run, comparisons)
    scores = {}
    for head in heads:
        if isinstance(job.seed, list):
            for seed, same_seed in by_seed.items():
                head.score_together(storage.join(job.output, f"seed-{seed}"), same_seed)
        if found := head.score_together(job.output, runs):
            scores[head.name] = found
    return scores

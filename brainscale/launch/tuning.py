"""`brainscale tune`: the trials of a job's space, and the choice among them.

A trial trains one stage of one fold, and is scored on that fold's validation groups. Its folder is named by a
digest of all that decides its result, so a second command finds it again, whatever else has changed.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
import yaml
from sklearn.model_selection import ParameterGrid, ParameterSampler

from brainscale.config.job import Job, overridden
from brainscale.config.loading import escaped, redacted
from brainscale.config.tune import Range, Tune
from brainscale.data.cohorts import Cohorts
from brainscale.errors import BrainscaleError, UserError, errors_in
from brainscale.evaluation.scores import headline
from brainscale.evaluation.splits import partition
from brainscale.evaluation.tasks import TASKS, read_task
from brainscale.launch import pipeline
from brainscale.recordings.tables import to_tsv
from brainscale.report.text import LOWER_IS_BETTER
from brainscale.runtime import storage
from brainscale.runtime.progress import ProgressBar
from brainscale.runtime.ray_runtime import RayRuntime
from brainscale.runtime.storage import lease
from brainscale.training.plan import JobPlan
from brainscale.training.run import PinnedSource, Run, open_sources
from brainscale.training.run_folder import PRETRAIN
from brainscale.training.trials import Goal, Trial

log = logging.getLogger(__name__)

Settings = dict[str, Any]
_DRAWS_FROM_RANGES = 16


def _distribution(values: Range | list[Any]) -> Any:
    if isinstance(values, list):
        return values
    low, high = values.low, values.high + values.integer  # whole numbers are rounded down
    return scipy.stats.loguniform(low, high) if values.log else scipy.stats.uniform(low, high - low)


def _written(values: Range | list[Any], drawn: Any) -> Any:
    if isinstance(values, list):
        return drawn
    return min(int(drawn), int(values.high)) if values.integer else float(f"{drawn:.3g}")


def candidates(tune: Tune, seed: int) -> list[Settings]:
    """Gives each trial's values of the keys in the space."""
    space = {key: _distribution(values) for key, values in tune.space.items()}
    grid = list(ParameterGrid(space)) if all(isinstance(each, list) for each in space.values()) else None
    if grid is None or len(grid) > (tune.trials or len(grid)):
        grid = ParameterSampler(space, tune.trials or _DRAWS_FROM_RANGES, random_state=seed % 2**32)
    return [{key: _written(values, each[key]) for key, values in tune.space.items()} for each in grid]


def _stage(job: Job, tune: Tune) -> str:
    """Finds the stage whose score decides."""
    named = {key.split(".")[1] for key in tune.space if key.startswith("finetune.")}
    named |= {tune.head} if tune.head else set()
    if unknown := named - job.finetune.keys():
        raise UserError(f"tune: there is no head {min(unknown)}. The heads are {', '.join(job.finetune)}.")
    if len(named) > 1:
        raise UserError(f"tune names the heads {' and '.join(sorted(named))}. Tune one at a time.")
    return next((f"finetune/{name}" for name in [*named, *job.finetune]), PRETRAIN)


def _goal(tune: Tune, stage: str, plan: JobPlan, data: Cohorts) -> Goal:
    if stage == PRETRAIN:
        if tune.metric not in (None, "loss"):
            raise UserError("tune.metric: a job without heads is tuned by its validation loss. Remove it.")
        return Goal(stage, "loss", -1)
    name = stage.removeprefix("finetune/")
    task = read_task(name, plan.job.head(name), data.samples, data.participant_columns)
    target, scores = task.target, []
    for run in plan.runs:  # any outputs show which metrics its validation groups allow
        rows = target.labelled(partition(run.job.split, run.split, data.samples)["validation"])
        outputs = np.random.default_rng(0).random((len(rows), len(target.classes or target.names or [0])))
        scores.append(task.score(target.truth[rows], outputs))
    usable = [
        key for key in scores[0] if target.level == "unit" or None not in (each[key] for each in scores)
    ]
    if not usable or tune.metric not in (None, *usable):
        raise UserError(
            f"tune.metric: the validation groups allow {', '.join(usable) or 'no metric'}. Name one of "
            "those, or change split.validation."
        )
    if task.head.task not in TASKS and tune.mode is None:
        raise UserError("tune.mode: say whether the metric of your own task is best at its max or its min.")
    test = dict.fromkeys(usable, 0.0)
    metric = tune.metric or headline({"level": target.level, "test": test}, target.positive is not None)
    mode = tune.mode or ("min" if metric in LOWER_IS_BETTER else "max")
    return Goal(stage, metric, 1 if mode == "max" else -1)


@dataclass(frozen=True)
class _Candidate:
    settings: Settings
    sources: list[PinnedSource]
    plan: JobPlan


def _splits(plan: JobPlan) -> list[bytes]:
    return [to_tsv(run.split) for run in plan.runs]


def _planned(job: Job, runtime: RayRuntime | None = None) -> tuple[list[_Candidate], Goal]:
    """Makes every check for every candidate. With a `runtime`, it first writes their stores."""
    if job.tune is None:
        raise UserError("The job has no tune section. Add one, with the keys to vary in its space.")
    stage, folder = _stage(job, job.tune), storage.join(job.output, "tune")
    base = overridden(_untuned(job), {"output": storage.join(folder, "trials"), "seed": job.training_seed})
    found: list[_Candidate] = []
    opened: dict[str, list[PinnedSource]] = {}
    for settings in candidates(job.tune, job.split_seed):
        with errors_in(f"tune.space, with {describe(settings)}"):
            own = overridden(base, settings).with_absolute_locations()
            if (key := repr([own.sources, own.extra_sources, own.model.reads_graphs])) not in opened:
                sources = open_sources(own, None)
                opened[key] = [each.written(runtime, folder) for each in sources] if runtime else sources
            plan, data = pipeline.plan_sources(own, opened[key], None)
            if found and _splits(plan) != _splits(found[0].plan):
                raise UserError("these settings change who is in which fold. Give split.folds a column.")
        found.append(_Candidate(settings, opened[key], plan))
    return found, _goal(job.tune, stage, plan, data)


def check_tuning(job: Job) -> None:
    """Makes the checks of `tune_job`, and does none of its work."""
    _planned(job.with_absolute_locations())


def describe(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _untuned(job: Job) -> Job:
    """The split's seed is written out, so that no other seed can move the folds under the choice."""
    return overridden(job, {"tune": None, "fold_settings": {}, "split.seed": job.split_seed})


def _in_own_folder(run: Run, stage: str, *others: Any) -> Run:
    deciding = [run.settings(stage), run.start_url(stage), run.job.compute.precision, *others]
    folder = run.job.output.rpartition("/trials")[0]
    output = storage.join(folder, "trials", storage.digest(deciding)[:12])
    return replace(run, job=run.job.model_copy(update={"output": output}))


def _pretraining(run: Run) -> Run:
    """Gives the run that pretrains for all trials which differ only in their heads."""
    model = run.job.model
    defaults = {key: type(model).model_fields[key].default for key in model.head_keys}
    job = run.job.model_copy(update={"model": model.model_copy(update=defaults), "finetune": {}})
    return _in_own_folder(replace(run, job=job), PRETRAIN)


def _trials(found: list[_Candidate], goal: Goal, held: lease.Lease) -> dict[str, list[Trial]]:
    """Gives each fold's, in the order of the candidates."""
    trials: dict[str, list[Trial]] = {}
    for each in found:
        for run in pipeline.runs_of(each.plan, each.sources, held):
            if goal.stage != PRETRAIN and run.start_url(goal.stage) == run.url(PRETRAIN, "model"):
                run = replace(run, pretrained_in=_pretraining(run).job.output)
            assert run.job.split is not None
            trial = Trial(_in_own_folder(run, goal.stage, run.labels, goal.metric), goal)
            trials.setdefault(run.job.split.test, []).append(trial)
    return trials


def _table(found: list[_Candidate], trials: dict[str, list[Trial]], goal: Goal) -> pd.DataFrame:
    def rows() -> Iterator[Settings]:
        for fold, own in trials.items():
            for number, (each, trial) in enumerate(zip(found, own, strict=True), 1):
                outcome = trial.read()
                values = {key: str(value) for key, value in each.settings.items()}
                yield {"fold": fold, "trial": number, **values, "state": outcome.state or "waiting"} | {
                    f"validation_{goal.metric}": outcome.score,
                    f"network_{goal.metric}": outcome.network,
                    "folder": trial.run.job.output.rpartition("/tune/")[2],
                    "error": outcome.error,
                }

    table = pd.DataFrame(rows())
    # Where the network has no weight, its settings do not show in the head's score, and its own decides.
    scores = [f"{whose}_{goal.metric}" for whose in ("validation", "network")]
    ranked = table.dropna(subset=scores[:1]).sort_values(scores, ascending=goal.sign < 0, kind="stable")
    table.insert(2, "best", table.index.isin(ranked.drop_duplicates("fold").index).astype(int))
    return table


def _best_job(job: Job, chosen: dict[str, Settings]) -> bytes:
    assert job.split is not None
    settings = {"fold_settings": chosen} if job.split.test == "all" else next(iter(chosen.values()))
    best = overridden(_untuned(job), settings | {"output": storage.join(job.output, "tune", "best")})
    text = yaml.safe_dump(escaped(redacted(best.as_written())), sort_keys=False, allow_unicode=True)
    return f"# Chosen by `brainscale tune`. Other folds or heads would make its test unfair.\n{text}".encode()


def tune_job(job: Job) -> pd.DataFrame:
    """Runs the trials that are missing, and writes trials.tsv and best.yaml. Returns the table of trials."""
    job = job.with_absolute_locations()
    _planned(job)
    assert job.tune is not None
    folder = storage.join(job.output, "tune")
    with RayRuntime() as runtime, lease.hold(job.output, job.compute.lease_seconds) as held:
        found, goal = _planned(job, runtime)
        trials = _trials(found, goal, held)
        waiting = {
            each.run.job.output: each for own in trials.values() for each in own if not each.read().state
        }
        shared = {each.run.pretrained_in: each.run for each in waiting.values() if each.run.pretrained_in}
        log.info(
            f"{len(found)} trial(s) in each of {len(trials)} fold(s), by the validation {goal.metric} of "
            f"{goal.stage}. {len(waiting)} are left, on {len(shared)} pretraining(s)."
        )
        storage.remove(storage.join(folder, "best.yaml"))  # which may be that of another space
        pretrainings = [_pretraining(replace(run, pretrained_in=None)) for run in shared.values()]
        pipeline.train(
            job, runtime, [(run, [PRETRAIN]) for run in pretrainings if not run.has_finished(PRETRAIN)]
        )
        with ProgressBar("tune", count := len(waiting)) as bar:
            # Each fold has a search of its own, or one fold's test groups would stop another's trials.
            for fold, own in trials.items():

                def ended(trial: Trial, fold: str = fold, own: list[Trial] = own) -> None:
                    if waiting.pop(trial.run.job.output, None):
                        number = [each.run.job.output for each in own].index(trial.run.job.output)
                        settings = describe(found[number].settings)
                        log.info(f"Fold {fold}, trial {number + 1} ({settings}): {trial.read().summary}")
                        bar.show(count - len(waiting))

                if any(each.run.job.output in waiting for each in own):
                    scratch = runtime.start()
                    from brainscale.launch.ray_tune import search  # Ray reads its settings when imported

                    search(own, job.compute, job.tune.stop_early, scratch, ended)
                table = _table(found, trials, goal)
                held.check()
                storage.write(storage.join(folder, "trials.tsv"), to_tsv(table))
        best = table[table.best == 1]
        if len(best) < len(trials):
            raise BrainscaleError(f"In a fold, no trial has a score. See why in {folder}/trials.tsv.")
        chosen = {row.fold: found[row.trial - 1].settings for row in best.itertuples()}
        storage.write(storage.join(folder, "best.yaml"), _best_job(job, chosen))
        return table

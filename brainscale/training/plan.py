"""Checking a job, and resolving it into runs."""

import re
from dataclasses import dataclass, replace

import pandas as pd

from brainscale.config.job import Job, overridden
from brainscale.config.loading import differences
from brainscale.config.model import read_model
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError, errors_in
from brainscale.evaluation import splits
from brainscale.evaluation.baselines import read_covariates
from brainscale.evaluation.confounds import read_confounds
from brainscale.evaluation.permutations import shuffle_of
from brainscale.evaluation.tasks import Parts, Task, read_task
from brainscale.inference.model_config import (
    Config,
    check_modality,
    check_rates,
    check_units_match,
    read_units,
    require_config,
)
from brainscale.inference.provenance import require_fair_test
from brainscale.models.architecture import NETWORK
from brainscale.models.building import build_model
from brainscale.models.encoder import encoder_class
from brainscale.recordings.tables import label_key
from brainscale.runtime import storage
from brainscale.training import defaults
from brainscale.training.defaults import require_trusted
from brainscale.training.lengthening import lengthened
from brainscale.training.record import (
    Record,
    Settings,
    begun_stages,
    read_record,
    recorded_split,
    refuse_changes,
)
from brainscale.training.run import stage_names, stage_settings
from brainscale.training.run_folder import PRETRAIN, control_stages, fold_folders, is_finished
from brainscale.training.stages import plan_head

# Whether a stage can start from another run's model, and still be tested fairly.


def check_starts(job: Job, data: Cohorts, pretraining: Cohorts, parts: Parts) -> None:
    """A finished stage no longer needs the model that it started from."""
    if job.pretrain and job.pretrain.init and not is_finished(storage.join(job.output, PRETRAIN)):
        with errors_in("pretrain.init"):
            config = _usable(job.pretrain.init, job, pretraining, PRETRAIN)
            _require_same_encoder(config, job.model.model_dump(mode="json", exclude=job.model.stage_keys))
            if job.split:
                require_fair_test(job.pretrain.init, config, data, job.split, parts, job.pretrain.disjoint)
    for name in job.finetune:
        url = job.head(name).init_url
        stages = [f"finetune/{name}", *control_stages(job, name).values()]
        if url and not all(is_finished(storage.join(job.output, stage)) for stage in stages):
            with errors_in(f"finetune.{name}.init"):
                config = _usable(url, job, data, stages[0])
                # A setting that no stage would follow is refused, or an ablation would score the whole model.
                if job.pretrain is None and all(job.head(each).init_url for each in job.finetune):
                    changed = job.model.model_dump(
                        mode="json", exclude=job.model.head_keys, exclude_defaults=True
                    )
                    written = {key: changed[key] for key in changed if key in job.model.model_fields_set}
                    _require_same_encoder(config, written)
                if job.split:
                    require_fair_test(url, config, data, job.split, parts, job.head(name).disjoint)


def _usable(url: str, job: Job, data: Cohorts, stage: str) -> Config:
    config = require_config(url)
    if not config["architecture"]["has_encoder"]:
        raise UserError(f"{url} has no encoder. Name a pretrained model, or a head that has one.")
    model = read_model(config["architecture"]["config"])
    require_trusted(job, url, model)
    if "fmri" in (data.modality, config["spec"]["modality"]):  # EEG and MEG may serve each other
        check_modality(config, url, data.modality)
    takes_any_units = encoder_class(model).takes_any_units
    # A stage that began before unknown rates were refused must still resume.
    if not (takes_any_units and stage in begun_stages(job.output)):
        paths, seconds = data.recordings.path.tolist(), data.recordings.repetition_time.to_numpy(float)
        check_rates(config, url, paths, seconds, any_rate=takes_any_units)
    check_units_match(url, read_units(url, config), data.units, takes_any_units)
    return config


def _require_same_encoder(config: Config, own: dict) -> None:
    theirs = read_model(config["architecture"]["config"]).model_dump(mode="json")
    own = {key: value for key, value in own.items() if value is not None}  # None is left to the data
    if changes := differences({key: theirs.get(key) for key in own}, own, "model"):
        raise UserError(f"that model's encoder cannot change: {'; '.join(changes)}. Remove these settings.")


# A job, resolved once against its data and its run folder. Every check is made here, before any work.


@dataclass(frozen=True)
class RunPlan:
    """One seed and one test fold. Its job has that seed, that fold and its own output."""

    job: Job
    split: pd.DataFrame | None


@dataclass(frozen=True)
class JobPlan:
    job: Job  # with every default filled in
    runs: list[RunPlan]

    @property
    def is_one_run(self) -> bool:
        """Whether the job trains in its output itself, and not in `seed-N/` or `fold-K/`."""
        return self.runs[0].job.output == self.job.output


def _completed(
    job: Job, data: Cohorts, pretraining: Cohorts, record: Record | None
) -> tuple[Job, list[Task]]:
    """Fills in the defaults, and makes the checks that need no split."""
    if record and record.job.pretrain and record.job.pretrain.init:
        job = defaults.with_recorded_values(job, record)  # the model that it continued may be gone
    elif job.pretrain and job.pretrain.init:
        job = defaults.with_values_of_start(job)
    else:
        job = defaults.with_recorded_values(job, record)
    _check_data(job, data, pretraining)
    job = defaults.with_defaults(job, data, pretraining)
    tasks = [read_task(name, job.head(name), data.samples, data.participant_columns) for name in job.finetune]
    for task in tasks:
        task.check(data, defaults.model_of(job, task.name))
        _check_context(task, data)
        read_covariates(task.name, task.head, data.samples)
        read_confounds(task, data.samples)
    return job, tasks


def _with_fold_settings(run: RunPlan, written: Job, data: Cohorts, pretraining: Cohorts) -> RunPlan:
    split = run.job.split
    by_fold = {label_key(fold): settings for fold, settings in written.fold_settings.items()}
    if not (split and (settings := by_fold.get(label_key(split.test)))):
        return run
    with errors_in(f"fold_settings.{split.test}"):
        place = {"output": run.job.output, "seed": run.job.seed, "split": split}
        job = overridden(written, settings).with_absolute_locations().model_copy(update=place)
        return RunPlan(_completed(job, data, pretraining, read_record(job.output))[0], run.split)


def plan_job(
    written: Job, data: Cohorts, pretraining: Cohorts | None = None, record: Record | None = None
) -> JobPlan:
    """`pretraining` is `data` and then `pretrain.extra_data`. `record` is that of the job's output."""
    pretraining = pretraining or data
    if record:
        refuse_changes(written.output, _changed_split(record.job, written))
    job, tasks = _completed(written, data, pretraining, record)
    runs = [_with_fold_settings(run, written, data, pretraining) for run in _runs(job, data, tasks)]
    for task in (each for each in tasks if each.head.permutations):
        shuffle_of(job, runs[0].split, task, data)
    for run in runs:
        parts = splits.partition(run.job.split, run.split, data.samples)
        for task in tasks:
            splits.head_parts(run.job, task.name, task.target, parts, data.samples)
        _check_settings(run.job)
        check_starts(run.job, data, pretraining, parts)
        _check_external_models(run.job, data, parts)
    return JobPlan(job, runs)


def _changed_split(before: Job, now: Job) -> list[str]:
    """More seeds may be added to a list, since each has its own folder."""
    changes = []
    if not (isinstance(before.seed, list) and isinstance(now.seed, list)):
        changes = differences(before.seed, now.seed, "seed")
    old, new = (
        job.split and job.split.model_dump(mode="json") | {"seed": job.split_seed} for job in (before, now)
    )
    return changes or differences(old, new, "split")


def _check_data(job: Job, data: Cohorts, pretraining: Cohorts) -> None:
    if job.finetune:
        data.require_alike("data")
    if not encoder_class(job.model).takes_any_units:
        data.require_alike("data")
        pretraining.require_alike("pretrain.extra_data")
    if len({kind.units.modality == "fmri" for kind in pretraining.kinds}) > 1:
        raise UserError("data: fMRI cannot share a model with EEG or MEG. Pretrain a model for each.")
    standardised = {(kind.units, bool(kind.spec["clean"]["standardize"])) for kind in pretraining.kinds}
    if len(standardised) > len({units for units, _ in standardised}):
        raise UserError(
            "data: of two stores with the same units, only one has clean.standardize. Set it for both."
        )
    data.require_names()
    pretraining.require_one_rate_each()
    if not begun_stages(job.output):
        pretraining.require_all_rates_or_none()
        if job.model.needs_repetition_time and pretraining.recordings.repetition_time.isna().any():
            raise UserError(
                "data: the recordings have no repetition time, and the model resamples them. "
                "Set source.repetition_time."
            )


def _check_context(task: Task, data: Cohorts) -> None:
    key = f"finetune.{task.name}.context"
    if task.head.context == 1:
        return
    if task.changes_samples:
        raise UserError(
            f"{key}: this task changes its samples, which their context would give away. Remove it."
        )
    if data.samples.recording.is_unique:
        raise UserError(f"{key}: each recording is one sample. Cut it into several with windows.length.")
    if any(kind.spec["windows"]["max_per_recording"] for kind in data.kinds):
        raise UserError(f"{key}: the samples must be consecutive. Remove windows.max_per_recording.")


def _check_external_models(job: Job, data: Cohorts, parts: Parts) -> None:
    """Only building one shows whether it takes its options and these samples."""
    for name, head in job.finetune.items():
        if head.is_external:
            with errors_in(f"finetune.{name}.model"):
                plan = plan_head(job, f"finetune/{name}", data, parts, None)
                build_model(replace(plan.architecture, members={NETWORK: 1.0}), plan.unit_sets)


def _seed_job(job: Job, seed: int) -> Job:
    split = job.split and job.split.model_copy(update={"seed": job.split_seed})
    return job.model_copy(
        update={"output": storage.join(job.output, f"seed-{seed}"), "seed": seed, "split": split}
    )


def _fold_job(job: Job, fold: str) -> Job:
    assert job.split is not None
    if not re.fullmatch(r"[\w .-]+", fold):
        raise UserError(f"split.folds: the fold {fold!r} cannot name a folder. Use letters and digits.")
    split = job.split.model_copy(update={"test": fold})
    return job.model_copy(update={"output": storage.join(job.output, f"fold-{fold}"), "split": split})


def _runs(job: Job, data: Cohorts, tasks: list[Task]) -> list[RunPlan]:
    jobs = [_seed_job(job, seed) for seed in job.seed] if isinstance(job.seed, list) else [job]
    if job.split is None:
        return [RunPlan(each, None) for each in jobs]
    # Folds follow the heads' labels, so a new head or a corrected label must not move a begun split.
    recorded = {}
    for folder in fold_folders(job.output) or [job.output]:
        if (table := recorded_split(folder)) is not None:
            recorded[folder.rpartition("/")[2] if job.split.test == "all" else ""] = table
    kept = next(iter(recorded.values()), None)
    folds = splits.group_folds(job.split, data, [task.target for task in tasks], job.split_seed, kept)
    if job.split.test != "all":
        table = splits.assign(job.split, folds) if kept is None else kept
        return [RunPlan(each, table) for each in jobs]
    tables = {}
    for fold in folds.names:
        tables[fold] = recorded.get(f"fold-{fold}")
        if tables[fold] is None:
            tables[fold] = splits.assign(job.split.model_copy(update={"test": fold}), folds)
    return [RunPlan(_fold_job(each, fold), tables[fold]) for each in jobs for fold in folds.names]


def _check_settings(job: Job) -> None:
    """What is known before the stores are written. `Run.check_unchanged` compares the rest."""
    for stage, recorded in begun_stages(job.output).items():
        if stage in stage_names(job):
            trained: Settings = {
                key: recorded[key] for key in ("seed", "model", "pretrain", "finetune") if key in recorded
            }
            refuse_changes(job.output, differences(lengthened(trained, job), stage_settings(job, stage)))


def require_pretraining(job: Job, stages: list[str]) -> None:
    needed = any(job.head(name).init == "pretrained" for name in job.finetune)
    if PRETRAIN not in stages and needed and not is_finished(storage.join(job.output, PRETRAIN)):
        raise UserError(
            f"{job.output} has no pretrained model yet. Use `brainscale pretrain` or `brainscale run`."
        )

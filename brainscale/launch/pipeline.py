"""The stages in order. Each does only what is missing, and all checks come before Ray or any write."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from brainscale.config.compute import Compute
from brainscale.config.job import Job
from brainscale.data.cohorts import Cohorts
from brainscale.data.planning import Plan
from brainscale.data.sharding import task_of
from brainscale.data.store import Store
from brainscale.data.writer import finished
from brainscale.errors import BrainscaleError, UserError
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.report import results, tracking
from brainscale.runtime import storage
from brainscale.runtime.ray_runtime import RayRuntime
from brainscale.runtime.storage import lease
from brainscale.training import logs, run_folder
from brainscale.training.lengthening import rewind
from brainscale.training.plan import JobPlan, plan_job, require_pretraining
from brainscale.training.ranks import uses_gpus
from brainscale.training.record import (
    Provenance,
    Record,
    labelled_data,
    read_record,
    read_staleness,
    refuse_changes,
    set_aside_outdated,
    write_record,
)
from brainscale.training.run import PinnedSource, Run, Version, Work, open_sources, stage_names, stores_of
from brainscale.training.run_folder import PRETRAIN, permutation_stage

log = logging.getLogger(__name__)


def run_job(job: Job, only: str | None = None, max_steps: int | None = None) -> dict[str, results.Scores]:
    """Runs both stages, or `only` pretrain or finetune. Returns the scores of the finished heads.

    With `max_steps`, each stage checkpoints and stops at that step.
    """
    job = job.with_absolute_locations()
    if only and not getattr(job, only):
        raise UserError(f"The job has no {only} section. Add one, or use `brainscale run`.")
    with RayRuntime() as runtime:
        if _needs_ray_train(job.compute):
            return _lead(job, only, runtime, partial(_launch_on_ray, job, runtime, max_steps))
        with closing(DirectLauncher(job.compute)) as launcher:

            def launch(work: Work) -> None:
                runtime.close()  # which has started only if there was something to shard
                launcher.launch(work, max_steps)

            if launcher.ranks.rank == 0:
                return _lead(job, only, None if job.compute.launcher == "direct" else runtime, launch)
            launch([])
            return {}


def train(job: Job, runtime: RayRuntime, work: Work) -> None:
    """Trains these stages where the job would, and leaves Ray running."""
    if _needs_ray_train(job.compute):
        _launch_on_ray(job, runtime, None, work)
    elif work:
        DirectLauncher(job.compute).launch(work, None)
    _join_metrics([run for run, _ in work])


def _needs_ray_train(compute: Compute) -> bool:
    """Ray takes seconds to start. One worker repays that only on a GPU, where a restart often helps."""
    if compute.launcher != "auto":
        return compute.launcher == "ray"
    return compute.worker_range != (1, 1) or compute.parallel_runs > 1 or uses_gpus(compute)


def _launch_on_ray(job: Job, runtime: RayRuntime, max_steps: int | None, work: Work) -> None:
    if work:
        folder = runtime.start()
        from brainscale.launch import ray_launcher  # Ray reads its settings when it is imported

        with logs.collected(job.output, "ray"):
            ray_launcher.launch(job.compute, work, max_steps, folder, job.output)


def check_job(job: Job, only: str | None = None) -> None:
    """Makes the checks of `run_job`, and does none of its work."""
    _checked_sources(job, only, read_record(job.output))


def _stages(job: Job, only: str | None) -> list[str]:
    permuted = [permutation_stage(name) for name, head in job.finetune.items() if head.permutations]
    return [stage for stage in [*stage_names(job), *permuted] if stage.startswith(only or "")]


def plan_sources(job: Job, sources: list[PinnedSource], record: Record | None) -> tuple[JobPlan, Cohorts]:
    own = sources[: len(job.sources)]
    data = labelled_data(job, [each.samples for each in own], [each.current for each in own])
    pretraining = labelled_data(job, [each.samples for each in sources]) if job.extra_sources else data
    return plan_job(job, data, pretraining, record), data


def _checked_sources(job: Job, only: str | None, record: Record | None) -> list[PinnedSource]:
    sources = open_sources(job, record)
    plan, _ = plan_sources(job, sources, record)
    for run in plan.runs:
        require_pretraining(run.job, _stages(run.job, only))
    for part in (source.samples for source in sources):
        if isinstance(part, Plan) and len(finished(task_of(part), part.entries)) < len(part.entries):
            storage.check_writable(storage.absolute(part.spec.store))
    return sources


def _lead(
    job: Job, only: str | None, runtime: RayRuntime | None, launch: Callable[[Work], None]
) -> dict[str, results.Scores]:
    tracking.require_trackers(job)
    record = read_record(job.output)
    sources = _checked_sources(job, only, record)
    with lease.hold(job.output, job.compute.lease_seconds) as held:
        if not record and read_record(job.output):
            raise UserError(f"Another job trained in {job.output} while this one was starting. Run it again.")
        sources = [source.written(runtime, job.output) for source in sources]
        # Only now are copies known, and the recordings that failed.
        plan, data = plan_sources(job, sources, record)
        if record and record.provenance.store != data.fingerprint:
            refuse_changes(
                job.output, [f"data: store version {record.provenance.store} -> {data.fingerprint}"]
            )
        runs = _recorded_runs(plan, sources, data, held)
        for fact in read_staleness(job.output):
            log.warning(fact)
        work = [
            (run, [each for each in _stages(run.job, only) if not run.has_finished(each)]) for run in runs
        ]
        with tracking.tracked(plan.job, runs):
            try:
                launch([(run, missing) for run, missing in work if missing])
            except BaseException:
                # Storage may be what failed. The next command joins what is left.
                with suppress(BrainscaleError):
                    _join_metrics(runs)
                raise
            _join_metrics(runs)
            return results.job_scores(plan.job, runs, data) if only != PRETRAIN else {}


def _versions(stores: list[Store]) -> list[Version]:
    return [(store.url, store.fingerprint) for store in stores]


def _joined(stores: list[Store]) -> str:
    return "+".join(store.fingerprint for store in stores)


def _stores(job: Job, sources: list[PinnedSource]) -> tuple[list[Store], list[Store], list[Store]]:
    """Gives those of the samples, of the extra data, and of the labels."""
    own, extra = sources[: len(job.sources)], sources[len(job.sources) :]
    return (
        stores_of([each.samples for each in own]),
        stores_of([each.samples for each in extra]),
        stores_of([each.current for each in own]),
    )


def runs_of(plan: JobPlan, sources: list[PinnedSource], held: lease.Lease) -> list[Run]:
    stores, extra, labels = map(_versions, _stores(plan.job, sources))
    return [Run(each.job, stores, each.split, held, extra, labels) for each in plan.runs]


def _recorded_runs(plan: JobPlan, sources: list[PinnedSource], data: Cohorts, held: lease.Lease) -> list[Run]:
    """Brings the output in line with the plan."""
    job, runs = plan.job, runs_of(plan, sources, held)
    stores, extra, labels = _stores(job, sources)
    rewind(job, runs)
    for run in runs:
        run.check_unchanged()
    set_aside_outdated(job, [run.job.output for run in runs], labelled_data(job, stores), data, held)
    provenance = Provenance(
        store=_joined(stores),
        stores=[store.url for store in stores],
        extra_store=_joined(extra),
        extra_stores=[store.url for store in extra],
        labels="" if _joined(labels) == _joined(stores) else _joined(labels),
        unchecked=[each.unchecked for each in sources if each.unchecked],
    )
    for run in runs:
        held.check()
        write_record(run.job, provenance, run.split)
    if not plan.is_one_run:
        write_record(job, provenance, None)
    return runs


def _join_metrics(runs: list[Run]) -> None:
    for run in runs:
        for url in (url for name in stage_names(run.job) for url in run_folder.training_urls(run.url(name))):
            if storage.names(storage.join(url, "metrics")):
                run.lease.check()
                run_folder.join_segments(url)

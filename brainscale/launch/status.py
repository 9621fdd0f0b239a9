"""The text of `status`: what the scheduler says, what the job says, and how far each stage has come."""

import time
from collections.abc import Iterator
from datetime import timedelta
from statistics import median

from brainscale.errors import UserError
from brainscale.launch.submission import Sighting, Submission
from brainscale.runtime import storage
from brainscale.runtime.storage import lease
from brainscale.training.record import read_record, read_staleness
from brainscale.training.run_folder import (
    PRETRAIN,
    CheckpointFolder,
    control_stages,
    fold_folders,
    is_finished,
    possible_stages,
    read_metrics,
    training_urls,
)

_RECENT_STEPS = 20


def describe_run(output: str, submission: Submission | None) -> Iterator[str]:
    sighting = submission.look() if submission else None
    has_begun = storage.exists(storage.join(output, "job.yaml"))
    # A submitted run that ended may since have been taken up, or finished, by `brainscale run`.
    has_ended = sighting is None or not sighting.is_live
    holder = lease.holder(output) if has_ended else None
    report = sighting.report if sighting else None
    cut_short = sighting is None or (report is not None and report.state in ("interrupted", "stopped"))
    if holder:
        yield f"job: running, as {holder}"
    elif has_begun and has_ended and cut_short and _is_over(output):
        yield "job: finished"
    elif submission and sighting:
        yield from describe_job(submission, sighting)
    elif has_begun:
        yield "job: not running. Run it again to go on."
    else:
        raise UserError(f"No job has been submitted for {output}, and none has run there. Check the path.")
    yield from describe_progress(output)
    yield from (f"stale: {sentence}" for sentence in read_staleness(output))


def describe_job(submission: Submission, sighting: Sighting) -> Iterator[str]:
    if state := sighting.state:
        details = [state.name, state.exit_code and f"exit code {state.exit_code}", state.reason]
        yield f"{submission.job.title}: {', '.join(map(str, filter(None, details)))}"
    else:
        yield f"{submission.job.title}: unknown here. {sighting.silence}"
    if not (report := sighting.report):
        yield "job: not started"
    elif report.state == "running":
        age = timedelta(seconds=max(0, round(time.time() - report.written)))
        yield f"job: {'running' if sighting.is_live else 'lost'}, last heard from {age} ago"
    else:
        yield f"job: {report.state}" + f", exit code {report.exit_code}" * (report.state == "failed")
    if report and report.state == "failed":
        yield f"error: {report.message}"
    elif not report or report.state == "running":
        yield from (f"last message: {line}" for line in submission.log()[1].strip().splitlines()[-1:])


def _is_over(output: str) -> bool:
    """A head's scores are written after all its folds, seeds and controls. Without a split it has none."""
    record = read_record(output)
    if record is None:
        return False
    job = record.job
    if job.finetune and job.split:
        scores = (storage.join(output, "finetune", name, "scores.json") for name in job.finetune)
        return all(map(storage.exists, scores))
    stages = [f"finetune/{name}" for name in job.finetune] or [PRETRAIN]
    stages += [stage for name in job.finetune for stage in control_stages(job, name).values()]
    runs = fold_folders(output) or [output]
    return all(is_finished(storage.join(run, stage)) for run in runs for stage in stages)


def _stages(output: str) -> Iterator[str]:
    for run in [output, *fold_folders(output)]:
        for stage in possible_stages(run):
            url = storage.join(run, stage)
            for each in [url] if is_finished(url) else training_urls(url):
                yield each.removeprefix(f"{output}/")


def describe_progress(output: str) -> Iterator[str]:
    for stage in _stages(output):
        folder = CheckpointFolder(storage.join(output, stage))
        if lines := read_metrics(folder.stage_url)[-_RECENT_STEPS:]:
            complete = (step for step in folder.steps() if storage.exists(folder.url(step, "manifest.json")))
            yield (
                f"{stage}: step {lines[-1]['step']}, loss {lines[-1]['loss']:.4f}, "
                f"{median(line['samples_per_second'] for line in lines):.1f} samples/s, "
                f"last checkpoint {next(complete, 'none')}" + ", finished" * is_finished(folder.stage_url)
            )

"""Sends a job to a scheduler, and finds it again from its run folder."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from brainscale.config.profile import Profile
from brainscale.errors import DamagedError, UserError
from brainscale.launch import job_request, scheduler
from brainscale.launch.job_request import Request
from brainscale.launch.kuberay import KubeRayJob
from brainscale.launch.ray_jobs import RayJob
from brainscale.launch.scheduler import Journal, Report, ScheduledJob, SchedulerError, State
from brainscale.launch.slurm import SlurmJob
from brainscale.runtime import storage

log = logging.getLogger(__name__)

SCHEDULERS: dict[str, type[ScheduledJob]] = {"ray": RayJob, "slurm": SlurmJob, "kuberay": KubeRayJob}

_FILE, _FORMAT, _FORMAT_VERSION = "cluster/submission.json", "brainscale-submission", 1
_POLL_SECONDS = 2
# Sites ask that their scheduler be polled gently.
_LONGEST_POLL_SECONDS = 15


def _polls() -> Iterator[None]:
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(_LONGEST_POLL_SECONDS, max(_POLL_SECONDS, (time.monotonic() - started) / 60)))


@dataclass(frozen=True)
class Sighting:
    """What the scheduler and the job each say. Either may be silent."""

    state: State | None
    report: Report | None
    silence: str = ""  # why the scheduler is

    @property
    def is_live(self) -> bool:
        if self.state:
            return not self.state.ended
        # An interrupted job may have been requeued.
        return bool(self.report and self.report.state == "running" and self.report.is_recent)

    @property
    def exit_code(self) -> int:
        """The exit code of a job that has ended. It is 0 only if the job finished."""
        own = self.report.exit_code if self.report else None
        # An interruption may be that of an earlier start, before a requeue.
        if self.report and own is not None and self.report.state != "interrupted":
            return own
        return (self.state and self.state.exit_code) or own or 1


@dataclass(frozen=True)
class Submission:
    job: ScheduledJob
    journal: Journal
    grace: int
    refusal: str = ""  # why the scheduler is not to be asked

    def look(self) -> Sighting:
        if self.refusal:
            return Sighting(None, self.journal.report(), self.refusal)
        try:
            state = self.job.state()
        except SchedulerError as error:
            return Sighting(None, self.journal.report(), str(error))
        if state.suspended and self.journal.stop_requested():
            state = replace(state, ended=True)
        if state.ended:
            self.job.clean_up()
        return Sighting(state, self.journal.report())

    def log(self) -> tuple[Callable[[], str], str]:
        """Its source, and the text so far. The scheduler's has more: failures before the job began, too."""
        if not self.refusal:
            with suppress(SchedulerError):
                return self.job.log, self.job.log()
        return self.journal.log, self.journal.log()

    def follow(self, show: Callable[[str], object]) -> Sighting:
        """Shows the log as it grows, until the job has ended."""
        read, shown, told = self.journal.log, "", ""
        for _ in _polls():
            sighting = self.look()
            # The two logs differ, so the first that has text is kept to.
            with suppress(SchedulerError):
                read, text = (read, read()) if shown else self.log()
                show(text[len(shown) :])
                shown = max(shown, text, key=len)
            if sighting.state and (reason := sighting.state.reason) and reason != told:
                log.info(f"{self.job.title} is {sighting.state.name}: {(told := reason)}")
            if not sighting.is_live:
                break
        if not sighting.state and not sighting.report:
            raise SchedulerError(f"{self.job.title} has written nothing yet. {sighting.silence}")
        return sighting

    def stop(self) -> Sighting:
        """Gives a running job `grace` to checkpoint, and then has the scheduler end it."""
        sighting = self.look()
        if not sighting.is_live and (
            sighting.state or (sighting.report and sighting.report.state != "interrupted")
        ):
            return sighting
        self.journal.request_stop()
        if sighting.report and sighting.report.state == "running":
            log.info(f"Waiting up to {self.grace} s for a checkpoint")
            self._wait(lambda now: now.is_live and now.report is not None and now.report.state == "running")
        if sighting.state:
            self.job.cancel()
            self._wait(lambda now: now.is_live)
        return self.look()

    def _wait(self, going_on: Callable[[Sighting], bool]) -> None:
        deadline = time.monotonic() + self.grace
        for _ in _polls():
            if not going_on(self.look()) or time.monotonic() > deadline:
                return


def _receipt(output: str, job: ScheduledJob) -> Path:
    """A file that exists only if this user submitted this job, by this route, for this run."""
    place = os.path.realpath(output) if job_request.is_path(output) else output
    content = json.dumps([place, job.model_dump()], sort_keys=True)
    return scheduler.path(f"{hashlib.sha256(content.encode()).hexdigest()}.submitted")


def find(output: str, profile: Profile | None = None) -> Submission | None:
    """The run's latest submission.

    Others may be able to write to a run folder, so its word alone does not decide where credentials are sent.
    The route must be the profile's, or the one that this user submitted by.
    """
    url = storage.join(output, _FILE)
    try:
        record = storage.read_versioned(url, _FORMAT, _FORMAT_VERSION)
        job = SCHEDULERS[record["scheduler"]].model_validate(record["job"])
    except FileNotFoundError:
        return None
    except (KeyError, ValidationError) as error:
        raise DamagedError(f"{url} is not as `submit` wrote it. Remove it.") from error
    refusal = ""
    if job.route and profile and profile.scheduler == record["scheduler"]:
        job = job.model_copy(update={job.route: getattr(profile, job.route)})
    elif job.route and getattr(job, job.route) is not None and not os.path.exists(_receipt(output, job)):
        refusal = f"Only the run folder names its {job.route}. Add --cluster PROFILE to ask the cluster."
    return Submission(job, Journal(output, job.name), record["grace"], refusal)


def see_through(request: Request, profile: Profile, show: Callable[[str], object]) -> int:
    """Runs a job that has no run folder, and returns its exit code. Ctrl-C cancels it."""
    job = SCHEDULERS[profile.scheduler].submit(request, profile)
    log.info(f"Submitted {job.title}")
    try:
        sighting = Submission(job, Journal(request.output, job.name), profile.grace).follow(show)
    except BaseException:
        with suppress(SchedulerError):
            job.cancel()
        raise
    assert sighting.state is not None  # `follow` raises where neither the scheduler nor a journal speaks
    return 1 if sighting.state.exit_code is None else sighting.state.exit_code


def submit(request: Request, profile: Profile) -> ScheduledJob:
    if (earlier := find(request.output, profile)) and earlier.look().is_live:
        raise UserError(
            f"output: {earlier.job.title} still has {request.output}. Stop it, or use another output."
        )
    if earlier:  # its scheduler may have forgotten it before anyone saw it end
        earlier.job.clean_up()
    job = SCHEDULERS[profile.scheduler].submit(request, profile)
    record = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "scheduler": profile.scheduler}
    try:
        storage.write_json(
            storage.join(request.output, _FILE), record | {"grace": profile.grace, "job": job.model_dump()}
        )
    except BaseException:  # a job that cannot be found again must not run
        job.cancel()
        raise
    if job.route:
        with suppress(OSError):  # later commands then ask for the profile
            scheduler.write(_receipt(request.output, job), b"")
    return job

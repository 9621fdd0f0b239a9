"""Tracking a job in MLflow or Weights & Biases."""

import importlib.util
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pandas as pd
from pydantic import BaseModel

from brainscale.config.job import Job
from brainscale.errors import UserError
from brainscale.report.text import others_of
from brainscale.runtime import storage
from brainscale.training.run import Run, stage_names, stage_settings
from brainscale.training.run_folder import Line, is_finished, read_metrics

log = logging.getLogger(__name__)


# MLflow and Weights & Biases behind one interface. Their own environment variables say where they write.

# MLflow's limit on the metrics in one request.
_BATCH = 1000


class Tracker(Protocol):
    """One tracked run. Given an earlier one's id, it continues that."""

    id: str

    def __init__(self, name: str, id: str | None) -> None: ...

    def log_settings(self, settings: dict[str, Any]) -> None: ...

    def log_lines(self, stage: str, lines: list[Line]) -> None: ...

    def log_scores(self, scores: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class MLflow:
    def __init__(self, name: str, id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        self._client = MlflowClient()
        if id is None:
            id = self._client.create_run(self._experiment(), run_name=name).info.run_id
        self.id = str(id)
        self._client.update_run(self.id, "RUNNING")

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "brainscale")
        known = self._client.get_experiment_by_name(name)
        return known.experiment_id if known else self._client.create_experiment(name)

    def _log(self, values: list[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        for start in range(0, len(values), _BATCH):
            batch = [Metric(name, value, now, step) for name, value, step in values[start : start + _BATCH]]
            self._client.log_batch(self.id, metrics=batch)

    def log_settings(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param

        known = self._client.get_run(self.id).data.params  # MLflow refuses to change one
        new = [Param(key, str(value)) for key, value in settings.items() if key not in known]
        self._client.log_batch(self.id, params=new)

    def log_lines(self, stage: str, lines: list[Line]) -> None:
        self._log(
            [
                (f"{stage}/{name}", line[name], line["step"])
                for line in lines
                for name in line
                if name != "step"
            ]
        )

    def log_scores(self, scores: dict[str, float]) -> None:
        self._log([(name, value, 0) for name, value in scores.items()])

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


class WeightsAndBiases:
    def __init__(self, name: str, id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # It would also upload the console, the command line and the code, which can name participants.
        settings = wandb.Settings(
            console="off", save_code=False, disable_git=True, x_disable_meta=True, x_disable_stats=True
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "brainscale"),
            name=name,
            id=id,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self.id = self._run.id

    def log_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def log_lines(self, stage: str, lines: list[Line]) -> None:
        self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        for line in lines:
            self._run.log({f"{stage}/{name}": value for name, value in line.items()})

    def log_scores(self, scores: dict[str, float]) -> None:
        self._run.summary.update(scores)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


# By the name in a job's `track`, which is also that of the package and of our extra.
TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}


# Forwards what a job writes in its run folders to the trackers in `track`.
#
# The leading process does it, so workers need no credentials, and a tracker that is down stops no training.

_SECONDS_BETWEEN = 30


class _Sent(BaseModel):
    """A run's `tracking/NAME.json`."""

    id: str | None = None
    steps: dict[str, int] = {}  # the last of each stage
    scores: dict[str, float] = {}


def require_trackers(job: Job) -> None:
    for name in job.track:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"track: {name} is not installed. Install brainscale[{name}], or remove it.")


def _settings(job: Job, stage: str) -> dict[str, Any]:
    """By dotted key. A head's `where` can name participants."""
    flat = pd.json_normalize(stage_settings(job, stage)).to_dict("records")[0]
    return {key: value for key, value in flat.items() if not key.endswith(".where")}


def _test_scores(run: Run) -> dict[str, float]:
    found: dict[str, float | None] = {}
    for name in run.job.finetune:
        url = run.url("finetune", name, "scores.json")
        if storage.exists(url):
            scores = storage.read_json(url)
            for method, each in ({"test": scores} | others_of(scores)).items():
                found |= {
                    f"finetune/{name}/{method}_{metric}": value for metric, value in each["test"].items()
                }
    return {key: value for key, value in found.items() if value is not None}


class _Forwarder:
    """From one run to one tracker. The tracked run is opened only once there is something new to send."""

    def __init__(self, run: Run, name: str, kind: str) -> None:
        self._run, self._name, self._kind = run, name, kind
        self._url = run.url("tracking", f"{kind}.json")
        self._sent = _Sent.model_validate(storage.read_json(self._url) if storage.exists(self._url) else {})
        # A stage that is trained again starts from its first step.
        self._sent.steps = {
            stage: step for stage, step in self._sent.steps.items() if read_metrics(run.url(stage))
        }
        self._complete: set[str] = set()
        self._tracker: Tracker | None = None
        self._warned = False

    def _opened(self) -> Tracker:
        if self._tracker is None:
            self._tracker = TRACKERS[self._kind](self._name, self._sent.id)
            self._sent.id = self._tracker.id
            self._record()
        return self._tracker

    def _record(self) -> None:
        self._run.lease.check()
        storage.write_json(self._url, self._sent.model_dump())

    def _send_lines(self) -> None:
        for stage in stage_names(self._run.job):
            if stage in self._complete:
                continue
            finished = is_finished(self._run.url(stage))
            last = self._sent.steps.get(stage, 0)
            lines = [line for line in read_metrics(self._run.url(stage)) if line["step"] > last]
            if lines:
                if not last:
                    self._opened().log_settings(_settings(self._run.job, stage))
                self._opened().log_lines(stage, lines)
                self._sent.steps[stage] = lines[-1]["step"]
                self._record()
            if finished:
                self._complete.add(stage)

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library has its own errors
            if not self._warned:
                log.warning(
                    f"{self._kind} failed: {error}. What it lacks is sent later, or by the next command."
                )
            self._warned = True

    def poll(self) -> None:
        with self._tolerated():
            self._send_lines()

    def finish(self, failed: bool) -> None:
        with self._tolerated():
            self._send_lines()
            scores = _test_scores(self._run)
            if scores and scores != self._sent.scores:
                self._opened().log_scores(scores)
                self._sent.scores = scores
                self._record()
        if self._tracker is not None:
            with self._tolerated():
                self._tracker.close(failed)


@contextmanager
def tracked(job: Job, runs: list[Run]) -> Iterator[None]:
    """Sends the metrics while the block runs, and the test scores at its end."""
    parent = job.output.rpartition("/")[0]
    forwarders = [
        _Forwarder(run, run.job.output.removeprefix(f"{parent}/"), kind)
        for kind in dict.fromkeys(job.track)
        for run in runs
    ]
    ended = threading.Event()

    def poll() -> None:
        while forwarders and not ended.wait(_SECONDS_BETWEEN):
            for forwarder in forwarders:
                forwarder.poll()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    failed = True
    try:
        yield
        failed = False
    finally:
        ended.set()
        thread.join()
        for forwarder in forwarders:
            forwarder.finish(failed)

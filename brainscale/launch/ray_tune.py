"""One fold's trials on Ray Tune. Import it after `RayRuntime.start`."""

import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.launch.ray_launcher import worker_needs
from brainscale.runtime import ray_workers, signals
from brainscale.training.trials import Trial, run_trial

_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # a trial keeps its own metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a short trial has no quarter to report
}


def _train(config: dict[str, int], trials: list[Trial], compute: Compute, directory: str) -> None:
    if os.path.isdir(directory):  # a job names its own classes from there
        os.chdir(directory)
    trial = trials[config["number"]]
    threads = min(compute.threads or 1, joblib.cpu_count())
    ranks = DirectLauncher(compute.model_copy(update={"threads": threads})).ranks
    run_trial(
        trial,
        ranks,
        lambda quarter, score: tune.report({"quarter": quarter, "score": trial.goal.sign * score}),
    )


class _Signalled(BaseException):
    """Leaves Tune's loop between its steps. Raised within `ray.wait`, an error becomes a SystemError."""


@dataclass
class _Watcher(tune.Callback):
    trials: list[Trial]
    ended: Callable[[Trial], None]
    signalled: Callable[[], bool]

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that is never asked of it

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        if self.signalled():
            raise _Signalled

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        own = self.trials[trial.config["number"]]
        if not own.read().state:
            own.note(state="stopped")
        self.ended(own)


def search(
    trials: list[Trial], compute: Compute, stop_early: bool, scratch: Path, ended: Callable[[Trial], None]
) -> None:
    """Each of the job's workers takes one trial at a time. The trials' own folders say where they go on from.

    After a quarter and after half of its schedule, a trial stops if it is below the earlier ones' median.
    """
    os.environ.update(_SETTINGS)
    trials = list({each.run.job.output: each for each in trials}.values())  # two draws may be the same
    needs = worker_needs(compute, compute.parallel_runs)
    slots = ray_workers.wait_for_room(needs, 1, compute.worker_range[1] * compute.parallel_runs)
    own = {"workers": 1, "device": "cuda" if "GPU" in needs else "cpu"}
    own["threads"] = compute.threads or int(ray.cluster_resources()["CPU"] // slots)
    function = tune.with_parameters(
        _train, trials=trials, compute=compute.model_copy(update=own), directory=os.getcwd()
    )
    halving = ASHAScheduler("quarter", "score", "max", max_t=4, grace_period=1, reduction_factor=2)
    settings = tune.TuneConfig(
        scheduler=halving if stop_early else None, max_concurrent_trials=slots, reuse_actors=True
    )
    # Tune prints banners however quiet it is told to be.
    with signals.interrupt_later() as signalled, suppress(_Signalled), redirect_stdout(io.StringIO()):
        results = tune.Tuner(
            tune.with_resources(function, tune.PlacementGroupFactory([needs])),
            param_space={"number": tune.grid_search(list(range(len(trials))))},
            tune_config=settings,
            run_config=tune.RunConfig(
                storage_path=str(scratch),
                verbose=0,
                callbacks=[_Watcher(trials, ended, signalled)],
                failure_config=tune.FailureConfig(max_failures=compute.restarts),
            ),
        ).fit()
    for error in results.errors:
        if isinstance(cause := getattr(error, "cause", error), BrainscaleError):
            raise cause
        raise BrainscaleError(f"A trial failed. Run the same command to go on. The cause: {error}")

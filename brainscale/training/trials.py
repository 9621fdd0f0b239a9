"""One trial of `brainscale tune`: a stage that is scored on validation groups, and reads no test group."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel

from brainscale.errors import BrainscaleError
from brainscale.evaluation.splits import partition
from brainscale.models.architecture import NETWORK
from brainscale.runtime import storage
from brainscale.runtime.storage import disk_cache
from brainscale.training import logs
from brainscale.training.ranks import Ranks
from brainscale.training.run import Run
from brainscale.training.run_folder import PRETRAIN, Line, read_metrics


@dataclass(frozen=True)
class Goal:
    stage: str
    metric: str
    sign: int  # 1 where more is better


class Outcome(BaseModel):
    """A trial's trial.json."""

    state: str | None = None  # finished, stopped or failed
    quarters: dict[int, float] = {}  # the network's score after each quarter of its schedule
    score: float | None = None
    network: float | None = None
    error: str | None = None

    @property
    def summary(self) -> str:
        if self.score is not None:
            return f"{self.score:.4g}"
        return (
            f"failed. {self.error}" if self.error else "stopped early" if self.state == "stopped" else "n/a"
        )


@dataclass(frozen=True)
class Trial:
    run: Run
    goal: Goal

    def read(self) -> Outcome:
        with suppress(FileNotFoundError):
            return Outcome.model_validate(storage.read_json(self.run.url("trial.json")))
        return Outcome()

    def note(self, **changes: object) -> None:
        self.run.lease.check()
        storage.write_json(self.run.url("trial.json"), self.read().model_dump() | changes)


@dataclass
class _Quarters:
    """A monitor that passes on the first validation in each quarter of the schedule."""

    trial: Trial
    passed_on: Callable[[int, float], None]
    scores: dict[int, float]

    def report(self, stage: str, steps: int, line: Line) -> None:
        quarter, score = 4 * line["step"] // steps, line.get(f"validation_{self.trial.goal.metric}")
        if score is not None and max(self.scores, default=0) < quarter < 4:
            self.scores[quarter] = score
            self.trial.note(quarters=self.scores)
            self.passed_on(quarter, score)

    def stop_requested(self) -> bool:
        return False


def run_trial(trial: Trial, ranks: Ranks, passed_on: Callable[[int, float], None]) -> None:
    """Trains what is left of a trial. Earlier quarters are passed on first, since the scheduler is new."""
    from brainscale.training import worker  # DeepSpeed picks its device on import

    run, goal, outcome = trial.run, trial.goal, trial.read()
    for quarter, score in outcome.quarters.items():
        passed_on(quarter, score)
    if outcome.state:
        return
    trainer, data = (
        worker.Trainer(run, ranks, _Quarters(trial, passed_on, outcome.quarters), None),
        run.data(),
    )
    parts = partition(run.job.split, run.split, data.samples)
    try:
        with logs.collected(run.job.output, "trial"), disk_cache.emptied_afterwards():
            if goal.stage == PRETRAIN:
                worker.pretrain(trainer, data, parts)
                lines = read_metrics(run.url(PRETRAIN))
                losses = [line["validation_loss"] for line in lines if "validation_loss" in line]
                keeps_best = run.job.pretrain and run.job.pretrain.patience
                trial.note(state="finished", score=min(losses) if keeps_best else losses[-1])
            else:
                # The linear members are fitted on a head's validation groups, so those that judge it are its
                # test, and it holds out others of its own.
                own = parts | {"validation": parts["test"][:0], "test": parts["validation"]}
                found = worker.score_head(
                    trainer, goal.stage, data, own, worker.FeatureCache(), must_validate=True
                )
                assert found is not None
                network = found["members"][NETWORK][goal.metric]
                trial.note(state="finished", score=found["test"][goal.metric], network=network)
    except BrainscaleError as error:
        if type(error) is not BrainscaleError:  # of the input or the storage, and not of these settings
            raise
        trial.note(state="failed", error=str(error))
    storage.remove_folder(run.url(goal.stage, "checkpoints"))

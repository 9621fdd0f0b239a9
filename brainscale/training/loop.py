"""The training loop of every stage. It knows no objective or task by name."""

import math
import time
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from brainscale.errors import BrainscaleError
from brainscale.jobs.metrics import Line
from brainscale.jobs.stages import StagePlan
from brainscale.models.devices import sent
from brainscale.models.steps import Learner
from brainscale.seeds import derived_seed
from brainscale.training.criteria import Criterion
from brainscale.training.loader import Loader
from brainscale.training.optimizer import learning_rate
from brainscale.training.sampler import evaluation_batches, training_batches

if TYPE_CHECKING:  # which would import DeepSpeed
    from brainscale.training.checkpoints import Checkpoints

_SECONDS_BETWEEN_SEGMENTS = 20
# Consecutive samples are alike, so a batch needs several runs of them.
_FEWEST_RUNS = 4


class Engine(Learner, Protocol):
    """A model with its optimizer."""

    @property
    def model(self) -> torch.nn.Module: ...

    def set_learning_rate(self, rate: float) -> None: ...

    def gradient_norm(self) -> float: ...


class Monitor(Protocol):
    """The command's side of a worker."""

    def report(self, stage: str, steps: int, line: Line) -> None: ...

    def stop_requested(self) -> bool: ...


def is_over(plan: StagePlan, step: int, best_step: int | None) -> bool:
    """At the end of the schedule, or of the stage's patience."""
    waited = 0 if best_step is None else (step - best_step) // plan.validate_every
    return step >= plan.steps or waited >= (getattr(plan.config, "patience", None) or math.inf)


def train(
    plan: StagePlan,
    criterion: Criterion,
    loader: Loader,
    engine: Engine,
    checkpoints: "Checkpoints | None",
    monitor: Monitor,
    title: str,
    steps: range,
) -> int:
    """Takes `steps`, or fewer if it is stopped, and checkpoints the last one. Returns its number."""
    stage, ranks = plan.config, engine.ranks
    run = min(plan.architecture.context, -(-stage.samples_per_step // _FEWEST_RUNS))
    batches = loader(training_batches(plan.train_by_kind, stage.samples_per_step, plan.seed, steps, run))
    lines: list[Line] = []
    step = steps.start - 1
    written = time.monotonic()
    engine.model.train()
    for step in steps:
        started = time.monotonic()
        batch, micro_batches = next(batches)
        waited = time.monotonic() - started

        # For layers that draw from torch's own generator, which then resume exactly on the same workers.
        torch.manual_seed(derived_seed(plan.seed, step, "rank", ranks.rank))
        rate = learning_rate(stage, step, plan.steps)
        engine.set_learning_rate(rate)
        terms = criterion.step(engine, micro_batches)
        # One collective carries the losses, the wait and the request to stop.
        flags = sent(torch.tensor([waited, monitor.stop_requested()]), ranks.device)
        *losses, waited, stopping = ranks.sum(torch.stack([*terms.values(), *flags])).tolist()
        line: Line = {"step": step, **dict(zip(terms, losses, strict=True)), "lr": rate}
        line["grad_norm"] = engine.gradient_norm()
        _require_finite(plan, line, batch.indices)
        line["seconds"] = time.monotonic() - started
        line["data_wait"] = waited / ranks.size
        line["samples_per_second"] = len(batch.indices) / line["seconds"]

        if len(plan.parts["validation"]) and (step % plan.validate_every == 0 or step == plan.steps):
            if checkpoints:
                checkpoints.buffers.synchronise()
            line |= _validate(plan, criterion, loader, engine)
            _require_finite(plan, line, plan.parts["validation"])

        monitor.report(title, plan.steps, line)
        if checkpoints is None:
            continue
        if "validation_loss" in line:
            checkpoints.offer_as_best(step, line["validation_loss"])
        lines.append(line)
        milestone = any(every and step % every == 0 for every in (stage.checkpoint_every, stage.keep_every))
        stopping = stopping or is_over(plan, step, checkpoints.best_step)
        if milestone or stopping or step == steps[-1]:
            checkpoints.save(step, lines)
            lines, written = [], time.monotonic()
        elif time.monotonic() - written > _SECONDS_BETWEEN_SEGMENTS:
            checkpoints.write_metrics(lines)
            lines, written = [], time.monotonic()
        checkpoints.raise_failures()
        if stopping:
            break
    return step


@torch.no_grad()
def _validate(plan: StagePlan, criterion: Criterion, loader: Loader, engine: Engine) -> Line:
    """A metric that is undefined on these samples is left out."""
    batches = evaluation_batches(plan.data.by_kind(plan.parts["validation"]), plan.config.samples_per_step)
    engine.model.eval()
    metrics = criterion.validate(engine, loader(batches))
    engine.model.train()
    return {
        f"validation_{name}": float(value)
        for name, value in metrics.items()
        if value is not None and (name == "loss" or math.isfinite(value))
    }


def _require_finite(plan: StagePlan, line: Line, indices: np.ndarray) -> None:
    for name, value in line.items():
        if not math.isfinite(value):
            raise BrainscaleError(
                f"{plan.name}: {name} is non-finite ({value}) at step {line['step']}, on the samples "
                f"{', '.join(plan.data.samples.key.take(indices))}. Any checkpoints before this step are "
                "untouched. Check those recordings, or lower lr in a new run."
            )

"""The training loop."""

import math
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale.data.cohorts import Cohorts
from brainscale.errors import BrainscaleError
from brainscale.evaluation.tasks import Task
from brainscale.models.blocks import fixed_weights
from brainscale.models.inputs import sent
from brainscale.models.objective import Learner, MicroBatch, Objective, Terms, accumulate
from brainscale.runtime.seeds import derived_seed
from brainscale.training.loader import Loaded, Loader, evaluation_batches, shuffled_blocks, training_batches
from brainscale.training.meter import Meter
from brainscale.training.optimizer import learning_rate
from brainscale.training.run_folder import Line
from brainscale.training.stages import StagePlan

if TYPE_CHECKING:
    from brainscale.training.checkpoints import Checkpoints


# An objective or a task as the loop sees it: a step, and a validation.


class Criterion(Protocol):
    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        """This rank's part of `loss` and of its terms, after a backward pass if gradients are enabled."""

    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        """`loss` and any other metrics, the same on every rank."""


class _Means:
    """The means of terms, over the samples of several global batches."""

    def __init__(self) -> None:
        self._totals: Terms = {}
        self._count = 0

    def add(self, terms: Terms, samples: int) -> None:
        self._totals = {name: self._totals.get(name, 0) + value * samples for name, value in terms.items()}
        self._count += samples

    def over_ranks(self, learner: Learner) -> dict[str, float]:
        totals = learner.ranks.sum(torch.stack(list(self._totals.values()))).tolist()
        return {name: total / self._count for name, total in zip(self._totals, totals, strict=True)}


@dataclass(frozen=True)
class SelfSupervised:
    objective: Objective

    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        return self.objective.step(learner, micro_batches)

    @fixed_weights()
    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        means = _Means()
        for batch, micro_batches in batches:
            means.add(self.step(learner, micro_batches), len(batch.indices))
        found = means.over_ranks(learner)
        return {"loss": found["loss"], **self.objective.metrics(found)}


@dataclass(frozen=True)
class Outputs:
    """What a network gave for the samples that are scored, on the CPU."""

    loss: float
    indices: np.ndarray
    present: Tensor
    truth: Tensor
    outputs: Tensor


@dataclass(frozen=True)
class Supervised:
    model: torch.nn.Module
    task: Task
    data: Cohorts
    validation: np.ndarray

    def _forward(self, learner: Learner, micro: MicroBatch) -> tuple[Tensor, Terms]:
        assert micro.truth is not None
        outputs = learner.run(self.model, micro.batch, micro.features)
        return outputs, {"loss": self.task.batch_losses(outputs, micro.truth, micro.batch)}

    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        return accumulate(learner, micro_batches, lambda micro: self._forward(learner, micro)[1])

    @fixed_weights()
    def outputs(self, learner: Learner, batches: Iterable[Loaded], scored: np.ndarray) -> Outputs:
        """The loss is that of all the batches, and the outputs are those of the samples in `scored`."""
        means = _Means()
        own: list[tuple[Tensor, ...]] = []
        found = []
        is_scored = np.zeros(len(self.data), bool)
        is_scored[scored] = True

        def losses(micro: MicroBatch) -> Terms:
            assert micro.truth is not None
            outputs, terms = self._forward(learner, micro)
            present = micro.batch.present if self.task.target.level == "unit" else micro.batch.present[:, :0]
            own.append((present, micro.truth, outputs))
            return terms

        for batch, micro_batches in batches:
            own.clear()
            means.add(accumulate(learner, micro_batches, losses), len(batch.indices))
            kept = np.flatnonzero(is_scored[batch.indices])
            gathered = [learner.ranks.concatenate(torch.cat(parts)).cpu() for parts in zip(*own, strict=True)]
            found.append([torch.from_numpy(batch.indices[kept]), *(part[kept] for part in gathered)])
        indices, *others = (torch.cat(parts) for parts in zip(*found, strict=True))
        return Outputs(means.over_ranks(learner)["loss"], indices.numpy(), *others)

    def rows(self, found: Outputs) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """Gives the names, the truth and the predictions of the rows that are scored."""
        return self.task.rows(
            self.data.samples.iloc[found.indices],
            self.data.units,
            found.present.numpy(),
            # The device holds the truth in float32.
            found.truth.double().numpy()
            if self.task.changes_samples
            else self.task.target.truth[found.indices],
            self.task.predictions(found.outputs.double()).numpy(),
        )

    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        found = self.outputs(learner, batches, self.task.tested(self.validation, self.data))
        _, truth, predictions = self.rows(found)
        if not np.isfinite(predictions).all():
            return {"loss": np.nan}
        return {"loss": found.loss, **self.task.score(truth, predictions)}


# The training loop of every stage. It knows no objective or task by name.

_SECONDS_BETWEEN_SEGMENTS = 20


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
    meter: Meter | None = None,
) -> int:
    """Takes `steps`, or fewer if it is stopped, and checkpoints the last one. Returns its number."""
    stage, ranks = plan.config, engine.ranks
    run, blocks = plan.run_length, shuffled_blocks(plan.data, plan.parts["train"])
    batches = loader(
        training_batches(plan.train_by_kind, stage.samples_per_step, plan.seed, steps, run, blocks)
    )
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
        kind = int(plan.data.kind_numbers[batch.indices[0]])
        with meter.watching(step, kind) if meter else nullcontext():
            terms = criterion.step(engine, micro_batches)
            # One collective carries the losses, the wait and the request to stop.
            flags = sent(torch.tensor([waited, monitor.stop_requested()]), ranks.device)
            *losses, waited, stopping = ranks.sum(torch.stack([*terms.values(), *flags])).tolist()
        line: Line = {"step": step, **dict(zip(terms, losses, strict=True)), "lr": rate}
        line["grad_norm"] = engine.gradient_norm()
        _require_finite(plan, line, batch.indices)
        line["seconds"] = time.monotonic() - started
        line["data_wait"] = waited / ranks.size
        line["data_wait_share"] = line["data_wait"] / line["seconds"]
        line["samples_per_second"] = len(batch.indices) / line["seconds"]
        line |= meter.rates(kind, line["seconds"]) if meter else {}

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

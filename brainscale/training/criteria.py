"""An objective or a task as the loop sees it: a step, and a validation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale.models.steps import Learner, MicroBatch, Terms, accumulate
from brainscale.objectives.base import Objective
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks.base import Task
from brainscale.training.loader import Loaded


class Criterion(Protocol):
    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        """This rank's part of `loss` and of its terms, after a backward pass if gradients are enabled."""

    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        """`loss` and any other metrics, the same on every rank."""


class _Means:
    """Of terms, over the samples of several global batches."""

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

    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        means = _Means()
        for batch, micro_batches in batches:
            means.add(self.step(learner, micro_batches), len(batch.indices))
        found = means.over_ranks(learner)
        return {"loss": found["loss"], **self.objective.metrics(found)}


@dataclass(frozen=True)
class Predictions:
    """The rows that are scored."""

    loss: float
    rows: pd.DataFrame
    truth: np.ndarray
    outputs: np.ndarray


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

    def predict(self, learner: Learner, batches: Iterable[Loaded], scored: np.ndarray) -> Predictions:
        """The loss is that of all the batches, and the rows are those of the samples in `scored`."""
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
        indices, present, truth, outputs = (torch.cat(parts) for parts in zip(*found, strict=True))
        rows = self.task.rows(
            self.data.samples.iloc[indices.numpy()],
            self.data.units,
            present.numpy(),
            # The device holds the truth in float32.
            truth.double().numpy() if self.task.changes_samples else self.task.target.truth[indices.numpy()],
            self.task.predictions(outputs.double()).numpy(),
        )
        return Predictions(means.over_ranks(learner)["loss"], *rows)

    def validate(self, learner: Learner, batches: Iterable[Loaded]) -> dict[str, float | None]:
        found = self.predict(learner, batches, self.task.tested(self.validation, self.data))
        if not np.isfinite(found.outputs).all():
            return {"loss": np.nan}
        return {"loss": found.loss, **self.task.score(found.truth, found.outputs)}

"""An objective or a task as the loop sees it: a step, and a validation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale.models.objective import Objective
from brainscale.models.steps import Learner, MicroBatch, Terms, accumulate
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

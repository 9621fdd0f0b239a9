"""The task of finding corrupted units."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from brainscale.config.job import Finetune, Job
from brainscale.config.model import ModelConfig
from brainscale.data.cohorts import Cohorts
from brainscale.data.store import Sample
from brainscale.data.units import components_of, summing_matrix
from brainscale.errors import UserError
from brainscale.evaluation.scores import unit_rows
from brainscale.evaluation.targets import Target, selected
from brainscale.evaluation.tasks import ColumnTask, Parts
from brainscale.models.architecture import Architecture
from brainscale.models.inputs import Batch
from brainscale.models.sequences import masked_mean
from brainscale.runtime.seeds import derived_seed

# Unit-level anomalies: the corruptions that make them, and a simple detector of them.


def _corrupt(kind: str, own: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """On windows × time. All but `noise` keep the unit's mean and variance."""
    if kind == "shuffle":
        return rng.permuted(own, axis=1)
    if kind == "shift":  # which keeps the spectrum too
        time = own.shape[1]
        return np.roll(own, rng.integers(max(1, time // 4), time - max(1, time // 4) + 1), 1)
    if kind == "swap":
        return own.mean() + (other - other.mean()) * own.std() / (other.std() or 1)
    return own + own.std() * rng.standard_normal(own.shape)


def with_own_graphs(sample: Sample) -> Sample:
    """The sample with the graphs of its windows, as they are now."""
    from brainscale.data.graphs import nearest_neighbours

    k = sample.neighbours.shape[-1]
    return replace(sample, neighbours=np.stack([nearest_neighbours(window, k) for window in sample.signal]))


@dataclass(frozen=True)
class Corrupter:
    share: float
    kinds: Sequence[str]

    def __call__(self, sample: Sample, seed: int) -> tuple[Sample, np.ndarray]:
        """The corrupted sample, whose graphs are still the clean one's, and which units were corrupted."""
        rng, present = np.random.default_rng(seed), np.flatnonzero(sample.present)
        signal, anomalous = sample.signal.astype(np.float32), np.zeros(len(sample.present), bool)
        # Rounded at random, so that the share holds on average for a few channels too.
        places = rng.permutation(len(present))[: int(self.share * len(present) + rng.random())]
        for place in places:
            other = present[(place + rng.integers(1, max(2, len(present)))) % len(present)]
            own, donor = (sample.signal[:, unit].astype(float) for unit in (present[place], other))
            signal[:, present[place]] = _corrupt(rng.choice(self.kinds), own, donor, rng)
        anomalous[present[places]] = True
        return replace(sample, signal=signal), anomalous


def profile_detector(clean: Iterable[Sample], component: np.ndarray) -> Callable[[Sample], np.ndarray]:
    """Scores each unit by how far its correlations with the components, its variance and its lag-1
    autocorrelation lie from their usual values, in standard deviations."""
    pooling = summing_matrix(component)

    def features(sample: Sample) -> np.ndarray:
        series = np.concatenate(sample.signal, 1).astype(float)
        series -= series.mean(1, keepdims=True)
        (own, length), (pooled, _) = (
            (each / np.where(size, size, 1), size)
            for each in (series, pooling @ series)
            for size in [np.linalg.norm(each, axis=1, keepdims=True)]
        )
        variance = np.log(np.where(length, length**2 / series.shape[1], 1))
        return np.c_[own @ pooled.T, variance, (own[:, 1:] * own[:, :-1]).sum(1)]

    count, total, squares = 0, 0, 0
    for sample in clean:
        values = features(sample) * sample.present[:, None]
        count, total, squares = count + sample.present[:, None], total + values, squares + values**2
    mean = total / np.maximum(count, 1)
    variance = np.maximum(squares / np.maximum(count, 1) - mean**2, 1e-6)

    def detect(sample: Sample) -> np.ndarray:
        squared = (features(sample) - mean) ** 2 / variance
        return np.sqrt((squared[:, :-2].mean(1) + squared[:, -2:].sum(1)) / 3)

    return detect


# Some units of each sample are corrupted, and the head learns to find them.

_MOST_UNITS = 20_000
# The most unit scores in a test. Past this, the test samples are thinned evenly.
_MOST_SCORES, _FEWEST_SAMPLES = 2**20, 8
_DETECTOR_SAMPLES = 256


class UnitAnomaly(ColumnTask):
    changes_samples = True
    needs_graphs = False

    @classmethod
    def read_target(
        cls, name: str, head: Finetune, samples: pd.DataFrame, participant_columns: list[str]
    ) -> Target:
        """It says only which samples are used. The labels come from corrupting each."""
        if head.target or head.covariates or head.model != "brainmamba":
            raise UserError(
                f"finetune.{name}: unit-anomaly makes its own labels, for BrainMamba. "
                "Remove target, covariates and model."
            )
        return Target(np.where(selected(name, head, samples), 0, np.nan), ["normal", "anomalous"], "unit", 1)

    def check(self, data: Cohorts, model: ModelConfig) -> None:
        if model.reads_graphs and len(data.units) > _MOST_UNITS:
            raise UserError(
                f"finetune.{self.name}: this encoder needs every corrupted sample's graph, which is too slow "
                f"above {_MOST_UNITS:,} units. Use model.encoder: sources, units.voxel_size, or an atlas."
            )

    def adapt(self, architecture: Architecture) -> None:
        self.needs_graphs = architecture.config.reads_graphs

    def fit(self, architecture: Architecture, train: np.ndarray) -> Architecture:
        self.adapt(architecture)
        prior = math.log(self.head.corrupt / (1 - self.head.corrupt))
        return replace(architecture, model="unit-anomaly", outputs=1, centre=prior)

    def example(self, sample: Sample, index: int, seed: int) -> tuple[Sample, np.ndarray]:
        corrupted, anomalous = Corrupter(self.head.corrupt, self.head.corruptions)(sample, seed)
        return self.as_input(corrupted), anomalous

    def as_input(self, sample: Sample) -> Sample:
        """Every unit's edges are found again. Mending only some would give the answer away."""
        return with_own_graphs(sample) if self.needs_graphs else sample

    def batch_losses(self, outputs: Tensor, truth: Tensor, batch: Batch) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(outputs, truth, reduction="none")
        return masked_mean(losses, batch.present, 1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def tested(self, indices: np.ndarray, data: Cohorts) -> np.ndarray:
        most = max(_FEWEST_SAMPLES, _MOST_SCORES // len(data.units))
        return (
            indices if len(indices) <= most else indices[np.linspace(0, len(indices) - 1, most).astype(int)]
        )

    def rows(
        self,
        samples: pd.DataFrame,
        units: pd.DataFrame,
        present: np.ndarray | None,
        truth: np.ndarray,
        outputs: np.ndarray,
    ) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """A row for each present unit. The arrays are samples × units."""
        assert present is not None
        chances = outputs[present]
        return unit_rows(samples, units.name, present), truth[present], np.c_[1 - chances, chances]

    def baseline(self, job: Job, data: Cohorts, parts: Parts) -> tuple[str, pd.DataFrame]:
        fit = np.concatenate([parts["train"], parts["validation"]])
        chosen = np.random.default_rng(job.split_seed).permutation(fit)[:_DETECTOR_SAMPLES]
        detect = profile_detector(
            (data[index] for index in chosen), components_of(data.units, job.model.components)
        )
        indices = self.tested(parts["test"], data)
        found = []
        for index in indices:
            clean = data[index]
            # With the seed that the head's own test gives this sample.
            sample, anomalous = self.example(clean, index, derived_seed(job.split_seed, clean.key))
            found.append((sample.present, anomalous.astype(float), detect(sample)))
        present, truth, distance = map(np.stack, zip(*found, strict=True))
        # Squashed so that three standard deviations count as anomalous.
        chances = distance / (distance + 3)
        rows, truth, outputs = self.rows(data.samples.iloc[indices], data.units, present, truth, chances)
        return "each unit's distance from its usual profile", self.table(rows, outputs, truth)

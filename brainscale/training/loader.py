"""From a global batch to this rank's micro-batches, on its device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch

from brainscale.models.devices import sent
from brainscale.models.inputs import Batch, Features
from brainscale.models.steps import MicroBatch
from brainscale.seeds import derived_seed
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.sample import Sample
from brainscale.shards.stream import Stream
from brainscale.tasks.base import Task
from brainscale.training.ranks import Ranks
from brainscale.training.sampler import GlobalBatch

Loaded = tuple[GlobalBatch, list[MicroBatch]]


@dataclass(frozen=True)
class Layout:
    """A global batch as equal micro-batches. Places beyond the batch's samples are padding."""

    micro_batch_size: int
    accumulation: int

    @classmethod
    def of(cls, batch_size: int, workers: int, largest_micro_batch: int | None) -> "Layout":
        per_rank = math.ceil(batch_size / workers)
        accumulation = math.ceil(per_rank / (largest_micro_batch or per_rank))
        return cls(math.ceil(per_rank / accumulation), accumulation)

    @property
    def per_rank(self) -> int:
        return self.micro_batch_size * self.accumulation


def batch_of(data: Cohorts, indices: np.ndarray, samples: Sequence[Sample], seeds: Sequence[int]) -> Batch:
    return Batch.of(samples, tuple(seeds), data.repetition_times(indices), data.kind_of(indices[0]).units)


@dataclass(frozen=True)
class Loader:
    data: Cohorts
    stream: Stream
    layout: Layout
    ranks: Ranks
    evaluation_seed: int  # with a sample's key, it gives the sample's seed outside training
    task: Task | None = None
    features: dict[int, Features] | None = None  # each of a batch of one, by index

    def __call__(self, batches: Iterable[GlobalBatch]) -> Iterator[Loaded]:
        """The next micro-batches are put together while these are in use."""
        loaded = self._load(batches)
        thread = ThreadPoolExecutor(1, "batches")
        try:
            coming = thread.submit(next, loaded, None)
            while ready := coming.result():
                coming = thread.submit(next, loaded, None)
                yield ready
        finally:
            thread.shutdown(wait=False)

    def _places(self) -> np.ndarray:
        return self.ranks.rank * self.layout.per_rank + np.arange(self.layout.per_rank)

    def _own(self, batch: GlobalBatch) -> np.ndarray:
        """Padding repeats the last sample with a weight of zero, so that every rank makes the same calls."""
        return batch.indices[np.minimum(self._places(), len(batch.indices) - 1)]

    def _load(self, batches: Iterable[GlobalBatch]) -> Iterator[Loaded]:
        places, size = self._places(), self.layout.micro_batch_size
        batches, ahead = tee(batches)
        fetched = self.stream.read(list(dict.fromkeys(self._own(batch).tolist())) for batch in ahead)
        for batch, samples in zip(batches, fetched, strict=True):
            samples += samples[-1:] * (len(places) - len(samples))
            if batch.seed is None:
                seeds = [derived_seed(self.evaluation_seed, sample.key) for sample in samples]
            else:
                seeds = [derived_seed(batch.seed, place) for place in places.tolist()]
            indices = self._own(batch)
            weights = (places < len(batch.indices)) / len(batch.indices)
            parts = [slice(start, start + size) for start in range(0, len(places), size)]
            yield batch, [self._stacked(indices[p], samples[p], seeds[p], weights[p]) for p in parts]

    def _stacked(
        self, indices: np.ndarray, samples: list[Sample], seeds: list[int], weights: np.ndarray
    ) -> MicroBatch:
        device = self.ranks.device
        truth = features = None
        if self.task:
            examples = list(map(self.task.example, samples, indices.tolist(), seeds))
            samples = [sample for sample, _ in examples]
            truth = sent(torch.tensor(np.stack([each for _, each in examples]), dtype=torch.float32), device)
        if self.features:
            rows = [self.features[index] for index in indices.tolist()]
            features = Features(*map(torch.cat, zip(*rows, strict=True))).to(device)
        batch = batch_of(self.data, indices, samples, seeds).to(device)
        return MicroBatch(batch, sent(torch.tensor(weights, dtype=torch.float32), device), truth, features)

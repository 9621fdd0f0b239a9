"""From a global batch to this rank's micro-batches, on its device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch

from brainscale.models.context import Neighbours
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
    neighbours: Neighbours | None = None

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

    def _needed(self, batch: GlobalBatch) -> list[int]:
        own = self._own(batch)
        return list(dict.fromkeys((self.neighbours.needed(own) if self.neighbours else own).tolist()))

    def _load(self, batches: Iterable[GlobalBatch]) -> Iterator[Loaded]:
        batches, ahead = tee(batches)
        for batch, samples in zip(batches, self.stream.read(map(self._needed, ahead)), strict=True):
            fetched = dict(zip(self._needed(batch), samples, strict=True))
            parts = self._places().reshape(-1, self.layout.micro_batch_size)
            yield batch, [self._micro_batch(batch, places, fetched) for places in parts]

    def _seeds(self, batch: GlobalBatch, samples: list[Sample], places: np.ndarray) -> list[int]:
        if batch.seed is None:
            return [derived_seed(self.evaluation_seed, sample.key) for sample in samples]
        return [derived_seed(batch.seed, place) for place in places.tolist()]

    def _micro_batch(self, batch: GlobalBatch, places: np.ndarray, fetched: dict[int, Sample]) -> MicroBatch:
        device, indices = self.ranks.device, batch.indices[np.minimum(places, len(batch.indices) - 1)]
        samples = [fetched[index] for index in indices.tolist()]
        seeds = self._seeds(batch, samples, places)
        truth = features = None
        if self.task:
            examples = list(map(self.task.example, samples, indices.tolist(), seeds))
            samples = [sample for sample, _ in examples]
            truth = sent(torch.tensor(np.stack([each for _, each in examples]), dtype=torch.float32), device)
        if self.features:
            rows = [self.features[index] for index in indices.tolist()]
            features = Features(*map(torch.cat, zip(*rows, strict=True))).to(device)

        def windows(chosen: np.ndarray) -> Batch:
            """A window may serve several places of the batch, so its index gives it its seed."""
            own = [fetched[index] for index in chosen.tolist()]
            return batch_of(self.data, chosen, own, self._seeds(batch, own, chosen))

        stacked = (
            self.neighbours.batch(indices, windows)
            if self.neighbours
            else batch_of(self.data, indices, samples, seeds)
        )
        weights = torch.tensor((places < len(batch.indices)) / len(batch.indices), dtype=torch.float32)
        return MicroBatch(stacked.to(device), sent(weights, device), truth, features)

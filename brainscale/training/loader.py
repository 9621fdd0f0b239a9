"""Feeding samples to the ranks, in steps and in whole passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import tee

import numpy as np
import torch
from torch import Tensor

from brainscale.data.cohorts import Cohorts, Stream
from brainscale.data.store import Sample
from brainscale.errors import BrainscaleError
from brainscale.evaluation.tasks import Task
from brainscale.models.blocks import fixed_weights
from brainscale.models.context import Neighbours
from brainscale.models.heads import Head
from brainscale.models.inputs import (
    Average,
    Batch,
    Features,
    OfSample,
    Product,
    affordable_samples,
    sent,
    total_of,
)
from brainscale.models.objective import MicroBatch
from brainscale.runtime.seeds import derived_seed
from brainscale.training.ranks import Ranks

# Which samples each step takes. A global batch is always of one kind of input.

# The default size of the cache on disk. The order cannot follow `compute`, which may change on resuming.
_MOST_SHUFFLED_BYTES = 2**33
_BLOCKS_TOGETHER = 4


@dataclass(frozen=True)
class GlobalBatch:
    """Indices into the data, and the seed of the batch's randomness where it is for training."""

    indices: np.ndarray
    seed: int | None = None


def _even_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """A shortfall is spread over the batches: a tiny last one would be a noisy step with no negatives."""
    return np.array_split(indices, math.ceil(len(indices) / batch_size))


def _shuffled(indices: np.ndarray, run: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffles runs of consecutive samples, which begin elsewhere in each epoch."""
    if run == 1:
        return rng.permutation(indices)
    runs = np.split(np.sort(indices), range(rng.integers(run) + 1, len(indices), run))
    return np.concatenate([runs[place] for place in rng.permutation(len(runs))])


def _batches_by_blocks(
    indices: np.ndarray, blocks: np.ndarray, batch_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each place in the batch takes its own stretch of the shuffled blocks, and shuffles a few at a time.

    A worker has the same places in every step, so it reads whole blocks, however many workers there are.
    """
    known, own = np.unique(blocks[indices], return_inverse=True)
    turns = rng.permutation(len(known))[own] // _BLOCKS_TOGETHER
    order, count = (
        indices[np.lexsort((rng.random(len(indices)), turns))],
        math.ceil(len(indices) / batch_size),
    )
    return [order[step::count] for step in range(count)]


def shuffled_blocks(data: Cohorts, indices: np.ndarray) -> np.ndarray | None:
    """Each sample's block, if these samples are too many to be shuffled singly."""
    return data.blocks if data.stored_bytes[indices].sum() > _MOST_SHUFFLED_BYTES else None


def _epoch(
    kinds: Sequence[np.ndarray],
    batch_size: int,
    run: int,
    blocks: np.ndarray | None,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    batches = []
    for indices in kinds:
        if blocks is None or run > 1:
            batches += _even_batches(_shuffled(indices, run, rng), batch_size)
        else:
            batches += _batches_by_blocks(indices, blocks, batch_size, rng)
    if len(kinds) == 1:
        return batches
    order = rng.permutation(len(batches))
    if blocks is not None:  # the kinds take turns at random, and each keeps its own order
        counts = [math.ceil(len(indices) / batch_size) for indices in kinds]
        order = np.repeat(np.arange(len(kinds)), counts)[order].argsort(kind="stable").argsort()
    return [batches[place] for place in order]


def training_batches(
    kinds: Sequence[np.ndarray],
    batch_size: int,
    seed: int,
    steps: range,
    run: int = 1,
    blocks: np.ndarray | None = None,
) -> Iterator[GlobalBatch]:
    """Each epoch visits every sample of each kind once. A step's batch depends on the seed and step alone.

    Samples come in runs of `run`, so that those with context share most of it. With `blocks`, which has
    each sample's, they are shuffled by blocks.
    """
    per_epoch = sum(math.ceil(len(indices) / batch_size) for indices in kinds)
    batches = None
    for step in steps:
        epoch, position = divmod(step - 1, per_epoch)
        if batches is None or position == 0:
            batches = _epoch(kinds, batch_size, run, blocks, np.random.default_rng([seed, epoch]))
        yield GlobalBatch(batches[position], derived_seed(seed, step))


def evaluation_batches(kinds: Sequence[np.ndarray], batch_size: int) -> list[GlobalBatch]:
    return [GlobalBatch(batch) for indices in kinds for batch in _even_batches(indices, batch_size)]


# From a global batch to this rank's micro-batches, on its device.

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


def batch_of(
    data: Cohorts,
    indices: np.ndarray,
    samples: Sequence[Sample],
    seeds: Sequence[int],
    device: torch.device | str = "cpu",
) -> Batch:
    units = data.kind_of(indices[0]).units
    return Batch.of(samples, tuple(seeds), data.repetition_times(indices), units, device)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, MicroBatch | Batch | tuple | list):
        for part in value if isinstance(value, tuple | list) else vars(value).values():
            yield from _tensors(part)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps the memory of each stream apart."""
    return torch.cuda.Stream(device)


def _beside_the_step(loaded: Iterator[Loaded], steps: torch.cuda.Stream) -> Loaded | None:
    """Copies the next micro-batches to the GPU on another stream than that of the `steps`."""
    copies = _copy_stream(steps.device)
    with torch.cuda.stream(copies):
        ready = next(loaded, None)
    copies.synchronize()  # only the loader's thread waits
    for tensor in _tensors(ready):
        tensor.record_stream(steps)  # or its memory could take the next copy while a step still reads it
    return ready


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
        loaded, device = self._load(batches), self.ranks.device
        fetch: Callable[[], Loaded | None] = partial(next, loaded, None)
        if device.type == "cuda":
            fetch = partial(_beside_the_step, loaded, torch.cuda.current_stream(device))
        thread = ThreadPoolExecutor(1, "batches")
        try:
            coming = thread.submit(fetch)
            while ready := coming.result():
                coming = thread.submit(fetch)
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
            return batch_of(self.data, chosen, own, self._seeds(batch, own, chosen), device)

        stacked = (
            self.neighbours.batch(indices, windows)
            if self.neighbours
            else batch_of(self.data, indices, samples, seeds, device)
        )
        weights = torch.tensor((places < len(batch.indices)) / len(batch.indices), dtype=torch.float32)
        stacked = replace(stacked.to(device), step_seed=batch.seed)
        return MicroBatch(stacked, sent(weights, device), truth, features)


# The passes over the samples that come before and after a stage's steps. The ranks share the work.

_READ_TOGETHER = 4


@dataclass(frozen=True)
class Passes:
    """Samples go through one by one, so the results do not depend on the number of ranks."""

    data: Cohorts
    stream: Stream
    ranks: Ranks
    seed: int
    bf16: bool

    def _batches(self, indices: list[int]) -> Iterator[tuple[int, Batch]]:
        groups = [indices[start : start + _READ_TOGETHER] for start in range(0, len(indices), _READ_TOGETHER)]
        samples = (sample for group in self.stream.read(groups) for sample in group)
        for index, sample in zip(indices, samples, strict=True):
            seeds = [derived_seed(self.seed, sample.key)]
            yield index, batch_of(self.data, np.array([index]), [sample], seeds, self.ranks.device)

    def _affordable(self, indices: np.ndarray) -> int:
        kind = self.data.kind_of(indices[0])
        lengths = self.data.samples.length[self.data.kind_numbers == self.data.kind_numbers[indices[0]]]
        values = len(kind.units) * kind.spec["windows"]["per_sample"] * lengths.mean()
        return affordable_samples(values)

    def _finite(self, index: int, term: Tensor | Product) -> Tensor | Product:
        if not all(each.isfinite().all() for each in _tensors(term)):
            raise BrainscaleError(
                f"The sample {self.data.samples.key.iloc[index]} gives values that are not finite. Check "
                "its recording, or set clean.standardize."
            )
        return term

    def average(self, indices: np.ndarray) -> Average:
        """The samples are of one kind."""

        @fixed_weights()
        def mean(function: OfSample, most: int | None) -> Tensor:
            chosen = np.random.default_rng(self.seed).permutation(indices)[
                : most or self._affordable(indices)
            ]
            own = chosen[self.ranks.rank :: self.ranks.size].tolist()
            batches = self._batches(own or chosen[:1].tolist())  # a rank without any needs the shape
            total = total_of(self._finite(index, function(batch)) for index, batch in batches)
            return self.ranks.sum(total * bool(own)) / len(chosen)

        return Average(mean, len(indices))

    @torch.no_grad()
    @fixed_weights()
    def rows(self, indices: np.ndarray, function: Callable[[Batch], Tensor], size: int) -> Tensor:
        """A function's row for each sample, on the CPU of every rank. It is given batches of `size` samples.

        The last sample fills up the last round, so that every rank makes the same calls.
        """
        ranks = self.ranks
        padded = np.pad(indices, (0, -len(indices) % (size * ranks.size)), "edge")
        own = padded.reshape(-1, ranks.size, size)[:, ranks.rank]
        found = []
        for chosen, samples in zip(own, self.stream.read(own.tolist()), strict=True):
            seeds = [derived_seed(self.seed, sample.key) for sample in samples]
            batch = batch_of(self.data, chosen, samples, seeds, ranks.device)
            found.append(ranks.concatenate(function(batch)).cpu())
        return torch.cat(found)[: len(indices)]

    def sample_rows(
        self, indices: np.ndarray, size: int, seed: int, function: Callable[[Batch], Tensor], most: int
    ) -> Tensor:
        """As `rows`, for a seeded choice of at most `most` of the samples."""
        return self.rows(np.sort(np.random.default_rng(seed).permutation(indices)[:most]), function, size)

    @torch.no_grad()
    def _features(self, model: Head, indices: list[int]) -> list[Features]:
        with torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=self.bf16):
            return [model.extract_features(batch) for _, batch in self._batches(indices)]

    @fixed_weights()
    def add_features(self, model: Head, indices: np.ndarray, known: dict[int, Features], budget: int) -> bool:
        """Adds a frozen head's features of `indices` to `known`, on every rank, unless they would not fit."""
        missing = [index for index in indices.tolist() if index not in known]
        if not missing:
            return True
        (first,) = self._features(model, missing[:1])
        size = max(1, sum(part.nbytes for part in first))
        if size * (len(known) + len(missing)) > budget:
            return False
        # In rounds, so that what is in transit stays small beside the budget.
        ranks = self.ranks
        per_rank = min(max(1, budget // (8 * size * ranks.size)), -(-len(missing) // ranks.size))
        for start in range(0, len(missing), per_rank * ranks.size):
            wanted = missing[start : start + per_rank * ranks.size]
            own = self._features(model, wanted[ranks.rank * per_rank :][:per_rank])
            own += [first] * (per_rank - len(own))
            gathered = [ranks.concatenate(torch.cat(parts)).cpu() for parts in zip(*own, strict=True)]
            for row, index in enumerate(wanted):
                known[index] = Features(*(part[row : row + 1] for part in gathered))
        return True

"""Which samples each step takes. A global batch is always of one kind of input."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from brainscale.seeds import derived_seed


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


def _epoch(
    kinds: Sequence[np.ndarray], batch_size: int, run: int, rng: np.random.Generator
) -> list[np.ndarray]:
    batches = [
        batch for indices in kinds for batch in _even_batches(_shuffled(indices, run, rng), batch_size)
    ]
    return batches if len(kinds) == 1 else [batches[place] for place in rng.permutation(len(batches))]


def training_batches(
    kinds: Sequence[np.ndarray], batch_size: int, seed: int, steps: range, run: int = 1
) -> Iterator[GlobalBatch]:
    """Each epoch visits every sample of each kind once. A step's batch depends on the seed and step alone.

    Samples come in runs of `run`, so that those with context share most of it.
    """
    per_epoch = sum(math.ceil(len(indices) / batch_size) for indices in kinds)
    batches = None
    for step in steps:
        epoch, position = divmod(step - 1, per_epoch)
        if batches is None or position == 0:
            batches = _epoch(kinds, batch_size, run, np.random.default_rng([seed, epoch]))
        yield GlobalBatch(batches[position], derived_seed(seed, step))


def evaluation_batches(kinds: Sequence[np.ndarray], batch_size: int) -> list[GlobalBatch]:
    return [GlobalBatch(batch) for indices in kinds for batch in _even_batches(indices, batch_size)]

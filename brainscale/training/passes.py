"""The passes over the samples that come before and after a stage's steps. The ranks share the work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from brainscale.errors import BrainscaleError
from brainscale.models.heads import Head
from brainscale.models.inputs import Average, Batch, Features, affordable_samples
from brainscale.seeds import derived_seed
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.stream import Stream
from brainscale.training.loader import batch_of
from brainscale.training.ranks import Ranks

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
            batch = batch_of(self.data, np.array([index]), [sample], [derived_seed(self.seed, sample.key)])
            yield index, batch.to(self.ranks.device)

    def _affordable(self, indices: np.ndarray) -> int:
        kind = self.data.kind_of(indices[0])
        lengths = self.data.samples.length[self.data.kind_numbers == self.data.kind_numbers[indices[0]]]
        values = len(kind.units) * kind.spec["windows"]["per_sample"] * lengths.mean()
        return affordable_samples(values)

    @torch.no_grad()
    def mean(
        self, indices: np.ndarray, function: Callable[[int, Batch], Tensor], most: int | None = None
    ) -> Tensor:
        """Of what a function gives for a sample's index and its batch of one. The samples are of one kind."""
        chosen = np.random.default_rng(self.seed).permutation(indices)[: most or self._affordable(indices)]
        own = chosen[self.ranks.rank :: self.ranks.size].tolist()
        total: Tensor | float = 0.0
        for index, batch in self._batches(own or chosen[:1].tolist()):  # a rank without any needs the shape
            values = function(index, batch)
            if not values.isfinite().all():
                raise BrainscaleError(
                    f"The sample {self.data.samples.key.iloc[index]} gives values that are not finite. Check "
                    "its recording, or set clean.standardize."
                )
            total = values.double() * bool(own) + total
        assert isinstance(total, Tensor)
        return self.ranks.sum(total) / len(chosen)

    def average(self, indices: np.ndarray) -> Average:
        def average(function: Callable[[Batch], Tensor], most: int | None = None) -> Tensor:
            return self.mean(indices, lambda _, batch: function(batch), most)

        return Average(average, len(indices))

    @torch.no_grad()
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
            batch = batch_of(self.data, chosen, samples, seeds).to(ranks.device)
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

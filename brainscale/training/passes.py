"""The passes over the samples that come before a stage's first step. The ranks share the work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from brainscale.errors import BrainscaleError
from brainscale.models.heads import Head
from brainscale.models.inputs import Batch, Encoded
from brainscale.models.whitening import Average
from brainscale.shards.stream import Stream
from brainscale.training.ranks import Ranks

# What is fitted in closed form uses this many samples, or fewer where they hold more than this many values.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_VALUES = 256, 32, 2**30
_READ_TOGETHER = 4


@dataclass(frozen=True)
class Passes:
    """Samples go through one by one, so the results do not depend on the number of ranks."""

    stream: Stream
    ranks: Ranks
    seed: int
    bf16: bool

    def _batches(self, indices: list[int]) -> Iterator[tuple[int, Batch]]:
        groups = [indices[start : start + _READ_TOGETHER] for start in range(0, len(indices), _READ_TOGETHER)]
        samples = (sample for group in self.stream.read(groups) for sample in group)
        return ((index, Batch.of([sample])) for index, sample in zip(indices, samples, strict=True))

    def average(self, indices: np.ndarray, encodings: dict[int, Encoded] | None = None) -> Average:
        store = self.stream.store
        values = len(store.units) * store.spec["windows"]["per_sample"] * store.samples.length.mean()
        count = int(np.clip(_MOST_VALUES // values, _FEWEST_SAMPLES, _MOST_SAMPLES))
        chosen = np.random.default_rng(self.seed).permutation(indices)[:count].tolist()
        own = chosen[self.ranks.rank :: self.ranks.size]

        @torch.no_grad()
        def average(function: Callable[[Batch], Tensor]) -> Tensor:
            total: Tensor | float = 0.0
            for index, batch in self._batches(own or chosen[:1]):  # a rank without samples needs the shape
                values = function(replace(batch, encoded=(encodings or {}).get(index)).to(self.ranks.device))
                if not values.isfinite().all():
                    raise BrainscaleError(
                        f"The sample {store.samples.key.iloc[index]} gives values that are not finite. Check "
                        "its recording, or set clean.standardize."
                    )
                total = values.double() * bool(own) + total
            assert isinstance(total, Tensor)
            return self.ranks.sum(total) / len(chosen)

        return average

    @torch.no_grad()
    def encode(self, model: Head, indices: np.ndarray, known: dict[int, Encoded], budget: int) -> bool:
        """Adds the frozen encodings of `indices` to `known`, on every rank, unless they would not fit."""

        def encoded(wanted: list[int]) -> dict[int, Encoded]:
            with torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=self.bf16):
                found = (
                    (index, model.describe(batch.to(self.ranks.device)))
                    for index, batch in self._batches(wanted)
                )
                return {
                    index: Encoded(*(part.cpu().contiguous() for part in parts)) for index, parts in found
                }

        missing = [index for index in indices.tolist() if index not in known]
        size = sum(part.nbytes for parts in encoded(missing[:1]).values() for part in parts)
        if size * (len(known) + len(missing)) > budget:
            return False
        # In rounds, so that what is in transit stays small beside the budget.
        for part in np.array_split(missing, 1 + 8 * size * len(missing) // max(budget, 1)):
            for found in self.ranks.exchange(encoded(part[self.ranks.rank :: self.ranks.size].tolist())):
                known |= found
        return True

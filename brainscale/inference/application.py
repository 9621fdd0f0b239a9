"""A model and the data that it is applied to, and the passes over their samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from brainscale.inference.adaptation import embedding_model
from brainscale.inference.batches import batch_size, sample_average
from brainscale.inference.model_folder import Trained
from brainscale.inference.sources import Source
from brainscale.models.building import Model
from brainscale.progress import ProgressBar

T = TypeVar("T")
# From the indices of some samples to a result for each of their batches.
Pass = Callable[[np.ndarray], Iterator[T]]


@dataclass
class Application:
    """It does the work in this process. `spreading.py` has one that gives it to workers."""

    model: Trained
    source: Source

    @cached_property
    def embedder(self) -> Model:
        model, source = self.model, self.source
        average = sample_average(
            len(source.samples), lambda indices: (each.to(model.device) for each in source.singly(indices))
        )
        return embedding_model(model, source.spec, average)

    def results(self, make_pass: Callable[["Application"], Pass[T]], indices: np.ndarray) -> Iterator[T]:
        """Each batch's, in order. `make_pass` is called wherever the model runs, so it must be picklable."""
        return make_pass(self)(indices)

    def shown(
        self, label: str, make_pass: Callable[["Application"], Pass[T]], indices: np.ndarray
    ) -> Iterator[T]:
        """`results`, with a progress bar."""
        size = batch_size(self.source.spec)
        with ProgressBar(label, len(indices)) as bar:
            for batches, result in enumerate(self.results(make_pass, indices), 1):
                yield result
                bar.show(min(batches * size, len(indices)))

"""Applying a model on several workers under Ray. Import it after `RayRuntime.start`.

The samples go out in pieces of whole batches. Each batch is the one that a single process would make, so the
results do not depend on the number of workers.
"""

import logging
import math
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, UserError
from brainscale.inference.data_source import DataSource, batch_size
from brainscale.inference.model_folder import Allowed, Trained
from brainscale.inference.predict import Inference, Pass, T
from brainscale.launch.ray_launcher import worker_needs
from brainscale.models.blocks import fixed_weights
from brainscale.runtime import ray_workers
from brainscale.runtime.ray_workers import PIECES_PER_WORKER, Crash, WorkerPool

log = logging.getLogger(__name__)

# A piece's results wait in memory, and its work is lost with its worker.
_MOST_SAMPLES, _MOST_VALUES = 256, 2**27
_RECORDINGS_PER_PIECE = 4


def pieces_of(source: DataSource, indices: np.ndarray, workers: int) -> list[np.ndarray]:
    shape, size = source.spec.shape, batch_size(source.spec)
    most: float = min(_MOST_SAMPLES, _MOST_VALUES / (len(source.units) * shape.windows * shape.longest))
    if not source.is_store:  # a recording that lies in two pieces is read twice
        most = max(most, _RECORDINGS_PER_PIECE * len(source.samples) / source.samples.recording.nunique())
    length = size * math.ceil(min(most, len(indices) / (PIECES_PER_WORKER * workers)) / size)
    return [indices[start : start + length] for start in range(0, len(indices), length)]


@dataclass(frozen=True)
class _Setup:
    """A worker reads the model from its folder, which imports any classes of the user's."""

    url: str
    checksums: dict[str, str]
    allow_code: Allowed
    member: str | None
    source: DataSource
    device: str
    threads: int
    directory: str


class _LoadedModel:
    """A worker's function, from a pickled maker of a pass and some samples to their batches' results."""

    def __init__(self, setup: _Setup) -> None:
        if os.path.isdir(setup.directory):  # a model may name its classes from there
            os.chdir(setup.directory)
        torch.set_num_threads(setup.threads)
        model = Trained.load(setup.url, setup.allow_code, setup.member)
        if model.config["checksums"] != setup.checksums:
            raise UserError(f"The model at {setup.url} was replaced while it was in use. Run this again.")
        model.module.to(setup.device)
        self._inference = Inference(model, setup.source)
        self._passes: dict[bytes, Pass[Any]] = {}

    @fixed_weights()
    def __call__(self, piece: tuple[bytes, np.ndarray]) -> list[Any]:
        pickled_maker, indices = piece
        if pickled_maker not in self._passes:
            self._passes[pickled_maker] = pickle.loads(pickled_maker)(self._inference)
        return list(self._passes[pickled_maker](indices))


class DistributedInference(Inference):
    """Gives the batches to a pool of workers, each of which holds the model."""

    def __init__(self, model: Trained, source: DataSource, compute: Compute) -> None:
        super().__init__(model, source)
        needs = worker_needs(compute)
        fewest, most = compute.worker_range
        count = ray_workers.wait_for_room(needs, fewest, most)
        cores = [node.get("CPU", 0) for node in ray_workers.nodes().values()]
        threads = compute.threads or max(1, int(min(sum(cores) / count, max(cores))))
        device = "cuda" if "GPU" in needs else "cpu"
        checksums = model.config["checksums"]
        setup = _Setup(
            model.url, checksums, model.allow_code, model.member, source, device, threads, os.getcwd()
        )
        self._count = min(most, len(pieces_of(source, np.arange(len(source.samples)), most)))
        log.info(f"Starting {self._count} {'GPU' if device == 'cuda' else 'CPU'} worker(s)")
        self._pool = WorkerPool(partial(_LoadedModel, setup), needs, compute.restarts, self._count)

    def results(self, make_pass: Callable[[Inference], Pass[T]], indices: np.ndarray) -> Iterator[T]:
        maker = pickle.dumps(make_pass)
        pieces = [(maker, piece) for piece in pieces_of(self.source, indices, self._count)]
        for (_, piece), found in self._pool.map(pieces, in_order=True):
            if isinstance(found, Crash):
                first = self.source.samples.key.iloc[piece[0]]
                raise BrainscaleError(
                    f"A worker died each time at the {len(piece)} sample(s) from {first} on. It may need "
                    f"more memory, so try fewer workers. The cause: {found.cause}"
                )
            yield from found

    def close(self) -> None:
        self._pool.close()

"""Applying a model on several workers under Ray. Import it after `RayRuntime.start`.

The samples go out in pieces of whole batches. Each batch is the one that a single process would make, so the
results do not depend on the number of workers.
"""

import logging
import math
import os
import pickle
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch

from brainscale import imports
from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, UserError
from brainscale.inference.application import Application, Pass, T
from brainscale.inference.batches import batch_size
from brainscale.inference.model_folder import Allowed, Trained
from brainscale.inference.sources import Source
from brainscale.ray_runtime import capacity
from brainscale.training.ray_launcher import worker_needs

log = logging.getLogger(__name__)

# A piece's results wait in memory, and its work is lost with its worker.
_MOST_SAMPLES, _MOST_VALUES = 256, 2**27
# So that all workers end at about the same time, and a slow one holds up nobody until this many are waiting.
_PIECES_PER_WORKER = 4
_RECORDINGS_PER_PIECE = 4
_POLL_SECONDS = 10


def pieces_of(source: Source, indices: np.ndarray, workers: int) -> list[np.ndarray]:
    shape, size = source.spec.shape, batch_size(source.spec)
    most: float = min(_MOST_SAMPLES, _MOST_VALUES / (len(source.units) * shape.windows * shape.longest))
    if not source.is_store:  # a recording that lies in two pieces is read twice
        most = max(most, _RECORDINGS_PER_PIECE * len(source.samples) / source.samples.recording.nunique())
    length = size * math.ceil(min(most, len(indices) / (_PIECES_PER_WORKER * workers)) / size)
    return [indices[start : start + length] for start in range(0, len(indices), length)]


@dataclass(frozen=True)
class _Setup:
    """A worker reads the model from its folder, which imports any classes of the user's."""

    url: str
    checksums: dict[str, str]
    allow_code: Allowed
    member: str | None
    source: Source
    device: str
    threads: int
    directory: str


class _Worker:
    def load(self, setup: _Setup) -> None:
        imports.claim_process()
        if os.path.isdir(setup.directory):  # a model may name its classes from there
            os.chdir(setup.directory)
        torch.set_num_threads(setup.threads)
        model = Trained.load(setup.url, setup.allow_code, setup.member)
        if model.config["checksums"] != setup.checksums:
            raise UserError(f"The model at {setup.url} was replaced while it was in use. Run this again.")
        model.module.to(setup.device)
        self._application = Application(model, setup.source)
        self._passes: dict[bytes, Pass[Any]] = {}

    def apply(self, pickled_maker: bytes, indices: np.ndarray) -> list[Any]:
        if pickled_maker not in self._passes:
            self._passes[pickled_maker] = pickle.loads(pickled_maker)(self._application)
        return list(self._passes[pickled_maker](indices))


class SpreadApplication(Application):
    """A worker that dies is replaced, and its piece is done again. Those that find no room are not missed."""

    def __init__(self, model: Trained, source: Source, compute: Compute) -> None:
        super().__init__(model, source)
        self._compute = compute
        self._needs = worker_needs(compute)
        fewest, most = compute.worker_range
        count = capacity.wait_for_room(self._needs, fewest, most)
        cores = [node.get("CPU", 0) for node in capacity.nodes().values()]
        threads = compute.threads or max(1, int(min(sum(cores) / count, max(cores))))
        device = "cuda" if "GPU" in self._needs else "cpu"
        checksums = model.config["checksums"]
        self._setup = ray.put(
            _Setup(model.url, checksums, model.allow_code, model.member, source, device, threads, os.getcwd())
        )
        self._idle: list[Any] = []
        # By the answer that is awaited: the worker, and the number of its piece, or None while it loads.
        self._busy: dict[Any, tuple[Any, int | None]] = {}
        self._count = min(most, len(pieces_of(source, np.arange(len(source.samples)), most)))
        log.info(f"Starting {self._count} {'GPU' if device == 'cuda' else 'CPU'} worker(s)")
        for _ in range(self._count):
            self._start_worker()

    def _start_worker(self) -> None:
        remote: Any = ray.remote(_Worker)
        needs = {"num_cpus": self._needs["CPU"], "num_gpus": self._needs.get("GPU", 0)}
        worker = remote.options(scheduling_strategy="SPREAD", **needs).remote()
        self._busy[worker.load.remote(self._setup)] = worker, None

    def results(self, make_pass: Callable[[Application], Pass[T]], indices: np.ndarray) -> Iterator[T]:
        maker = pickle.dumps(make_pass)
        pieces = pieces_of(self.source, indices, self._count)
        waiting = list(range(len(pieces)))
        done: dict[int, list[T]] = {}
        failures: Counter[int | None] = Counter()
        for wanted in range(len(pieces)):
            while wanted not in done:
                while self._idle and waiting and waiting[0] < wanted + _PIECES_PER_WORKER * self._count:
                    worker, number = self._idle.pop(), waiting.pop(0)
                    self._busy[worker.apply.remote(maker, pieces[number])] = worker, number
                answer = self._next_answer()
                worker, piece = self._busy.pop(answer)
                try:
                    found = ray.get(answer)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from error
                except ray.exceptions.RayError as error:
                    failures[piece] += 1
                    self._replace(worker, None if piece is None else pieces[piece], failures[piece], error)
                    if piece is not None:
                        insort(waiting, piece)
                    continue
                self._idle.append(worker)
                if piece is not None:
                    done[piece] = found
            yield from done.pop(wanted)

    def _next_answer(self) -> Any:
        while True:
            ready, _ = ray.wait(list(self._busy), timeout=_POLL_SECONDS)
            if ready:
                return ready[0]
            if not capacity.room(self._needs):  # Ray would wait for ever
                capacity.wait_for_room(self._needs, 1, 1)

    def _replace(self, worker: Any, piece: np.ndarray | None, failures: int, error: Exception) -> None:
        """`failures` is how often a worker has died on this piece, or while loading."""
        ray.kill(worker)
        if piece is None:
            place, allowed = "loading the model", self._compute.restarts * self._count
        else:
            place = f"the {len(piece)} sample(s) from {self.source.samples.key.iloc[piece[0]]} on"
            allowed = self._compute.restarts
        if failures > allowed:
            raise BrainscaleError(
                f"A worker died {failures} time(s) at {place}. It may need more memory, so try fewer "
                f"workers. The cause: {error}"
            )
        log.warning(f"A worker died at {place}, and another takes its place")
        self._start_worker()

    def close(self) -> None:
        for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
            ray.kill(worker)

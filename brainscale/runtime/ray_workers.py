"""Ray's workers: how many fit, and a pool of them. Import this after `RayRuntime.start`."""

import logging
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state

from brainscale.errors import BrainscaleError, UserError
from brainscale.runtime import ray_runtime

log = logging.getLogger(__name__)


# How many workers the nodes have room for. Ray itself would wait for ever, and in silence.

Resources = dict[str, float]

_TRY_SECONDS = 10


def draining() -> set[str]:
    """The nodes that are shutting down. They take no new work, and stay a while for what they have."""
    return set(state.get_draining_nodes())


def nodes() -> dict[str, Resources]:
    """Those that can take work."""
    leaving = draining()
    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: node["Resources"] for node in alive if node["NodeID"] not in leaving}


def on_node(node_id: str) -> dict[str, str]:
    """The label selector that holds a task or an actor to a node."""
    return {"ray.io/node-id": node_id}


def room(needs: Resources, among: Iterable[Resources] | None = None) -> int:
    """The workers that would fit on the nodes if they were idle."""
    return sum(
        min(int(round(node.get(name, 0) / amount, 6)) for name, amount in needs.items())
        for node in (nodes().values() if among is None else among)
    )


def _can_place(needs: Resources, count: int) -> bool:
    """A node that has just died is still listed, but takes no reservation. An autoscaler sees the demand."""
    group = ray.util.placement_group([needs] * count)
    try:
        return group.wait(_TRY_SECONDS)
    finally:
        ray.util.remove_placement_group(group)


def wait_for_room(needs: Resources, fewest: int, most: int, stop_requested: Callable[[], bool] = bool) -> int:
    """The number of workers that can start now, or 0 after a request to stop."""
    cluster, enough_at, told = ray_runtime.cluster(), time.monotonic(), ""
    patience = cluster.patience if cluster else 0
    each = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
    while not stop_requested():
        total = room(needs)
        free = room(needs, available_resources_per_node().values())
        for count in dict.fromkeys(max(fewest, min(most, fitting)) for fitting in (total, free)):
            if _can_place(needs, count):
                return count
        shortage = f"the job needs {fewest} worker(s) with {each} each, and the cluster has room for {total}"
        if total >= fewest:
            enough_at, shortage = time.monotonic(), f"{shortage}, but they are busy or do not answer"
        elif time.monotonic() - enough_at > patience:
            raise UserError(
                f"workers: {shortage}. Add nodes, ask for fewer workers, or raise the profile's wait."
            )
        if shortage != told:
            log.warning(f"Waiting: {(told := shortage)}")
    return 0


# A pool of Ray workers that applies one function to many pieces of work, for sharding and for inference.
#
# Import it after `RayRuntime.start`.

# So that all workers end at about the same time, and a slow one holds up nobody until this many are waiting.
PIECES_PER_WORKER = 4
_POLL_SECONDS = 10

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Crash:
    """The result of a piece that killed its worker at every attempt."""

    cause: str


class _Worker:
    def load(self, make_function: Callable[[], Function]) -> None:
        self._function = make_function()

    def apply(self, piece: Any) -> Any:
        return self._function(piece)


class WorkerPool:
    """Starts workers as there is work for them, and replaces those that die.

    A worker that finds no room is not missed, since only those that have loaded are given work. `close` ends
    them all, which frees their GPU memory.

    Parameters
    ----------
    make_function : callable
        Each worker calls it once, to get the function that it applies. It may load a model.
    needs : dict
        The `CPU`, and any `GPU` and `memory`, that each worker reserves.
    retries : int
        How often a piece is done again after its worker died.
    size : int, optional
        The most workers. Unset, as many as the nodes have room for, while nodes come and go.
    """

    def __init__(
        self,
        make_function: Callable[[], Function],
        needs: Resources,
        retries: int,
        size: int | None = None,
    ) -> None:
        self._make_function, self._needs = ray.put(make_function), needs
        self._retries, self._size = retries, size
        self._idle: list[Any] = []
        # By the answer that is awaited: the worker, and the number of its piece, or None while it loads.
        self._busy: dict[Any, tuple[Any, int | None]] = {}

    def map(self, pieces: Sequence[Any], in_order: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yields each piece with its result or its `Crash`. An error in the function is raised here.

        With `in_order`, the workers run only a few pieces ahead, so that few results wait in memory.
        """
        waiting, unfinished = list(range(len(pieces))), dict.fromkeys(range(len(pieces)))
        results: dict[int, Any] = {}
        deaths: Counter[int | None] = Counter()
        while unfinished:
            size = self._size or max(1, room(self._needs))
            end = next(iter(unfinished)) + PIECES_PER_WORKER * size if in_order else len(pieces)
            while self._idle and waiting and waiting[0] < end:
                worker, first = self._idle.pop(), waiting.pop(0)
                self._busy[worker.apply.remote(pieces[first])] = worker, first
            for _ in range(min(size, len(unfinished) - len(results)) - len(self._idle) - len(self._busy)):
                self._start_worker()

            number, result = self._next_answer()
            if isinstance(result, Crash):
                deaths[number] += 1
                if deaths[None] > self._retries * size:
                    raise BrainscaleError(f"Workers keep dying as they start. The cause: {result.cause}")
            if number is None:
                continue
            if isinstance(result, Crash) and deaths[number] <= self._retries:
                insort(waiting, number)
                continue
            results[number] = result
            while unfinished and (ready := next(iter(unfinished)) if in_order else number) in results:
                del unfinished[ready]
                yield pieces[ready], results.pop(ready)

    def _start_worker(self) -> None:
        remote: Any = ray.remote(_Worker)
        worker = remote.options(
            num_cpus=self._needs["CPU"],
            num_gpus=self._needs.get("GPU", 0),
            memory=self._needs.get("memory"),
            scheduling_strategy="SPREAD",
        ).remote()
        self._busy[worker.load.remote(self._make_function)] = worker, None

    def _next_answer(self) -> tuple[int | None, Any]:
        """Waits until a worker has finished or died, and gives the number of its piece and the result."""
        while not (ready := ray.wait(list(self._busy), timeout=_POLL_SECONDS)[0]):
            if not room(self._needs):  # Ray would wait for ever
                wait_for_room(self._needs, 1, 1)
        worker, number = self._busy.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            log.warning("A worker died, and another takes its place")
            ray.kill(worker)
            return number, Crash(str(error))
        self._idle.append(worker)
        return number, result

    def close(self) -> None:
        """Ends the workers."""
        if ray.is_initialized():  # after Ray has been shut down, a call would start it again
            for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
                ray.kill(worker)

"""Training under Ray: as many workers as fit, anew after a failure. Import it after `RayRuntime.start`."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, UserError
from brainscale.launch.display import Display
from brainscale.launch.worker_group import RemoteMonitor, WorkerGroup
from brainscale.runtime import ray_runtime, ray_workers, signals, storage
from brainscale.runtime.progress import console
from brainscale.training.ranks import Ranks, uses_gpus
from brainscale.training.run import Work
from brainscale.training.run_folder import Line

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_COUNTS = 15
_SECONDS_BETWEEN_DRAIN_CHECKS = 1

# Groups take their places one at a time. Otherwise two would count the same free room.
_placing = threading.Lock()


def _train(work: Work, max_steps: int | None, directory: str, ranks: Ranks, monitor: RemoteMonitor) -> None:
    if os.path.isdir(directory):  # a job names its own classes from there, and Ray Train starts elsewhere
        os.chdir(directory)
    from brainscale.training.worker import run_stages  # DeepSpeed picks its device on import

    run_stages(work, max_steps, ranks, monitor)


def worker_needs(compute: Compute, groups: int = 1) -> ray_workers.Resources:
    """What each worker reserves."""
    resources = ray.cluster_resources()
    fewest, most = compute.worker_range
    found = int(resources.get("GPU", 0))
    gpus = compute.device == "cuda" or (compute.device == "auto" and found > 0)
    if ray_runtime.cluster():  # whose head need have no GPU, and whose nodes may be yet to come
        return {"CPU": 1, "GPU": 1} if gpus else {"CPU": 1}
    if gpus:
        gpus = uses_gpus(compute)
        if gpus and found < fewest:
            raise UserError(
                f"compute.workers asks for {fewest}, but there are {found} GPU(s). Use one per GPU, "
                "or device: cpu."
            )
    # On one machine, workers may outnumber the cores.
    cores = min(1, math.floor(100 * resources["CPU"] / (most * groups)) / 100)
    return {"CPU": cores} | ({"GPU": 1} if gpus else {})


class _NodeChanges:
    """Finds a reason to checkpoint and start the workers again."""

    def __init__(self, needs: ray_workers.Resources, could_grow: bool) -> None:
        self._needs = needs
        self._could_grow = could_grow
        self._room = ray_workers.room(needs)
        self._counted = self._checked = time.monotonic()
        self.in_use: set[str] = set()
        self.reason = ""

    def seen(self) -> bool:
        if not self.reason:
            self.reason = self._look()
            if self.reason:
                log.info(self.reason)
        return bool(self.reason)

    def _look(self) -> str:
        now = time.monotonic()
        if now - self._checked > _SECONDS_BETWEEN_DRAIN_CHECKS:
            self._checked = now
            if self.in_use & ray_workers.draining():
                return "A node is shutting down, and training goes on without it"
        if self._could_grow and now - self._counted > _SECONDS_BETWEEN_COUNTS:
            self._counted = now
            before = self._room
            self._room = ray_workers.room(self._needs)
            if self._room > before:
                return "More nodes have joined, and training goes on with them"
        return ""


@dataclass
class _Supervisor:
    """Keeps one group of workers at its work. The run folder alone says where each start goes on from."""

    compute: Compute
    needs: ray_workers.Resources  # of each worker
    make_group: Callable[[int], WorkerGroup]  # of this size
    stop_requested: Callable[[], bool]
    display: Display | None
    _reached: dict[str, int] = field(default_factory=dict)  # each stage's furthest step

    def run(self) -> None:
        failures = 0
        while not self.stop_requested():
            before = dict(self._reached)
            failure, nodes_changed = self._attempt()
            if self.stop_requested():
                if failure:
                    log.warning("The workers ended before they could checkpoint. The last checkpoint stands.")
            elif failure:
                # Only failures without progress count, so a long run can outlive any number of lost nodes.
                failures = failures + 1 if self._reached == before else 1
                if failures > self.compute.restarts:
                    raise BrainscaleError(f"Training failed {failures} time(s) in a row. {failure}")
                log.warning(f"A worker failed, and training restarts from its last checkpoint. {failure}")
            elif not nodes_changed:
                return

    def _note_step(self, stage: str, steps: int, line: Line) -> None:
        self._reached[stage] = max(self._reached.get(stage, 0), line["step"])
        if self.display is not None:
            self.display.show(stage, steps, line)

    def _attempt(self) -> tuple[str | None, bool]:
        """Starts the workers once. Returns why they failed, if they did, and whether the nodes changed."""
        fewest, most = self.compute.worker_range
        with ExitStack() as turn:
            turn.enter_context(_placing)
            size = ray_workers.wait_for_room(self.needs, fewest, most, self.stop_requested)
            if not size or self.stop_requested():  # the room may be that of a group that has just stopped
                return None, False
            kind = "GPU" if "GPU" in self.needs else "CPU"
            log.info(f"Starting {size} {kind} worker(s) at ZeRO stage {self.compute.zero_stage}")
            changes = _NodeChanges(self.needs, size < most)

            def receive(kind: str, content: Any) -> None:
                if kind == "started":
                    turn.close()
                    changes.in_use.add(content.node)
                elif kind == "step":
                    self._note_step(*content)
                elif kind == "log":
                    log.log(*content)

            failure = self.make_group(size).run(receive, lambda: self.stop_requested() or changes.seen())
            return failure, bool(changes.reason)


def _in_background(function: Callable[[], None]) -> Future[None]:
    """On a daemon thread, which a second Ctrl-C does not wait for."""
    outcome: Future[None] = Future()

    def call() -> None:
        try:
            function()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def launch(compute: Compute, work: Work, max_steps: int | None, folder: Path, output: str) -> None:
    """Deals the runs out to `parallel_runs` groups of workers. If one fails for good, all checkpoint."""
    groups = min(compute.parallel_runs, len(work))
    needs = worker_needs(compute, groups)
    if groups > 1:
        log.info(f"Training {len(work)} runs, {groups} at a time")

    def make_group(number: int, size: int) -> WorkerGroup:
        name = time.strftime("%Y%m%d-%H%M%S") + (f"-group-{number}" if groups > 1 else "")
        lease = work[0][0].lease.lent(f"group-{number}")
        share = [(replace(run, lease=lease), stages) for run, stages in work[number::groups]]
        task = partial(_train, share, max_steps, os.getcwd())
        logs = storage.join(output, "logs", name)
        return WorkerGroup(
            task, size, needs, compute.collective_seconds, folder, logs, compute.threads, groups
        )

    outcomes: list[Future[None]] = []
    with signals.interrupt_later() as signalled, ExitStack() as displays:

        def stop_requested() -> bool:
            return signalled() or any(each.done() and each.exception() for each in outcomes)

        for number in range(groups):
            # A terminal has room for one bar.
            display = None if number and console.is_terminal else displays.enter_context(Display())
            supervisor = _Supervisor(compute, needs, partial(make_group, number), stop_requested, display)
            outcomes.append(_in_background(supervisor.run))
        # Python runs signal handlers on this thread only, so it must wake.
        while not all(each.done() for each in outcomes):
            time.sleep(_POLL_SECONDS)
        for outcome in outcomes:
            outcome.result()

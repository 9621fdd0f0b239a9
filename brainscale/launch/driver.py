"""The process that leads a job on a cluster."""

import ipaddress
import json
import logging
import math
import os
import secrets
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from typing import Any

import psutil

from brainscale.errors import BrainscaleError, UserError
from brainscale.launch import job_request
from brainscale.launch.job_request import Request
from brainscale.launch.scheduler import HEARTBEAT_SECONDS, Journal, Report
from brainscale.runtime import ray_runtime, signals, storage
from brainscale.runtime.ray_runtime import HeadNode

log = logging.getLogger(__name__)


# A private Ray cluster on a Slurm allocation. The head's output is the input of all the other nodes.

# Only plans and receipts pass through Ray's object store.
_OBJECT_STORE_BYTES = 2**30


def _address(interface: str | None) -> str:
    """Ray's own guess is the route to the internet, which a compute node may not have."""
    up = {name for name, link in psutil.net_if_stats().items() if link.isup}
    found = {
        name: addresses
        for name, entries in psutil.net_if_addrs().items()
        if name in up and (addresses := [each.address for each in entries if each.family == socket.AF_INET])
    }
    if interface:
        if interface not in found:
            raise UserError(
                f"interface: {socket.gethostname()} has no IPv4 address on {interface}. "
                f"Use one of {', '.join(found)} in the profile."
            )
        return found[interface][0]
    own = [each for addresses in found.values() for each in addresses]
    named = []
    with suppress(OSError):
        named = [each for each in socket.gethostbyname_ex(socket.gethostname())[2] if each in own]
    # The host's name first, unless it stands for loopback, as on Debian.
    return min(
        named + own, key=lambda each: (ip := ipaddress.ip_address(each)).is_loopback or ip.is_link_local
    )


def _resources(gpus: int) -> dict[str, Any]:
    """Ray would count the whole node's, and not the job's share."""
    cpus = int(os.environ["SLURM_CPUS_PER_TASK"])
    resources = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": _OBJECT_STORE_BYTES}
    mebibytes = int(
        os.environ.get("SLURM_MEM_PER_NODE") or cpus * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    )
    return resources | ({"memory": mebibytes * 2**20} if mebibytes else {})


@contextmanager
def head_node(size: int, gpus: int, interface: str | None) -> Iterator[ray_runtime.HeadNode]:
    """Starts the head of `size` nodes. The others leave when this ends."""
    ray_runtime.configure(ray_runtime.SETTINGS | (ray_runtime.LOOPBACK if size == 1 else {}))
    os.environ["RAY_AUTH_TOKEN"] = token = secrets.token_hex(32)
    options = _resources(gpus) | ({"node_ip_address": _address(interface)} if size > 1 else {})
    with os.fdopen(os.dup(1), "w") as others:
        os.dup2(2, 1)  # all else belongs in the log
        with ray_runtime.start_head(**options) as head:
            # If srun has failed, the log says why, and the nodes are missed in due course.
            with suppress(BrokenPipeError):
                os.write(others.fileno(), json.dumps([head.address, token]).encode() + b"\n")
            try:
                yield head
            finally:
                others.close()


def serve_as_worker(gpus: int, interface: str | None) -> None:
    if not (line := sys.stdin.readline()):
        return  # the head did not start, and has said why
    address, os.environ["RAY_AUTH_TOKEN"] = json.loads(line)
    ray_runtime.configure(ray_runtime.SETTINGS)
    options = {"address": address, "node_ip_address": _address(interface), **_resources(gpus)}
    # The head gets the same signal, and needs this node for the checkpoint.
    with signals.ignored(), ray_runtime.start_node(**options) as node:
        while not select.select([sys.stdin], [], [], 1)[0]:
            node.check()


# The command's side of a job on the cluster: it joins Ray, checks the nodes, and keeps the journal.

_POLL_SECONDS = 2
_CANCEL_SECONDS = 30


class _Keeper(logging.Handler):
    """Copies the log to the journal, and turns a request to stop, or the time limit, into a SIGTERM."""

    def __init__(self, journal: Journal, seconds: int | None) -> None:
        super().__init__()
        self._journal, self._deadline = journal, time.monotonic() + (seconds or math.inf)
        self._lines, self._saved = [journal.log()], 1  # a requeued job adds to its log
        self._ended, self.stopped = threading.Event(), False
        journal.write(Report("running"))
        logging.getLogger("brainscale").addHandler(self)
        self._thread = threading.Thread(target=self._watch, name="journal", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self.note(f"{record.getMessage()}\n")

    def note(self, text: str) -> None:
        self._lines.append(storage.redact(text))

    def _save(self, report: Report) -> None:
        if (count := len(self._lines)) > self._saved:
            self._journal.write_log("".join(self._lines[:count]))
            self._saved = count
        self._journal.write(report)

    def _watch(self) -> None:
        beaten, signalled = time.monotonic(), False
        while not self._ended.wait(_POLL_SECONDS):
            # Training notices an outage by itself.
            with suppress(BrainscaleError):
                if len(self._lines) > self._saved or time.monotonic() - beaten > HEARTBEAT_SECONDS:
                    self._save(Report("running"))
                    beaten = time.monotonic()
                self.stopped = self.stopped or self._journal.stop_requested()
            if not signalled and (signalled := self.stopped or time.monotonic() > self._deadline):
                log.info("Stopping on request" if self.stopped else "Stopping, because the time is nearly up")
                os.kill(os.getpid(), signal.SIGTERM)

    def end(self, report: Report) -> None:
        self._ended.set()
        self._thread.join()
        if report.message:
            self._lines.append(f"brainscale: {report.message}\n")
        with suppress(BrainscaleError):  # storage may be what failed
            self._save(report)


class _Printed:
    """Standard output, with a copy for the journal: the scores are printed, not logged."""

    def __init__(self, keeper: _Keeper) -> None:
        self._keeper = keeper
        self._stream = sys.stdout

    def write(self, text: str) -> int:
        self._keeper.note(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _journalled(request: Request) -> Iterator[Journal]:
    journal = Journal(request.output, request.name)
    keeper = _Keeper(journal, request.seconds)
    printed: Any = _Printed(keeper)
    try:
        with redirect_stdout(printed), signals.unwrapped():
            yield journal
    except signals.Interrupted as error:
        keeper.end(Report("stopped" if keeper.stopped else "interrupted", error.exit_code, str(error)))
        if keeper.stopped:
            # `stop` now cancels the job. Ending first would have the scheduler record a failure.
            with signals.interrupt_at_once():
                time.sleep(_CANCEL_SECONDS)
        raise
    except BrainscaleError as error:
        keeper.end(Report("failed", error.exit_code, storage.redact(str(error))))
        raise
    except Exception:
        keeper.end(Report("failed", 1, storage.redact(traceback.format_exc().strip())))
        raise
    keeper.end(Report("finished", 0))


@contextmanager
def driving(request: Request, head: AbstractContextManager[HeadNode | None]) -> Iterator[None]:
    """Within it, all of Ray's work goes to the cluster."""
    with (
        _journalled(request) as journal,
        head as started,
        ray_runtime.on_cluster(started, request.uses_gpus, request.wait),
        _stopping_with_own_node(),
    ):
        if request.demand:
            from ray.autoscaler.sdk import request_resources

            request_resources(bundles=request.demand)
        _await_nodes(request)
        if request.stage != "doctor":  # which has no run folder, and reports on each node itself
            _check_reach(request, journal)
        yield


@contextmanager
def _stopping_with_own_node() -> Iterator[None]:
    """A SIGTERM to a pod, or to `ray start`, reaches Ray alone. This passes it on to the command."""
    import ray

    from brainscale.runtime.ray_workers import draining

    own = ray.get_runtime_context().get_node_id()
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if own in draining():
                log.info("Stopping, because the head node is shutting down")
                os.kill(os.getpid(), signal.SIGTERM)
                return

    thread = threading.Thread(target=watch, name="drain", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_POLL_SECONDS)


def _working_nodes() -> dict[str, str]:
    """Their addresses, by id. A head may have no cores for workers."""
    import ray

    alive = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["NodeManagerAddress"] for node in alive}


def _await_nodes(request: Request) -> None:
    """So that work is not dealt to the first alone. Whether fewer will do is for the workers to say."""
    deadline = time.monotonic() + request.wait
    while (joined := len(_working_nodes())) < (request.nodes or 0) and time.monotonic() < deadline:
        time.sleep(0.2)
    log.info(f"{request.name} has {joined}{f' of {request.nodes}' if request.nodes else ''} node(s)")


def _check_reach(request: Request, journal: Journal) -> None:
    """A node with a folder of the same name, but its own, would write where nobody looks."""
    import ray

    from brainscale.runtime.ray_workers import on_node

    places = job_request.folders(request.job)
    present = {key: url for key, url in places.items() if storage.exists(url)}
    present["output"] = journal.url("json")
    look = ray.remote(num_cpus=0, max_retries=0)(storage.exists)
    answers = {
        look.options(label_selector=on_node(node)).remote(url): (address, key)
        for node, address in _working_nodes().items()
        for key, url in present.items()
    }
    for answer in (
        ray.wait(list(answers), num_returns=len(answers), timeout=request.wait)[0] if answers else ()
    ):
        address, key = answers[answer]
        problem = f"{key}: the node {address} cannot reach {places[key]}."
        try:
            if not ray.get(answer):
                raise UserError(f"{problem} Use an s3:// URL, or a folder that all nodes mount.")
        except ray.exceptions.RayTaskError as error:
            raise UserError(f"{problem} {error.cause}") from error
        except ray.exceptions.RayError:  # a node that has died since is not this check's concern
            continue

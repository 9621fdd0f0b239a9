"""Training in one child process on this machine, which is started again after a failure. It needs no Ray."""

import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from brainscale import signals, storage
from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.jobs.run import Work
from brainscale.training import local_worker
from brainscale.training.display import Display
from brainscale.training.rank_logs import RankLog, last_lines
from brainscale.training.supervisor import Supervisor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def _spawn(streams: list[int]) -> int:
    """The id of a new worker whose standard input, output and error are `streams`."""
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-c", f"from {local_worker.__name__} import main; main()"],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
    )


def _fork(streams: list[int], unused: Connection) -> int:
    """Likewise, of a copy of this process."""
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        unused.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        local_worker.main()
    return pid


class _Child:
    """A worker. It loads its libraries at once, and then waits for its work."""

    def __init__(self, compute: Compute, fork: bool) -> None:
        self._connection, its_end = Pipe()
        # It has no name, so nothing is left behind if the command is killed.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        streams = [its_end.fileno(), self._output.fileno(), self._output.fileno()]
        # A scheduler signals every process, and the worker must live to checkpoint.
        with signals.blocked():
            pid = _fork(streams, self._connection) if fork else _spawn(streams)
        its_end.close()
        self._process = psutil.Process(pid)
        self._send(compute)

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `_receive` tells that it has died
            self._connection.send(message)

    def _receive(self) -> tuple[str, Any]:
        try:
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
        except (EOFError, OSError):
            return "died", None
        # A process that it forked may hold the connection open.
        has_ended = self._process.status() == psutil.STATUS_ZOMBIE and not self._connection.poll()
        return "died" if has_ended else "silent", None

    def train(
        self, task: local_worker.Task, report: Callable[..., None], stop_requested: Callable[[], bool]
    ) -> str | None:
        """Returns why the worker failed, or None if it did not. Its BrainscaleError is raised instead."""
        self._send(task)
        stopping = False
        while True:
            if stop_requested() and not stopping:
                stopping = True
                self._send("stop")
            kind, content = self._receive()
            if kind == "step":
                report(*content)
            elif kind == "log":
                log.log(*content)
            elif kind == "done":
                return None
            elif kind in ("raised", "died"):
                failure = self._explain("raised an error" if kind == "raised" else self._death(), task.log)
                if content:
                    raise content
                return failure

    def _death(self) -> str:
        code = self._process.wait() or 0
        return f"died ({signal.strsignal(-code)})" if code < 0 else f"died (exit code {code})"

    def _explain(self, event: str, url: str) -> str:
        own_log = RankLog(f"/dev/fd/{self._output.fileno()}", url)
        text = own_log.read()
        with suppress(BrainscaleError):  # storage may be what failed
            own_log.save(text)
        return "\n    ".join([f"Rank 0 {event}. Its last lines in {url}:", *last_lines(text)])

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
            self._process.wait()
        self._connection.close()
        self._output.close()


class _Supervisor(Supervisor):
    def __init__(
        self,
        compute: Compute,
        first: _Child,
        make_task: Callable[[], local_worker.Task],
        stop_requested: Callable[[], bool],
        display: Display,
    ) -> None:
        super().__init__(compute, stop_requested, display)
        self._ready = [first]
        self._make_task = make_task

    def _attempt(self) -> tuple[str | None, bool]:
        child = self._ready.pop() if self._ready else _Child(self._compute, fork=False)
        with closing(child):
            return child.train(self._make_task(), self._note_step, self._stop_requested), False


class LocalLauncher:
    """The first worker starts at once, so that it gets ready while the job is planned.

    With `fork`, that one is a copy of this process, and need not import torch again. No thread may have
    started here, because a copy would wait for ever for the threads that it lacks.
    """

    def __init__(self, compute: Compute, fork: bool) -> None:
        self._compute = compute
        self._first = _Child(compute, fork)

    def launch(self, work: Work, max_steps: int | None, output: str) -> None:
        def make_task() -> local_worker.Task:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-rank-0.log"
            return local_worker.Task(work, max_steps, storage.join(output, "logs", name))

        if work:
            with signals.interrupt_later() as stop_requested, Display() as display:
                _Supervisor(self._compute, self._first, make_task, stop_requested, display).run()
        self.close()

    def close(self) -> None:
        self._first.close()

"""The child process of `local_launcher.py`. Its standard input is its connection to the command."""

import faulthandler
import logging
import os
import pickle
import socket
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from brainscale import imports
from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.jobs.run import Work
from brainscale.training.rank_logs import RankLog

if TYPE_CHECKING:
    from brainscale.training.ranks import Ranks


class Task(NamedTuple):
    work: Work
    max_steps: int | None
    log: str  # the URL of the copy of its output


class _Command(logging.Handler):
    """The command, as the worker sees it. It sends the job's `compute`, a `Task`, and perhaps a stop."""

    def __init__(self) -> None:
        super().__init__()
        self._connection = Connection(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._sending = threading.Lock()
        self._messages: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, name="command", daemon=True).start()

    def _listen(self) -> None:
        """Ends the worker when the command ends, even if that was killed."""
        try:
            while True:
                self._messages.put(self._connection.recv_bytes())
        finally:
            os._exit(1)

    def receive(self) -> Any:
        # Unpickling imports modules, which two threads must not do at once.
        return pickle.loads(self._messages.get())

    def post(self, kind: str, content: Any = None) -> None:
        with self._sending:
            self._connection.send((kind, content))

    def emit(self, record: logging.LogRecord) -> None:
        self.post("log", (record.levelno, record.getMessage()))

    def report(self, *step: Any) -> None:
        self.post("step", step)

    def stop_requested(self) -> bool:
        return not self._messages.empty()


def _get_ready(compute: Compute) -> "Ranks":
    with imports.lasting():
        import joblib
        import torch

        from brainscale.training.ranks import join_ranks, stay_on_loopback, uses_gpus

    stay_on_loopback()
    # torch counts the machine's cores, whatever share of them a container may use.
    threads = compute.threads or min(torch.get_num_threads(), joblib.cpu_count())
    gpu = 0 if uses_gpus(compute) else None
    return join_ranks(gpu, threads, store=torch.distributed.HashStore(), rank=0, world_size=1)


def _train(command: _Command) -> None:
    try:
        ranks = _get_ready(command.receive())
        with imports.for_training():
            from brainscale import kernels
            from brainscale.training.worker import run_stages

            kernels.warm_up(ranks.device)  # while the command plans the job
        task: Task = command.receive()
    except Exception:
        traceback.print_exc()  # as the rank's log does from here on
        raise
    with RankLog("/dev/fd/1", task.log).capturing():
        run_stages(task.work, task.max_steps, ranks, command)


def main() -> NoReturn:
    """It never returns, since in a fork the caller's stack is the command's."""
    try:
        imports.claim_process()
        faulthandler.enable()
        print(f"Rank 0 of 1 is process {os.getpid()} on {socket.gethostname()}", flush=True)
        command = _Command()
        logging.getLogger("brainscale").handlers = [command]
        try:
            _train(command)
        except Exception as error:
            command.post("raised", error if isinstance(error, BrainscaleError) else None)
        else:
            command.post("done")
    finally:
        os._exit(1)

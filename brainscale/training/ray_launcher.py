"""Training under Ray Train. Import this only after `RayRuntime.start`."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from brainscale import signals
from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, UserError
from brainscale.runs.metrics import Line
from brainscale.runs.run import Work
from brainscale.training.display import Display
from brainscale.training.mailbox import Mailbox

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class _OwnRendezvous(Backend):
    """Ray's torch back end opens a TCPStore, which listens on every interface and looks its peers up in the
    DNS. The workers meet through a file instead."""

    share_cuda_visible_devices = True


class _OwnRendezvousConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnRendezvous


class _RemoteMonitor(logging.Handler):
    """Sends rank 0's steps and messages to the command, without making the loop wait for an answer."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        super().__init__()
        self._mailbox, self._rank = mailbox, rank
        if rank == 0:
            logging.getLogger("brainscale").addHandler(self)
            logging.getLogger("brainscale").setLevel(logging.INFO)
            self._stop: Future[None] = mailbox.stop_requested.remote().future()

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.post.remote("log", (record.levelno, record.getMessage()))

    def report(self, stage: str, steps: int, line: Line) -> None:
        if self._rank == 0:
            self._mailbox.post.remote("step", (stage, steps, line))

    def stop_requested(self) -> bool:
        return self._rank == 0 and self._stop.done()


def _work(config: dict[str, Any]) -> None:
    from torch.distributed import FileStore

    from brainscale.training.ranks import join_ranks, stay_on_loopback

    context, mailbox = ray.train.get_context(), config["mailbox"]
    rank, size = context.get_world_rank(), context.get_world_size()
    monitor, gpu = _RemoteMonitor(mailbox, rank), None
    if config["gpus"]:
        gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))
    stay_on_loopback()
    meeting = os.path.join(config["folder"], f"{context.get_experiment_name()}.rendezvous")
    ranks = join_ranks(gpu, config["threads"], store=FileStore(meeting, size), rank=rank, world_size=size)
    from brainscale.training.stages import run_stages

    try:
        run_stages(config["work"], config["max_steps"], ranks, monitor)
    except BrainscaleError as error:
        # Posted before the other ranks lose their connection, so that the cause is what is reported.
        ray.get(mailbox.post.remote("error", error))
        raise
    ray.get(mailbox.post.remote("done", None))  # so that earlier messages have arrived


def _gpus(compute: Compute) -> bool:
    found = int(ray.cluster_resources().get("GPU", 0))
    if compute.device == "cpu" or (compute.device == "auto" and not found):
        return False
    from brainscale.training.ranks import uses_gpus

    if uses_gpus(compute) and found < compute.workers:
        raise UserError(
            f"compute.workers is {compute.workers}, but there are {found} GPU(s). Use one per GPU, "
            "or device: cpu."
        )
    return uses_gpus(compute)


def launch(compute: Compute, work: Work, max_steps: int | None, folder: Path) -> None:
    """After a worker's death, all start again, and the run folder alone says from where."""
    cores, gpus = ray.cluster_resources()["CPU"] / compute.workers, _gpus(compute)
    mailbox = ray.remote(num_cpus=0)(Mailbox).remote()
    config = {"work": work, "max_steps": max_steps, "mailbox": mailbox, "gpus": gpus, "folder": folder}
    config["threads"] = compute.threads or max(1, int(cores))
    resources = {"CPU": min(1, math.floor(100 * cores) / 100)} | ({"GPU": 1} if gpus else {})

    def fit() -> None:
        DataParallelTrainer(
            _work,
            train_loop_config=config,
            backend_config=_OwnRendezvousConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=compute.workers, use_gpu=gpus, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=f"attempt-{time.time_ns()}", storage_path=str(folder / "train")
            ),
        ).fit()

    log.info(
        f"Starting {compute.workers} {'GPU' if gpus else 'CPU'} worker(s) at ZeRO stage {compute.zero_stage}"
    )
    with signals.interrupt_later() as stop_requested, Display() as display:
        reached: dict[str, int] = {}
        failures = 0
        while True:
            before = dict(reached)
            failure = _attend(fit, mailbox, stop_requested, display, reached)
            if failure is not None and stop_requested():
                log.warning("The workers ended before they could checkpoint. The last checkpoint stands.")
            if failure is None or stop_requested():
                return
            # Only failures without progress count, so a long run can outlive any number of pre-emptions.
            failures = failures + 1 if reached == before else 1
            if failures > compute.restarts:
                raise BrainscaleError(
                    f"Training failed {failures} time(s) in a row. The last error:\n{failure}"
                )
            log.warning(f"A worker failed, and training restarts from its last checkpoint: {_cause(failure)}")


def _cause(failure: BaseException) -> str:
    return next(line for line in reversed(str(failure).splitlines()) if line.strip()).strip()[:300]


def _attend(
    fit: Callable[[], None],
    mailbox: Any,
    stop_requested: Callable[[], bool],
    display: Display,
    reached: dict[str, int],
) -> BaseException | None:
    """Relays one attempt's messages, noting each stage's furthest step. Returns what it failed with."""
    failures: list[BaseException] = []

    def attempt() -> None:
        try:
            fit()
        except Exception as error:
            failures.append(error)

    # Off the main thread, Ray Train leaves Ctrl-C to us.
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    running, errors = True, []
    while running:
        thread.join(_POLL_SECONDS)
        running = thread.is_alive()
        for kind, content in ray.get(mailbox.collect.remote(stop_requested())):
            if kind == "step":
                display.show(*content)
                reached[content[0]] = max(reached.get(content[0], 0), content[2]["step"])
            elif kind == "log":
                log.log(*content)
            elif kind == "error":
                errors.append(content)
    if errors:
        raise errors[0]
    return failures[0] if failures else None

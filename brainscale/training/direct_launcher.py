"""Training without Ray: in this process, or in the processes that torchrun started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from brainscale import signals
from brainscale.config.job import Compute
from brainscale.errors import UserError
from brainscale.runs.metrics import Line
from brainscale.runs.run import Work
from brainscale.training.display import Display
from brainscale.training.ranks import Ranks, join_ranks, stay_on_loopback, uses_gpus

# Rank 0 may shard for this long while the others wait.
_LONGEST_PREPARATION = timedelta(days=7)


@dataclass
class _Monitor:
    report: Callable[[str, int, Line], None]
    stop_requested: Callable[[], bool]


class DirectLauncher:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._waiting_room = dist.new_group(backend="gloo", timeout=_LONGEST_PREPARATION)

    def _announce(self, work: Work | None) -> Work:
        """Rank 0's work, on every rank."""
        message = [work]
        dist.broadcast_object_list(message, 0, self._waiting_room)
        return message[0] or []

    def launch(self, work: Work | None, max_steps: int | None) -> None:
        """Rank 0 passes the work, and the other ranks None."""
        if work := self._announce(work):
            from brainscale.training.stages import run_stages

            with signals.interrupt_later() as stop_requested, Display() as display:
                report = display.show if self.ranks.rank == 0 else lambda *_: None
                run_stages(work, max_steps, self.ranks, _Monitor(report, stop_requested))


@contextmanager
def direct_launcher(compute: Compute) -> Iterator[DirectLauncher]:
    size, here = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if compute.workers not in (1, size):
        raise UserError(
            f"compute.workers is {compute.workers}, but launcher: direct has {size} process(es). Start the "
            f"command with `torchrun --nproc-per-node {compute.workers} -m brainscale`, or use launcher: ray."
        )
    if size == here:
        stay_on_loopback()
    gpu = int(os.environ.get("LOCAL_RANK", 0)) if uses_gpus(compute) else None
    # Under torchrun, torch starts with the one thread that OMP_NUM_THREADS gives it.
    threads = compute.threads or torch.get_num_threads()
    rendezvous = {} if size > 1 else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    with join_ranks(gpu, threads, **rendezvous) as ranks:
        if ranks.rank:
            logging.getLogger("brainscale").setLevel(logging.ERROR)
        yield DirectLauncher(ranks)

"""Training without Ray: in this process, or in the processes that torchrun started."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import joblib
import torch
import torch.distributed as dist

from brainscale.config.compute import Compute
from brainscale.errors import UserError
from brainscale.launch.display import Display
from brainscale.runtime import signals
from brainscale.training.ranks import join_ranks, stay_on_loopback, uses_gpus
from brainscale.training.run import Run, Work
from brainscale.training.run_folder import Line


@dataclass
class _Monitor:
    report: Callable[[str, int, Line], None]
    stop_requested: Callable[[], bool]


class DirectLauncher:
    """Makes this process a rank, alone or among torchrun's. It restarts nothing."""

    def __init__(self, compute: Compute) -> None:
        size, here = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        fewest, most = compute.worker_range
        if most > 1 and not fewest <= size <= most:
            raise UserError(
                f"compute.workers is {compute.workers}, but launcher: direct has {size} process(es). Start "
                f"with `torchrun --nproc-per-node {most} -m brainscale`, or use launcher: ray."
            )
        if size == here:
            stay_on_loopback()
        gpu = int(os.environ.get("LOCAL_RANK", 0)) if uses_gpus(compute) else None
        rendezvous = {} if size > 1 else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        # torch counts the machine's cores, whatever share of them a container may use.
        threads = compute.threads or min(torch.get_num_threads(), joblib.cpu_count())
        self.ranks = join_ranks(gpu, threads, **rendezvous)
        self._announced = False
        if self.ranks.rank:
            logging.getLogger("brainscale").setLevel(logging.ERROR)

    def _announce(self, work: Work) -> Work:
        """Rank 0's work, on every rank."""
        self._announced = True
        sent = [(run.to_json(), stages) for run, stages in work]
        received = self.ranks.exchange(sent)[0]
        return work or [(Run.from_json(run), stages) for run, stages in received]

    def launch(self, work: Work, max_steps: int | None) -> None:
        """Every rank calls this, and does the work that rank 0 passes."""
        if work := self._announce(work):
            from brainscale.training.worker import run_stages  # DeepSpeed picks its device on import

            with signals.interrupt_later() as stop_requested, Display() as display:
                report = display.show if self.ranks.rank == 0 else lambda *_: None
                run_stages(work, max_steps, self.ranks, _Monitor(report, stop_requested))

    def close(self) -> None:
        """Lets the other ranks go if rank 0 ends before it has work for them."""
        if self.ranks.rank == 0 and not self._announced:
            self._announce([])

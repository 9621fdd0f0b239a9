"""What each worker does: the stages of each run in turn."""

import logging
import os
import socket

from brainscale import kernels
from brainscale.errors import UserError
from brainscale.evaluation.splits import partition
from brainscale.jobs import library_logs
from brainscale.jobs.folders import PRETRAIN, is_finished
from brainscale.jobs.record import record_backend
from brainscale.jobs.run import Work
from brainscale.training.finetuning import finetune
from brainscale.training.fitting import FeatureCache
from brainscale.training.loop import Monitor
from brainscale.training.pretraining import pretrain
from brainscale.training.ranks import Ranks
from brainscale.training.trainer import Trainer
from brainscale.training.watchdog import watched

log = logging.getLogger(__name__)


def agreed_backend(ranks: Ranks, states: int) -> str:
    """The scan's back end on all ranks: the last in order of preference that any of them has chosen."""

    def own_choice() -> str:
        try:
            return kernels.backend_name(ranks.device, states)
        except UserError as error:
            raise UserError(f"Rank {ranks.rank} on {socket.gethostname()}: {error}") from error

    choices = ranks.together(own_choice)
    backend = max(choices, key=list(kernels.BACKENDS).index)
    if len(set(choices)) > 1:
        able = ranks.exchange(kernels.works(backend, ranks.device, states))
        chooser = choices.index(backend)
        if not all(able):
            raise UserError(
                f"Rank {chooser} takes the {backend} scan, which rank {able.index(False)} cannot use. "
                "Give the nodes the same software and BRAINSCALE_SCAN, and see `brainscale doctor`."
            )
        log.warning(f"Rank {chooser} takes the {backend} scan, so all ranks do. See `brainscale doctor`.")
        os.environ["BRAINSCALE_SCAN"] = backend
    return backend


def run_stages(work: Work, max_steps: int | None, ranks: Ranks, monitor: Monitor) -> None:
    job = work[0][0].job
    with watched(job.compute.collective_seconds):
        backend = agreed_backend(ranks, job.model.state)
        log.info(f"The scan's back end is {backend}, on {ranks.device.type}")
        _run_stages(work, max_steps, ranks, monitor, backend)


def _run_stages(work: Work, max_steps: int | None, ranks: Ranks, monitor: Monitor, backend: str) -> None:
    for run, stages in work:
        if ranks.rank == 0:
            run.lease.check()
            record_backend(run.job.output, backend)
        trainer = Trainer(run, ranks, monitor, max_steps)
        data = run.data()
        parts = partition(run.job.split, run.split, data.samples)
        cache = FeatureCache()
        for stage in stages:
            # Rank 0 decides, after it has finished writing the stage before.
            finished = ranks.rank == 0 and is_finished(run.url(stage))
            states = ranks.exchange({"finished": finished, "stopping": monitor.stop_requested()})
            if any(state["stopping"] for state in states):
                return
            if states[0]["finished"]:
                continue
            with library_logs.collected(run.job.output, None if ranks.rank else stage.replace("/", "-")):
                if stage == PRETRAIN:
                    pretrain(trainer, data, parts)
                else:
                    finetune(trainer, stage, data, parts, cache)

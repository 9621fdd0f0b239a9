"""Giving more steps to a pretraining whose rate is constant until its decay."""

import logging

from brainscale.config.job import Job, Pretrain
from brainscale.config.loading import differences
from brainscale.runtime import storage
from brainscale.training.record import Settings, begun_stages, move, new_aside, refuse_changes
from brainscale.training.run import Run
from brainscale.training.run_folder import PRETRAIN, CheckpointFolder, head_of

log = logging.getLogger(__name__)


def lengthened(recorded: Settings, job: Job) -> Settings:
    """Gives a stage's settings with the job's number of pretraining steps, where that is a lengthening."""
    before, steps = recorded.get("pretrain"), (job.pretrain and job.pretrain.steps) or 0
    if not (before and before["decay"] and steps > before["steps"]):
        return recorded
    return recorded | {"pretrain": before | {"steps": steps}}


def rewind(job: Job, runs: list[Run]) -> None:
    """Takes each lengthened pretraining back to before its decay, and sets aside what was built on it.

    Its newest manifest changes last, so a command that is cut short is made again.
    """
    aside = new_aside(job.output)
    for run in runs:
        begun = begun_stages(run.job.output)
        if PRETRAIN not in begun or (settings := lengthened(begun[PRETRAIN], run.job)) == begun[PRETRAIN]:
            continue
        now = run.checkpoint_settings(PRETRAIN)
        refuse_changes(
            run.job.output, differences(settings, now if "init" in settings else run.settings(PRETRAIN))
        )
        run.lease.check()
        heads = {
            head_of(stage)[0] for stage, each in begun.items() if stage != PRETRAIN and "pretrain" in each
        }
        # The folders above a run hold its heads' mean scores.
        above = run.job.output.rpartition("/")[0] if run.job.output != job.output else job.output
        outputs = {job.output, above, run.job.output}
        outdated = [storage.join(output, "finetune", name) for output in outputs for name in heads]
        for folder in [*outdated, run.url(PRETRAIN, "model")]:
            move(folder, aside + folder.removeprefix(job.output))
        storage.remove(run.url(PRETRAIN, "hidden.png"))
        checkpoints, stable = (
            CheckpointFolder(run.url(PRETRAIN)),
            Pretrain(**begun[PRETRAIN]["pretrain"]).stable_steps,
        )
        for step in reversed(checkpoints.steps()):
            if step > stable:
                checkpoints.withdraw(step)
                storage.remove_folder(checkpoints.url(step))
            elif manifest := checkpoints.manifest(step):
                checkpoints.commit(step, manifest.model_copy(update={"settings": now}))
        log.warning(
            f"{run.title(PRETRAIN)} has more steps now, so it goes back to before its decay. Any model and "
            f"heads that it had are in {aside}"
        )

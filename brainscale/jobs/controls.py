"""Which controls a head has."""

from brainscale.config.job import Job


def _scores_units(task: str) -> bool:
    """A run's job.yaml is read without importing the user's classes, so only ours are asked."""
    from brainscale.tasks import TASKS, task_class

    return task in TASKS and task_class(task).scores_units


def control_stages(job: Job, name: str) -> dict[str, str]:
    """The stage of each of a head's controls. It is the head's own where nothing would differ."""
    head = job.head(name)
    if not head.controls:
        return {}
    by_unit = _scores_units(head.task)
    differs = {
        "random_encoder": head.init != "scratch",
        "linear_only": True,
        "network_only": job.model.linear_path and head.mode != "probe" and not by_unit,
    }
    if by_unit:  # the linear path gives one answer for the whole brain
        del differs["linear_only"]
    own = f"finetune/{name}"
    return {control: f"{own}/controls/{control}" if differs[control] else own for control in differs}

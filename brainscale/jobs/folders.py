"""The runs and stages that a job's output holds. `status` needs no more, so this imports little."""

from brainscale import storage
from brainscale.config.job import Job

PRETRAIN = "pretrain"


def _subfolders(folder: str, prefix: str = "") -> list[str]:
    return [storage.join(folder, name) for name in storage.names(folder) if name.startswith(prefix)]


def fold_folders(output: str) -> list[str]:
    """The runs below a job's output: `fold-K`, `seed-N` or `seed-N/fold-K`. A job of one run has none."""
    seeds = _subfolders(output, "seed-")
    return _subfolders(output, "fold-") + [
        run for seed in seeds for run in _subfolders(seed, "fold-") or [seed]
    ]


def control_stages(job: Job, name: str) -> dict[str, str]:
    """Names the stage of each of a head's controls. It is the head's own where nothing would differ."""
    head, own = job.head(name), f"finetune/{name}"
    random = own if head.init == "scratch" else f"{own}/controls/random_encoder"
    return {"random_encoder": random, "no_scans": f"{own}/controls/no_scans"} if head.controls else {}


def possible_stages(output: str) -> list[str]:
    """Pretraining, and each head and control that has a folder, whether or not the job still names it."""
    stages = [PRETRAIN]
    for name in storage.names(storage.join(output, "finetune")):
        if "." not in name:
            controls = storage.names(storage.join(output, "finetune", name, "controls"))
            stages += [f"finetune/{name}", *(f"finetune/{name}/controls/{each}" for each in controls)]
    return stages


def head_of(stage: str) -> tuple[str, str | None]:
    """The head's name in a stage `finetune/NAME` or `finetune/NAME/controls/CONTROL`, and the control."""
    name, _, control = stage.removeprefix("finetune/").partition("/controls/")
    return name, control or None


def member_table(member: str) -> str:
    """Names a member's test predictions within its head's folder."""
    return f"members/{member}.tsv"


def is_finished(stage_url: str) -> bool:
    """A model's config.json is written last."""
    return storage.exists(storage.join(stage_url, "model", "config.json"))

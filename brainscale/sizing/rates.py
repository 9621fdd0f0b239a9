"""The step times that `doctor` has measured, kept in the user's cache for `inspect`."""

import os
from contextlib import suppress
from importlib.metadata import version

import joblib
import torch

from brainscale import storage
from brainscale.errors import DamagedError
from brainscale.sizing.stages import SizedStage


def threads_of(stage: SizedStage) -> int:
    """What one of the job's workers would have of this machine."""
    sharing = stage.workers if stage.device == "cpu" else max(1, torch.cuda.device_count())
    return stage.job.compute.threads or max(1, min(torch.get_num_threads(), joblib.cpu_count()) // sharing)


def device_name(stage: SizedStage) -> str | None:
    """Of this machine's device for the stage, if it has one."""
    if stage.device == "cuda":
        return torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return f"{torch.cpu.get_capabilities()['cpu_name']} with {threads_of(stage)} thread(s)"


def _url(stage: SizedStage) -> str:
    """Named by all that decides a step's time but the device, and by nothing of the labels."""
    plan, compute = stage.plan, stage.job.compute
    built, shape = plan.architecture, plan.architecture.shape
    work = [
        [
            built.model,
            built.mode,
            built.has_encoder,
            built.scans,
            built.objective,
            built.task,
            built.options,
        ],
        built.config.model_dump(mode="json", exclude={"time_step"}),
        built.fst and built.fst.model_dump(mode="json"),
        [len(plan.unit_sets[0]), shape.windows, shape.longest, shape.neighbours, stage.share, stage.device],
        [compute.precision, compute.zero_stage, compute.offload, compute.micro_batch_size],
        # A frozen encoder's outputs are kept if those of all samples fit.
        None if built.mode == "full" else [len(plan.data), compute.encodings_mb],
        [version("brainscale"), torch.__version__],
    ]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return storage.join(storage.absolute(cache), "brainscale", "steps", f"{storage.digest(work)}.json")


def _read(stage: SizedStage) -> dict[str, float]:
    with suppress(FileNotFoundError, DamagedError):
        return storage.read_json(_url(stage))
    return {}


def record(stage: SizedStage, seconds: float) -> None:
    name = device_name(stage)
    others = {other: value for other, value in _read(stage).items() if other != name}
    storage.write_json(_url(stage), others | {name: seconds})


def step_seconds(stage: SizedStage) -> tuple[str, float] | None:
    """The device and its time for a step. A machine without a GPU, such as a login node, takes the GPU that
    was measured last."""
    measured = _read(stage)
    if not measured:
        return None
    name = device_name(stage) or list(measured)[-1]
    return (name, measured[name]) if name in measured else None

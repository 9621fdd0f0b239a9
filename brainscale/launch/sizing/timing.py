"""The time that a job's steps take."""

import logging
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from brainscale.config.job import Job
from brainscale.config.spec import Graph, Source, Spec, Windows
from brainscale.data.planning import Entry
from brainscale.data.windows import Span
from brainscale.data.writer import write_store
from brainscale.errors import DamagedError
from brainscale.launch.pipeline import run_job
from brainscale.launch.sizing import described
from brainscale.launch.sizing.needs import SizedStage
from brainscale.recordings.formats import AXES, Files, Units
from brainscale.recordings.recording import Recording
from brainscale.runtime import storage
from brainscale.training.run_folder import read_metrics

# The step times that `doctor` has measured, kept in the user's cache for `inspect`.


def threads_of(stage: SizedStage) -> int:
    """What one of the job's workers would have of this machine."""
    sharing = stage.workers if stage.device == "cpu" else max(1, torch.cuda.device_count())
    return stage.job.compute.threads or max(1, min(torch.get_num_threads(), joblib.cpu_count()) // sharing)


def device_name(stage: SizedStage) -> str | None:
    """Names this machine's device for the stage, if it has one."""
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


def record_rates(stage: SizedStage, seconds: float) -> None:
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


# Timing a job's steps on this machine: a short real run of one worker, on a few simulated samples.

_WARM_UP_STEPS, _TIMED_STEPS = 2, 5
# Enough samples for whole batches, unless they are so large that the size of a batch makes no difference.
_BATCHES, _FEWEST_SAMPLES = 4, 4
_MOST_VALUES = {"cpu": 2**22, "cuda": 2**28}
_PEOPLE, _WAVES, _WAVE_MM = 2, 8, 30


class _Simulated(Recording):
    def read(
        self, spec: Spec, units: Units, inspect: Callable[[np.ndarray], None] | None = None
    ) -> np.ndarray:
        """Noise, and waves that are smooth in space, so that a unit's neighbours in the graph lie near it."""
        rng = np.random.default_rng(int(self.path))
        places = np.nan_to_num(units.table[AXES].to_numpy(np.float32))
        waves = np.sin(places @ rng.standard_normal((3, _WAVES), np.float32) / _WAVE_MM)
        signal = waves @ rng.standard_normal((_WAVES, self.time_points), np.float32) / 3
        return (signal + rng.standard_normal(signal.shape, np.float32) / 2).astype(np.float16)


def _write_samples(stages: list[SizedStage], folder: Path) -> tuple[str, int]:
    """The store's URL and its size. Its samples have the first stage's shape, and overlap in time."""
    first = stages[0].plan
    units, shape = first.unit_sets[0], first.architecture.shape
    affordable = _MOST_VALUES[stages[0].device] // (len(units) * shape.windows * shape.longest)
    count = max(_FEWEST_SAMPLES, min(affordable, _BATCHES * max(stage.share for stage in stages)))
    spans = [Span(start, shape.longest, 1, shape.windows) for start in range(-(-count // _PEOPLE))]
    graphs = any(stage.plan.architecture.reads_graphs for stage in stages)
    spec = Spec(
        store=str(folder / "store"),
        source=Source(root=str(folder), recordings="*.npy"),
        clean=first.data.spec["clean"],
        windows=Windows(length=shape.longest, per_sample=shape.windows, at=first.data.spec["windows"]["at"]),
        graph=Graph(stored=graphs, neighbours=shape.neighbours, search="approximate", over="recording"),
        zarr=False,
    )
    (file := folder / "simulated").touch()
    unbroken = described.unbroken_recording("series", spans[-1].stop, shape.repetition_time)
    simulated = replace(_Simulated(**vars(unbroken)), files=Files(str(file)))
    entries = [
        Entry(replace(simulated, path=name, identity=name), spans, 0) for name in map(str, range(_PEOPLE))
    ]
    plan = described.plan_of(spec, Units(units.table, units.modality), entries, np.arange(_PEOPLE), 2)
    keys = [key for entry in entries for key in entry.sample_keys()]
    plan = replace(plan, tables=replace(plan.tables, narrow_samples=plan.samples.assign(key=keys)))
    return write_store(plan, None).url, len(keys)


def _short_job(stages: list[SizedStage], store: str, samples: int, output: Path) -> Job:
    """One worker's share of each step. Pretraining ends, since heads start from it, and no head does."""
    job, steps = described.without_own_columns(stages[0].job), _WARM_UP_STEPS + _TIMED_STEPS
    shares = {stage.plan.name: stage.share for stage in stages}
    pretrain = job.pretrain and job.pretrain.model_copy(
        update={"steps": steps, "batch_size": shares["pretrain"], "extra_data": []}
    )
    unending = {"epochs": steps + 1, "patience": None, "labels": 1.0}
    heads = {
        name: head.model_copy(update=unending | {"batch_size": shares[f"finetune/{name}"]})
        for name, head in job.finetune.items()
    }
    alone = {
        "launcher": "direct",
        "workers": 1,
        "parallel_runs": 1,
        "device": stages[0].device,
        "threads": threads_of(stages[0]),
        # So that a frozen encoder's outputs are kept here only if the whole cohort's would be.
        "encodings_mb": round(job.compute.encodings_mb * samples / len(stages[-1].plan.data)),
    }
    changes: dict[str, Any] = {"data": store, "output": str(output), "split": None, "track": []}
    sections = {"pretrain": pretrain, "finetune": heads, "compute": job.compute.model_copy(update=alone)}
    return job.model_copy(update=changes | sections)


@contextmanager
def _quietly() -> Iterator[None]:
    """The trial's messages would be taken for the job's."""
    logger = logging.getLogger("brainscale")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def time_steps(stages: list[SizedStage]) -> Iterator[tuple[SizedStage, float | None]]:
    """The seconds of a step, which are also kept for `inspect`. They are None for a task of the user's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with _quietly():
            job = _short_job(stages, *_write_samples(stages, folder), folder / "run")
            run_job(job, max_steps=_WARM_UP_STEPS + _TIMED_STEPS)
        for stage in stages:
            lines = read_metrics(f"{job.output}/{stage.plan.name}")[_WARM_UP_STEPS:]
            if not lines:
                yield stage, None
                continue
            seconds = stage.share / statistics.median(line["samples_per_second"] for line in lines)
            record_rates(stage, seconds)
            yield stage, seconds

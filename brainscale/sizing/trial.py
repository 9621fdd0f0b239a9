"""Timing a job's steps on this machine: a short real run of one worker, on a few simulated samples."""

import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from brainscale.config.job import Job
from brainscale.config.spec import Graph, Source, Spec, Windows
from brainscale.features.windows import Span
from brainscale.jobs.metrics import read_metrics
from brainscale.pipeline import run_job
from brainscale.recordings.formats.common import AXES, Files, Units
from brainscale.recordings.recording import Recording
from brainscale.shards.entries import Entry
from brainscale.shards.writer import write_store
from brainscale.sizing import described, rates
from brainscale.sizing.stages import SizedStage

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
    spec = Spec(
        store=str(folder / "store"),
        source=Source(root=str(folder), recordings="*.npy"),
        clean=first.data.spec["clean"],
        windows=Windows(length=shape.longest, per_sample=shape.windows, at=first.data.spec["windows"]["at"]),
        graph=Graph(neighbours=shape.neighbours, search="approximate", over="recording"),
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
        "threads": rates.threads_of(stages[0]),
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
            rates.record(stage, seconds)
            yield stage, seconds

"""The text of `inspect JOB` and `doctor JOB`: what a job will need, before anything runs."""

from collections.abc import Iterator

from rich.filesize import decimal

from brainscale.config.job import Job
from brainscale.errors import UserError
from brainscale.launch.sizing import timing
from brainscale.launch.sizing.described import Cohort
from brainscale.launch.sizing.needs import SizedJob, SizedStage, StoreNeeds, store_needs

_UNITS_OF_TIME = {"hours": 3600, "minutes": 60}


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.12g}"


def _duration(seconds: float) -> str:
    for name, length in _UNITS_OF_TIME.items():
        if seconds >= 2 * length:
            return f"{_rounded(seconds / length)} {name}"
    return f"{_rounded(seconds)} s"


def _store_lines(stores: list[StoreNeeds]) -> Iterator[str]:
    for store in stores:
        if store.core_seconds is None:
            yield f"store: {decimal(store.sample_bytes)} of samples, sharded already"
            continue
        yield f"store: about {decimal(store.total_bytes)} in {store.files:,} files"
        hours = _rounded(store.core_seconds / 3600)
        each = _duration(store.core_seconds / store.recordings)
        yield f"  sharding: about {hours} core-hours, at {each} for each of {store.recordings:,} recordings"


def _memory_lines(stage: SizedStage) -> Iterator[str]:
    worker = "worker" if stage.device == "cpu" else "GPU"
    try:
        size = stage.micro_batch_size
        yield f"  memory per {worker}: about {decimal(stage.memory(size))}, with micro-batches of {size}"
    except RuntimeError as error:  # a user's class may read its tensors' values, in any number of ways
        cause = str(error).partition("\n")[0]
        yield f"  memory per {worker}: unknown, since the model cannot take a step without data ({cause})"
        return
    if stage.device != "cpu":
        if size < stage.share:
            whole = decimal(stage.memory(stage.share))
            yield f"    or {whole}, with its {stage.share} samples of a step at once"
        yield f"  host memory per worker: about {decimal(stage.host_memory)}"


def _stage_lines(stage: SizedStage, sample_bytes: float) -> Iterator[str]:
    plan, needs = stage.plan, stage.footprint
    trainings = (f"{each.steps} steps on {len(each.parts['train'])} samples" for each in plan.trainings)
    yield f"{plan.name}: {', and a refit of '.join(trainings)}"
    yield f"  parameters to train: {needs.parameters:,}"
    yield from _memory_lines(stage)
    yield f"  checkpoint: about {decimal(needs.checkpoint)}"
    read = round(sample_bytes * plan.config.samples_per_step)
    measured = timing.step_seconds(stage)
    if measured is None:
        yield f"  reads: {decimal(read)} a step, over all workers"
        yield "  time: unknown, since no step has been measured"
    else:
        device, seconds = measured
        yield f"  reads: {decimal(read)} a step, or {decimal(round(read / seconds))}/s, over all workers"
        total = _duration(seconds * stage.effective_steps)
        yield f"  time: about {total}, at {_duration(seconds)} a step on {device}"


def _total_time(sized: SizedJob, stages: list[SizedStage]) -> str:
    seconds = 0.0
    for stage in stages:
        measured = timing.step_seconds(stage)
        if measured is None:
            return (
                "training time: unknown, since there is no step rate for this job on this device. To measure "
                "one, give these same arguments to `brainscale doctor` on a machine that has the device."
            )
        seconds += measured[1] * stage.effective_steps
    compute, runs = sized.job.compute, len(sized.runs)
    workers = compute.worker_range[1]
    wall = _duration(seconds * -(-runs // compute.parallel_runs))
    hours = _rounded(seconds * runs * workers / 3600)
    line = f"training time: about {wall}, or {hours} {'worker' if sized.device == 'cpu' else 'GPU'}-hours"
    return line if workers == 1 else f"{line}, and what the workers' exchanges add"


def describe_job(job: Job, cohort: Cohort | None) -> Iterator[str]:
    sized = SizedJob(job, cohort)
    data, compute = sized.data, job.compute
    yield f"data: {len(data)} samples of {len(data.units)} units" + ", as described" * bool(cohort)
    if job.extra_sources:
        yield f"extra data: {len(sized.pretraining) - len(data)} samples"
    stores = list(map(store_needs, sized.sources))
    yield from _store_lines(stores)
    yield f"compute: {compute.worker_range[1]} {sized.device} worker(s) at ZeRO stage {compute.zero_stage}"
    if len(sized.runs) > 1:
        yield f"runs: {len(sized.runs)}, each with these stages"
    stages = []
    for stage in sized.stages():
        read = stores if stage.plan.task is None else stores[: len(job.sources)]
        sample_bytes = sum(each.sample_bytes for each in read) / sum(each.samples for each in read)
        yield from _stage_lines(stage, sample_bytes)
        stages.append(stage)
    for name in job.finetune.keys() - sized.job.finetune.keys():
        yield f"finetune/{name}: left out, since its task reads columns that a described cohort lacks"
    kept = len(sized.runs) * sum(stage.kept_bytes for stage in stages)
    total = kept + sum(store.total_bytes for store in stores)
    yield f"total storage: about {decimal(total)}, of which {decimal(kept)} are checkpoints and models"
    yield _total_time(sized, stages)


def measure_job(job: Job, cohort: Cohort | None) -> Iterator[str]:
    from brainscale.launch.sizing.timing import time_steps

    stages = list(SizedJob(job, cohort).stages())
    if not stages:
        raise UserError("There is no stage to time, since a task of your own needs its real columns.")
    device = timing.device_name(stages[0])
    if device is None:
        raise UserError("compute.device is cuda, but torch sees no GPU. Run this on a machine that has one.")
    yield f"steps of one worker, on {device}:"
    for stage, seconds in time_steps(stages):
        found = "not timed" if seconds is None else f"{_duration(seconds)} for {stage.share} sample(s)"
        yield f"  {stage.plan.name}: {found}"

"""The text of `shard --dry-run` and `inspect`."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
from rich.filesize import decimal

from brainscale import storage
from brainscale.cli.model_card import headline, model_card
from brainscale.errors import DamagedError, UserError
from brainscale.inference.model_config import Config, read_config
from brainscale.jobs.checkpoint_folder import CheckpointFolder, check_header
from brainscale.jobs.folders import fold_folders
from brainscale.jobs.metrics import read_metrics
from brainscale.jobs.record import begun_stages
from brainscale.jobs.staleness import read_staleness
from brainscale.report.summaries import counts, label_counts
from brainscale.shards import upkeep
from brainscale.shards.pins import pinned
from brainscale.shards.plan import Plan
from brainscale.shards.store import open_store
from brainscale.shards.tasks import task_of
from brainscale.shards.writer import finished

_SHOWN = 10


def _tables(units: pd.DataFrame, recordings: pd.DataFrame, samples: pd.DataFrame) -> Iterator[str]:
    yield f"units: {len(units)}, in the systems {counts(units.system)}"
    points = recordings.time_points
    yield f"recordings: {len(recordings)} of {recordings.subject.nunique()} subject(s)"
    yield f"time points: {points.min()} to {points.max()}"
    yield f"samples: {len(samples)}, with the labels"
    yield from (f"  {name}: {text}" for name, text in label_counts(samples).items())


def _reasons(title: str, reasons: dict[str, str]) -> Iterator[str]:
    if reasons:
        yield f"{title}: {len(reasons)}"
        yield from (f"  {path}: {reason}" for path, reason in reasons.items())


def describe_plan(plan: Plan) -> Iterator[str]:
    plan = plan.with_labels()
    task = task_of(plan)
    done = finished(task, plan.entries)
    pending = [entry for entry in plan.entries if entry.recording.path not in done]
    yield f"matched: {len(plan.entries) + len(plan.unselected) + len(plan.failures)} recording(s)"
    yield from (f"  {path}" for path in plan.recordings.path[:_SHOWN])
    if len(plan.entries) > _SHOWN:
        yield "  ..."
    yield from _reasons("left out", plan.unselected)
    yield from _reasons("failing", plan.failures)
    short = {
        e.recording.path: f"{e.left_out} with no onset, no room or a bad stretch"
        for e in plan.entries
        if e.left_out
    }
    yield from _reasons("recordings with samples left out", short)
    yield from plan.notes
    yield from _tables(plan.units.table, plan.recordings, plan.samples)
    for title, entries in (
        ("expected size", plan.entries),
        (f"still to write, for {len(pending)} recording(s)", pending),
    ):
        size = sum(sum(task.expected_bytes(entry)) for entry in entries)
        yield f"{title}: about {decimal(size)} in {sum(map(task.expected_files, entries))} files"


def describe(url: str, verify: bool) -> Iterator[str]:
    """Of a store, run, checkpoint or model. Raises DamagedError after the last line."""
    url, problems = storage.absolute(url), list[str]()
    if (stage := url.rpartition("/checkpoints/step-"))[2].isdigit():
        yield from _checkpoint(CheckpointFolder(stage[0]), int(stage[2]), verify, problems)
    elif storage.exists(storage.join(url, "manifest.json")):
        yield from _store(url, verify, problems)
    elif storage.exists(storage.join(url, "job.yaml")):
        yield from _run(url, verify, problems)
    elif config := read_config(url):
        _verify_model(url, config, verify, problems)
        if not problems:
            yield from model_card(url, config)
    else:
        raise UserError(f"{url} is not a store, run, checkpoint or model. Check the location.")
    if problems:
        raise DamagedError("\n  ".join([f"{len(problems)} check(s) failed:", *problems]))
    if verify:
        yield "all checksums hold"


def _store(url: str, verify: bool, problems: list[str]) -> Iterator[str]:
    store = open_store(url).with_labels()
    missing = store.recordings.missing_units
    yield f"store of {store.manifest['modality']}, version {store.fingerprint}"
    yield f"versions: {', '.join(upkeep.versions(url))}"
    for version, runs in pinned(url).items():
        yield f"  {version} is used by {', '.join(runs)}"
    yield from _tables(store.units, store.recordings, store.samples)
    yield f"missing units: in {(missing > 0).sum()} recording(s), at most {missing.max()}"
    yield f"samples left out: {store.manifest['left_out']}"
    yield from _reasons("failed recordings", store.manifest["failures"])
    yield f"size: {decimal(upkeep.bytes_of(url, upkeep.contents(store)))}"
    problems += upkeep.damage(store) if verify else []


@contextmanager
def _noted(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        problems.append(str(error))


def _checkpoint(folder: CheckpointFolder, step: int, verify: bool, problems: list[str]) -> Iterator[str]:
    if (manifest := folder.manifest(step)) is None:
        yield f"checkpoint of step {step}: incomplete"
        return
    files = manifest.files
    size = decimal(sum(file.size for file in files.values()))
    yield f"checkpoint of step {step}: {len(files)} rank file(s), {size}"
    for name, file in files.items() if verify else ():
        url, kinds = folder.url(step, name), len(manifest.kinds)
        with _noted(problems):
            check_header(url, file)
            for block in file.blocks:
                storage.read_checked(url, block.checksum, block.start, block.end(kinds))
    for name, checksum in manifest.buffers.items() if verify else ():
        with _noted(problems):
            storage.read_checked(folder.url(step, name), checksum)


def _verify_model(url: str, config: Config, verify: bool, problems: list[str]) -> None:
    for name, checksum in config["checksums"].items() if verify else ():
        with _noted(problems):
            storage.read_checked(storage.join(url, name), checksum)


def _run(url: str, verify: bool, problems: list[str]) -> Iterator[str]:
    yield from (f"stale: {fact}" for fact in read_staleness(url))
    for run in [url, *fold_folders(url)]:
        for stage in begun_stages(run):
            folder = CheckpointFolder(storage.join(run, stage))
            last = "".join(
                f" step {line['step']}, loss {line['loss']:.4f}"
                for line in read_metrics(folder.stage_url)[-1:]
            )
            yield f"{folder.stage_url.removeprefix(url + '/')}:{last}"
            for step in folder.steps():
                yield from (f"  {line}" for line in _checkpoint(folder, step, verify, problems))
            if config := read_config(model := storage.join(folder.stage_url, "model")):
                yield f"  {headline(config)}"
                _verify_model(model, config, verify, problems)

"""Carries out a plan: shards the recordings that are not done yet, then publishes the version."""

import logging
from contextlib import suppress

from brainscale import storage
from brainscale.errors import BrainscaleError, DamagedError, StorageError, UserError
from brainscale.progress import ProgressBar
from brainscale.ray_runtime import RayRuntime
from brainscale.shards import saved_plan
from brainscale.shards.dispatch import Results, shard_on_ray
from brainscale.shards.entries import Entry, Plan
from brainscale.shards.fingerprints import signal_names
from brainscale.shards.publishing import publish, sample_settings
from brainscale.shards.receipts import Files, Journal, Receipt, Receipts
from brainscale.shards.store import Store, open_store, read_manifest
from brainscale.shards.tasks import Earlier, Task, receipts_of, shard_recording, task_of

log = logging.getLogger(__name__)

# A prune can delete files that an old version shares with the one being written.
_ATTEMPTS = 5


def write_store(plan: Plan, runtime: RayRuntime | None, pinned_by: str | None = None) -> Store:
    """Without a runtime, the work is done in this process. `pinned_by` is a run that will use the version."""
    task, planned = task_of(plan), plan
    _check_destination(task.url())
    report_notes(plan)
    sharded: set[str] = set()
    for _ in range(_ATTEMPTS):
        receipts = finished(task, plan.entries)
        pending = [entry for entry in plan.entries if entry.recording.path not in receipts]
        earlier = _earlier(task, pending) if pending else {}
        failures = {}
        for entry, result in _shard(task, pending, earlier, runtime):
            path = entry.recording.path
            if isinstance(result, str):
                failures[path] = result
                continue
            receipts[path] = result
            if result["samples"] != (earlier[path].published or {}).get("samples"):
                sharded.add(path)
        plan = plan.without(failures) if failures else plan
        report_failures(plan)
        store = publish(
            plan, [receipts[entry.recording.path] for entry in plan.entries], bool(pending), pinned_by
        )
        if store is not None:
            break
    else:
        raise StorageError(
            f"Files keep vanishing from {task.url()}. Stop what deletes them, and run this again."
        )
    if planned.sources:
        with suppress(BrainscaleError):  # the store may be read-only
            saved_plan.save(planned)
    log.info(
        f"Store {store.url}: {len(plan.entries)} recordings "
        f"({len(sharded)} sharded now), {len(store)} samples, {len(store.units)} units"
    )
    if left_out := sum(entry.left_out for entry in plan.entries):
        log.info(f"Left out {left_out} sample(s) with no onset, no room for a window, or a bad stretch")
    return store


def report_notes(plan: Plan) -> None:
    for note in plan.notes:
        log.warning(note)


def report_failures(plan: Plan) -> None:
    if not plan.failures:
        return
    count = f"{len(plan.failures)} of {len(plan.failures) + len(plan.entries)} recordings failed"
    causes = "".join(f"\n  {cause}" for cause in plan.failures.values())
    if len(plan.failures) > plan.spec.source.allow_failures or not plan.entries:
        raise UserError(
            f"{count}, so nothing was written:{causes}\nCorrect them, or raise source.allow_failures."
        )
    log.warning(f"{count}, which source.allow_failures permits:{causes}")


def _check_destination(url: str) -> None:
    """Publishing replaces manifest.json, which must not be another program's or a later release's."""
    with suppress(FileNotFoundError):
        read_manifest(storage.join(url, "manifest.json"))


def finished(task: Task, entries: list[Entry]) -> dict[str, Receipt]:
    """The receipts of the recordings whose array and tars are there already, by path."""
    known, files = Receipts(task.url()).of("tars"), Files(task.url())
    receipts = (known.get(task.tars_key(entry)) for entry in entries)
    return {receipt["path"]: receipt for receipt in receipts if receipt and files.has(receipt)}


def _earlier(task: Task, entries: list[Entry]) -> dict[str, Earlier]:
    receipts, files = Receipts(task.url()).of("array"), Files(task.url())
    samples, arrays = {}, {}
    with suppress(UserError, DamagedError):
        store = open_store(task.url()).with_labels()
        samples = _published(task, entries, store, files)
        named = zip(store.recordings.path, store.recordings["array"], strict=True)
        arrays = {path: name for path, name in named if name in files.arrays}
    found = {}
    for entry in entries:
        path = entry.recording.path
        found[path] = Earlier(receipts.get(task.array_key(entry)), samples.get(path), arrays.get(path))
    return found


def _published(task: Task, entries: list[Entry], store: Store, files: Files) -> dict[str, Receipt]:
    """The newest version's samples of each recording, where they were cut as they would be now."""
    theirs, ours = sample_settings(store.spec), sample_settings(task.spec.model_dump(mode="json"))
    if any(theirs[section] != ours[section] for section in ("windows", "graph")):
        return {}
    recordings = {path: index for index, path in enumerate(store.recordings.path)}
    rows, signals = store.samples.groupby("recording").indices, signal_names(store)
    seconds = store.recordings.repetition_time.fillna(0).tolist()
    spans = store.samples[["start", "length"]].to_numpy()
    places = store.samples[["shard", "offset", "size", "checksum"]].to_dict("records")
    found = {}
    for entry in entries:
        index = recordings.get(entry.recording.path)
        if index is None or seconds[index] != (entry.recording.repetition_time or 0):
            continue
        receipt = {"signal": signals[index], "samples": [places[row] for row in rows[index]]}
        is_cut_alike = spans[rows[index]].tolist() == [[span.start, span.length] for span in entry.spans]
        if is_cut_alike and files.has(receipt):
            found[entry.recording.path] = receipt
    return found


def _shard(
    task: Task, entries: list[Entry], earlier: dict[str, Earlier], runtime: RayRuntime | None
) -> Results:
    if not entries:
        return
    storage.check_writable(task.url())
    if runtime:
        runtime.start()
        results = shard_on_ray(task, entries, earlier)
    else:
        results = ((each, shard_recording(task, each, earlier[each.recording.path])) for each in entries)
    with ProgressBar("shard", len(entries)) as bar, Journal(task.url()) as journal:
        for done, (entry, result) in enumerate(results, 1):
            if not isinstance(result, str):
                journal.add(receipts_of(task, [(entry, result)]))
            yield entry, result
            bar.show(done)

"""Writing a store, in this process or on Ray's workers."""

import io
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache, partial
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from brainscale.config.loading import redacted
from brainscale.data import planning
from brainscale.data.cache import Cache, CacheEntry, Journal, StoredFiles
from brainscale.data.fingerprints import KINDS, signal_names
from brainscale.data.planning import Entry, Plan
from brainscale.data.sharding import Earlier, ShardTask, entries_by_kind, shard_recording, task_of
from brainscale.data.store import (
    FORMAT,
    FORMAT_VERSION,
    Store,
    has_graphs,
    open_store,
    read_manifest,
    version_url,
)
from brainscale.data.versions import exclusively, pin, write_pin
from brainscale.errors import BrainscaleError, DamagedError, StorageError, UserError
from brainscale.runtime import storage
from brainscale.runtime.progress import ProgressBar
from brainscale.runtime.ray_runtime import RayRuntime, cluster

log = logging.getLogger(__name__)


# Makes a version of a store from its recordings' cache entries.

Manifest = dict[str, Any]


def publish(
    plan: Plan, cache_entries: list[CacheEntry], has_new_work: bool = True, pinned_by: str | None = None
) -> Store | None:
    """Writes nothing where the newest version is this one. Returns None if some of its files have gone."""
    url = storage.absolute(plan.spec.store)
    tables = _tables(plan, cache_entries)
    manifest = _manifest(plan, tables)
    manifest["graphs"] = all(map(_lists_graphs, cache_entries))
    newest = _read(storage.join(url, "manifest.json"))
    is_newest = newest and all(newest[key] == manifest[key] for key in ("fingerprint", "tables"))
    if is_newest and not has_new_work and has_graphs(newest) >= has_graphs(manifest):
        with suppress(DamagedError):
            store = Store(url, newest)
            if _read(version_url(url, store.fingerprint)):
                if pinned_by:
                    pin(store, pinned_by)
                return store
    with exclusively(url) as held:
        if not all(map(StoredFiles(url).has, cache_entries)):
            return None
        Cache(url).gather(entries_by_kind(task_of(plan), zip(plan.entries, cache_entries, strict=True)))
        for name, data in tables.items():
            storage.write(storage.join(url, manifest["tables"][name]["path"]), data)
        # A version that is there already keeps what it says of itself, and its graphs.
        known = _read(version_url(url, manifest["fingerprint"])) or manifest
        graphs = has_graphs(known) or has_graphs(manifest)
        manifest = known | {key: manifest[key] for key in ("tables", "bad_stretches_excluded")}
        manifest["graphs"] = graphs
        held.check()
        storage.write_json(version_url(url, manifest["fingerprint"]), manifest)
        store = Store(url, manifest)
        if pinned_by:
            write_pin(store, pinned_by)
        storage.write_json(storage.join(url, "manifest.json"), manifest)
    return store


def _lists_graphs(cached: CacheEntry) -> bool:
    """An entry from before format 3 lacks the key, and its samples hold their graphs."""
    return cached.get("graphs") != []


def sample_settings(spec: dict[str, Any]) -> dict[str, Any]:
    """The sections that shape the samples. Older manifests name no search, and mean the exact one."""
    graph = {key: value for key, value in spec["graph"].items() if (key, value) != ("search", "exact")}
    graph.pop("stored", None)
    return {"clean": spec["clean"], "windows": spec["windows"], "graph": graph}


def _read(url: str) -> Manifest:
    with suppress(FileNotFoundError, DamagedError):
        return storage.read_json(url)
    return {}


def _parquet(frame: pd.DataFrame) -> bytes:
    """Equal tables give equal bytes, however they were put together."""
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pandas(frame, preserve_index=False).combine_chunks(), buffer)
    return buffer.getvalue()


def _tables(plan: Plan, cache_entries: list[CacheEntry]) -> dict[str, bytes]:
    places = pd.DataFrame([place for cached in cache_entries for place in cached["samples"]])
    frames = {
        "units": plan.units.table,
        "recordings": plan.tables.narrow_recordings.join(
            pd.DataFrame(cache_entries, columns=["array", "missing_units"])
        ),
        "samples": plan.tables.narrow_samples.join(places),
        "fingerprints": pd.DataFrame(
            [each["fingerprints"] for each in cache_entries], columns=KINDS, dtype="str"
        ),
    }
    tables = {name: _parquet(frame) for name, frame in frames.items()}
    if plan.tables.spare:
        tables["labels"] = plan.tables.read_spare()
    return tables | {"lookup": plan.units.lookup_bytes()}


def _manifest(plan: Plan, tables: dict[str, bytes]) -> Manifest:
    entries = {}
    for name, data in tables.items():
        checksum, extension = storage.checksum(data), "npz" if name == "lookup" else "parquet"
        entries[name] = {"path": f"tables/{name}-{checksum}.{extension}", "checksum": checksum}
    spec = redacted(plan.spec.model_dump(mode="json"))
    content = {
        "tables": entries,
        "participant_columns": plan.participant_columns,
        "modality": plan.units.modality,
        "family": plan.entries[0].recording.family,
        "space": plan.units.space,
    }
    # Where the data lies, and in what files, is no part of what it is.
    essence = content | {"tables": {name: entries[name] for name in entries if name != "fingerprints"}}
    fingerprint = storage.digest([essence, *sample_settings(spec).values(), list(plan.failures)])[:16]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "fingerprint": fingerprint,
        "spec": spec,
        **content,
        "left_out": sum(entry.left_out for entry in plan.entries),
        "bad_stretches_excluded": True,  # from the cleaning too, which earlier releases did not do
        "failures": redacted(plan.failures),
        "unselected": plan.unselected,
        "spare_columns": plan.tables.spare,
    }


# Carries out a plan: shards the recordings that are not done yet, then publishes the version.

# A prune can delete files that an old version shares with the one being written.
_ATTEMPTS = 5
# A worker uses the GPU only for its graphs.
_GPU_SHARE = 0.25
_RETRIES = 3
# The most in a batch: recordings, and the values that are read and written for them.
_BATCH_RECORDINGS, _BATCH_VALUES = 64, 2**23
# Up to this many recordings and values, one process is done in about the time that Ray takes to start.
_FEW_RECORDINGS, _FEW_VALUES = 128, 2**28

# Each recording with its cache entry, or with why it failed.
Results = Iterator[tuple[Entry, CacheEntry | str]]


def write_store(plan: Plan, runtime: RayRuntime | None, pinned_by: str | None = None) -> Store:
    """Without a runtime, Ray is never used. `pinned_by` is a run that will use the version."""
    task, planned = task_of(plan), plan
    _check_destination(task.url())
    report_notes(plan)
    sharded: set[str] = set()
    for _ in range(_ATTEMPTS):
        cache_entries = finished(task, plan.entries)
        pending = [entry for entry in plan.entries if entry.recording.path not in cache_entries]
        earlier = _earlier(task, pending) if pending else {}
        failures = {}
        for entry, result in _shard(task, pending, earlier, runtime):
            path = entry.recording.path
            if isinstance(result, str):
                failures[path] = result
                continue
            cache_entries[path] = result
            if result["samples"] != (earlier[path].published or {}).get("samples"):
                sharded.add(path)
        plan = plan.without(failures) if failures else plan
        report_failures(plan)
        store = publish(
            plan, [cache_entries[entry.recording.path] for entry in plan.entries], bool(pending), pinned_by
        )
        if store is not None:
            break
    else:
        raise StorageError(
            f"Files keep vanishing from {task.url()}. Stop what deletes them, and run this again."
        )
    if planned.sources:
        with suppress(BrainscaleError):  # the store may be read-only
            planning.save_plan(planned)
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


def finished(task: ShardTask, entries: list[Entry]) -> dict[str, CacheEntry]:
    """The cache entries of the recordings whose array, tars and graphs are there already, by path."""
    known, files = Cache(task.url()).of("tars"), StoredFiles(task.url())
    cache_entries = (known.get(task.tars_key(entry)) for entry in entries)
    return {
        cached["path"]: cached
        for cached in cache_entries
        if cached and files.has(cached) and (_lists_graphs(cached) or not task.spec.graph.stored)
    }


def _earlier(task: ShardTask, entries: list[Entry]) -> dict[str, Earlier]:
    cache_entries, files = Cache(task.url()).of("array"), StoredFiles(task.url())
    samples, arrays = {}, {}
    with suppress(UserError, DamagedError):
        store = open_store(task.url()).with_labels()
        samples = _published(task, entries, store, files)
        named = zip(store.recordings.path, store.recordings["array"], strict=True)
        arrays = {path: name for path, name in named if name in files.arrays}
    found = {}
    for entry in entries:
        path = entry.recording.path
        found[path] = Earlier(cache_entries.get(task.array_key(entry)), samples.get(path), arrays.get(path))
    return found


def _published(
    task: ShardTask, entries: list[Entry], store: Store, files: StoredFiles
) -> dict[str, CacheEntry]:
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
        cached = {"signal": signals[index], "samples": [places[row] for row in rows[index]]}
        is_cut_alike = spans[rows[index]].tolist() == [[span.start, span.length] for span in entry.spans]
        if is_cut_alike and files.has(cached):
            found[entry.recording.path] = cached
    return found


def _shard(
    task: ShardTask, entries: list[Entry], earlier: dict[str, Earlier], runtime: RayRuntime | None
) -> Results:
    if not entries:
        return
    storage.check_writable(task.url())
    is_little = len(entries) <= _FEW_RECORDINGS and sum(map(task.values, entries)) <= _FEW_VALUES
    if runtime and (cluster() or not is_little):
        runtime.start()
        results = shard_on_ray(task, entries, earlier)
    else:
        results = ((each, shard_recording(task, each, earlier[each.recording.path])) for each in entries)
    import scipy.linalg  # noqa: F401 (a limit reaches only the libraries that are loaded)

    # Ray's workers have one thread, and the last bits of a product depend on the number.
    threads = threadpool_limits(1 if runtime else None)
    with threads, ProgressBar("shard", len(entries)) as bar, Journal(task.url()) as journal:
        for done, (entry, result) in enumerate(results, 1):
            if not isinstance(result, str):
                journal.add(entries_by_kind(task, [(entry, result)]))
            yield entry, result
            bar.show(done)


def _batches(task: ShardTask, entries: list[Entry], fewest: int) -> list[list[Entry]]:
    """Groups small recordings, since a call of a worker costs as much as one of them.

    What is left is always split into `fewest` batches or more, so that the workers finish together.
    """
    batches: list[list[Entry]] = [[]]
    values = 0
    for number, entry in enumerate(entries):
        most = min(_BATCH_RECORDINGS, (len(entries) - number + len(batches[-1])) // fewest)
        values += task.values(entry)
        if batches[-1] and (len(batches[-1]) >= most or values > _BATCH_VALUES):
            batches.append([])
            values = task.values(entry)
        batches[-1].append(entry)
    return batches


def _by_needs(task: ShardTask, entries: list[Entry]) -> Iterator[tuple[dict[str, float], list[Entry]]]:
    """Groups the recordings by what a worker must reserve, so that a few large ones do not slow the rest."""
    from brainscale.runtime import ray_workers

    needs = {"CPU": 1.0}
    may_use_gpus = attached.gpus if (attached := cluster()) else True
    is_for_gpus = task.is_large and task.spec.graph.stored and task.spec.graph.search == "exact"
    if is_for_gpus and may_use_gpus and ray_workers.room(needs | {"GPU": _GPU_SHARE}):
        needs["GPU"] = _GPU_SHARE
    while not (nodes := [node for node in ray_workers.nodes().values() if ray_workers.room(needs, [node])]):
        ray_workers.wait_for_room(needs, 1, 1)
    largest = int(max(node["memory"] for node in nodes))

    @cache
    def with_memory(memory: int) -> tuple[dict[str, float], int]:
        own = needs | {"memory": min(memory, largest)}
        return own, ray_workers.room(own, nodes)

    groups = defaultdict(list)
    for entry in entries:  # within a group, the workers that would fit differ by less than a factor of two
        groups[with_memory(task.memory(entry))[1].bit_length()].append(entry)
    for group in groups.values():
        yield with_memory(max(map(task.memory, group)))[0], group


def _sharder(
    task: ShardTask, device: str | None
) -> Callable[[list[tuple[Entry, Earlier]]], list[CacheEntry | str]]:
    """Makes a worker's function, which shards a batch of recordings."""
    return lambda batch: [shard_recording(task, entry, earlier, device) for entry, earlier in batch]


def shard_on_ray(task: ShardTask, entries: list[Entry], earlier: dict[str, Earlier]) -> Results:
    """Shards recordings on as many of Ray's workers as fit, and yields them as they finish."""
    from brainscale.runtime import ray_workers
    from brainscale.runtime.ray_workers import PIECES_PER_WORKER, Crash, WorkerPool

    def on_workers(pool: WorkerPool, batches: list[list[Entry]]) -> Results:
        suspects = []
        pieces = [[(entry, earlier[entry.recording.path]) for entry in batch] for batch in batches]
        for piece, results in pool.map(pieces):
            batch = [entry for entry, _ in piece]
            if not isinstance(results, Crash):
                yield from zip(batch, results, strict=True)
            elif len(batch) > 1:  # one recording must not fail the others
                suspects += [[entry] for entry in batch]
            else:
                url = batch[0].recording.files.url
                yield batch[0], f"{url} crashed its worker each time. It may need more memory."
        if suspects:
            yield from on_workers(pool, suspects)

    for needs, group in _by_needs(task, entries):
        make_function = partial(_sharder, task, "cuda" if "GPU" in needs else None)
        batches = _batches(task, group, PIECES_PER_WORKER * max(1, ray_workers.room(needs)))
        with closing(WorkerPool(make_function, needs, _RETRIES)) as pool:
            yield from on_workers(pool, batches)

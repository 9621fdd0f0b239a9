"""Carries out a plan: shards the recordings that are not done yet, then publishes the version."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pandas as pd

from brainscale import storage
from brainscale.config.loading import redacted
from brainscale.errors import DamagedError, UserError
from brainscale.progress import ProgressBar
from brainscale.ray_runtime import RayRuntime
from brainscale.recordings.units import AXES
from brainscale.shards.plan import Entry, Plan, refuse_failures
from brainscale.shards.store import FORMAT, FORMAT_VERSION, Store
from brainscale.shards.tasks import Task, shard_recording

log = logging.getLogger(__name__)

# Above this, one graph per recording is the default, because each takes units² operations.
_MOST_UNITS_FOR_WINDOW_GRAPHS = 20_000
_RECEIPT_THREADS = 16
# Bytes per value of a recording while it is cleaned: float64, the float32 result, and its encoding.
_BYTES_PER_VALUE = 20


def write_store(plan: Plan, runtime: RayRuntime | None) -> Store:
    """Without a runtime, the work is done in this process."""
    url, graph = storage.absolute(plan.spec.store), plan.spec.graph
    over = graph.over or ("window" if len(plan.units) <= _MOST_UNITS_FOR_WINDOW_GRAPHS else "recording")
    task = Task(url, plan.units[AXES].to_numpy(), plan.spec.clean, graph.neighbours, over)
    _check_destination(url)
    receipts = _finished(task, plan.entries)
    pending = {index: entry for index, entry in enumerate(plan.entries) if index not in receipts}
    if pending:
        storage.check_writable(url)
        storage.write_json(
            storage.join(url, "recordings.zarr/zarr.json"), {"zarr_format": 3, "node_type": "group"}
        )
        if runtime:
            runtime.start()
        results = (
            _on_ray(task, pending) if runtime else ((i, shard_recording(task, e)) for i, e in pending.items())
        )
        failures = {}
        with ProgressBar("shard", len(pending)) as bar:
            for done, (index, result) in enumerate(results, 1):
                if isinstance(result, UserError):
                    failures[index] = str(result)
                else:
                    receipts[index] = result
                bar.show(done)
        refuse_failures([failures[index] for index in sorted(failures)], len(plan.entries))
    store = _publish(url, plan, [receipts[index] for index in range(len(plan.entries))])
    log.info(
        f"Store {url}: {len(store.recordings)} recordings ({len(pending)} sharded now), "
        f"{len(store)} samples, {len(store.units)} units"
    )
    if plan.events_left_out:
        log.info(f"Left out {plan.events_left_out} event(s) that have no onset, or no room for a window")
    return store


def _check_destination(url: str) -> None:
    """Publishing replaces manifest.json, which must not be another program's or a later release's."""
    with suppress(FileNotFoundError):
        storage.read_versioned(storage.join(url, "manifest.json"), FORMAT, FORMAT_VERSION)


def _finished(task: Task, entries: list[Entry]) -> dict[int, dict[str, Any]]:
    """The receipts of the recordings whose array and tars are there already."""
    receipts, shards, arrays = (
        set(storage.names(storage.join(task.store_url, folder)))
        for folder in ("receipts", "shards", "recordings.zarr")
    )

    def read(entry: Entry) -> dict[str, Any] | None:
        if (name := task.receipt_names(entry)[1]) in receipts:
            with suppress(DamagedError):
                receipt = storage.read_json(task.receipt_url(name))
                tars = {place["shard"].removeprefix("shards/") for place in receipt["samples"]}
                return receipt if tars <= shards and receipt["array"] in arrays else None
        return None

    with ThreadPoolExecutor(_RECEIPT_THREADS) as pool:
        return {index: receipt for index, receipt in enumerate(pool.map(read, entries)) if receipt}


def _on_ray(task: Task, entries: dict[int, Entry]) -> Iterator[tuple[int, dict[str, Any] | UserError]]:
    import ray

    remote, shared = ray.remote(shard_recording), ray.put(task)
    resources = ray.cluster_resources()
    waiting, running = list(reversed(entries)), dict[Any, int]()
    while waiting or running:
        while waiting and len(running) < 4 * resources["CPU"]:
            index = waiting.pop()
            # Told the memory, Ray queues large recordings instead of running out.
            memory = _BYTES_PER_VALUE * len(task.positions) * entries[index].recording.time_points
            options = remote.options(memory=min(memory, int(resources["memory"])))
            running[options.remote(shared, entries[index])] = index
        (done,), _ = ray.wait(list(running))
        try:
            yield running.pop(done), ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error


def _publish(url: str, plan: Plan, receipts: list[dict[str, Any]]) -> Store:
    places = pd.DataFrame([place for receipt in receipts for place in receipt["samples"]])
    frames = {
        "units": plan.units,
        "recordings": plan.recordings.join(pd.DataFrame(receipts, columns=["array", "missing_units"])),
        "samples": plan.samples.join(places),
    }
    tables = {}
    for name, frame in frames.items():
        data = frame.to_parquet(index=False)
        checksum = storage.checksum(data)
        tables[name] = {"path": f"tables/{name}-{checksum}.parquet", "checksum": checksum}
        if not storage.exists(storage.join(url, tables[name]["path"])):
            storage.write(storage.join(url, tables[name]["path"]), data)
    spec = redacted(plan.spec.model_dump(mode="json"))
    content = {"tables": tables, "participant_columns": plan.participant_columns}
    # Where the data lies is no part of what it is.
    fingerprint = storage.digest([content, spec["clean"], spec["windows"], spec["graph"]])[:16]
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": fingerprint, "spec": spec}
    manifest |= content | {"events_left_out": plan.events_left_out}
    version, newest = storage.join(url, f"versions/{fingerprint}.json"), storage.join(url, "manifest.json")
    if storage.exists(version):
        manifest = storage.read_json(version)
    else:
        storage.write_json(version, manifest)
    if not storage.exists(newest) or storage.read_json(newest) != manifest:
        storage.write_json(newest, manifest)
    return Store(url, manifest)

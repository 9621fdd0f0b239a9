"""Makes a version of a store from its recordings' cache entries."""

import io
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from brainscale import storage
from brainscale.config.loading import redacted
from brainscale.errors import DamagedError
from brainscale.shards.entries import Plan
from brainscale.shards.fingerprints import KINDS
from brainscale.shards.pins import exclusively, pin, write_pin
from brainscale.shards.receipts import Cache, CacheEntry, Files
from brainscale.shards.store import FORMAT, FORMAT_VERSION, Store, version_url
from brainscale.shards.tasks import entries_by_kind, task_of

Manifest = dict[str, Any]


def publish(
    plan: Plan, cache_entries: list[CacheEntry], has_new_work: bool = True, pinned_by: str | None = None
) -> Store | None:
    """Writes nothing where the newest version is this one. Returns None if some of its files have gone."""
    url = storage.absolute(plan.spec.store)
    tables = _tables(plan, cache_entries)
    manifest = _manifest(plan, tables)
    newest = _read(storage.join(url, "manifest.json"))
    is_newest = newest and all(newest[key] == manifest[key] for key in ("fingerprint", "tables"))
    if is_newest and not has_new_work:
        with suppress(DamagedError):
            store = Store(url, newest)
            if _read(version_url(url, store.fingerprint)):
                if pinned_by:
                    pin(store, pinned_by)
                return store
    with exclusively(url) as held:
        if not all(map(Files(url).has, cache_entries)):
            return None
        Cache(url).gather(entries_by_kind(task_of(plan), zip(plan.entries, cache_entries, strict=True)))
        for name, data in tables.items():
            storage.write(storage.join(url, manifest["tables"][name]["path"]), data)
        # A version that is there already keeps what it says of itself.
        manifest = (_read(version_url(url, manifest["fingerprint"])) or manifest) | {
            key: manifest[key] for key in ("tables", "bad_stretches_excluded")
        }
        held.check()
        storage.write_json(version_url(url, manifest["fingerprint"]), manifest)
        store = Store(url, manifest)
        if pinned_by:
            write_pin(store, pinned_by)
        storage.write_json(storage.join(url, "manifest.json"), manifest)
    return store


def sample_settings(spec: dict[str, Any]) -> dict[str, Any]:
    """The sections that shape the samples. Older manifests name no search, and mean the exact one."""
    graph = {key: value for key, value in spec["graph"].items() if (key, value) != ("search", "exact")}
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

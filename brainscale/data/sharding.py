"""The work on one recording: clean it into Zarr, then cut its samples into WebDataset tars.

Arrays and tars are named by content. A cache entry, named by the inputs, says what they gave.
"""

import io
import math
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from brainscale.config.spec import MANY_UNITS, Spec, graphs_over
from brainscale.data.cache import ByKind, CacheEntry
from brainscale.data.fingerprints import of_values
from brainscale.data.planning import Entry, Plan
from brainscale.data.store import (
    END_OF_ARCHIVE,
    SAMPLE_OVERHEAD,
    GraphRule,
    Sample,
    array_name,
    encode,
    no_graphs,
    read_array,
    write_array,
)
from brainscale.errors import DamagedError, UserError
from brainscale.recordings import formats
from brainscale.recordings.formats import AXES, Units
from brainscale.recordings.recording import Recording
from brainscale.runtime import storage

_TAR_BYTES = 2**28
# A task's libraries, and its copies of a recording: as read (twice for float64), cleaned, and for the graph.
_BASE_BYTES, _BYTES_PER_VALUE = 2**28, 24


@dataclass(frozen=True)
class ShardTask:
    """What all the recordings of a store share. The spec's locations are absolute."""

    spec: Spec
    units: Units

    @property
    def is_large(self) -> bool:
        return len(self.units.table) > MANY_UNITS

    @property
    def graph_over(self) -> str:
        return graphs_over(self.spec.graph.over, len(self.units.table))

    @cached_property
    def graphs(self) -> GraphRule:
        return GraphRule(
            self.spec.graph, self.units.table[AXES].to_numpy(float), self.spec.windows.per_sample
        )

    def url(self, *names: str) -> str:
        return storage.join(self.spec.store, *names)

    @cached_property
    def _cleaning(self) -> str:
        return storage.digest([self.spec.clean.model_dump(), self.spec.float16])

    @cached_property
    def _cutting(self) -> str:
        graph = self.spec.graph.model_dump(exclude={"stored"}) | {"over": self.graph_over}
        return storage.digest([graph, self.spec.zarr])

    def array_key(self, entry: Entry) -> str:
        return storage.checksum(
            f"{entry.recording.identity} {entry.recording.timing_digest} {self._cleaning}".encode()
        )

    def tars_key(self, entry: Entry) -> str:
        spans = [[int(value) for value in vars(span).values()] for span in entry.spans]
        return storage.checksum(f"{self.array_key(entry)} {spans} {self._cutting}".encode())

    def expected_bytes(self, entry: Entry) -> tuple[int, int]:
        """Estimates the size of the array and the graphs before compression, and that of the tars."""
        spec, units = self.spec, len(self.units.table)
        width = 2 if spec.float16 and spec.clean.standardize else 4
        graphs = spec.graph.stored * (1 if self.graphs.is_shared else sum(span.count for span in entry.spans))
        per_unit = spec.zarr * width * entry.recording.time_points
        per_unit += graphs * spec.graph.neighbours * self.graphs.dtype.itemsize
        tars = sum(span.count * units * width * span.length + SAMPLE_OVERHEAD for span in entry.spans)
        return units * per_unit, tars

    def expected_files(self, entry: Entry) -> int:
        tars = min(len(entry.spans), math.ceil(self.expected_bytes(entry)[1] / _TAR_BYTES))
        return tars + self.spec.zarr + self.spec.graph.stored * len(self.graphs.pieces(len(entry.spans)))

    def _values_read(self, entry: Entry) -> int:
        # Volumes are averaged into parcels as they are read, but surfaces are held whole.
        width = len(self.units.lookup.get("sites", self.units.table))
        return width * max(entry.recording.header.time_points, entry.recording.time_points)

    def values(self, entry: Entry) -> int:
        """A rough measure of the work: the values that are read, correlated and written."""
        read, lookup = self._values_read(entry), self.units.lookup
        if entry.recording.family == "volumes":  # whose grid may be far larger than the units
            voxels = lookup["parcels"].size if "parcels" in lookup else int(lookup["shape"].prod())
            read = voxels * entry.recording.header.time_points
        return read + self.spec.graph.stored * len(self.units.table) ** 2 + self.expected_bytes(entry)[1] // 2

    def memory(self, entry: Entry) -> int:
        tars = 2 * min(_TAR_BYTES, self.expected_bytes(entry)[1])
        return _BASE_BYTES + _BYTES_PER_VALUE * self._values_read(entry) + tars


def task_of(plan: Plan) -> ShardTask:
    source = plan.spec.source.model_copy(update={"root": storage.absolute(plan.spec.source.root)})
    return ShardTask(
        plan.spec.model_copy(update={"store": storage.absolute(plan.spec.store), "source": source}),
        plan.units,
    )


@dataclass(frozen=True)
class Earlier:
    """What the store has of a recording that is to be sharded."""

    # The cache entry of its array, which saves reading it.
    array: CacheEntry | None = None
    # The `signal` that it had in the newest version, and the `samples` cut from that as they would be now.
    published: CacheEntry | None = None
    # The array that it had in the newest version, if that is still there.
    published_array: str | None = None


def shard_recording(
    task: ShardTask, entry: Entry, earlier: Earlier, device: str | None = None
) -> CacheEntry | str:
    """Returns the cache entry, or why the recording failed, so that the others keep their work."""
    try:
        signal, cached = _cleaned(task, entry, earlier.array)
    except UserError as error:
        return str(error)
    if cached["array"] is None and task.spec.zarr:
        cached = cached | {"array": cached["fingerprints"]["signal"]}
        # An array that has a cache entry and could not be read is damaged.
        if earlier.array or cached["array"] != earlier.published_array:
            write_array(task.spec.store, cached["array"], signal)
    if earlier.published and earlier.published["signal"] == cached["fingerprints"]["signal"]:
        places = earlier.published["samples"]  # its files were only touched, copied or moved
    else:
        samples = zip(cut_samples(task, entry, signal), entry.spans, strict=True)
        about = {"recording": entry.recording.path}
        parts = (encode(sample, about | {"start": span.start}) for sample, span in samples)
        places = _write_tars(task.spec.store, parts)
    files = task.graphs.files(cached["fingerprints"]["signal"], [place["checksum"] for place in places])
    graphs = _write_graphs(task, entry, signal, files, device) if task.spec.graph.stored else []
    cached = cached | {"missing_units": int((~signal.any(1)).sum()), "samples": places, "graphs": graphs}
    if not task.spec.zarr:
        cached["array"] = None
    return cached


def entries_by_kind(task: ShardTask, results: Iterable[tuple[Entry, CacheEntry]]) -> ByKind:
    """All that a store keeps of what `shard_recording` returned."""
    found: ByKind = {"header": {}, "array": {}, "tars": {}}
    for entry, cached in results:
        recording = entry.recording
        about = {"path": recording.path, "identity": recording.identity}
        found["header"][recording.identity] = about | {"header": vars(recording.header)}
        if cached["array"]:
            array = {key: cached[key] for key in ("array", "fingerprints")}
            found["array"][task.array_key(entry)] = about | array
        found["tars"][task.tars_key(entry)] = cached
    return found


def _cleaned(task: ShardTask, entry: Entry, cached: CacheEntry | None) -> tuple[np.ndarray, CacheEntry]:
    """The signal and its array's cache entry, whose `array` is None where the store lacks it."""
    if cached:
        with suppress(DamagedError):
            return read_array(task.spec.store, cached["array"]), cached
    recording = entry.recording
    signal, found = read_with_fingerprints(task, recording)
    return signal, {
        "path": recording.path,
        "identity": recording.identity,
        "array": None,
        "fingerprints": found,
    }


def read_with_fingerprints(task: ShardTask, recording: Recording) -> tuple[np.ndarray, dict[str, str]]:
    """The cleaned signal, and the recording's fingerprints by kind."""
    found: dict[str, str] = {}
    with storage.reading_once():
        signal = recording.read(task.spec, task.units, lambda series: found.update(values=of_values(series)))
        with formats.blamed_on(recording.files.url):
            data = storage.file_checksum(_data_file(recording))
    found["file"] = storage.digest([data, task.spec.source.variable])
    found["signal"] = array_name(signal)
    return signal, found


def _data_file(recording: Recording) -> str:
    """BrainVision's and EEGLAB's headers hold file names, and may be equal for two recordings."""
    if recording.family != "sensors":
        return recording.files.url
    from brainscale.recordings.formats.sensor_files import companions

    data = (
        url
        for url in companions(recording.files.url)
        if url.lower().endswith((".eeg", ".dat", ".fdt", ".meg4"))
    )
    return next(data, recording.files.url)


def cut_samples(
    task: ShardTask,
    entry: Entry,
    signal: np.ndarray,
    only: Container[int] | None = None,
    graphs: bool = False,
) -> Iterator[Sample]:
    present, rule = np.asarray(signal.any(1)), task.graphs
    shared = rule.find(signal[None]).repeat(rule.windows, 0) if graphs and rule.is_shared else None
    graphs_of = rule.find if graphs else no_graphs
    for index, (key, span) in enumerate(zip(entry.sample_keys(), entry.spans, strict=True)):
        if only is None or index in only:
            windows = span.cut(signal)
            yield Sample(key, windows, graphs_of(windows) if shared is None else shared, present)


def _write_graphs(
    task: ShardTask, entry: Entry, signal: np.ndarray, files: list[tuple[str, range]], device: str | None
) -> list[str]:
    """Makes those of a recording's files of graphs that are not there yet. Returns the paths of all."""
    rule = task.graphs
    for path, piece in files:
        if not storage.exists(task.url(path)):
            samples = [signal[None]] if rule.is_shared else (entry.spans[each].cut(signal) for each in piece)
            rule.write(task.url(path), np.stack([rule.find(windows, device) for windows in samples]))
    return [path for path, _ in files]


def _write_tars(store_url: str, parts: Iterator[bytes]) -> list[dict[str, Any]]:
    """Returns each sample's shard, offset, size and checksum."""
    places: list[dict[str, Any]] = []
    while True:
        tar, inside = io.BytesIO(), []
        for part in parts:
            inside.append({"offset": tar.tell(), "size": len(part), "checksum": storage.checksum(part)})
            tar.write(part)
            if tar.tell() >= _TAR_BYTES:
                break
        if not inside:
            return places
        tar.write(END_OF_ARCHIVE)
        shard = f"shards/{storage.checksum(tar.getvalue())}.tar"
        storage.write(storage.join(store_url, shard), tar.getvalue())
        places += [{"shard": shard, **place} for place in inside]

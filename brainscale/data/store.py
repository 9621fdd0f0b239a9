"""A store's samples, arrays and tables, and reading them."""

import copy
import io
import json
import math
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow as pa
import pyarrow.parquet as pq

from brainscale.config.spec import Graph, graphs_over
from brainscale.errors import DamagedError, UserError
from brainscale.migrations import stores as format_1
from brainscale.recordings.tables import canonical, typed
from brainscale.runtime import storage
from brainscale.runtime.storage import npy
from brainscale.runtime.storage.disk_cache import DiskCache

# A sample, and its bytes: two members of a WebDataset tar. A shard is these, joined end to end.

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
# Two headers, the JSON, and the array's header and padding, on average.
SAMPLE_OVERHEAD = 15 * tarfile.BLOCKSIZE // 4
# What `np.save` writes before an array of three axes.
_NPY_HEADER = 128
# Of a tar header, in octal. tarfile would take longer over the headers than all the rest of decoding does.
_SIZE_FIELD = slice(124, 135)


@dataclass(frozen=True)
class Sample:
    key: str
    signal: np.ndarray  # windows × units × time
    neighbours: np.ndarray  # windows × units × k, -1 where there is none; k is 0 without graphs
    present: np.ndarray  # units; False where the recording has no signal
    repetition_time: float = field(default=math.nan, kw_only=True)  # in seconds, where it is known

    @property
    def nbytes(self) -> int:
        return self.signal.nbytes + self.neighbours.nbytes + self.present.nbytes


def no_graphs(signal: np.ndarray) -> np.ndarray:
    """The `neighbours` of a sample that comes without graphs."""
    return np.empty((*signal.shape[:2], 0), np.int32)


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


def encode(sample: Sample, about: dict[str, Any]) -> bytes:
    members = {
        "signal.npy": _npy(sample.signal),
        "json": json.dumps(about | {"missing_units": np.flatnonzero(~sample.present).tolist()}).encode(),
    }
    blocks = []
    for extension, data in members.items():
        member = tarfile.TarInfo(f"{sample.key}.{extension}")
        member.size = len(data)
        blocks += [member.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(blocks)


# Parsing a header takes longer than copying a megabyte.
_layout = lru_cache(1024)(npy.layout)


def _array(data: memoryview) -> np.ndarray:
    shape, dtype = _layout(bytes(data[:_NPY_HEADER]))
    return np.frombuffer(data[_NPY_HEADER:], dtype).reshape(shape)


def decode(key: str, data: bytes | memoryview, repetition_time: float = math.nan) -> Sample:
    """Makes a sample of bytes that have passed their checksum. Runs and unpickles nothing.

    Its arrays are read-only views of those bytes.
    """
    members, rest = [], memoryview(data).toreadonly()
    while rest:
        size = int(bytes(rest[_SIZE_FIELD]), 8)
        members.append(rest[tarfile.BLOCKSIZE :][:size])
        rest = rest[tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE :]
    signal = _array(members[0])
    # Before format 3, each sample held its graphs, as its second member.
    neighbours = _array(members[1]) if len(members) == 3 else no_graphs(signal)
    present = np.ones(signal.shape[1], bool)
    present[json.loads(bytes(members[-1]))["missing_units"]] = False
    return Sample(key, signal, neighbours, present, repetition_time=repetition_time)


# A cleaned recording as a Zarr array in one zip file, named by its content.

_CHUNK_VALUES = 2**20
_ZIPS = "recordings"


def array_name(signal: np.ndarray) -> str:
    return storage.digest(
        [signal.shape, signal.dtype.str, storage.checksum(np.ascontiguousarray(signal).data)]
    )


def array_paths(name: str) -> tuple[str, str]:
    """Where in a store an array may lie: its zip, or the folder that format 1 gave it."""
    return f"{_ZIPS}/{name}.zip", f"{format_1.ARRAY_GROUP}/{name}"


def stored_arrays(store_url: str) -> set[str]:
    """The names of those that a store has."""
    zips = storage.names(storage.join(store_url, _ZIPS))
    return {name.removesuffix(".zip") for name in zips} | format_1.stored_arrays(store_url)


def _zipped_files(url: str) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(storage.read(url))) as archive:
        return {key: archive.read(key) for key in archive.namelist()}


def _files_of(store_url: str, name: str) -> dict[str, bytes]:
    with suppress(FileNotFoundError):
        return _zipped_files(storage.join(store_url, array_paths(name)[0]))
    return format_1.array_files(store_url, name)


def _read_zarr(read_files: Callable[[], dict[str, bytes]], subject: str) -> np.ndarray:
    import zarr
    from zarr.buffer.cpu import Buffer

    try:
        files: dict[str, Any] = {key: Buffer.from_bytes(data) for key, data in read_files().items()}
        return np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), mode="r")[:])
    except (FileNotFoundError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{subject} cannot be decoded: {error}") from error


def _write_zarr(url: str, values: np.ndarray, chunks: tuple[int, ...], dimensions: list[str]) -> None:
    import zarr

    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        data=values,
        chunks=chunks,
        dimension_names=dimensions,
        config={"write_empty_chunks": True},  # looking for them costs more than they do
    )
    buffer = io.BytesIO()
    # Zarr's own ZipStore needs a local file, and dates its members. Here equal arrays give equal files.
    with zipfile.ZipFile(buffer, "w") as archive:
        for key in sorted(files):
            archive.writestr(zipfile.ZipInfo(key), files[key].to_bytes())
    storage.write(url, buffer.getvalue())


def read_array(store_url: str, name: str) -> np.ndarray:
    """The values are checked against the array's name."""
    subject = f"The array {name} of {store_url}"
    signal = _read_zarr(partial(_files_of, store_url, name), subject)
    if array_name(signal) != name:
        raise DamagedError(f"{subject} fails its checksum")
    return signal


def write_array(store_url: str, name: str, signal: np.ndarray) -> None:
    """Writes units × time, in chunks of whole units."""
    chunks = min(len(signal), max(1, _CHUNK_VALUES // signal.shape[1])), signal.shape[1]
    _write_zarr(storage.join(store_url, array_paths(name)[0]), signal, chunks, ["unit", "time"])


# Graphs, as Zarr arrays beside the samples. They are named by what they were made from, so a version of a
# store is the same with and without them.

# A file is read whole, so it holds the graphs of only as many samples as have this many edges.
_EDGES_PER_FILE = 2**20
_KEPT_GRAPH_FILES = 16


@dataclass(frozen=True, eq=False)
class GraphRule:
    """How the graphs of a store are made, and where they lie."""

    settings: Graph
    positions: np.ndarray  # units × 3
    windows: int  # in a sample

    @property
    def is_shared(self) -> bool:
        """Whether all the windows of a recording have one graph."""
        return graphs_over(self.settings.over, len(self.positions)) == "recording"

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored indices."""
        return np.dtype(np.int16 if len(self.positions) <= 2**15 else np.int32)

    def find(self, windows: np.ndarray, device: str | None = None) -> np.ndarray:
        """From windows × units × time to windows × units × k."""
        from brainscale.data.graphs import nearest_neighbours

        k, exact = self.settings.neighbours, self.settings.search == "exact"
        return np.stack(
            [nearest_neighbours(each, k, device, exact=exact, positions=self.positions) for each in windows]
        )

    def pieces(self, samples: int) -> list[range]:
        """For each file of a recording with so many samples, those that it serves."""
        edges = self.windows * len(self.positions) * self.settings.neighbours
        step = samples if self.is_shared else max(1, _EDGES_PER_FILE // edges)
        return [range(start, min(start + step, samples)) for start in range(0, samples, step)]

    def files(self, signal_name: str | None, checksums: list[str]) -> list[tuple[str, range]]:
        """The `pieces` of a recording with their paths, from its array's name and its samples' checksums."""

        def path(piece: range) -> str:
            source = signal_name if self.is_shared else checksums[piece.start : piece.stop]
            return f"graphs/{storage.digest([source, self.settings.neighbours, self.settings.search])}.zip"

        return [(path(piece), piece) for piece in self.pieces(len(checksums))]

    def write(self, url: str, graphs: np.ndarray) -> None:
        """Writes samples × windows × units × k. A shared graph is one window of one sample."""
        _write_zarr(url, graphs.astype(self.dtype), graphs.shape, ["sample", "window", "unit", "neighbour"])


@lru_cache(_KEPT_GRAPH_FILES)
def _read_graphs(url: str) -> np.ndarray:
    """The zip's own checksums cover the values."""
    return _read_zarr(partial(_zipped_files, url), f"The graphs in {url}").astype(np.int32)


@lru_cache(_KEPT_GRAPH_FILES)
def _shared_graph(store_url: str, array: str, rule: GraphRule) -> np.ndarray:
    return rule.find(read_array(store_url, array)[None])


# The tables of recordings and samples, with the columns of a wide participants table kept apart.
#
# A biobank's table has thousands of columns, of which a job uses a few. The spare ones are stored once for
# each recording, as text, and are parsed and joined to the samples only when they are asked for.

# Of a table with more columns than `_WIDE`, all but the first `_INLINE` are spare.
_WIDE, _INLINE = 200, 20


def spare_columns(participant_columns: list[str], needed: Iterable[str]) -> list[str]:
    if len(participant_columns) <= _WIDE:
        return []
    keys = set(map(canonical, needed))
    return [name for name in participant_columns[_INLINE:] if canonical(name) not in keys]


def _parquet(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, write_statistics=False, store_schema=False)
    return buffer.getvalue()


def spare_bytes(cells: pd.DataFrame) -> bytes:
    return _parquet(pa.table({name: pa.array(column, pa.large_string()) for name, column in cells.items()}))


@dataclass(frozen=True)
class Tables:
    narrow_recordings: pd.DataFrame
    narrow_samples: pd.DataFrame
    spare: list[str]
    # Gives the Parquet file of the spare columns, which has a row for each recording.
    read_spare: Callable[[], bytes]
    # The spare columns that `recordings` and `samples` have, if not all.
    chosen: list[str] | None = None

    @cached_property
    def _shown_labels(self) -> pd.DataFrame:
        table = pq.ParquetFile(io.BytesIO(self.read_spare())).read(self._shown).select(self._shown)
        return typed(table.to_pandas())

    @property
    def _shown(self) -> list[str]:
        return self.spare if self.chosen is None else self.chosen

    @cached_property
    def recordings(self) -> pd.DataFrame:
        return self.narrow_recordings.join(self._shown_labels) if self._shown else self.narrow_recordings

    @cached_property
    def samples(self) -> pd.DataFrame:
        if not self._shown:
            return self.narrow_samples
        labels = self._shown_labels.iloc[self.narrow_samples.recording].reset_index(drop=True)
        return self.narrow_samples.join(labels)

    def with_labels(self, names: Iterable[str]) -> "Tables":
        keys = set(map(canonical, names))
        return replace(self, chosen=[name for name in self.spare if keys and canonical(name) in keys])

    def of_recordings(self, stays: np.ndarray) -> "Tables":
        samples = self.narrow_samples[stays[self.narrow_samples.recording]].reset_index(drop=True)
        samples = samples.assign(recording=(stays.cumsum() - 1)[samples.recording])
        spare = b""
        if self.spare:
            spare = _parquet(pq.ParquetFile(io.BytesIO(self.read_spare())).read().filter(stays))
        recordings = self.narrow_recordings[stays].reset_index(drop=True)
        return Tables(recordings, samples, self.spare, partial(bytes, spare), self.chosen)


class Tabulated:
    """A plan or a store."""

    tables: Tables

    @property
    def recordings(self) -> pd.DataFrame:
        return self.tables.recordings

    @property
    def samples(self) -> pd.DataFrame:
        return self.tables.samples


# Reading a store: its tables, its cleaned recordings, and single samples by byte range.

FORMAT, FORMAT_VERSION = "brainscale-store", 3
# The columns that are ours. All others are the user's labels.
RECORDING_COLUMNS = ["time_points", "array", "missing_units"]
SAMPLE_COLUMNS = ["key", "recording", "start", "length", "shard", "offset", "size", "checksum"]


def version_url(store_url: str, fingerprint: str) -> str:
    return storage.join(store_url, f"versions/{fingerprint}.json")


def _table_bytes(store_url: str, entry: dict[str, str]) -> bytes:
    return storage.read_checked(storage.join(store_url, entry["path"]), entry["checksum"])


def read_manifest(url: str) -> dict[str, Any]:
    return storage.read_versioned(url, FORMAT, FORMAT_VERSION, oldest=1)


def has_graphs(manifest: dict[str, Any]) -> bool:
    """Before format 3, every store had them."""
    return manifest.get("graphs", True)


class Store(Tabulated):
    """One version of a store, which later sharding does not disturb."""

    def __init__(self, url: str, manifest: dict[str, Any]) -> None:
        self.url, self.manifest = url, manifest
        self.fingerprint: str = manifest["fingerprint"]
        self.spec: dict[str, Any] = manifest["spec"]
        self.modality: str = manifest["modality"]
        self.participant_columns: list[str] = manifest["participant_columns"]
        self.units, recordings, samples = map(self._table, ("units", "recordings", "samples"))
        read_spare = partial(_table_bytes, url, manifest["tables"].get("labels"))
        self.tables = Tables(recordings, samples, manifest.get("spare_columns", []), read_spare)
        # pandas takes ten times as long to give one value.
        self._keys, self._shards, self._checksums = map(
            pyarrow.array, (samples.key, samples.shard, samples.checksum)
        )
        self._starts = samples.offset.to_numpy()
        self._ends = self._starts + samples["size"].to_numpy()
        self._recordings = samples.recording.to_numpy()
        self._seconds = recordings.repetition_time.to_numpy(float)[self._recordings]
        self.has_graphs = self.gives_graphs = has_graphs(manifest)
        positions = self.units[["x", "y", "z"]].to_numpy(float)
        self._rule = GraphRule(Graph(**self.spec["graph"]), positions, self.spec["windows"]["per_sample"])

    def with_graphs(self, wanted: bool = True) -> "Store":
        """The same store, whose samples come with their graphs, or without.

        Graphs that the store does not hold are made as they are read.
        """
        lacks_source = self._rule.is_shared and self.tables.narrow_recordings["array"].isna().any()
        if wanted and not self.has_graphs and lacks_source:
            raise UserError(
                f"{self.url} holds neither graphs nor, with `zarr: false`, the recordings to make them from. "
                "Shard it again with graph.stored: true."
            )
        changed = copy.copy(self)
        changed.gives_graphs = wanted
        return changed

    @cached_property
    def graph_files(self) -> list[tuple[str, int]]:
        """Each sample's file of graphs, and its place there."""
        names = [None] * len(self.tables.narrow_recordings)
        if "fingerprints" in self.manifest["tables"]:
            names = self._table("fingerprints").signal.tolist()
        starts = np.searchsorted(self._recordings, np.arange(len(names) + 1)).tolist()
        checksums = self._checksums.to_pylist()
        return [
            (path, 0 if self._rule.is_shared else place)
            for name, (start, stop) in zip(names, pairwise(starts), strict=True)
            for path, piece in self._rule.files(name, checksums[start:stop])
            for place in range(len(piece))
        ]

    def graphs_of(self, index: int, signal: np.ndarray) -> np.ndarray:
        """Reads or makes the graphs of the sample at `index`, which has that signal."""
        if self.has_graphs:
            path, place = self.graph_files[index]
            graphs = _read_graphs(storage.join(self.url, path))[place]
        elif self._rule.is_shared:
            array = self.tables.narrow_recordings["array"].iloc[self._recordings[index]]
            graphs = _shared_graph(self.url, array, self._rule)
        else:
            graphs = self._rule.find(signal)
        return np.broadcast_to(graphs, (len(signal), *graphs.shape[1:]))

    def _sample(self, index: int, data: bytes | memoryview) -> Sample:
        sample = decode(self._keys[index].as_py(), data, float(self._seconds[index]))
        if self.gives_graphs == bool(sample.neighbours.size):
            return sample
        graphs = self.graphs_of(index, sample.signal) if self.gives_graphs else no_graphs(sample.signal)
        return replace(sample, neighbours=graphs)

    def with_labels(self, names: Iterable[str] = ()) -> "Store":
        """The same store, whose tables have only these of a wide participants table's spare columns.

        The other spare columns then cost nothing. Names that are not among them are passed over.
        """
        narrowed = copy.copy(self)
        narrowed.tables = self.tables.with_labels(names)
        return narrowed

    def table_bytes(self, name: str) -> bytes:
        return _table_bytes(self.url, self.manifest["tables"][name])

    def _table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self.table_bytes(name)))

    def __len__(self) -> int:
        return len(self.tables.narrow_samples)

    def _shard_url(self, index: int) -> str:
        return storage.join(self.url, self._shards[index].as_py())

    def __getitem__(self, index: int) -> Sample:
        key, start, end = self._keys[index].as_py(), int(self._starts[index]), int(self._ends[index])
        try:
            data = storage.read_checked(self._shard_url(index), self._checksums[index].as_py(), start, end)
        except DamagedError as error:
            raise DamagedError(
                f"Sample {key} cannot be read: {error}. Restore that shard, or delete it and shard again."
            ) from error
        sample = self._sample(index, data)
        return replace(sample, signal=sample.signal.copy(), neighbours=sample.neighbours.copy())

    def read_bundle(self, bundle: list[int], disk: DiskCache | None = None) -> list[Sample]:
        """Reads rising samples of one shard in one request. A damaged one is read again alone, which names
        the fault."""
        url, start, end = (
            self._shard_url(bundle[0]),
            int(self._starts[bundle[0]]),
            int(self._ends[bundle[-1]]),
        )
        disk = disk if "://" in url else None
        sound = self._sound(bundle, disk.read(url, start, end)) if disk else {}
        if len(sound) < len(bundle):
            sound = self._sound(bundle, data := storage.read_block(url, start, end))
            if disk and len(sound) == len(bundle):
                disk.write(url, start, data)
        # A view would keep the gaps in memory too.
        has_gaps = sum(map(len, sound.values())) < end - start
        return [
            self._sample(index, bytes(sound[index]) if has_gaps else sound[index])
            if index in sound
            else self[index]
            for index in bundle
        ]

    def _sound(self, bundle: list[int], data: bytes | memoryview) -> dict[int, memoryview]:
        """The bytes of each sample that passes its checksum. `data` starts with the first."""
        first, whole = self._starts[bundle[0]], memoryview(data)
        parts = {index: whole[self._starts[index] - first : self._ends[index] - first] for index in bundle}
        return {
            index: part
            for index, part in parts.items()
            if storage.checksum(part) == self._checksums[index].as_py()
        }

    def recording(self, index: int) -> np.ndarray:
        """The cleaned signal, units × time. Missing units are zero."""
        if pd.isna(name := self.tables.narrow_recordings["array"].iloc[index]):
            raise UserError(f"{self.url} was built with `zarr: false`, so it holds only samples.")
        return read_array(self.url, name).astype(np.float32)


def open_store(url: Any, fingerprint: str | None = None) -> Store:
    """Opens a store for reading.

    Parameters
    ----------
    url : str or path
        The store's folder or URL.
    fingerprint : str, optional
        The version to open. By default it is the newest.

    Returns
    -------
    Store
        `units`, `recordings` and `samples` are its tables, as data frames with the labels. `store[i]` is a
        sample, with `signal` (windows × units × time), `neighbours` (windows × units × k) and `present`
        (units). k is 0 where the store holds no graphs, and `store.with_graphs()` then makes them.
        `store.recording(i)` is a whole cleaned recording (units × time).

    Examples
    --------
    >>> store = brainscale.open_store("stores/haxby")
    >>> windows, units, time_points = store[0].signal.shape
    """
    url = storage.absolute(str(url))
    name = f"versions/{fingerprint}.json" if fingerprint else "manifest.json"
    try:
        return Store(url, read_manifest(storage.join(url, name)))
    except FileNotFoundError:
        raise UserError(
            f"There is no store at {url}: {name} does not exist. Check the folder or bucket, "
            "or build it with `brainscale shard`."
        ) from None

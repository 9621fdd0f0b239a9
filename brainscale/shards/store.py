"""Reading a store: its tables, its cleaned recordings, and single samples by byte range."""

import copy
import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from brainscale import storage
from brainscale.errors import DamagedError, UserError
from brainscale.shards.arrays import read_array
from brainscale.shards.labels import Tables, Tabulated
from brainscale.shards.sample import Sample, decode

FORMAT, FORMAT_VERSION = "brainscale-store", 2
# The columns that are ours. All others are the user's labels.
RECORDING_COLUMNS = ["time_points", "array", "missing_units"]
SAMPLE_COLUMNS = ["key", "recording", "start", "length", "shard", "offset", "size", "checksum"]
# In bytes. A request costs a server more than sending this gap does, and more data is worth another thread.
_LONGEST_GAP, _LARGEST_BUNDLE = 2**19, 2**21


def version_url(store_url: str, fingerprint: str) -> str:
    return storage.join(store_url, f"versions/{fingerprint}.json")


def _table_bytes(store_url: str, entry: dict[str, str]) -> bytes:
    return storage.read_checked(storage.join(store_url, entry["path"]), entry["checksum"])


def read_manifest(url: str) -> dict[str, Any]:
    return storage.read_versioned(url, FORMAT, FORMAT_VERSION, oldest=1)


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
        self._seconds = recordings.repetition_time.to_numpy(float)[samples.recording.to_numpy()]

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
        return decode(key, data, float(self._seconds[index]))

    def bundles(self, indices: Iterable[int]) -> list[list[int]]:
        """The indices, rising, in bundles for a thread each to read. Small samples cost less in company."""
        bundles: list[list[int]] = []
        requests = size = 0
        for run in self._runs(sorted(indices)):
            own = self._ends[run[-1]] - self._starts[run[0]]
            requests, size = requests + 1, size + own
            if not bundles or requests > storage.side_by_side(self.url) or size > _LARGEST_BUNDLE:
                bundles.append([])
                requests, size = 1, own
            bundles[-1] += run
        return bundles

    def _runs(self, indices: list[int]) -> list[list[int]]:
        """Of samples that lie close enough in one shard to share a request."""
        runs: list[list[int]] = []
        for index in indices:
            if runs and self._is_in_reach(runs[-1], index):
                runs[-1].append(index)
            else:
                runs.append([index])
        return runs

    def _is_in_reach(self, run: list[int], index: int) -> bool:
        return bool(
            0 <= self._starts[index] - self._ends[run[-1]] <= _LONGEST_GAP
            and self._ends[index] - self._starts[run[0]] <= _LARGEST_BUNDLE
            and self._shards[index] == self._shards[run[0]]
        )

    def read_bundle(self, bundle: list[int]) -> list[Sample]:
        """Of one of `bundles`. A damaged sample is read again alone, which names the fault."""
        runs, samples = self._runs(bundle), []
        ranges = [
            (self._shards[run[0]].as_py(), int(self._starts[run[0]]), int(self._ends[run[-1]]))
            for run in runs
        ]
        for run, (_, first, _), data in zip(runs, ranges, storage.read_ranges(self.url, ranges), strict=True):
            for index in run:
                own = memoryview(data)[self._starts[index] - first : self._ends[index] - first]
                if storage.checksum(own) == self._checksums[index].as_py():
                    samples.append(decode(self._keys[index].as_py(), own, float(self._seconds[index])))
                else:
                    samples.append(self[index])
        return samples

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
        (units). `store.recording(i)` is a whole cleaned recording (units × time).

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

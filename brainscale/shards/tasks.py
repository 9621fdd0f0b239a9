"""The work on one recording: clean it into Zarr, then cut its samples into WebDataset tars.

Arrays and tars are named by content. A receipt, named by the inputs and written last, says what they gave.
"""

import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from brainscale import storage
from brainscale.config.spec import Clean
from brainscale.errors import DamagedError, UserError
from brainscale.features.graphs import nearest_neighbours
from brainscale.shards.plan import Entry
from brainscale.shards.sample import END_OF_ARCHIVE, Sample, encode
from brainscale.shards.store import array_name, read_array

_TAR_BYTES = 2**28
_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Task:
    """What all the recordings of a store share."""

    store_url: str
    positions: np.ndarray
    clean: Clean
    neighbours: int
    graph_over: str

    @cached_property
    def _units_digest(self) -> str:
        return storage.checksum(self.positions.tobytes())

    def receipt_names(self, entry: Entry) -> tuple[str, str]:
        """Of the array, and of the tars."""
        file = entry.recording
        array = [file.path, file.stamps, file.repetition_time, self._units_digest, self.clean.model_dump()]
        tars = [array, [asdict(span) for span in entry.spans.values()], self.neighbours, self.graph_over]
        return f"{storage.digest(array)}.json", f"{storage.digest(tars)}.json"

    def receipt_url(self, name: str) -> str:
        return storage.join(self.store_url, "receipts", name)


def shard_recording(task: Task, entry: Entry) -> dict[str, Any] | UserError:
    """Returns the receipt, or a bad recording's error, so that it does not cost the others their work."""
    array_receipt, tar_receipt = map(task.receipt_url, task.receipt_names(entry))
    try:
        name = storage.read_json(array_receipt)["array"]
        signal = read_array(task.store_url, name)
    except (FileNotFoundError, DamagedError):
        try:
            signal = entry.recording.read(task.positions, task.clean)
        except UserError as error:
            return error
        name = _write_array(task.store_url, signal)
        storage.write_json(array_receipt, {"array": name})
    places = _write_tars(task.store_url, _samples(task, entry, signal))
    receipt = {"array": name, "missing_units": int((~signal.any(1)).sum()), "samples": places}
    storage.write_json(tar_receipt, receipt)
    return receipt


def _write_array(store_url: str, signal: np.ndarray) -> str:
    import zarr

    units, time_points = signal.shape
    rows = min(units, max(1, _CHUNK_VALUES // time_points))
    # Encoded in memory, so that each file is written whole and the metadata comes last.
    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        data=signal,
        chunks=(rows, time_points),
        shards=(-(-units // rows) * rows, time_points),
        dimension_names=("unit", "time"),
    )
    name = array_name(signal)
    for key in sorted(files, key=lambda key: key == "zarr.json"):
        storage.write(storage.join(store_url, "recordings.zarr", name, key), files[key].to_bytes())
    return name


def _samples(task: Task, entry: Entry, signal: np.ndarray) -> Iterator[bytes]:
    whole = nearest_neighbours(signal, task.neighbours) if task.graph_over == "recording" else None
    present = signal.any(1)
    for key, span in entry.spans.items():
        windows = span.cut(signal)
        graphs = [nearest_neighbours(each, task.neighbours) if whole is None else whole for each in windows]
        sample = Sample(key, windows, np.stack(graphs), present)
        yield encode(sample, {"recording": entry.recording.path, "start": span.start})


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

"""A cleaned recording as a Zarr array in one zip file, named by its content.

Stores of format 1 have a folder for each array, which costs five inodes. Those are read, and never written.
"""

import io
import json
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from brainscale import storage
from brainscale.errors import DamagedError

_CHUNK_VALUES = 2**20
_ZIPS, _FOLDERS = "recordings", "recordings.zarr"


def array_name(signal: np.ndarray) -> str:
    return storage.digest(
        [signal.shape, signal.dtype.str, storage.checksum(np.ascontiguousarray(signal).data)]
    )


def array_paths(name: str) -> tuple[str, str]:
    """Where in a store an array may lie: its zip, or the folder that format 1 gave it."""
    return f"{_ZIPS}/{name}.zip", f"{_FOLDERS}/{name}"


def _in_folders(store_url: str) -> set[str]:
    paths: set[str] = set()
    with suppress(FileNotFoundError):
        paths = set(storage.sizes(storage.join(store_url, _FOLDERS)))
    chunks = {path.partition("/")[0] for path in paths if "/c" in path and not path.endswith(".partial")}
    return {name for name in chunks if f"{name}/zarr.json" in paths}


def stored_arrays(store_url: str) -> set[str]:
    """The names of those that a store has."""
    zips = storage.names(storage.join(store_url, _ZIPS))
    return {name.removesuffix(".zip") for name in zips} | _in_folders(store_url)


def _files_of(store_url: str, name: str) -> dict[str, bytes]:
    zipped, folder = (storage.join(store_url, path) for path in array_paths(name))
    with suppress(FileNotFoundError), zipfile.ZipFile(io.BytesIO(storage.read(zipped))) as archive:
        return {key: archive.read(key) for key in archive.namelist()}
    metadata = storage.read(storage.join(folder, "zarr.json"))
    key = json.loads(metadata)["chunk_key_encoding"]["configuration"]["separator"].join("c00")
    return {"zarr.json": metadata, key: storage.read(storage.join(folder, key))}


def read_array(store_url: str, name: str) -> np.ndarray:
    """The values are checked against the array's name."""
    import zarr
    from zarr.buffer.cpu import Buffer

    subject = f"The array {name} of {store_url}"
    try:
        files: dict[str, Any] = {
            key: Buffer.from_bytes(data) for key, data in _files_of(store_url, name).items()
        }
        signal = np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), mode="r")[:])
    except (FileNotFoundError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{subject} cannot be decoded: {error}") from error
    if array_name(signal) != name:
        raise DamagedError(f"{subject} fails its checksum")
    return signal


def _metadata(signal: np.ndarray, rows: int) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": signal.shape,
        "data_type": signal.dtype.name,
        "dimension_names": ["unit", "time"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, signal.shape[1]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0.0,
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": 0, "checksum": False}},
        ],
    }


def write_array(store_url: str, name: str, signal: np.ndarray) -> None:
    """zarr's own writer would take longer than all else that is done for a recording of parcels."""
    from numcodecs import Zstd

    rows = min(len(signal), max(1, _CHUNK_VALUES // signal.shape[1]))
    buffer = io.BytesIO()
    # A bare ZipInfo has a fixed date, so equal arrays give equal files.
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("zarr.json"), json.dumps(_metadata(signal, rows)))
        for number, start in enumerate(range(0, len(signal), rows)):
            chunk = np.zeros((rows, signal.shape[1]), signal.dtype.newbyteorder("<"))
            chunk[: len(signal) - start] = signal[start : start + rows]
            archive.writestr(zipfile.ZipInfo(f"c/{number}/0"), Zstd(level=0).encode(chunk))
    storage.write_immutable(storage.join(store_url, array_paths(name)[0]), buffer.getvalue())

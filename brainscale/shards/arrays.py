"""A cleaned recording as a Zarr array in one zip file, named by its content."""

import io
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from brainscale import storage
from brainscale.errors import DamagedError
from brainscale.migrations import stores as format_1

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


def _files_of(store_url: str, name: str) -> dict[str, bytes]:
    zipped = storage.join(store_url, array_paths(name)[0])
    with suppress(FileNotFoundError), zipfile.ZipFile(io.BytesIO(storage.read(zipped))) as archive:
        return {key: archive.read(key) for key in archive.namelist()}
    return format_1.array_files(store_url, name)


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


def write_array(store_url: str, name: str, signal: np.ndarray) -> None:
    """Writes units × time, in chunks of whole units."""
    import zarr

    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        data=signal,
        chunks=(min(len(signal), max(1, _CHUNK_VALUES // signal.shape[1])), signal.shape[1]),
        dimension_names=["unit", "time"],
        config={"write_empty_chunks": True},  # looking for them costs more than they do
    )
    buffer = io.BytesIO()
    # Zarr's own ZipStore needs a local file, and dates its members. Here equal arrays give equal files.
    with zipfile.ZipFile(buffer, "w") as archive:
        for key in sorted(files):
            archive.writestr(zipfile.ZipInfo(key), files[key].to_bytes())
    storage.write_immutable(storage.join(store_url, array_paths(name)[0]), buffer.getvalue())

"""What only stores of format 1 have or lack.

Each array has a folder in one Zarr group, each cache entry has a file of its own, and there is no table of
fingerprints. Such files are read and pruned, and never written.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from brainscale.runtime import storage

if TYPE_CHECKING:
    from brainscale.data.store import Store

ARRAY_GROUP = "recordings.zarr"
_THREADS = 16


def stored_arrays(store_url: str) -> set[str]:
    """Lists the names of the arrays that are whole in their folders."""
    paths: set[str] = set()
    with suppress(FileNotFoundError):
        paths = set(storage.sizes(storage.join(store_url, ARRAY_GROUP)))
    chunks = {path.partition("/")[0] for path in paths if "/c" in path and not path.endswith(".partial")}
    return {name for name in chunks if f"{name}/zarr.json" in paths}


def array_files(store_url: str, name: str) -> dict[str, bytes]:
    """Reads an array's metadata and its one file of chunks, by their keys."""
    folder = storage.join(store_url, ARRAY_GROUP, name)
    metadata = storage.read(storage.join(folder, "zarr.json"))
    key = json.loads(metadata)["chunk_key_encoding"]["configuration"]["separator"].join("c00")
    return {"zarr.json": metadata, key: storage.read(storage.join(folder, key))}


def unread_cache_files(names: list[str]) -> list[str]:
    """Picks the files of single entries from the names in a store's `receipts` folder. Nothing reads them."""
    return [name for name in names if name.startswith(("header-", "array-", "tars-"))]


def fingerprint_table(store: "Store", array_name: Callable[[np.ndarray], str]) -> pd.DataFrame:
    """Makes a table with one fingerprint for each recording.

    Arrays are named by their content, through `array_name`. Without arrays, the samples are all there is.
    """
    if store.recordings["array"].notna().all():
        return store.recordings[["array"]]

    def of_samples(indices: np.ndarray) -> str:
        windows = [window for index in np.unique(indices[[0, -1]]) for window in store[index].signal]
        return array_name(windows[0]) if len(windows) == 1 else storage.digest(list(map(array_name, windows)))

    with ThreadPoolExecutor(_THREADS) as pool:
        return pd.DataFrame(list(pool.map(of_samples, store.samples.groupby("recording").indices.values())))

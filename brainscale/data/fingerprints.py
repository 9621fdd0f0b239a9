"""Recognises a recording by its content, under any id, path or data set name.

A recording has up to three fingerprints, and two recordings are the same if they share one:

- `file`, of its data file's bytes, holds under other units, cleaning and windows;
- `values`, of its raw values on the units, holds under another format, compression or order of units;
- `signal`, of its cleaned array, is the one that every store has.
"""

import io
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from brainscale.data.store import Store, array_name
from brainscale.migrations import stores as format_1
from brainscale.runtime import storage

KINDS = ["file", "values", "signal"]
_BLOCK_VALUES = 2**20


def of_values(series: np.ndarray) -> str:
    """Takes a fingerprint of time × units, in float32. Units that are missing or constant do not count."""
    # The stream of the bit generator itself is one that NumPy promises to keep.
    weights = np.random.PCG64(0).random_raw(len(series)) | np.uint64(1)
    width = max(1, _BLOCK_VALUES // len(series))
    sums = []
    for start in range(0, series.shape[1], width):
        with np.errstate(over="ignore"):
            block = series[:, start : start + width].astype(np.float32) + np.float32(0)  # -0 becomes 0
        present = np.isfinite(block).all(0) & (block != block[0]).any(0)
        sums.append((weights @ block.view(np.uint32).astype(np.uint64))[present])
    per_unit = np.sort(np.concatenate(sums))
    # Values beyond float32's precision would leave nothing to tell recordings apart.
    return storage.checksum(per_unit.tobytes() if len(per_unit) else series.tobytes())


def fingerprints(stores: Iterable[Store]) -> list[frozenset[str]]:
    """Each recording's fingerprints, in the order of the stores and of their `recordings`."""
    return [
        frozenset(each for each in row if isinstance(each, str))
        for store in stores
        for row in _table(store).to_numpy()
    ]


def first_copies(recordings: Sequence[frozenset[str]]) -> np.ndarray:
    """For each recording, the index of the first that is the same, which is its own if none is."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(recordings)))
    owners: dict[str, int] = {}
    for index, own in enumerate(recordings):
        for fingerprint in own:
            groups.merge(owners.setdefault(fingerprint, index), index)
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(groups[index], index) for index in range(len(recordings))], int)


def signal_names(store: Store) -> list[str | None]:
    """Each recording's `signal` fingerprint, where the store's tables give it."""
    names = _table(store).signal if "fingerprints" in store.manifest["tables"] else store.recordings["array"]
    return [name if isinstance(name, str) else None for name in names]


def _table(store: Store) -> pd.DataFrame:
    if "fingerprints" in store.manifest["tables"]:
        return pd.read_parquet(io.BytesIO(store.table_bytes("fingerprints")))
    return format_1.fingerprint_table(store, array_name)

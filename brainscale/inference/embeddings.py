"""`embed`: a model's encodings of any number of samples, as a Zarr group."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from torch import Tensor

from brainscale import storage
from brainscale.errors import UserError
from brainscale.evaluation.predictions import identifying
from brainscale.inference.application import Application, Pass
from brainscale.inference.batches import batch_size
from brainscale.recordings.tables import to_tsv
from brainscale.shards.store import SAMPLE_COLUMNS

EMBEDDINGS = "brainscale-embeddings"
_ARRAYS = ("brain", "units")
_CHUNK_VALUES = 2**20


def check_replaceable(out: str) -> None:
    """Only earlier embeddings are replaced, and only while they hold nothing of the user's."""
    if not storage.exists(out):
        return
    names = storage.names(out) if storage.info(out)["type"] == "directory" else [out]
    if not names:
        return
    attributes = {}
    if "zarr.json" in names:
        attributes = storage.read_json(storage.join(out, "zarr.json")).get("attributes", {})
    if attributes.get("format") != EMBEDDINGS:
        raise UserError(f"--out: {out} exists, and does not hold embeddings. Name a new folder.")
    tables = attributes.get("tables", {})
    for name in sorted(set(names) - {"zarr.json", *_ARRAYS}):
        url = storage.join(out, name)
        if name not in tables or tables[name] != storage.checksum(storage.read(url)):
            raise UserError(f"--out: {url} was added or changed since `embed` ran. Name a new folder.")


def _labelled(samples: pd.DataFrame) -> pd.DataFrame:
    """The identifying columns, and then every label."""
    first = identifying(samples)
    labels = samples.drop(columns=[*first, *SAMPLE_COLUMNS], errors="ignore")
    return first.join(labels.reset_index(drop=True))


def _place(out: str) -> Any:
    import zarr

    fs, path = storage.filesystem(out)
    # Given the client itself, Zarr would make another from its settings, which cannot all be copied.
    client = AsyncFileSystemWrapper(fs, asynchronous=True)
    return zarr.storage.FsspecStore(client, path=path) if "://" in out else out


@torch.no_grad()
def _encodings(application: Application, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, Tensor]]:
    """Each batch's first index, its encodings of the brain, and those of the units."""
    for chosen, batch in application.source.batches(indices):
        brain, units = application.embedder.embed(batch.to(application.model.device))
        yield chosen[0], brain.float().cpu().numpy(), units


def _shapes(application: Application) -> Pass[list[tuple[int, ...]]]:
    """Of one sample's two encodings."""
    return lambda indices: (
        [brain.shape[1:], tuple(units.shape[1:])] for _, brain, units in _encodings(application, indices)
    )


def _writing_units(out: str | None, application: Application) -> Pass[np.ndarray]:
    """The units' encodings are large, so whoever computes a batch writes it. The brain's are returned."""
    import zarr

    array = zarr.open_array(_place(out), path="units", mode="r+") if out else None

    def write(indices: np.ndarray) -> Iterator[np.ndarray]:
        for first, brain, units in _encodings(application, indices):
            if array is not None:
                array[first : first + len(units)] = units.float().cpu().numpy()
            yield brain

    return write


def write_embeddings(application: Application, out: str, units: bool = True) -> None:
    """The tables come last, so a group without them is unfinished."""
    import zarr

    check_replaceable(out)
    source = application.source
    count, size = len(source.samples), batch_size(source.spec)
    # Earlier embeddings go only once a recording has proved readable.
    ((brain_shape, units_shape),) = application.results(_shapes, np.arange(1))
    storage.remove_folder(out)
    storage.check_writable(out)
    tables = {"units.tsv": to_tsv(source.units.table), "samples.tsv": to_tsv(_labelled(source.samples))}
    checksums = {name: storage.checksum(data) for name, data in tables.items()}
    group = zarr.create_group(
        _place(out), attributes={"format": EMBEDDINGS, "format_version": 2, "tables": checksums}
    )

    def create(name: str, shape: tuple[int, ...], rows: int) -> Any:
        return group.create_array(name, shape=(count, *shape), chunks=(rows, *shape), dtype="float32")

    batches_per_chunk = max(1, min(_CHUNK_VALUES // (size * math.prod(brain_shape)), 64))
    brain = create("brain", brain_shape, size * batches_per_chunk)
    has_units = units and math.prod(units_shape) > 0
    if has_units:  # a chunk is a batch, so no two workers write the same one
        create("units", units_shape, size)
    make_pass = partial(_writing_units, out if has_units else None)
    batches = application.shown("embed", make_pass, np.arange(count))
    start = 0
    while chunk := list(islice(batches, batches_per_chunk)):
        values = np.concatenate(chunk)
        brain[start : start + len(values)] = values
        start += len(values)
    for name, data in tables.items():
        storage.write(storage.join(out, name), data)

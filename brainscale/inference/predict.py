"""Running a model over many samples, for `predict` and `embed`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from torch import Tensor

from brainscale.data.store import SAMPLE_COLUMNS
from brainscale.errors import UserError
from brainscale.evaluation.confounds import design_matrix, warn_of_unknown
from brainscale.evaluation.scores import at_level, identifying
from brainscale.inference.data_source import DataSource, batch_size, sample_average
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import embedding_model
from brainscale.models.building import Model
from brainscale.models.context import Neighbours
from brainscale.recordings.tables import to_tsv
from brainscale.runtime import storage
from brainscale.runtime.progress import ProgressBar
from brainscale.runtime.storage import outputs

# A model and the data that it is applied to, and the passes over their samples.

T = TypeVar("T")
# From the indices of some samples to a result for each of their batches.
Pass = Callable[[np.ndarray], Iterator[T]]


@dataclass
class Inference:
    """Runs a model over data in this process. `launch/` has a subclass that does so on Ray's workers."""

    model: Trained
    source: DataSource

    @cached_property
    def embedder(self) -> Model:
        model, source = self.model, self.source
        average = sample_average(
            len(source.samples), lambda indices: (each.to(model.device) for each in source.singly(indices))
        )
        return embedding_model(model, source.spec, average)

    def results(self, make_pass: Callable[["Inference"], Pass[T]], indices: np.ndarray) -> Iterator[T]:
        """Each batch's, in order. `make_pass` is called wherever the model runs, so it must be picklable."""
        return make_pass(self)(indices)

    def shown(
        self, label: str, make_pass: Callable[["Inference"], Pass[T]], indices: np.ndarray
    ) -> Iterator[T]:
        """`results`, with a progress bar."""
        size = batch_size(self.source.spec)
        with ProgressBar(label, len(indices)) as bar:
            for batches, result in enumerate(self.results(make_pass, indices), 1):
                yield result
                bar.show(min(batches * size, len(indices)))


# `predict`: a head's outputs for any number of samples.


def named_rows(
    model: Trained, source: DataSource, indices: np.ndarray, level: str, values: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """The identifying columns and `values` (samples × anything), or their means for each subject."""
    samples = source.samples.iloc[indices].reset_index(drop=True)
    rows, values = at_level(level, samples, values, [*model.config["selected_by"], *source.namesakes])
    return rows.assign(**{name: samples[name] for name in source.namesakes if name not in rows}), values


class _Predictions:
    """The pass. A head that scores units gives a table for each batch, and any other its predictions."""

    def __init__(self, inference: Inference) -> None:
        self._model, self._source = inference.model, inference.source
        self._task = self._model.task()
        self._neighbours = Neighbours.of(self._model.architecture, self._source.samples)
        self._confounds = design_matrix(self._model.architecture.confounds, self._source.samples)

    @torch.no_grad()
    def __call__(self, indices: np.ndarray) -> Iterator[Any]:
        task, source, head = self._task, self._source, self._model.require_head()
        for chosen, batch in source.batches(
            indices, lambda sample, _: task.as_input(sample), self._neighbours
        ):
            found = head.deconfounded(head(batch.to(self._model.device)), self._confounds[chosen])
            predictions = task.predictions(found.double()).cpu().numpy()
            if task.target.level == "unit":
                samples, present = source.samples.iloc[chosen], batch.present.numpy()
                rows, _, values = task.rows(samples, source.units.table, present, present, predictions)
                yield task.table(rows, values)
            else:
                yield predictions


def prediction_tables(inference: Inference, per_sample: bool = False) -> Iterator[pd.DataFrame]:
    """The table in pieces, since one with a row for each unit of each sample can be very long."""
    model, source = inference.model, inference.source
    task, indices = model.task(), np.arange(len(source.samples))
    warn_of_unknown(model.architecture.confounds, source.samples)
    found = inference.shown("predict", _Predictions, indices)
    if task.target.level == "unit":
        yield from found
    else:
        level = "sample" if per_sample else task.target.level
        yield task.table(*named_rows(model, source, indices, level, np.concatenate(list(found))))


def write_predictions(tables: Iterator[pd.DataFrame], out: str) -> None:
    outputs.check_replaceable(out, "predict")
    with storage.writing(out) as file:
        for number, table in enumerate(tables):
            file.write(to_tsv(table, header=number == 0))
    outputs.claim(out, "predict")


# `embed`: a model's encodings of any number of samples, as a Zarr group.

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
def _encodings(inference: Inference, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, Tensor]]:
    """Each batch's first index, its encodings of the brain, and those of the units."""
    for chosen, batch in inference.source.batches(indices):
        brain, units = inference.embedder.embed(batch.to(inference.model.device))
        yield chosen[0], brain.float().cpu().numpy(), units


def _shapes(inference: Inference) -> Pass[list[tuple[int, ...]]]:
    """Makes a pass that gives the shapes of one sample's two encodings."""
    return lambda indices: (
        [brain.shape[1:], tuple(units.shape[1:])] for _, brain, units in _encodings(inference, indices)
    )


def _writing_units(out: str | None, inference: Inference) -> Pass[np.ndarray]:
    """The units' encodings are large, so whoever computes a batch writes it. The brain's are returned."""
    import zarr

    array = zarr.open_array(_place(out), path="units", mode="r+") if out else None

    def write(indices: np.ndarray) -> Iterator[np.ndarray]:
        for first, brain, units in _encodings(inference, indices):
            if array is not None:
                array[first : first + len(units)] = units.float().cpu().numpy()
            yield brain

    return write


def write_embeddings(inference: Inference, out: str, units: bool = True) -> None:
    """The tables come last, so a group without them is unfinished."""
    import zarr

    check_replaceable(out)
    source = inference.source
    count, size = len(source.samples), batch_size(source.spec)
    # Earlier embeddings go only once a recording has proved readable.
    ((brain_shape, units_shape),) = inference.results(_shapes, np.arange(1))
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
    batches = inference.shown("embed", make_pass, np.arange(count))
    start = 0
    while chunk := list(islice(batches, batches_per_chunk)):
        values = np.concatenate(chunk)
        brain[start : start + len(values)] = values
        start += len(values)
    for name, data in tables.items():
        storage.write(storage.join(out, name), data)

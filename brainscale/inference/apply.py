"""`predict`: a head's outputs for any number of samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from brainscale import storage
from brainscale.evaluation.predictions import at_level
from brainscale.inference.application import Application
from brainscale.inference.model_folder import Trained
from brainscale.inference.sources import Source
from brainscale.models.context import Neighbours
from brainscale.models.inputs import Batch
from brainscale.recordings.tables import to_tsv
from brainscale.storage import outputs
from brainscale.tasks.base import Task


def named_rows(
    model: Trained, source: Source, indices: np.ndarray, level: str, values: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """The identifying columns and `values` (samples × anything), or their means for each subject."""
    samples = source.samples.iloc[indices].reset_index(drop=True)
    rows, values = at_level(level, samples, values, [*model.config["selected_by"], *source.namesakes])
    return rows.assign(**{name: samples[name] for name in source.namesakes if name not in rows}), values


def predicted(model: Trained, task: Task, batch: Batch) -> np.ndarray:
    return task.predictions(model.module(batch.to(model.device)).double()).cpu().numpy()


class _Predictions:
    """The pass. A head that scores units gives a table for each batch, and any other its predictions."""

    def __init__(self, application: Application) -> None:
        self._model, self._source = application.model, application.source
        self._task = self._model.task()
        self._neighbours = Neighbours.of(self._model.architecture, self._source.samples)

    @torch.no_grad()
    def __call__(self, indices: np.ndarray) -> Iterator[Any]:
        task, source = self._task, self._source
        for chosen, batch in source.batches(
            indices, lambda sample, _: task.as_input(sample), self._neighbours
        ):
            predictions = predicted(self._model, task, batch)
            if task.target.level == "unit":
                samples, present = source.samples.iloc[chosen], batch.present.numpy()
                rows, _, values = task.rows(samples, source.units.table, present, present, predictions)
                yield task.table(rows, values)
            else:
                yield predictions


def prediction_tables(application: Application, per_sample: bool = False) -> Iterator[pd.DataFrame]:
    """The table in pieces, since one with a row for each unit of each sample can be very long."""
    model, source = application.model, application.source
    task, indices = model.task(), np.arange(len(source.samples))
    found = application.shown("predict", _Predictions, indices)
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

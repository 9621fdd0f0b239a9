"""A recipe's labelled samples as arrays, for the benchmarks that train in one process."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import brainscale
from brainscale.config.job import load_job
from brainscale.data.cohorts import Cohorts
from brainscale.evaluation.targets import Target, read_target


@dataclass(frozen=True)
class Cohort:
    signals: list[np.ndarray]
    target: Target
    labels: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    units: pd.DataFrame
    repetition_time: float
    # For the baselines, which read the store: each sample's place there, and the group of every place.
    store: Cohorts
    indices: np.ndarray
    all_groups: np.ndarray

    def rows(self, indices):
        return [self.signals[index] for index in indices]


def cohort(recipe):
    """Of the recipe's first head. `benchmarks.results` must have built the store."""
    job = load_job(f"jobs/{recipe}.yaml")
    store, name = brainscale.open_store(job.sources[0].store), next(iter(job.finetune))
    target = read_target(name, job.head(name), store.samples, store.participant_columns)
    kept = target.labelled(np.arange(len(store)))
    samples = store.samples.iloc[kept]
    return Cohort(
        [store[index].signal[0].astype(np.float32) for index in kept],
        target,
        target.values[kept].astype(int if target.classes else float),
        samples[job.split.group].to_numpy(str),
        samples.fold.astype(int).to_numpy(),
        store.units,
        float(store.recordings.repetition_time.median()),
        Cohorts([store]),
        kept,
        store.samples[job.split.group].to_numpy(str),
    )

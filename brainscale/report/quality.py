"""A store's quality page: which units its recordings cover, and which recordings are unlike the rest."""

import logging
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.config.spec import Source
from brainscale.data.fingerprints import fingerprints, first_copies
from brainscale.data.store import Store, open_store
from brainscale.data.units import components_of, summing_matrix
from brainscale.errors import BrainscaleError
from brainscale.recordings import bids, confounds
from brainscale.report import pictures, plots
from brainscale.report.rendering import inline, write_page
from brainscale.report.text import counted
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs

log = logging.getLogger(__name__)

_COMPONENTS = 64
# Of each recording, evenly spaced samples are read until they hold this many time points.
_POINTS = 1000
_MOST_SAMPLES, _MOST_LISTED, _READ_THREADS = 32, 100, 4
# In robust standard deviations from the median.
_OUTLYING = 4
_MOTION = re.compile(r"(?i)(^|_)(mean_?fd|fd_mean|fd|mean_framewise_displacement|motion)$")
_LIKENESS = "likeness of connectivity"


def _measure(
    store: Store, pooling: "scipy.sparse.csr_array", indices: np.ndarray
) -> tuple[dict, np.ndarray, np.ndarray]:
    """One recording's measures, its connections, and which units it lacks."""
    count = min(len(indices), _MOST_SAMPLES, -(-_POINTS // int(store.samples.length.iloc[indices[0]])))
    pooled, changes, squares = [], [], []
    for index in indices[np.linspace(0, len(indices) - 1, count).astype(int)]:
        sample = store[index]
        for window in sample.signal.astype(np.float32):
            pooled.append(pooling @ window)
            changes.append(np.square(np.diff(window), dtype=float).mean(0))
            squares.append(np.square(window, dtype=float).mean())
    # Without a confounds table, the change between time points (DVARS) is the usual sign of motion.
    dvars = np.sqrt(np.concatenate(changes) / np.mean(squares))
    measures = {"DVARS, mean": dvars.mean(), "DVARS, largest": dvars.max(initial=0)}
    connections = np.atleast_2d(np.corrcoef(np.concatenate(pooled, axis=1)))
    upper = np.nan_to_num(connections[np.triu_indices(len(connections), 1)]).astype(np.float32)
    return measures, upper, np.flatnonzero(~sample.present)


def _motion(store: Store) -> pd.DataFrame:
    """The store's own columns of motion, or else the mean framewise displacement in its confounds tables."""
    numbers = store.recordings.select_dtypes("number").astype(float)
    motion = numbers[[name for name in numbers if _MOTION.search(name)]]
    if motion.columns.size or not store.spec["clean"]["confounds"]:
        return motion
    source = Source.model_validate(store.spec["source"])
    dataset = bids.Dataset(source.root)
    try:
        tables = [confounds.find(dataset, source, row) for row in store.recordings.to_dict("records")]
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            return motion.assign(mean_fd=list(pool.map(confounds.mean_displacement, tables)))
    except BrainscaleError as error:  # a store is often read far from its recordings
        log.info(f"The page leaves out framewise displacement. {error}")
        return motion


def measures_of(store: Store) -> tuple[pd.DataFrame, np.ndarray]:
    """The measures of each recording that has samples, and the share of them that lack each unit."""
    pooling = summing_matrix(components_of(store.units, _COMPONENTS))
    samples = store.samples.groupby("recording").indices
    rows, connections, lacking = [], [], np.zeros(len(store.units))
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(_READ_THREADS) as pool,
    ):  # of flat signals
        for measures, upper, missing in pool.map(
            lambda each: _measure(store, pooling, each), samples.values()
        ):
            rows.append({"missing units": len(missing), **measures})
            connections.append(upper)
            lacking[missing] += 1
        table = pd.DataFrame(rows, index=list(samples))
        typical = np.mean(connections, axis=0)
        table[_LIKENESS] = [np.corrcoef(each, typical)[0, 1] for each in connections]
    # A slower scanner has more change between its time points.
    rate = store.recordings.repetition_time.fillna(0).round(4).loc[table.index]
    dvars = table.filter(like="DVARS")
    table[dvars.columns] = dvars / dvars.groupby(rate).transform("median")
    return table.join(_motion(store)), lacking / len(table)


def outlying(measures: pd.DataFrame) -> pd.DataFrame:
    """Whether each value lies far from the others, on the side that is worse."""
    deviations = measures - measures.median()
    deviations[_LIKENESS] *= -1
    # Where most recordings have one value, as with missing units, the median deviation is zero.
    spread = 1.4826 * deviations.abs().median()
    return deviations > _OUTLYING * spread.where(spread > 0, measures.std())


def write_quality_page(url: str, out: str) -> str:
    out = storage.absolute(out)
    outputs.check_replaceable(out, "report")
    store = open_store(url)
    store = store.with_labels(filter(_MOTION.search, store.tables.spare))
    measures, lacking = measures_of(store)
    flagged = outlying(measures)
    paths, units = store.recordings.path, pictures.units_of(store)
    listed = (
        flagged.sum(axis=1).sort_values(ascending=False, kind="stable").index[: flagged.any(axis=1).sum()]
    )
    subjects = counted(store.recordings.subject.nunique(), "subject")
    originals = first_copies(fingerprints([store]))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of letters that the font lacks
        coverage = lacking.any() and pictures.unit_map(
            units, lacking, "share of recordings that lack the unit", signed=False
        )
        values = {
            "name": store.url.rsplit("/")[-1],
            "summary": {
                "Recordings": f"{len(paths):,}, from {subjects}",
                "Units": f"{len(lacking):,}, of which {int((lacking == 0).sum()):,} are in every recording",
                "Outlying recordings": len(listed),
                "Store version": store.fingerprint,
            },
            "systems": inline(pictures.png(pictures.systems(units))),
            "coverage": coverage and inline(pictures.png(coverage)),
            "histograms": inline(pictures.png(plots.histograms(measures, flagged))),
            "columns": list(measures),
            "outlying": [
                (paths[row], zip(measures.loc[row], flagged.loc[row], strict=True))
                for row in listed[:_MOST_LISTED]
            ],
            "copies": [(paths[row], paths[first]) for row, first in enumerate(originals) if row != first],
            "failures": store.manifest["failures"].items(),
        }
    write_page("quality.html", values, out, claim=True)
    return out

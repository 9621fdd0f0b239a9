"""A recording's confounds, by column or by one of nilearn's strategies, and the volumes that they drop."""

import fnmatch
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.tables import (
    NoSuchColumnError,
    bare_numbers,
    canonical,
    numbers,
    read_table,
    require_column,
)
from brainscale.runtime import storage

_STRATEGIES = ("simple", "scrubbing", "compcor")
# fMRIPrep writes no such column for a run that is still, steady or short.
_IF_ANY = ("motion_outlier", "non_steady_state_outlier", "cosine")
_DISPLACEMENT = "framewise_displacement"
_SHIFTS, _TURNS = ["trans_x", "trans_y", "trans_z"], ["rot_x", "rot_y", "rot_z"]
# The columns of the motion files of SPM, FSL and HCP, which have no header, under fMRIPrep's names.
MOTION_FILES = {
    "rp_*.txt": _SHIFTS + _TURNS,
    "*.par": _TURNS + _SHIFTS,
    "Movement_Regressors.txt": [name + order for order in ("", "_derivative1") for name in _SHIFTS + _TURNS],
}


def find(dataset: bids.Dataset, source: Source, row: dict[str, Any]) -> str:
    if source.confounds:
        return dataset.url(dataset.companion(source.confounds, row, "source.confounds"))
    # fMRIPrep's name for them, since and before version 20.2.
    for kind in ("timeseries", "regressors"):
        if paths := dataset.inherited(row["path"], kind, "tsv", desc="confounds"):
            return dataset.url(paths[-1])
    raise UserError(
        f"{row['path']} has no desc-confounds_timeseries.tsv. Name its table in source.confounds."
    )


def mean_displacement(url: str) -> float:
    return numbers(read_table(url, [_DISPLACEMENT])[_DISPLACEMENT], f"{url}, line").mean()


def _read(url: str, key: list[str]) -> pd.DataFrame:
    try:
        return read_table(url, key)
    except NoSuchColumnError:
        if (rows := bare_numbers(url)) is None:
            return read_table(url)
    name, width = url.rsplit("/")[-1], rows.shape[1]
    known = (
        each for form, each in MOTION_FILES.items() if fnmatch.fnmatch(name, form) and len(each) == width
    )
    columns = next(known, [f"column_{number + 1}" for number in range(width)])
    return pd.DataFrame(rows, range(1, len(rows) + 1), columns)


def load(url: str, wanted: list[str], volumes: int) -> tuple[np.ndarray, np.ndarray]:
    """Volumes × confounds, and the indices of the volumes to keep."""
    strategy = len(wanted) == 1 and wanted[0] in _STRATEGIES
    known = [canonical(name) for name in wanted if "*" not in name and not strategy]
    table = _read(url, known[:1] or ["trans_x"])
    if len(table) != volumes:
        raise UserError(
            f"{url} has {len(table)} rows, and its recording {volumes} volumes. Use its own table."
        )
    if strategy:
        return _by_strategy(url, table, wanted[0])
    names = [
        match
        for name in wanted
        for match in fnmatch.filter(table.columns, name) or ([] if name.startswith(_IF_ANY) else [name])
    ]
    chosen = pd.concat(
        [table[[]]]
        + [numbers(require_column(table, name, f"clean.confounds, {url}"), f"{url}, line") for name in names],
        axis=1,
    )
    # Derivatives and displacement have no first value. nilearn takes the second.
    chosen.iloc[:2] = chosen.iloc[:2].bfill()
    if len(blank := chosen.index[chosen.isna().any(axis=1)]):
        raise UserError(f"{url}, line {blank[0]}: a confound is blank. Fill it in, or use other columns.")
    unsteady = np.zeros(volumes, bool)
    for name in fnmatch.filter(table.columns, "non_steady_state_outlier*"):
        unsteady |= numbers(table[name], f"{url}, line").to_numpy() == 1
    return (chosen - chosen[~unsteady].mean()).to_numpy(float), np.flatnonzero(~unsteady)


def _by_strategy(url: str, table: pd.DataFrame, strategy: str) -> tuple[np.ndarray, np.ndarray]:
    from nilearn.interfaces.fmriprep import load_confounds_strategy

    # nilearn finds the table by the image's name, on a local disk.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "sub-1_desc-confounds_timeseries.tsv")
        table.apply(lambda cells: numbers(cells, f"{url}, line")).to_csv(
            copy, sep="\t", index=False, na_rep="n/a"
        )
        if strategy == "compcor":
            copy.with_suffix(".json").write_bytes(storage.read_input(url.removesuffix(".tsv") + ".json"))
        try:
            confounds, kept = load_confounds_strategy(f"{folder}/sub-1_desc-preproc_bold.nii.gz", strategy)
        except ValueError as error:
            raise UserError(
                f"clean.confounds: {url} does not suit the {strategy} strategy. {error}"
            ) from error
    assert isinstance(confounds, pd.DataFrame)
    return confounds.to_numpy(float), np.arange(len(table)) if kept is None else np.asarray(kept)

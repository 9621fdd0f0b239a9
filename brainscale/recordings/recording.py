"""One recording: what its header and companions say, and its cleaned signal."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.spec import Clean, Spec
from brainscale.errors import UserError
from brainscale.recordings import arrays, bids, nifti
from brainscale.recordings.clean import SHORTEST_FILTERED, clean
from brainscale.recordings.tables import find_column, numbers, read_table, require_column, with_columns_named
from brainscale.recordings.units import TEMPLATE

# The share of the units that must have a signal. Less suggests a misaligned image, which a table cannot be.
_IMAGE_COVERAGE, _TABLE_COVERAGE = 0.5, 0.25
# Anything longer is milliseconds taken for seconds.
_LONGEST_REPETITION_TIME = 30.0


@dataclass(frozen=True)
class Recording:
    path: str
    url: str
    time_points: int
    repetition_time: float | None
    mask_url: str | None
    stamps: list[Any]

    def read(self, positions: np.ndarray, settings: Clean) -> np.ndarray:
        """The cleaned signal, units × time."""
        if self.url.lower().endswith(nifti.EXTENSIONS):
            series, least = nifti.read_series(self.url, positions), _IMAGE_COVERAGE
        else:
            series, least = arrays.read_series(self.url, len(positions)), _TABLE_COVERAGE
        if len(series) != self.time_points:
            raise UserError(f"{self.url} changed while it was being sharded. Run the command again.")
        if self.mask_url:
            series[:, nifti.labels_at(self.mask_url, positions) == 0] = np.nan
        signal = clean(series, settings, self.repetition_time)
        if (coverage := signal.any(1).mean()) < least:
            raise UserError(
                f"{self.url} has a signal in only {coverage:.0%} of the units. Check that it is aligned with "
                "them, or leave it out."
            )
        return signal

    def seconds_per_point(self, purpose: str) -> float:
        if self.repetition_time is None:
            raise UserError(
                f"{self.url} has no usable repetition time, which {purpose} needs. "
                "Set source.repetition_time, in seconds."
            )
        return self.repetition_time


def describe(dataset: bids.Dataset, spec: Spec, row: dict[str, Any], positions: np.ndarray) -> Recording:
    """Checks a catalogue row against the spec, from the header alone."""
    url, mask, in_header = dataset.url(row["path"]), None, None
    if spec.units.mask and url.lower().endswith(nifti.EXTENSIONS):
        header = nifti.read_header(url)
        _check_alignment(spec, url, header.grid, positions)
        time_points, in_header = header.volumes, header.repetition_time
        mask = _own_mask(dataset, spec, row)
    elif spec.units.table and url.lower().endswith(arrays.EXTENSIONS):
        time_points = arrays.time_points(url, len(positions))
    else:
        raise UserError(
            f"source.recordings: cannot read {url}. units.mask goes with .nii and .nii.gz files, and "
            "units.table with .npy and .1D files."
        )
    if time_points < 3:
        raise UserError(f"{url} has {time_points} time point(s), and needs 3. Leave it out of the pattern.")
    seconds = _repetition_time(dataset, spec, row, in_header)
    stamps = [storage.stamp(file) for file in (url, mask) if file]
    recording = Recording(row["path"], url, time_points, seconds, mask, stamps)
    _check_filters(recording, spec.clean)
    return recording


def check_spaces(spec: Spec, catalogue: pd.DataFrame) -> None:
    """Images in another space can overlap the mask well, so only their declared spaces can tell."""
    if not spec.units.mask:
        return
    named = {bids.entities(path).get("space", spec.source.space) for path in catalogue.path}
    declared = {"source.space": spec.source.space} | {f"a recording in {name}": name for name in named}
    for key, path in {"units.mask": spec.units.mask, "units.systems": spec.units.systems or ""}.items():
        declared[key] = bids.entities(path).get("space") or bids.entities(path).get("tpl")
    spaces = sorted({name.casefold(): name for name in declared.values() if name}.values())
    template = spec.units.mask.lower() == TEMPLATE
    if template and spaces and not spaces[0].upper().startswith("MNI"):
        spaces.append("MNI152")
    if len(spaces) > 1:
        raise UserError(
            f"The recordings, units and source.space name different spaces: {' and '.join(spaces)}. "
            "brainscale never registers images, so use recordings and a mask that are in one space."
        )
    if None in named and (template or re.match("(?i)MNI", "".join(spaces))):
        raise UserError(
            "units.mask is in a template's space, but a recording declares no space. brainscale never "
            "registers images: if they are in that space already, say so with source.space."
        )


def _check_alignment(spec: Spec, url: str, grid: nifti.Grid, positions: np.ndarray) -> None:
    if (overlap := grid.nearest(positions)[1].mean()) < _IMAGE_COVERAGE:
        raise UserError(
            f"units.mask: only {overlap:.0%} of {spec.units.mask} lies inside {url}. brainscale never "
            "registers images, so use a mask in the recordings' space."
        )


def _own_mask(dataset: bids.Dataset, spec: Spec, row: dict[str, Any]) -> str | None:
    if spec.source.mask:
        return dataset.url(dataset.companion(spec.source.mask, row, "source.mask"))
    own = bids.entities(row["path"])
    masks = dataset.inherited(row["path"], "mask", "nii", desc="brain")
    # fMRIPrep's mask of this run, and not one in another space or a region of interest.
    wanted = {"desc": "brain", "space": own.get("space")}
    masks = [path for path in masks if all(bids.entities(path).get(key) == wanted[key] for key in wanted)]
    return dataset.url(masks[-1]) if masks else None


def _repetition_time(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], in_header: float | None
) -> float | None:
    stated, origin = spec.source.repetition_time, "source.repetition_time"
    if isinstance(stated, str):
        stated = require_column(pd.DataFrame([row]), stated, origin).iloc[0]
    if pd.isna(stated):
        stated, origin = dataset.sidecar(row["path"]).get("RepetitionTime"), "The sidecar's RepetitionTime"
    if stated is None:
        return in_header if in_header and 0 < in_header <= _LONGEST_REPETITION_TIME else None
    seconds = float(numbers(pd.Series([str(stated)], [row["path"]], name="it"), f"{origin} for").iloc[0])
    if not 0 < seconds <= _LONGEST_REPETITION_TIME:
        raise UserError(f"{origin} is {stated} for {row['path']}. Give it in seconds.")
    return seconds


def _check_filters(recording: Recording, settings: Clean) -> None:
    for key, hertz in {"clean.high_pass": settings.high_pass, "clean.low_pass": settings.low_pass}.items():
        if hertz is None:
            continue
        if hertz >= (nyquist := 0.5 / recording.seconds_per_point(key)):
            raise UserError(
                f"{key} is {hertz} Hz, but {recording.url} holds only up to {nyquist:.3g} Hz. Lower it."
            )
        if recording.time_points < SHORTEST_FILTERED:
            raise UserError(
                f"{key} needs {SHORTEST_FILTERED} time points, and {recording.url} has "
                f"{recording.time_points}. Leave it out, or do not filter."
            )


def read_events(dataset: bids.Dataset, spec: Spec, row: dict[str, Any]) -> pd.DataFrame:
    """A recording's events as text, but for onset and duration."""
    if spec.source.events:
        paths = [dataset.companion(spec.source.events, row, "source.events")]
    elif not (paths := dataset.inherited(row["path"], "events", "tsv")):
        raise UserError(
            f"windows.at is events, but {row['path']} has no events.tsv. Name it in source.events."
        )
    url = dataset.url(paths[-1])
    events = with_columns_named(read_table(url, ["onset"]), ["duration", "trial_type"])
    if spec.windows.length is None:
        require_column(events, "duration", url)
    for name in ("onset", "duration"):
        if find_column(events, name):
            events[name] = numbers(events[name], f"{url}, line")
    return events

"""One recording: what its header and companions say, and its cleaned signal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import bids, clean, confounds, formats, timing
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.events import EventReader
from brainscale.recordings.formats import Files, Header, Units, check_size, gaps
from brainscale.recordings.timing import Timeline
from brainscale.runtime import storage

# The share of the units that must have a signal. Less suggests a misaligned image, which a table cannot be.
_COVERAGE, _TABLE_COVERAGE = 0.5, 0.25
# Anything more, for fMRI, is a repetition time taken for a rate.
_MOST_UPSAMPLING = 3.5
# Raise it when a change reads any file differently, so that stores read them again.
_READER_VERSION = 3
# The keys of `source` that a reader uses.
_READING = (
    "variable",
    "transpose",
    "by_order",
    "start_time",
    "trigger_channel",
    "find_gaps",
    "aligned",
    "compensation",
)


@dataclass(frozen=True)
class Recording:
    path: str
    family: str
    files: Files
    identity: str  # changes with the files, the units, and the settings for reading them
    header: Header  # as the file has it
    timeline: Timeline
    # The onset and duration of each stretch that is marked bad. It keeps its place in the array, so that the
    # other samples keep theirs, but none of its values is used.
    bad: list[tuple[float, float]]
    # The start and length of each of the timeline's stretches, after resampling.
    segments: list[tuple[float, int]]
    repetition_time: float | None

    @property
    def step(self) -> float | None:
        """Seconds per time point, in the file."""
        return self.timeline.step

    @property
    def time_points(self) -> int:
        return sum(count for _, count in self.segments)

    @property
    def timing_digest(self) -> str:
        """Changes with the time points that are kept, and with their times."""
        stretches = [[each.row, each.count, float(each.start)] for each in self.timeline.stretches]
        return storage.digest([self.step, stretches, np.array(self.bad, float).tolist()])

    def seconds_per_point(self, purpose: str) -> float:
        return timing.required(self.repetition_time, self.files.url, purpose)

    def sound_points(self) -> np.ndarray:
        """Tells for each time point of the array whether it is clear of the bad stretches."""
        return timing.unmarked(self.segments, self.repetition_time or 1.0, self.bad)

    def read(
        self, spec: Spec, units: Units, inspect: Callable[[np.ndarray], None] | None = None
    ) -> np.ndarray:
        """Returns the cleaned signal, units × time, as it is stored. `inspect` sees the raw values."""
        url = self.files.url
        with formats.blamed_on(url):
            cleaner = self._cleaner(spec, units)
            kept = np.zeros(self.header.time_points, bool)
            kept[cleaner.rows] = True
            series = formats.reader(self.family).read_series(spec, self.files, units, kept)
            if len(series) != self.header.time_points:
                raise UserError(f"{url} changed while it was being sharded. Run the command again.")
            if inspect:
                inspect(series)
            if self.family != "sensors":
                gaps.check_none_kept(series, kept, url)
            signal = cleaner(series)
        if (coverage := signal.any(1).mean()) < (_TABLE_COVERAGE if self.family == "series" else _COVERAGE):
            remedy = "Check that it is aligned with them" if self.family == "volumes" else "Check the file"
            raise UserError(
                f"{url} has a signal in only {coverage:.0%} of the units. The others are absent, marked bad, "
                f"constant, or NaN at some time. {remedy}, or leave it out."
            )
        return clean.narrowed(signal, spec.float16 and bool(spec.clean.standardize))

    def _cleaner(self, spec: Spec, units: Units) -> clean.Cleaner:
        settings, timeline, sound = spec.clean, self.timeline, None
        if self.bad:
            sound = timing.unmarked(timeline.segments, self.step or 1.0, self.bad)
            timeline = timeline.keeping(sound)
        if self.family == "sensors":
            steps = [clean.per_segment(clean.by_mne(settings, self.step or 1.0), timeline)]
        elif self.files.confounds and settings.confounds:
            regressors, _ = confounds.load(self.files.confounds, settings.confounds, timeline.volumes)
            steps = [clean.by_nilearn(settings, timeline, regressors)]
        else:
            steps = [clean.by_nilearn(settings, timeline, None)]
        if sound is not None:
            steps.append(partial(clean.bridged, known=sound))
        if self.step and self.repetition_time and self.step != self.repetition_time:
            resampling = clean.resampling_by_mne if self.family == "sensors" else clean.resampling_in_phase
            steps.append(clean.per_segment(resampling(self.step / self.repetition_time), self.timeline))
        standardize = settings.standardize
        if standardize is True:  # the channels' relative power is much of what EEG and MEG say
            standardize = "recording" if self.family == "sensors" else "unit"
        types = units.table.type.to_numpy(str) if "type" in units.table else np.zeros(len(units.table))
        is_all = sum(each.count for each in timeline.stretches) == self.header.time_points
        return clean.Cleaner(
            steps,
            standardize,
            types,
            slice(None) if is_all else timeline.rows,
            self.time_points,
            self.sound_points() if self.bad else slice(None),
        )


def find_files(dataset: bids.Dataset, spec: Spec, row: dict[str, Any], family: str) -> Files:
    path = row["path"]
    files = Files(dataset.url(path))
    if family == "sensors":
        return _with_sensor_tables(files, dataset, path)
    if family == "volumes":
        volumes = tuple(map(dataset.url, dataset.volumes.get(path, ())))
        files = replace(files, mask=_own_mask(dataset, spec, row), volumes=volumes)
    elif path.lower().endswith(".gii"):
        if right := bids.right_hemisphere(path):
            check_fetched(dataset.url(right))
        if not right or not storage.exists(dataset.url(right)):
            raise UserError(
                f"{files.url} is not one of a pair, such as hemi-L and hemi-R. Add the other file."
            )
        files = replace(files, partner=dataset.url(right))
    # A table that is not named for a subject is not about this run's volumes.
    outliers = dataset.inherited(path, "outliers", "tsv", free="desc")
    if outliers and "sub-" in outliers[-1].rsplit("/")[-1]:
        files = replace(files, outliers=dataset.url(outliers[-1]))
    return (
        replace(files, confounds=confounds.find(dataset, spec.source, row)) if spec.clean.confounds else files
    )


def _with_sensor_tables(files: Files, dataset: bids.Dataset, path: str) -> Files:
    if tables := dataset.inherited(path, "channels", "tsv"):
        files = replace(files, channels=dataset.url(tables[-1]))
    if tables := dataset.inherited(path, "electrodes", "tsv", free="space"):
        # Positions in a template can be compared between people, and drawn on its brain.
        table = max(reversed(tables), key=lambda name: "space-MNI" in name)
        about = dataset.inherited(table, "coordsystem", "json") or dataset.inherited(
            path, "coordsystem", "json"
        )
        files = replace(
            files, electrodes=dataset.url(table), coordinates=dataset.url(about[-1]) if about else None
        )
    return files


def _own_mask(dataset: bids.Dataset, spec: Spec, row: dict[str, Any]) -> str | None:
    if spec.source.mask:
        return dataset.url(dataset.companion(spec.source.mask, row, "source.mask"))
    masks = dataset.inherited(row["path"], "mask", "nii", desc="brain")
    # fMRIPrep's mask of this run, and not one in another space or a region of interest.
    wanted = {"desc": "brain", "space": bids.entities(row["path"]).get("space")}
    masks = [path for path in masks if all(bids.entities(path).get(key) == wanted[key] for key in wanted)]
    return dataset.url(masks[-1]) if masks else None


def describe(
    dataset: bids.Dataset,
    spec: Spec,
    row: dict[str, Any],
    units: Units,
    known: Callable[[str], Header | None],
) -> Recording:
    """Checks a catalogue row against the spec. `known` may have the header by its identity."""
    path, family = row["path"], formats.family(row["path"], spec)
    files = find_files(dataset, spec, row, family)
    with formats.blamed_on(files.url):
        identity = _identity(spec, path, family, files, units)
        header = known(identity) or formats.reader(family).read_header(spec, files, units)
        check_size(files.url, header.time_points, len(units.table))
        timeline, bad = _timeline(dataset, spec, row, units, files, header)
    # A whole fMRI recording is one sample, so it loses its bad volumes and not its windows.
    is_whole = family != "sensors" and spec.windows.length is None and spec.windows.at == "grid"
    if bad:
        sound = timing.unmarked(
            timeline.segments, timing.required(timeline.step, files.url, "a bad stretch"), bad
        )
        if sound.sum() < 2:
            raise UserError(
                f"All of {files.url} is marked as bad. Check source.bad_stretches, or leave it out."
            )
        timeline = timeline.keeping(sound) if is_whole else timeline
    in_place = [] if is_whole else bad
    recording = Recording(
        path, family, files, identity, header, timeline, in_place, timeline.segments, timeline.step
    )
    if recording.time_points < 2:
        raise UserError(
            f"{files.url} has {recording.time_points} usable time point(s). Leave it out of the pattern."
        )
    _check_filters(recording, spec)
    recording = _resampled(recording, spec.clean.resample) if spec.clean.resample else recording
    check_size(files.url, recording.time_points, len(units.table))
    findings = {
        "have time points that are NaN, zero or flat, which are left out": header.blank,
        "have volumes that are censored in an outliers.tsv, which are left out": files.outliers
        and len(timeline.rows) < timeline.volumes,
        "have stretches marked as bad, which are left out (source.bad_stretches)": bad,
    }
    for finding in [*header.remarks, *filter(findings.get, findings)]:
        dataset.notes.add(finding, path)
    return recording


def _timeline(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], units: Units, files: Files, header: Header
) -> tuple[Timeline, list[tuple[float, float]]]:
    """Returns the recording's timeline and its bad stretches, once its events are seen to be on its clock."""
    path, is_cut = row["path"], spec.windows.length or spec.windows.at == "events"
    if formats.family(path, spec) == "sensors":
        reader = EventReader(dataset, spec, row, units, header, header.seconds_per_point)
        bad, joints = reader.marks()
        if (is_cut or bad) and not spec.source.events and reader.takes_raw_events():
            timing.check_fits_raw_recording(dataset, path, header)
        return timing.of_sensors(header, joints), bad
    raw = timing.raw_run(dataset, path)
    timeline = timing.of_fmri(spec, row, files, header, dataset.sidecar(path), raw)
    reader = EventReader(dataset, spec, row, units, header, timeline.step)
    bad, _ = reader.marks()
    if (is_cut or bad or spec.source.events) and reader.takes_raw_events():
        timing.check_fits_raw_run(spec, path, timeline, raw)
    return timeline, bad


def _identity(spec: Spec, path: str, family: str, files: Files, units: Units) -> str:
    stamps, single = [], [url for url in vars(files).values() if isinstance(url, str)]
    for url in [*single, *files.volumes, *formats.companions(family, files.url)]:
        try:
            stamps.append(storage.stamp(url))
        except FileNotFoundError:
            check_fetched(url)
            raise
    settings = [getattr(spec.source, key) for key in _READING], spec.clean.reference
    return storage.digest([_READER_VERSION, path, stamps, units.digest, settings])


def _check_filters(recording: Recording, spec: Spec) -> None:
    settings, url = spec.clean, recording.files.url
    edges = {
        "high_pass": settings.high_pass,
        "low_pass": settings.low_pass,
        "notch": max(settings.notch or [0]),
    }
    for key, hertz in edges.items():
        if hertz and not recording.timeline.is_even:
            raise UserError(f"clean.{key} cannot filter {url}, whose VolumeTiming has pauses. Remove it.")
        if hertz and hertz >= (nyquist := 0.5 / recording.seconds_per_point(f"clean.{key}")):
            raise UserError(
                f"clean.{key} is {hertz} Hz, but {url} holds only up to {nyquist:.3g} Hz. Lower it."
            )
        if hertz and recording.time_points < clean.SHORTEST_FILTERED:
            raise UserError(
                f"clean.{key} needs {clean.SHORTEST_FILTERED} time points, and {url} has "
                f"{recording.time_points}. Leave it out, or do not filter."
            )


def _resampled(recording: Recording, hertz: float) -> Recording:
    ratio, url = recording.seconds_per_point("clean.resample") * hertz, recording.files.url
    if abs(ratio - 1) < 1e-9:
        return recording
    if recording.family != "sensors" and ratio > _MOST_UPSAMPLING:
        raise UserError(
            f"clean.resample is {hertz:g} Hz, {ratio:.3g} times the rate of {url}. "
            f"For a repetition time, write {hertz:g}s."
        )
    if recording.family != "sensors" and len(recording.segments) > 1:
        raise UserError(f"clean.resample cannot bridge the scrubbed or absent volumes of {url}. Remove it.")
    segments = [(start * ratio, clean.resampled_length(count, ratio)) for start, count in recording.segments]
    return replace(recording, segments=segments, repetition_time=1 / hertz)

"""Opening the file formats of EEG and MEG."""

import itertools
import os
import posixpath
import re
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mne
import numpy as np

from brainscale.errors import UserError
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.formats import Annotation, Trial, check_size, check_stored, edf, matlab
from brainscale.recordings.formats.edf import Edf
from brainscale.recordings.tables import decode, read_text
from brainscale.runtime import storage

# What an EEG or MEG file holds, whatever its format.

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Stream:
    """Some of a file's channels, not yet read."""

    rate: float
    count: int
    # Channels × time, from one sample up to another.
    read: Callable[[int, int], np.ndarray]

    def blocks(self, channels: int) -> Iterator[np.ndarray]:
        length = max(1, _BLOCK_VALUES // channels)
        return (self.read(start, min(start + length, self.count)) for start in range(0, self.count, length))


@dataclass(frozen=True)
class Contents:
    types: dict[str, str]  # by name, in the file's order
    positions: dict[str, np.ndarray]  # in millimetres
    stream: Callable[[list[str]], Stream]
    annotations: list[Annotation]
    first_sample: int = 0  # its number in MNE's events
    bad: list[str] = field(default_factory=list)
    # Of an epoched file, whose trials are laid end to end.
    trials: list[Trial] = field(default_factory=list)
    edf: Edf | None = None
    compensation: int | None = None  # CTF's grade
    remarks: list[str] = field(default_factory=list)


def annotations_of(notes: Any, first_time: float = 0.0) -> list[Annotation]:
    """From MNE's."""
    onsets, durations = (notes.onset - first_time).tolist(), np.nan_to_num(notes.duration).tolist()
    return list(zip(onsets, durations, map(str, notes.description), strict=True))


# The three files of a BrainVision recording.

_MARKER = re.compile(r"(?m)^Mk\d+=([^,\r\n]*),([^,\r\n]*), *(\d+) *,(\d*)")


def _setting(header: str, key: str) -> str | None:
    found = re.search(rf"(?im)^{key} *= *([^\r\n]*?)\s*$", header)
    return found[1] if found else None


def _part(url: str, header: str, key: str, ending: str) -> str | None:
    """Files that were copied or renamed still name their old selves, so the header's own name comes first."""
    named = (_setting(header, key) or "").replace("\\", "/").rsplit("/")[-1]
    stem = url.rsplit(".", 1)[0]
    own = [stem + each for each in (posixpath.splitext(named)[1], ending) if each]
    for candidate in [*own, *[storage.join(posixpath.dirname(url), named)] * bool(named)]:
        check_fetched(candidate)
        if storage.exists(candidate):
            return candidate
    return None


def brainvision_parts(url: str) -> tuple[str, str | None]:
    """The samples, and the markers if there are any."""
    header = read_text(url)
    listed, stated = len(re.findall(r"(?im)^Ch\d+ *=", header)), _setting(header, "NumberOfChannels") or ""
    if not stated.isdecimal() or int(stated) > listed:
        raise UserError(
            f"{url} claims {stated or 'no'} channels, and lists {listed}. Check that the header is whole."
        )
    if not (samples := _part(url, header, "DataFile", ".eeg")):
        raise UserError(
            f"{url} keeps its samples in {_setting(header, 'DataFile')}, which is not beside it. Add it."
        )
    return samples, _part(url, header, "MarkerFile", ".vmrk")


def brainvision_markers(data: bytes, rate: float) -> list[Annotation]:
    """Named as MNE names them. Its own reader fails on a file that is not in the locale's encoding."""
    found = [
        ((int(position) - 1) / rate, int(length or 0) / rate, f"{kind}/{text}".replace("\\1", ","))
        for kind, text, position, length in _MARKER.findall(decode(data) or "")
    ]
    return sorted(found, key=lambda note: note[0])


# EEGLAB's data sets, continuous or epoched. MNE's reader trusts the sizes, and mislabels epochs.

_TYPES = ("eeg", "eog", "ecg", "emg", "seeg", "ecog", "dbs", "stim", "misc", "resp", "bio", "gsr")
# A head's radius in each unit that files use is below this, by the millimetres in that unit.
_RADII = {1000: 0.25, 100: 2.5, 10: 25, 1: np.inf}


def _rows(struct: Any, key: str) -> list[dict[str, Any]]:
    """A struct array, which pymatreader gives as a dict of lists, or of values if it has one element."""
    if not isinstance(struct, dict) or key not in struct:
        return []
    if not isinstance(struct[key], list):
        return [struct]
    columns = {name: values for name, values in struct.items() if isinstance(values, list)}
    return [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)]


def _scalar(value: Any) -> float:
    """NaN for an empty field."""
    return (
        float(np.ravel(value)[0]) if np.size(value) == 1 and np.asarray(value).dtype.kind in "iuf" else np.nan
    )


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if np.isnan(number := _scalar(value)) else f"{number:.15g}"


def in_millimetres(positions: np.ndarray) -> np.ndarray:
    """For positions around the middle of the head, in an unknown unit."""
    radii = np.linalg.norm(positions[np.isfinite(positions).all(1)], axis=1)
    radius = radii.mean() if len(radii) else 0
    return positions * next(scale for scale, limit in _RADII.items() if radius < limit)


def _samples(eeg: dict[str, Any], path: str, url: str, channels: int, count: int) -> np.ndarray:
    """Channels × time, in microvolts."""
    if not isinstance(named := eeg["data"], str):
        return np.reshape(eeg["data"], (channels, count), order="F")
    # A data set that was copied or renamed still names its old file.
    own = f"{os.path.splitext(path)[0]}.fdt"
    old = os.path.join(os.path.dirname(path), named.replace("\\", "/").rsplit("/")[-1])
    found = next(
        (each for each in (own, old) if each.lower().endswith(".fdt") and os.path.exists(each)), None
    )
    if not found:
        raise UserError(
            f"{url} keeps its samples in {os.path.basename(own)}, which is not beside it. Add it."
        )
    check_stored(url, 4 * channels * count, os.path.getsize(found))
    return np.memmap(found, "<f4", "r", shape=(channels, count), order="F")


def _annotations(eeg: dict[str, Any], rate: float) -> list[Annotation]:
    found = []
    for event in _rows(eeg.get("event"), "latency"):
        onset, text = (_scalar(event["latency"]) - 1) / rate, _text(event.get("type"))
        duration = float(np.nan_to_num(_scalar(event.get("duration")))) / rate
        if np.isfinite(onset):
            # Where types are numbers, this one is the boundary.
            found.append((onset, duration, "boundary" if text == "-99" else text))
    return sorted(found, key=lambda note: note[0])


def _trials(notes: list[Annotation], count: int, seconds: float, before: float, rate: float) -> list[Trial]:
    """Each takes the name of the event at its time zero, or else of its only event."""
    inside: dict[int, list[Annotation]] = {}
    for note in notes:
        inside.setdefault(int((note[0] + 0.5 / rate) // seconds), []).append(note)
    trials = []
    for index in range(count):
        start, own = index * seconds, inside.get(index, [])
        locking = [note for note in own if abs(note[0] - start - before) < 1.5 / rate]
        names = [text for _, _, text in locking or (own if len(own) == 1 else [])]
        trials.append((start, start + before, start + seconds, "/".join(dict.fromkeys(names)) or None))
    return trials


def read_eeglab(path: str, url: str) -> Contents:
    eeg = matlab.read_variables(path, url)
    eeg = eeg.get("EEG", eeg)
    if absent := [name for name in ("data", "srate", "nbchan", "pnts") if name not in eeg]:
        raise UserError(
            f"{url} has no field {absent[0]}. Save it as one data set, with EEGLAB's pop_saveset."
        )
    rate, channels, length = _scalar(eeg["srate"]), int(eeg["nbchan"]), int(eeg["pnts"])
    trials = int(eeg.get("trials", 1))
    check_size(url, length * trials, channels)
    samples = _samples(eeg, path, url, channels, length * trials)
    sensors = _rows(eeg.get("chanlocs"), "labels") or [{} for _ in range(channels)]
    names = [_text(sensor.get("labels")) or f"EEG {index:03d}" for index, sensor in enumerate(sensors)]
    if len(names) != channels:
        raise UserError(f"{url} names {len(names)} of its {channels} channels. Save it again from EEGLAB.")
    # Repeated names are numbered, as MNE does.
    names = [
        f"{name}-{names[:i].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)
    ]
    types = [kind if (kind := _text(sensor.get("type")).lower()) in _TYPES else "eeg" for sensor in sensors]
    # EEGLAB's x points to the nose, and its y to the left.
    positions = np.array([[_scalar(sensor.get(axis)) for axis in "YXZ"] for sensor in sensors]) * [-1, 1, 1]

    def stream(chosen: list[str]) -> Stream:
        rows = [names.index(name) for name in chosen]
        return Stream(
            rate, length * trials, lambda start, stop: 1e-6 * samples[rows, start:stop].astype(float)
        )

    notes, before = _annotations(eeg, rate), -float(np.nan_to_num(_scalar(eeg.get("xmin"))))
    return Contents(
        dict(zip(names, types, strict=True)),
        dict(zip(names, in_millimetres(positions), strict=True)),
        stream,
        notes,
        trials=_trials(notes, trials, length / rate, before, rate) if trials > 1 else [],
    )


# Opens each EEG and MEG format, mostly through MNE.

# `verbose=` sets and restores one global level, which threads undo for each other. MNE prints to stdout.
mne.set_log_level("ERROR")

# GDF's standard codes for a rejected trial, and for the start of a run after a break.
_GDF_MARKERS = {"1023": "BAD rejected trial", "32766": "New Segment/"}
_CTF_FILES = re.compile(r"[^.].*\.(res4|(\d+_)?meg4|hc|eeg|pos|mrk|segments)|BadChannels")
# Some formats are held whole while they are open, and planning has many threads.
_OPEN_FILES = threading.BoundedSemaphore(4)


def _ending(url: str) -> str:
    return url.lower().removesuffix(".gz").rsplit(".", 1)[-1]


def companions(url: str) -> list[str]:
    """The files that hold the rest of a recording: samples, markers, or FIF's further parts."""
    stem = url.rsplit(".", 1)[0]
    if _ending(url) == "ds":
        return [storage.join(url, name) for name in storage.names(url) if _CTF_FILES.fullmatch(name)]
    if _ending(url) == "vhdr":
        return list(filter(None, brainvision_parts(url)))

    def is_there(part: str) -> bool:
        check_fetched(part)
        return storage.exists(part)

    if _ending(url) == "fif":
        first = re.fullmatch(r"(.*_split-)01(_[^/]*)", url)
        parts = (
            f"{first[1]}{n + 1:02d}{first[2]}" if first else f"{stem}-{n}.fif" for n in itertools.count(1)
        )
        return list(itertools.takewhile(is_there, parts))
    return list(filter(is_there, [f"{stem}.fdt"] if _ending(url) == "set" else []))


@contextmanager
def opened(url: str, compensation: int | None = None) -> Iterator[Contents]:
    """Opens a recording, and brings CTF's MEG to a grade of gradient `compensation` if one is given."""
    if _ending(url) == "ds":
        with _ctf_folder(url) as folder, _OPEN_FILES:
            yield _ctf(folder, url, compensation)
        return
    fif = partial(_fif, compensation=compensation)
    readers: dict[str, Any] = {"edf": _edf, "bdf": _edf, "gdf": _gdf, "set": read_eeglab, "fif": fif}
    with storage.local_copies([url, *companions(url)]) as (path, *others), _OPEN_FILES:
        yield _brainvision(path, url, *others) if _ending(url) == "vhdr" else readers[_ending(url)](path, url)


@contextmanager
def _ctf_folder(url: str) -> Iterator[Path]:
    """Links a recording's files into a local folder whose name they share, as MNE needs after a renaming."""
    files = companions(url)
    if sum(file.endswith(".res4") for file in files) != 1:
        raise UserError(f"{url} is not a CTF folder with one .res4 file. Copy it again.")
    with storage.local_copies(files) as paths, tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "run.ds")).mkdir()
        for path in map(Path, paths):
            has_fixed_name = path.suffix in ("", ".mrk", ".segments", ".pos")
            (folder / (path.name if has_fixed_name else f"run{path.suffix}")).symlink_to(path)
        yield folder


def _ctf(folder: Path, url: str, compensation: int | None) -> Contents:
    raw = mne.io.read_raw_ctf(folder)
    whole = _contents(_compensated(raw, url, compensation), url)
    # MNE lays trials end to end. Those that start before a trigger were not recorded so.
    length, trials, before_trigger = struct.unpack_from(">i20xh2xi", (folder / "run.res4").read_bytes(), 1288)
    joints = [(n * length / raw.info["sfreq"], 0.0, "boundary") for n in range(1, trials) if before_trigger]
    return replace(whole, annotations=whole.annotations + joints)


def _compensated(raw: Any, url: str, grade: int | None) -> Any:
    if grade is None or raw.compensation_grade in (None, grade):
        return raw
    if not raw.info["comps"]:
        raise UserError(
            f"source.compensation: {url} has grade {raw.compensation_grade}, and lacks the coefficients for "
            "another. Use its original, or leave it out."
        )
    return raw.apply_gradient_compensation(grade)


def _stream(raw: Any, names: list[str]) -> Stream:
    rows = [raw.ch_names.index(name) for name in names]
    return Stream(raw.info["sfreq"], int(raw.n_times), lambda start, stop: raw.get_data(rows, start, stop))


def _contents(raw: Any, url: str) -> Contents:
    check_size(url, int(raw.n_times), len(raw.ch_names))
    return Contents(
        dict(zip(raw.ch_names, raw.get_channel_types(), strict=True)),
        {channel["ch_name"]: 1000 * channel["loc"][:3] for channel in raw.info["chs"]},
        lambda names: _stream(raw, names),
        annotations_of(raw.annotations, raw.first_time),
        int(raw.first_samp),
        list(raw.info["bads"]),
        compensation=raw.compensation_grade,
    )


def _edf(path: str, url: str) -> Contents:
    details = edf.inspect(path, url)
    if not details.units:
        raise UserError(
            f"{url} holds only annotations. Leave it out of source.recordings, and name it in source.events."
        )

    def open_without(others: list[str]) -> Any:
        # We read the annotations ourselves, and Latin-1 lets MNE pass over any bytes.
        return mne.io.read_raw(path, exclude=others, exclude_after_unique=True, encoding="latin-1")

    whole = _contents(open_without([]), url)

    def stream(names: list[str]) -> Stream:
        # MNE raises every channel to the highest rate among those that it reads.
        return _stream(open_without([name for name in whole.types if name not in names]), names)

    return replace(whole, stream=stream, annotations=details.annotations, edf=details)


def _gdf(path: str, url: str) -> Contents:
    details = edf.inspect_gdf(path, url)
    whole = _contents(mne.io.read_raw(path), url)
    notes = [(onset, length, _GDF_MARKERS.get(code, code)) for onset, length, code in whole.annotations]
    return replace(whole, annotations=notes, edf=details)


def _brainvision(path: str, url: str, samples: str, markers: str | None = None) -> Contents:
    raw = mne.io.read_raw_brainvision(path, overrides={"data_fname": samples, "marker_fname": False})
    whole = _contents(raw, url)
    if not markers:
        return replace(whole, remarks=["have no .vmrk file, and so no markers of events or bad stretches"])
    return replace(whole, annotations=brainvision_markers(Path(markers).read_bytes(), raw.info["sfreq"]))


def _fif(path: str, url: str, compensation: int | None) -> Contents:
    try:
        raw = mne.io.read_raw_fif(path)
    except ValueError as error:
        if "Active Shielding" in str(error):
            raise UserError(
                f"{url} was recorded with active shielding, which distorts it. Run MaxFilter on it first."
            ) from error
        if "No raw data" not in str(error):
            raise
        return _fif_epochs(path, url, compensation)
    if len(raw.filenames) == 1:
        check_stored(url, int(raw.n_times), os.path.getsize(path), compressed=True)
    return _contents(_compensated(raw, url, compensation), url)


def _fif_epochs(path: str, url: str, compensation: int | None) -> Contents:
    try:
        epochs = mne.read_epochs(path, proj=False, preload=False)
    except ValueError as error:
        raise UserError(
            f"{url} holds neither a continuous recording nor epochs. Leave it out of source.recordings."
        ) from error
    rate, length = epochs.info["sfreq"], len(epochs.times)
    check_size(url, length * len(epochs.events), len(epochs.ch_names))
    samples = np.hstack(epochs.get_data(copy=False))
    names = {code: name for name, code in epochs.event_id.items()}
    starts = (np.arange(len(epochs.events)) * length / rate).tolist()
    trials = [
        (start, start - float(epochs.tmin), start + length / rate, names.get(code, str(code)))
        for start, code in zip(starts, epochs.events[:, 2].tolist(), strict=True)
    ]
    # Its annotations are on the clock of the recording that the epochs were cut from.
    notes = [
        (
            zero + max(float(onset), float(epochs.tmin)),
            float(min(onset + duration, stop - zero) - max(onset, epochs.tmin)),
            str(text),
        )
        for (_, zero, stop, _), own in zip(trials, epochs.get_annotations_per_epoch(), strict=True)
        for onset, duration, text in own
    ]
    whole = _contents(_compensated(mne.io.RawArray(samples, epochs.info), url, compensation), url)
    return replace(whole, annotations=notes, trials=trials)


def read_annotations(url: str, recording: str) -> list[Annotation]:
    """Reads a hypnogram, BrainVision's markers or MNE's events, on the recording's clock."""
    check_fetched(url)
    if _ending(url) not in ("edf", "bdf"):
        with opened(recording) as contents:
            rate = contents.stream(list(contents.types)[:1]).rate
        if _ending(url) == "vmrk":
            return brainvision_markers(storage.read_input(url), rate)
        with storage.local_copies([url]) as (path,):
            events = mne.read_events(path).tolist()
        # MNE counts from the start of the acquisition, which can be long before the file's first sample.
        return [
            ((sample - contents.first_sample) / rate, 0.0, str(code)) for sample, _, code in events if code
        ]
    with storage.local_copies([url]) as (path,):
        notes = edf.inspect(path, url).annotations
    both_edf = _ending(recording) in ("edf", "bdf")
    late = edf.seconds_between(storage.read(recording, 0, 256), storage.read(url, 0, 256)) if both_edf else 0
    return [(onset + late, duration, text) for onset, duration, text in notes]

"""Opens each EEG and MEG format, mostly through MNE."""

import itertools
import os
import re
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mne
import numpy as np

from brainscale import storage
from brainscale.errors import UserError
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.formats import brainvision, edf, eeglab
from brainscale.recordings.formats.common import Annotation, check_size, check_stored
from brainscale.recordings.formats.contents import Contents, Stream, annotations_of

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
        return list(filter(None, brainvision.parts(url)))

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
    readers: dict[str, Any] = {"edf": _edf, "bdf": _edf, "gdf": _gdf, "set": eeglab.read, "fif": fif}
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
    return replace(whole, annotations=brainvision.markers(Path(markers).read_bytes(), raw.info["sfreq"]))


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
            return brainvision.markers(storage.read_input(url), rate)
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

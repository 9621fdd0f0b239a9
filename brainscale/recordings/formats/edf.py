"""What MNE passes over in EDF, BDF and GDF files: units that it does not know, gaps, and missing records."""

import os
import re
from dataclasses import dataclass, field

import numpy as np

from brainscale.errors import UserError
from brainscale.recordings.formats import Annotation, check_stored
from brainscale.recordings.tables import decode

_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "µv": 1e-6, "âµv": 1e-6, "\x83êv": 1e-6, "nv": 1e-9}
# MNE takes every other unit for volts.
_KNOWN_TO_MNE = {"mV": 1e-3, "uV": 1e-6, "µV": 1e-6, "\x83ÊV": 1e-6}
# An onset, a duration, and texts.
_NOTE = re.compile(rb"([+-]\d+\.?\d*)(?:\x15(\d+\.?\d*))?\x14([^\0]*)")
_GDF_UNITS = {4256: "V", 4274: "mV", 4275: "uV", 4276: "nV"}
# By the code of a channel's type.
_GDF_BYTES = {1: 1, 2: 1, 3: 2, 4: 2, 5: 4, 6: 4, 7: 8, 8: 8, 16: 4, 17: 8}
_DAY = 86_400


@dataclass(frozen=True)
class Edf:
    units: list[str]  # of each channel that MNE lists
    # What MNE's values must be multiplied by to be volts, or None for an unknown unit.
    corrections: list[float | None]
    # For each unbroken run of records, its start and length in seconds. Empty where there is no gap.
    runs: list[tuple[float, float]] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)


def _corrections(units: list[str], known: dict[str, float]) -> list[float | None]:
    return [(volts := _VOLTS.get(unit.lower())) and volts / known.get(unit, 1) for unit in units]


def _records(url: str, stated: int, size: int, record_bytes: int) -> int:
    records = size // record_bytes if record_bytes > 0 else 0
    if records < max(stated, 1):
        raise UserError(
            f"{url} is cut short: it has {records} of its {max(stated, 1)} records. Copy it again."
        )
    return records


def inspect(path: str, url: str) -> Edf:
    with open(path, "rb") as file:
        fixed = file.read(256)
        try:
            count, stated = int(fixed[252:256].strip(b" \0")), int(fixed[236:244].strip(b" \0"))
            seconds = float(fixed[244:252].strip(b" \0")) or 1.0
        except ValueError:
            raise UserError(f"{url} has no EDF or BDF header. Check that its name fits its format.") from None
        check_stored(url, 256 * (count + 1), os.path.getsize(path))
        signals = file.read(256 * count).decode("latin-1")

        def column(start: int, width: int) -> list[str]:
            offsets = range(start * count, (start + width) * count, width)
            return [signals[offset : offset + width].strip(" \0") for offset in offsets]

        is_note = [label in ("EDF Annotations", "BDF Annotations") for label in column(0, 16)]
        ends = np.cumsum([0, *map(int, column(216, 8))]) * (3 if fixed[0] == 255 else 2)
        first = file.tell()
        records = _records(url, stated, os.path.getsize(path) - first, int(ends[-1]))
        notes = []
        for start in first + ends[-1] * np.arange(records if any(is_note) else 0):
            found = []
            for channel in np.flatnonzero(is_note):
                file.seek(start + ends[channel])
                found += _NOTE.findall(file.read(ends[channel + 1] - ends[channel]))
            notes.append(found)
    units = [unit for unit, note in zip(column(96, 8), is_note, strict=True) if not note]
    is_broken = fixed[192:197] in (b"EDF+D", b"BDF+D") and units
    runs = _runs([float(found[0][0]) for found in notes], seconds) if is_broken else []
    return Edf(units, _corrections(units, _KNOWN_TO_MNE), runs, _annotations(notes))


def _runs(onsets: list[float], seconds: float) -> list[tuple[float, float]]:
    # Onsets are decimal text, so those of adjoining records can be a little off.
    breaks = np.flatnonzero(np.abs(np.diff(onsets) - seconds) > 1e-3) + 1
    runs = np.split(np.array(onsets), breaks) if len(breaks) else []
    return [(float(run[0] - onsets[0]), len(run) * seconds) for run in runs]


def _annotations(records: list[list[tuple[bytes, bytes, bytes]]]) -> list[Annotation]:
    notes = [note for record in records for note in record]
    # The first has no text, and says when the first record starts.
    zero = float(notes[0][0]) if notes and notes[0][2].startswith(b"\x14") else 0.0
    texts = {text for note in notes for text in note[2].split(b"\x14") if text}
    decoded = {text: decode(text) or repr(text) for text in texts}
    # MNE writes an annotation once for each of its channels, as text@@channel.
    found = (
        (float(onset) - zero, float(duration or 0), decoded[text].partition("@@")[0])
        for onset, duration, listed in notes
        for text in listed.split(b"\x14")
        if text
    )
    return sorted(dict.fromkeys(found), key=lambda note: note[:2])


def seconds_between(first: bytes, second: bytes) -> float:
    """From the start of one file to the start of another, by their headers. Dates are often anonymised."""
    clocks = [re.fullmatch(rb"(\d\d)\D(\d\d)\D(\d\d)", header[176:184]) for header in (first, second)]
    start, other = (int(c[1]) * 3600 + int(c[2]) * 60 + int(c[3]) if c else 0 for c in clocks)
    return (other - start + _DAY // 2) % _DAY - _DAY // 2 if start and other else 0


def inspect_gdf(path: str, url: str) -> Edf:
    with open(path, "rb") as file:
        fixed, size = file.read(256), os.path.getsize(path)
        if not re.match(rb"GDF \d\.\d", fixed):
            raise UserError(f"{url} has no GDF header. Check that its name fits its format.")
        is_old = float(fixed[4:8]) < 1.9
        count = int.from_bytes(fixed[252 : 256 if is_old else 254], "little")
        check_stored(url, 256 * (count + 1), size)
        signals = file.read(256 * count)
    samples, types = np.frombuffer(signals, "<u4", 2 * count, 216 * count).reshape(2, -1).tolist()
    record_bytes = sum(each * _GDF_BYTES.get(kind, 1) for each, kind in zip(samples, types, strict=True))
    _records(
        url, int.from_bytes(fixed[236:244], "little", signed=True), size - 256 * (count + 1), record_bytes
    )
    if is_old:
        texts = np.frombuffer(signals, "S8", count, 96 * count)
        units = [text.decode("latin-1").strip(" \0") for text in texts]
        return Edf(units, _corrections(units, {"uV": 1e-6}))
    units = [_GDF_UNITS.get(code, "") for code in np.frombuffer(signals, "<u2", count, 102 * count).tolist()]
    return Edf(units, _corrections(units, _KNOWN_TO_MNE))

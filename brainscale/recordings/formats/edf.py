"""What MNE passes over in EDF and BDF files: units that it does not know, gaps, and missing records."""

import os
import re
from dataclasses import dataclass

import numpy as np

from brainscale.errors import UserError

_VOLTS = {"v": 1.0, "mv": 1e-3, "uv": 1e-6, "µv": 1e-6, "âµv": 1e-6, "\x83êv": 1e-6, "nv": 1e-9}
# MNE takes every other unit for volts.
_KNOWN_TO_MNE = {"mV": 1e-3, "uV": 1e-6, "µV": 1e-6, "\x83ÊV": 1e-6}


@dataclass(frozen=True)
class Edf:
    units: list[str]  # of each channel that MNE lists
    record_seconds: float
    # For each unbroken run of records, its start in seconds and its number of records.
    runs: list[tuple[float, int]]

    def correction(self, channel: int) -> float | None:
        """What MNE's values must be multiplied by to be volts, or None for an unknown unit."""
        volts = _VOLTS.get(self.units[channel].lower())
        return volts and volts / _KNOWN_TO_MNE.get(self.units[channel], 1)


def inspect(path: str, url: str) -> Edf:
    with open(path, "rb") as file:
        fixed = file.read(256)
        count, stated, seconds = int(fixed[252:256]), int(fixed[236:244]), float(fixed[244:252]) or 1.0
        signals = file.read(256 * count).decode("latin-1")

        def field(start: int, width: int) -> list[str]:
            return [signals[start * count + i * width :][:width].strip(" \0") for i in range(count)]

        notes = [label in ("EDF Annotations", "BDF Annotations") for label in field(0, 16)]
        ends = np.cumsum([0, *map(int, field(216, 8))]) * (3 if fixed[0] == 255 else 2)
        records = int((os.path.getsize(path) - file.tell()) // ends[-1])
        if records < stated:
            raise UserError(
                f"{url} is cut short: it has {records} of its {stated} records. Replace the file."
            )
        runs = [(0.0, records)]
        if fixed[192:197] in (b"EDF+D", b"BDF+D"):
            onsets = []
            for start in file.tell() + ends[notes.index(True)] + ends[-1] * np.arange(records):
                file.seek(start)
                onsets.append(float(re.split(b"[\x14\x15]", file.read(32))[0]))
            # Onsets are decimal text, so those of adjoining records can be a little off.
            breaks = np.flatnonzero(np.abs(np.diff(onsets) - seconds) > 1e-3) + 1
            runs = [(float(run[0] - onsets[0]), len(run)) for run in np.split(np.array(onsets), breaks)]
    return Edf([unit for unit, note in zip(field(96, 8), notes, strict=True) if not note], seconds, runs)

"""The many spellings of an EEG or MEG channel's name, and the positions of electrodes."""

import re
from functools import cache
from typing import NamedTuple

import mne
import numpy as np

from brainscale.errors import UserError

DEFAULT_MONTAGE = "colin27_1005"
# Ear and mastoid electrodes are references, and not over the brain.
EARS = ("A1", "A2", "M1", "M2")
_OLD_NAMES = {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
_REFERENCES = "|".join(["REF", "LE", "AR", "AVG", *EARS])
_NOT_BRAIN = re.compile(r"E[CKOM]G|EXG|RESP|PULSE|PHOTIC|STATUS|TRIG|EVENT|SPO2|^[LR]OC$")


class Channel(NamedTuple):
    key: str  # equal for all spellings
    reference: str


def parse(name: str) -> Channel:
    """`EEG T3-REF`, `t7` and `T7..` are one channel. A bipolar one, such as `FP1-F7`, keeps both names."""
    text = re.sub(r"^EEG[ _-]+(?=\D)", "", name.strip().upper()).replace(" ", "").rstrip(".")
    text = re.sub(r"^(M[LRZ][A-Z]\d\d)-\d+$", r"\1", text)  # CTF adds the scanner's number
    referenced = re.fullmatch(rf"(.+)-({_REFERENCES})", text)
    parts = (referenced[1] if referenced else text).split("-")
    return Channel(
        "-".join(_OLD_NAMES.get(part, part) for part in parts), referenced[2] if referenced else "REF"
    )


def without_numbering(names: list[str]) -> dict[str, str]:
    """Each name as the file has it. MNE makes repeated ones unique by adding -0, -1 and so on."""
    stems = {name: name.rpartition("-")[0] for name in names}
    return {
        name: stem if {f"{stem}-0", f"{stem}-1"} <= stems.keys() else name for name, stem in stems.items()
    }


def over_the_brain(names: list[str]) -> list[str]:
    keys = [parse(name).key for name in names]
    # In caps that number their electrodes, such as BioSemi's, A1 is on the scalp.
    ears = [ear for ear in EARS if f"{ear[0]}3" not in keys]
    return [
        name
        for name, key in zip(names, keys, strict=True)
        if key not in ears and not _NOT_BRAIN.search(name.upper())
    ]


@cache
def _electrodes(montage: str) -> dict[str, tuple[str, np.ndarray]]:
    if montage not in (known := mne.channels.get_builtin_montages()):
        raise UserError(f"units.montage: there is no montage {montage}. MNE has {', '.join(known)}.")
    positions = mne.channels.make_standard_montage(montage).get_positions()["ch_pos"]
    return {name.upper(): (name, 1000 * position) for name, position in positions.items()}


def in_montage(key: str, montage: str) -> tuple[str, np.ndarray] | None:
    """The montage's spelling and position in millimetres. A bipolar channel lies midway."""
    found = [_electrodes(montage).get(part) for part in key.split("-")]
    if not all(found):
        return None
    names, positions = zip(*filter(None, found), strict=True)
    return "-".join(names), np.mean(positions, axis=0)

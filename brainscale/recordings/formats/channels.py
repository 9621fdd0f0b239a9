"""The many spellings of an EEG or MEG channel's name, and the positions of electrodes."""

import itertools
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
# EDF+ puts a channel's type before its name.
_TYPED = r"(SEEG|ECOG|DBS)[ _:-]+(?=\D)"


class Channel(NamedTuple):
    key: str  # equal for all spellings
    reference: str


def parse(name: str, on_scalp: bool = True) -> Channel:
    """`EEG T3-REF`, `t7` and `T7..` are one channel. A bipolar one, such as `FP1-F7`, keeps both names.

    Under the skull, T3 and T7 are two contacts, and A1 is no ear.
    """
    text = re.sub(rf"^(EEG[ _:-]+(?=\D)|{_TYPED})", "", name.strip().upper()).replace(" ", "").rstrip(".")
    if not on_scalp:
        contact = re.fullmatch(r"(.+)-(REF|AVG)", text)
        return Channel(contact[1], contact[2]) if contact else Channel(text, "REF")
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
        # Channels that are all called EEG have nothing but their numbers.
        name: stem if {f"{stem}-0", f"{stem}-1"} <= stems.keys() and stem != "EEG" else name
        for name, stem in stems.items()
    }


def type_in_label(name: str) -> str | None:
    found = re.match(_TYPED, name.upper())
    return found[1].lower() if found else None


def is_accessory(name: str) -> bool:
    return bool(re.search(r"E[CKOM]G|STATUS|TRIG|EVENT|MARK|SPO2|PULSE|PHOTIC|^RESP|^DC ?\d", name.upper()))


def are_shafts(names: list[str]) -> bool:
    """Whether names that the scalp also has, such as T3 or C4, are those of contacts along an electrode."""
    keys = {parse(name, on_scalp=False).key for name in names}
    if any(re.search(r"Z(-|$)", key) for key in keys):
        return False
    if any({old, new} <= keys for old, new in _OLD_NAMES.items() if new[0] == "T"):
        return True
    numbered = [(found[1], int(found[2])) for key in keys if (found := re.fullmatch(r"([A-Z]+)(\d+)", key))]
    for shaft in {letters for letters, _ in numbered}:
        # The longest run from the first contact on.
        run = list(itertools.takewhile(keys.__contains__, (f"{shaft}{n}" for n in itertools.count(1))))
        on_scalp = [in_montage(parse(key).key, DEFAULT_MONTAGE) is not None for key in run]
        if len(run) > 3 and any(on_scalp) and not all(on_scalp[2:]):
            return True
    return False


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


def apart_from(names: set[str], units: list[str]) -> set[str] | None:
    """Returns those of the names whose channels the units do not show, or None if they are not of channels.

    A pair shows in each of its electrodes, and an electrode in each of its pairs.
    """
    keys = {parse(unit).key for unit in units}
    electrodes = {part for key in keys for part in key.split("-")}
    shown, known = set(), False
    for name in names:
        key = parse(name).key
        if key in ("TERM", "ALL") or key in electrodes or keys & {key, *key.split("-")}:
            shown.add(name)
        known |= bool(shown or in_montage(key, DEFAULT_MONTAGE) or _NOT_BRAIN.search(key))
    return names - shown if known else None

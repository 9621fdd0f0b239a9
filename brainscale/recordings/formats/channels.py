"""The channels of EEG and MEG: their names, types and positions."""

import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import mne
import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.bids import read_object
from brainscale.recordings.formats import AXES, Files, Units, sensor_files, unit_table
from brainscale.recordings.formats.sensor_files import Contents, in_millimetres
from brainscale.recordings.tables import find_column, label_key, numbers, read_table, with_columns_named

log = logging.getLogger(__name__)


# The many spellings of an EEG or MEG channel's name, and the positions of electrodes.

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


def parse_channel(name: str, on_scalp: bool = True) -> Channel:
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
    keys = {parse_channel(name, on_scalp=False).key for name in names}
    if any(re.search(r"Z(-|$)", key) for key in keys):
        return False
    if any({old, new} <= keys for old, new in _OLD_NAMES.items() if new[0] == "T"):
        return True
    numbered = [(found[1], int(found[2])) for key in keys if (found := re.fullmatch(r"([A-Z]+)(\d+)", key))]
    for shaft in {letters for letters, _ in numbered}:
        # The longest run from the first contact on.
        run = list(itertools.takewhile(keys.__contains__, (f"{shaft}{n}" for n in itertools.count(1))))
        on_scalp = [in_montage(parse_channel(key).key, DEFAULT_MONTAGE) is not None for key in run]
        if len(run) > 3 and any(on_scalp) and not all(on_scalp[2:]):
            return True
    return False


def over_the_brain(names: list[str]) -> list[str]:
    keys = [parse_channel(name).key for name in names]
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
    keys = {parse_channel(unit).key for unit in units}
    electrodes = {part for key in keys for part in key.split("-")}
    shown, known = set(), False
    for name in names:
        key = parse_channel(name).key
        if key in ("TERM", "ALL") or key in electrodes or keys & {key, *key.split("-")}:
            shown.add(name)
        known |= bool(shown or in_montage(key, DEFAULT_MONTAGE) or _NOT_BRAIN.search(key))
    return names - shown if known else None


# The positions in BIDS's electrodes.tsv.

_MILLIMETRES = {"m": 1000, "cm": 10, "mm": 1}
_HEAD_METRES = 0.25
# In these, x points to the nose and y to the left.
_FACING_X = ("CTF", "EEGLAB", "EEGLAB-HJ", "4DBti", "KitYokogawa")


def read_positions(url: str, coordinates_url: str | None, on_scalp: bool) -> dict[str, np.ndarray]:
    """In millimetres, with x to the right and y to the nose. Positions on a photograph are of no use."""
    table = read_table(url, ["name"]).dropna(subset="name")
    about = read_object(coordinates_url) if coordinates_url else {}
    unit, system = (
        about.get(f"iEEGCoordinate{key}", about.get(f"EEGCoordinate{key}")) for key in ("Units", "System")
    )
    columns = [column for axis in AXES if (column := find_column(table, axis))]
    if unit == "pixels" or len(columns) < len(AXES):
        return {}
    positions = np.column_stack([numbers(table[column], f"{url}, line") for column in columns])
    if unit in _MILLIMETRES:
        positions *= _MILLIMETRES[unit]
    elif on_scalp:
        positions = in_millimetres(positions)
    elif (np.nan_to_num(np.abs(positions)) < _HEAD_METRES).all():  # contacts can be near the origin
        positions *= _MILLIMETRES["m"]
    if system in _FACING_X:
        positions = positions[:, [1, 0, 2]] * [-1, 1, 1]
    return {
        name: place for name, place in zip(table.name, positions, strict=True) if np.isfinite(place).all()
    }


# A recording's channels, with their types, and which of them a name stands for.

TYPES = {
    "eeg": ["eeg"],
    "meg": ["mag", "grad"],
    "mag": ["mag"],
    "grad": ["grad"],
    "seeg": ["seeg"],
    "ecog": ["ecog"],
    "dbs": ["dbs"],
}
# The scalp's names and positions say nothing about these.
CONTACTS = ("seeg", "ecog", "dbs")


def _word(cell: str) -> str:
    return label_key(cell).rstrip(".")


class Channels:
    """A recording whose samples have not been read."""

    def __init__(self, files: Files, contents: Contents) -> None:
        self.url, self.contents = files.url, contents
        self.names, self.types, self.bad = list(contents.types), dict(contents.types), set(contents.bad)
        self._own = without_numbering(self.names)
        self._by_key: dict[tuple[bool, str], list[str]] = {}
        for name, on_scalp in itertools.product(self.names, (True, False)):
            self._by_key.setdefault((on_scalp, self.parsed(name, on_scalp).key), []).append(name)
        # EDF has no types, so MNE calls every channel EEG.
        self.untyped = {name for name, kind in self.types.items() if kind == "eeg"}
        self.retype({name: kind for name in self.names if (kind := type_in_label(name))})
        if files.channels:
            self._apply_table(files.channels)
        if bids.suffix(files.url) == "ieeg":
            self.take_for("seeg")

    def retype(self, types: dict[str, str]) -> None:
        self.types |= {name: kind for name, kind in types.items() if self.contents.types[name] == "eeg"}
        self.untyped -= types.keys()

    def take_for(self, kind: str) -> None:
        """Gives contacts a type, in a file that has none."""
        if not set(self.types.values()).intersection(CONTACTS):
            self.retype({name: kind for name in self.untyped if not is_accessory(name)})

    def _apply_table(self, url: str) -> None:
        """BIDS's channels.tsv, which may spell the names differently from the file."""
        table = with_columns_named(read_table(url, ["name"]), ["type", "status"]).dropna(subset="name")
        rows = table.reindex(columns=["name", "type", "status"]).fillna("").itertuples(index=False)
        listed = [
            (own, _word(kind), _word(status))
            for name, kind, status in rows
            for own in self.matching(name, _word(kind))
        ]
        if not listed:
            raise UserError(f"{url} names no channel of {self.url}, such as {self.names[0]}. Correct it.")
        self.bad |= {name for name, _, status in listed if status == "bad"}
        self.retype({name: kind for name, kind, _ in listed if kind})

    def parsed(self, name: str, on_scalp: bool) -> Channel:
        return parse_channel(self._own.get(name, name), on_scalp)

    def matching(self, name: str, kind: str = "") -> list[str]:
        """The file's channels for a unit of this type, or of any type."""
        is_contact = kind in CONTACTS
        found = (
            [name] if name in self.types else self._by_key.get((False, parse_channel(name, False).key), [])
        )
        if is_contact or (not kind and any(self.types[each] in CONTACTS for each in found)):
            return found
        if name not in self.types:
            found = self._by_key.get((True, parse_channel(name).key), [])
        return [each for each in found if self.types[each] not in CONTACTS or each == name]

    def is_derived(self, name: str, kind: str = "") -> bool:
        """Tells whether the name is of a pair, such as `Fp1-F7` or `T4-A2`, that the file does not hold."""
        key, reference = parse_channel(name, kind not in CONTACTS)
        found = self.matching(name, kind)
        if reference in EARS:
            return all(self.parsed(each, True).reference != reference for each in found)
        return "-" in key and not found

    def terms(self, name: str, kind: str = "") -> list[list[str]]:
        """Returns the file's channels for a unit, and for a derived pair also those to subtract from them."""
        if not self.is_derived(name, kind):
            return [self.matching(name, kind)]
        pair = [self.matching(each, kind) for each in name.rsplit("-", 1)]
        on_scalp = kind not in CONTACTS
        references = {self.parsed(each, on_scalp).reference for found in pair for each in found}
        return pair if all(pair) and len(references) == 1 else [[]]


@contextmanager
def open_channels(files: Files, compensation: int | None = None) -> Iterator[Channels]:
    with sensor_files.opened(files.url, compensation) as contents:
        yield Channels(files, contents)


# Which channels become units, and where they lie.

_NOWHERE = np.full(3, np.nan)


class _Placer:
    """Names and places channels: by `units.montage`, electrodes.tsv, the file, and then the usual montage."""

    def __init__(self, spec: Spec, files: Files, opened: Channels) -> None:
        self.opened, self.chosen = opened, spec.units.montage
        self.montage = spec.units.montage or DEFAULT_MONTAGE
        listed = {}
        if files.electrodes:
            is_scalp = not set(opened.types.values()).intersection(CONTACTS)
            listed = read_positions(files.electrodes, files.coordinates, is_scalp)
        self.listed = {
            (on_scalp, parse_channel(name, on_scalp).key): position
            for name, position in listed.items()
            for on_scalp in (True, False)
        }

    def type_of(self, name: str) -> str:
        found = self.opened.matching(name)
        only_contacts = "eeg" not in self.opened.types.values()
        usual = next(
            (kind for kind in CONTACTS if only_contacts and kind in self.opened.types.values()), "eeg"
        )
        return self.opened.types[found[0]] if found else usual

    def __call__(self, name: str) -> tuple[str, np.ndarray]:
        on_scalp = self.type_of(name) not in CONTACTS
        key, reference = self.opened.parsed(name, on_scalp)
        if reference in EARS and self.opened.is_derived(name):
            key = f"{key}-{reference}"
        known = in_montage(key, self.montage) if on_scalp else None
        # A bipolar channel lies midway.
        pair = np.mean([self.listed.get((on_scalp, part), _NOWHERE) for part in key.split("-")], axis=0)
        recorded = self.opened.contents.positions.get(next(iter(self.opened.matching(name)), ""), _NOWHERE)
        # Files write zeros for no position.
        own = [np.asarray(self.listed.get((on_scalp, key), pair)), recorded if recorded.any() else _NOWHERE]
        by_montage = [known[1]] if known else []
        places = by_montage + own if self.chosen else own + by_montage
        position = next((place for place in places if np.isfinite(place).all()), _NOWHERE)
        return known[0] if known else name, position


def define_units(spec: Spec, first: Files) -> Units:
    with open_channels(first) as opened:
        wanted = spec.units.channels or []
    place = _Placer(spec, first, opened)
    if wanted and not all(name.lower() in TYPES for name in wanted):
        if not spec.units.montage and are_shafts(sorted(opened.untyped)):
            opened.take_for("seeg")
        # Names such as `EEG F1-Ref-0` and `EEG F1-Ref-1` pick among repeated ones, and stay as they are.
        units = {name if re.search(r"-\d$", name) else place(name)[0]: name for name in wanted}
    else:
        units = {place(name)[0]: name for name in _of_types([kind.lower() for kind in wanted], opened, place)}
    table = unit_table(units, np.array([place(name)[1] for name in units.values()]))
    table["type"] = [place.type_of(name) for name in units.values()]
    return Units(table, "meg" if table.type.isin(TYPES["meg"]).any() else "eeg")


def _of_types(kinds: list[str], opened: Channels, place: _Placer) -> list[str]:
    if len(kinds) == 1 and kinds[0] in CONTACTS:
        opened.take_for(kinds[0])
    present = set(opened.types.values())
    usual = (kind for kind in ("meg", "seeg", "ecog", "eeg", "dbs") if present.intersection(TYPES[kind]))
    kinds = kinds or [next(usual, "eeg")]
    types = {each for kind in kinds for each in TYPES[kind]}
    if types.intersection(CONTACTS) and (others := sorted(present.intersection(CONTACTS) - types)):
        log.info(f"The {' and '.join(others)} channels are no units, unless units.channels lists their type.")
    names = [name for name in opened.names if opened.types[name] in types]
    kept = set(_on_the_scalp([name for name in names if opened.types[name] == "eeg"], opened, place))
    names = [name for name in names if opened.types[name] != "eeg" or name in kept]
    if not names:
        raise UserError(
            f"units.channels: {opened.url} has no {' or '.join(kinds)} channels. List them by name."
        )
    return names


def _on_the_scalp(names: list[str], opened: Channels, place: _Placer) -> list[str]:
    """Clinical files label all sorts of things EEG. What has no place on the head is not."""
    names = over_the_brain(names)
    placed = [name for name in names if np.isfinite(place(name)[1]).all()]
    others = [name for name in names if name not in placed]
    remedy = "Name their cap in units.montage, or list them. For contacts, set units.channels=seeg or ecog."
    # The BCI competitions name a few electrodes, and number the rest.
    if all(re.fullmatch(r"EEG-\d+", name) for name in others) and others:
        return names
    if 0 < len(placed) < len(names) / 2:
        raise UserError(
            f"units.channels: only {len(placed)} of the {len(names)} channels of {opened.url} are in "
            f"the montage {place.montage}. {remedy}"
        )
    if not place.chosen and are_shafts([name for name in names if name in opened.untyped]):
        raise UserError(f"units.channels: those of {opened.url} are numbered like contacts. {remedy}")
    if placed and others:
        log.info(f"These channels have no position, and are not taken as units: {', '.join(others)}")
    return placed or names

"""Which channels become units, and where they lie."""

import logging
import re

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.formats import channels, electrodes
from brainscale.recordings.formats.common import Files, Units, unit_table
from brainscale.recordings.formats.sensor_channels import CONTACTS, TYPES, Channels, open_channels

log = logging.getLogger(__name__)

_NOWHERE = np.full(3, np.nan)


class _Placer:
    """Names and places channels: by `units.montage`, electrodes.tsv, the file, and then the usual montage."""

    def __init__(self, spec: Spec, files: Files, opened: Channels) -> None:
        self.opened, self.chosen = opened, spec.units.montage
        self.montage = spec.units.montage or channels.DEFAULT_MONTAGE
        listed = {}
        if files.electrodes:
            is_scalp = not set(opened.types.values()).intersection(CONTACTS)
            listed = electrodes.read_positions(files.electrodes, files.coordinates, is_scalp)
        self.listed = {
            (on_scalp, channels.parse(name, on_scalp).key): position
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
        if reference in channels.EARS and self.opened.is_derived(name):
            key = f"{key}-{reference}"
        known = channels.in_montage(key, self.montage) if on_scalp else None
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
        if not spec.units.montage and channels.are_shafts(sorted(opened.untyped)):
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
    names = channels.over_the_brain(names)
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
    if not place.chosen and channels.are_shafts([name for name in names if name in opened.untyped]):
        raise UserError(f"units.channels: those of {opened.url} are numbered like contacts. {remedy}")
    if placed and others:
        log.info(f"These channels have no position, and are not taken as units: {', '.join(others)}")
    return placed or names

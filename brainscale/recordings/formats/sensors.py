"""EEG and MEG, through MNE. Channels are matched by name, in any order."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mne
import numpy as np

from brainscale import storage
from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.formats import channels, edf
from brainscale.recordings.formats.common import Files, Header, Units, check_size, unit_table
from brainscale.recordings.tables import read_table, with_columns_named

log = logging.getLogger(__name__)
# `verbose=` sets and restores one global level, which threads undo for each other. MNE prints to stdout.
mne.set_log_level("ERROR")

_TYPES = {
    "eeg": ["eeg"],
    "meg": ["mag", "grad"],
    "mag": ["mag"],
    "grad": ["grad"],
    "seeg": ["seeg"],
    "ecog": ["ecog"],
}
# How EEGLAB, BrainVision and MNE mark the places where separate stretches were joined.
_JOINT = re.compile(r"(?i)^(boundary|new segment|edge boundary)")


def companions(url: str) -> list[str]:
    """The files that hold the rest of a recording: samples, markers, or FIF's further parts."""
    stem, extension = url.rsplit(".", 1)
    if extension.lower() == "fif":
        first = re.fullmatch(r"(.*_split-)01(_[^/]*)", url)
        parts = (
            f"{first[1]}{n + 1:02d}{first[2]}" if first else f"{stem}-{n}.fif" for n in itertools.count(1)
        )
        return list(itertools.takewhile(storage.exists, parts))
    candidates = [f"{stem}.fdt"] if extension.lower() == "set" else []
    if extension.lower() == "vhdr":
        named = re.findall(rb"(?im)^(?:Data|Marker)File=([^/\\\r\n]+?)\s*$", storage.read_input(url))
        candidates = [f"{url.rsplit('/', 1)[0]}/{os.fsdecode(name)}" for name in named]
    return list(filter(storage.exists, candidates))


class _Opened:
    """A recording whose samples have not been read."""

    def __init__(self, files: Files, path: str) -> None:
        self.url, self.path = files.url, path
        self.edf = edf.inspect(path, files.url) if path.lower().endswith((".edf", ".bdf")) else None
        self.raw = self.open()
        check_size(self.url, int(self.raw.n_times), len(self.raw.ch_names))
        self.names: list[str] = list(self.raw.ch_names)
        self.types = dict(zip(self.names, self.raw.get_channel_types(), strict=True))
        self.parsed = {
            name: channels.parse(own) for name, own in channels.without_numbering(self.names).items()
        }
        self.bad = set(self.raw.info["bads"])
        if files.channels:
            self._apply_table(files.channels)

    def _apply_table(self, url: str) -> None:
        """BIDS's channels.tsv, which may spell the names differently from the file."""
        table = with_columns_named(read_table(url, ["name"]), ["type", "status"]).dropna(subset="name")
        rows = table.reindex(columns=["name", "type", "status"]).fillna("").itertuples(index=False)
        listed = [(own, kind, status) for name, kind, status in rows for own in self.matching(name)]
        if not listed:
            raise UserError(f"{url} names no channel of {self.url}, such as {self.names[0]}. Correct it.")
        self.bad |= {name for name, _, status in listed if status.lower() == "bad"}
        # EDF has no types, so MNE calls every channel EEG.
        self.types |= {name: kind.lower() for name, kind, _ in listed if kind and self.types[name] == "eeg"}

    def open(self, only: list[str] | None = None) -> Any:
        if self.edf is None:
            return mne.io.read_raw(self.path, verbose="error")
        # MNE raises every channel of an EDF file to the highest rate among those it reads.
        others = [name for name in self.names if name not in only] if only else []
        return mne.io.read_raw(self.path, exclude=others, exclude_after_unique=True, verbose="error")

    def matching(self, name: str) -> list[str]:
        key = channels.parse(name).key
        return [name] if name in self.names else [each for each in self.names if self.parsed[each].key == key]


@contextmanager
def _opened(files: Files) -> Iterator[_Opened]:
    with storage.local_copies([files.url, *companions(files.url)]) as (path, *_):
        yield _Opened(files, path)


def define_units(spec: Spec, first: Files) -> Units:
    montage, wanted = spec.units.montage or channels.DEFAULT_MONTAGE, spec.units.channels
    with _opened(first) as opened:
        recorded = {ch["ch_name"]: 1000 * ch["loc"][:3] for ch in opened.raw.info["chs"]}

    def placed(name: str) -> tuple[str, np.ndarray]:
        """The unit's name and position."""
        own, key = (
            recorded.get(next(iter(opened.matching(name)), ""), np.zeros(3)),
            opened.parsed.get(name, channels.parse(name)).key,
        )
        known = channels.in_montage(key, montage)
        has_own = np.isfinite(own).all() and own.any() and not (spec.units.montage and known)
        return known[0] if known else name, own if has_own else known[1] if known else np.full(3, np.nan)

    if wanted and not all(name.lower() in _TYPES for name in wanted):
        # Names such as `EEG F1-Ref-0` and `EEG F1-Ref-1` pick among repeated ones, and stay as they are.
        units = {name if re.search(r"-\d$", name) else placed(name)[0]: name for name in wanted}
    else:
        present = set(opened.types.values())
        kinds = wanted or [
            next((kind for kind in ("meg", "seeg", "ecog") if present & set(_TYPES[kind])), "eeg")
        ]
        types = {each for kind in kinds for each in _TYPES[kind.lower()]}
        names = channels.over_the_brain([name for name in opened.names if opened.types[name] in types])
        # Clinical files label all sorts of things EEG. What has no place on the head is not.
        on_head = [name for name in names if np.isfinite(placed(name)[1]).all()]
        if 0 < len(on_head) < len(names) / 2:
            raise UserError(
                f"units.channels: only {len(on_head)} of the {len(names)} channels of {first.url} are in "
                f"the montage {montage}. Name their cap in units.montage, or list the channels."
            )
        if on_head and (others := [name for name in names if name not in on_head]):
            log.info(f"These channels have no position, and are not taken as units: {', '.join(others)}")
        names = on_head or names
        if not names:
            raise UserError(
                f"units.channels: {first.url} has no {' or '.join(kinds)} channels. List them by name."
            )
        units = {placed(name)[0]: name for name in names}
    table = unit_table(units, np.array([placed(name)[1] for name in units.values()]))
    table["type"] = [
        opened.types.get(next(iter(opened.matching(name)), ""), "eeg") for name in units.values()
    ]
    return Units(table, "meg" if table.type.isin(_TYPES["meg"]).any() else "eeg")


def _sources(spec: Spec, opened: _Opened, units: Units) -> tuple[list[list[str]], list[str]]:
    """The file's channels for each unit and then each reference, and all of them in the file's order."""
    references = [name for name in spec.clean.reference or () if name.lower() != "average"]
    sources = [opened.matching(name) for name in [*units.table.name, *references]]
    for name, found in zip(references, sources[len(units.table) :], strict=True):
        if not found:
            raise UserError(
                f"clean.reference: {opened.url} has no channel {name}. Name others, or use average."
            )
    if not any(sources):
        raise UserError(
            f"units.channels: {opened.url} has none of them. Its channels are {', '.join(opened.names)}."
        )
    used = {name for found in sources for name in found}
    return sources, [name for name in opened.names if name in used]


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    with _opened(files) as opened:
        _, used = _sources(spec, opened, units)
        raw = opened.open(used) if opened.edf else opened.raw
        # MNE drops the annotations that gaps push past the end of the samples.
        notes = (
            mne.read_annotations(opened.path) if opened.edf and len(opened.edf.runs) > 1 else raw.annotations
        )
    rate, count = raw.info["sfreq"], int(raw.n_times)
    texts = map(str, notes.description)
    annotations = list(
        zip((notes.onset - raw.first_time).tolist(), notes.duration.tolist(), texts, strict=True)
    )
    if opened.edf and len(opened.edf.runs) > 1:
        segments = [
            (start * rate, round(records * opened.edf.record_seconds * rate))
            for start, records in opened.edf.runs
        ]
    else:
        joints = {
            min(max(round(onset * rate), 0), count) for onset, _, text in annotations if _JOINT.match(text)
        }
        segments = [(start, stop - start) for start, stop in itertools.pairwise(sorted({0, count, *joints}))]
    references = {opened.parsed[name].reference for name in used}
    if len(references - set(channels.EARS)) > 1:
        raise UserError(
            f"{files.url} mixes the references {' and '.join(sorted(references))}. List channels of one."
        )
    return Header(segments, 1 / rate, "/".join(sorted(references)), annotations)


def read_series(spec: Spec, files: Files, units: Units) -> np.ndarray:
    with _opened(files) as opened:
        sources, used = _sources(spec, opened, units)
        raw = opened.open(used) if opened.edf else opened.raw
        rows = dict(
            zip(used, raw.get_data([raw.ch_names.index(name) for name in used], verbose="error"), strict=True)
        )
    _to_one_unit(spec, opened, rows)
    signal = np.full((len(sources), raw.n_times), np.nan)
    for row, found in zip(signal, sources, strict=True):
        if not all(np.array_equal(rows[found[0]], rows[name]) for name in found[1:]):
            raise UserError(
                f"{files.url}: {' and '.join(found)} are one channel with different signals. "
                "List one in units.channels."
            )
        if found and found[0] not in opened.bad and np.ptp(rows[found[0]]) > 0:
            row[:] = rows[found[0]]
    signal, named = np.split(signal, [len(units.table)])
    if spec.clean.reference:
        electrodes = ~units.table.type.isin(_TYPES["meg"]).to_numpy() & np.isfinite(signal).all(1)
        if not np.isfinite(named).all() or not electrodes.any():
            raise UserError(
                f"clean.reference: in {files.url}, the electrodes that it needs are absent, flat or bad."
            )
        signal[electrodes] -= (named if len(named) else signal[electrodes]).mean(0)
    return signal.T


def _to_one_unit(spec: Spec, opened: _Opened, rows: dict[str, np.ndarray]) -> None:
    if opened.edf is None:
        return
    indices = {name: opened.names.index(name) for name in rows}
    # A scale that all channels share goes when they are standardised.
    harmless = spec.clean.standardize and len({opened.edf.units[index] for index in indices.values()}) == 1
    for name, index in indices.items():
        if (factor := opened.edf.correction(index)) is None and not harmless:
            raise UserError(
                f"{opened.url}: {name} is in {opened.edf.units[index]!r}, which is not a known voltage. "
                "Correct the header, or leave it out of units.channels."
            )
        rows[name] *= factor or 1

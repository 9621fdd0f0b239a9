"""The reader of EEG, MEG and intracranial recordings."""

import re

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import markers
from brainscale.recordings.formats import Annotation, Files, Header, Units, channels, gaps
from brainscale.recordings.formats.channels import CONTACTS, TYPES, Channels, define_units, open_channels
from brainscale.recordings.formats.sensor_files import Contents, Stream

# Events from the steps on a trigger channel.

# Neuromag adds its single lines up on these.
_SUMS = ("STI101", "STI 014")
_NAMED = re.compile(r"(?i)(status|trig(ger)?s?|stim?|markers?)[ _-]?\d*")
# A channel that changes more often than this is analogue.
_MOST_CHANGES = 0.25
# BioSemi's triggers have 16 bits, and its status the rest.
_BIOSEMI_BITS, _LOW_BYTE = 0xFFFF, 0xFF


def trigger_channels(types: dict[str, str]) -> list[str]:
    found = [name for name, kind in types.items() if kind in ("stim", "trig")]
    found = found or [name for name in types if _NAMED.fullmatch(name)]
    return [name for name in _SUMS if name in found][:1] or found


def _codes(values: np.ndarray, is_biosemi: bool) -> np.ndarray:
    """Whole numbers, with 0 where the channel is at rest."""
    values = np.nan_to_num(values)
    # A reader may have taken the numbers for microvolts.
    codes = np.rint(values * 1e6 if np.abs(values).max() < 0.5 else values).astype(np.int64)
    if is_biosemi:
        codes &= _BIOSEMI_BITS
        # Lines with nothing plugged into them are high throughout.
        codes &= ~(np.bitwise_and.reduce(codes) & ~_LOW_BYTE)
    levels, counts = np.unique(codes, return_counts=True)
    rest = levels[counts.argmax()]
    return np.where(codes == rest, 0, codes) if codes.all() and counts.max() > 0.8 * len(codes) else codes


def trigger_steps(values: np.ndarray, is_biosemi: bool) -> list[tuple[int, int, int]]:
    """The first sample, length and code of each trigger."""
    codes = _codes(values, is_biosemi)
    starts = np.flatnonzero(np.diff(codes, prepend=0))
    if len(starts) > _MOST_CHANGES * len(codes):
        return []
    lengths = np.diff(starts, append=len(codes))
    are_pulses = np.mean(codes == 0) > 0.5
    found: list[tuple[int, int, int]] = []
    for start, length, code in zip(starts.tolist(), lengths.tolist(), codes[starts].tolist(), strict=True):
        earlier, held, before = found[-1] if found and sum(found[-1][:2]) == start else (start, 0, 0)
        if held == 1 and length > 1 and code & before == before:
            found[-1] = earlier, length + 1, code  # its lines rose one sample apart
        elif code and not (are_pulses and before and code & before == code):  # else a line has only fallen
            found.append((start, length, code))
    return found


# EEG, MEG and intracranial recordings. Channels are matched by name, in any order.

__all__ = ["define_units", "read_header", "read_series"]


def _sources(spec: Spec, opened: Channels, units: Units) -> tuple[list[list[list[str]]], list[str]]:
    """Returns the `terms` of each unit and then each reference, and their channels in the file's order."""
    if units.table.type.isin(CONTACTS).all():
        opened.take_for(units.table.type.iloc[0])
    references = [name for name in spec.clean.reference or () if name.lower() != "average"]
    sources = list(map(opened.terms, units.table.name, units.table.type))
    for name in references:
        sources.append([opened.matching(name)])
        if not sources[-1][0]:
            raise UserError(
                f"clean.reference: {opened.url} has no channel {name}. Name others, or use average."
            )
    used = {name for terms in sources for found in terms for name in found}
    if not used:
        raise UserError(
            f"units.channels: {opened.url} has none of them. Its channels are {', '.join(opened.names)}."
        )
    return sources, [name for name in opened.names if name in used]


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    with open_channels(files, spec.source.compensation) as opened:
        sources, used = _sources(spec, opened, units)
        contents, stream = opened.contents, opened.contents.stream(used)
        sound = [name not in opened.bad for name in used]
        blank = []
        if any(sound):
            blank = gaps.in_channels(
                lambda: (each[sound] for each in stream.blocks(len(opened.names))), stream.rate
            )
        pulses = [] if contents.trials else _triggers(spec, opened)
    # The reference cancels out of a derived pair, which then compares with one that a file holds.
    direct = [name for terms in sources if len(terms) == 1 for name in terms[0]]
    references = {opened.parsed(name, opened.types[name] not in CONTACTS).reference for name in direct} or {
        "REF"
    }
    if len(references - set(channels.EARS)) > 1:
        raise UserError(
            f"{files.url} mixes the references {' and '.join(sorted(references))}. List channels of one."
        )
    joints = [onset for onset, _, text in contents.annotations if markers.is_joint(text)]
    joints += [start for start, *_ in contents.trials]
    return Header(
        markers.split(_runs(contents, stream), [onset * stream.rate for onset in joints]),
        1 / stream.rate,
        "/".join(sorted(references)),
        contents.annotations,
        blank=blank,
        triggers=pulses,
        trials=contents.trials,
        remarks=contents.remarks,
        compensation=contents.compensation,
    )


def _runs(contents: Contents, stream: Stream) -> list[tuple[float, int]]:
    runs = contents.edf.runs if contents.edf else []
    return [(start * stream.rate, round(length * stream.rate)) for start, length in runs] or [
        (0, stream.count)
    ]


def _triggers(spec: Spec, opened: Channels) -> list[Annotation]:
    names = trigger_channels(opened.types)
    if chosen := spec.source.trigger_channel:
        names = opened.matching(chosen)
        if not names:
            raise UserError(
                f"source.trigger_channel: {opened.url} has no {chosen}. "
                f"Its channels are {', '.join(opened.names)}."
            )
    found: dict[str, list[Annotation]] = {}
    for name in names:
        stream = opened.contents.stream([name])
        starts, counts = np.array(_runs(opened.contents, stream)).T
        offsets = counts.cumsum() - counts
        values = np.hstack(list(stream.blocks(len(opened.names))))[0]
        for first, length, code in trigger_steps(values, opened.url.lower().endswith(".bdf")):
            run = np.searchsorted(offsets, first, "right") - 1
            onset = float(starts[run] + first - offsets[run]) / stream.rate
            found.setdefault(name, []).append((onset, length / stream.rate, str(code)))
    named = (
        (onset, length, f"{name}/{code}" if len(names) > 1 else code)
        for name, pulses in found.items()
        for onset, length, code in pulses
    )
    return sorted(named)


def read_series(spec: Spec, files: Files, units: Units, kept: np.ndarray) -> np.ndarray:
    with open_channels(files, spec.source.compensation) as opened:
        sources, used = _sources(spec, opened, units)
        stream = opened.contents.stream(used)
        values = stream.read(0, stream.count)
    rows = dict(zip(used, values, strict=True))
    _to_one_unit(spec, opened, rows)
    signal, present = np.full((len(sources), stream.count), np.nan), np.zeros(len(sources), bool)
    for index, terms in enumerate(sources):
        first, *second = (_live_channel(opened, rows, found, kept) for found in terms)
        if first is not None and all(each is not None for each in second):
            signal[index], present[index] = first - sum(second), True  # type: ignore[arg-type]
    signal, named = np.split(signal, [len(units.table)])
    referenced = np.array([len(terms) == 1 and bool(terms[0]) for terms in sources[: len(signal)]])
    if spec.clean.reference and referenced.any():
        electric = ~units.table.type.isin(TYPES["meg"]).to_numpy() & present[: len(signal)] & referenced
        if not present[len(signal) :].all() or not electric.any():
            raise UserError(
                f"clean.reference: in {files.url}, the electrodes that it needs are absent, flat or bad."
            )
        signal[electric] -= (named if len(named) else signal[electric]).mean(0)
    return signal.T


def _live_channel(
    opened: Channels, rows: dict[str, np.ndarray], found: list[str], kept: np.ndarray
) -> np.ndarray | None:
    """Returns the signal of the channel with the names in `found`, unless it is absent, bad or flat."""
    if not all(np.array_equal(rows[found[0]], rows[name], equal_nan=True) for name in found[1:]):
        raise UserError(
            f"{opened.url}: {' and '.join(found)} are one channel with different signals. "
            "List one in units.channels."
        )
    is_live = found and found[0] not in opened.bad and 0 < np.ptp(rows[found[0]][kept]) < np.inf
    return rows[found[0]] if is_live else None


def _to_one_unit(spec: Spec, opened: Channels, rows: dict[str, np.ndarray]) -> None:
    if (edf := opened.contents.edf) is None:
        return
    indices = {name: opened.names.index(name) for name in rows}
    # A scale that all channels share goes when they are standardised.
    harmless = spec.clean.standardize and len({edf.units[index] for index in indices.values()}) == 1
    for name, index in indices.items():
        if (factor := edf.corrections[index]) is None and not harmless:
            raise UserError(
                f"{opened.url}: {name} is in {edf.units[index]!r}, which is not a known voltage. "
                "Correct the header, or leave it out of units.channels."
            )
        rows[name] *= factor or 1

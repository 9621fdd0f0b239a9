"""EEG, MEG and intracranial recordings. Channels are matched by name, in any order."""

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import markers
from brainscale.recordings.formats import channels, gaps, triggers
from brainscale.recordings.formats.common import Annotation, Files, Header, Units
from brainscale.recordings.formats.contents import Contents, Stream
from brainscale.recordings.formats.sensor_channels import CONTACTS, TYPES, Channels, open_channels
from brainscale.recordings.formats.sensor_units import define_units

__all__ = ["define_units", "read_header", "read_series"]


def _sources(spec: Spec, opened: Channels, units: Units) -> tuple[list[list[str]], list[str]]:
    """The file's channels for each unit and then each reference, and all of them in the file's order."""
    if units.table.type.isin(CONTACTS).all():
        opened.take_for(units.table.type.iloc[0])
    references = [name for name in spec.clean.reference or () if name.lower() != "average"]
    sources = [
        opened.matching(name, kind) for name, kind in zip(units.table.name, units.table.type, strict=True)
    ]
    for name in references:
        sources.append(opened.matching(name))
        if not sources[-1]:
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
    with open_channels(files) as opened:
        _, used = _sources(spec, opened, units)
        contents, stream = opened.contents, opened.contents.stream(used)
        sound = [name not in opened.bad for name in used]
        blank = []
        if any(sound):
            blank = gaps.in_channels(
                lambda: (each[sound] for each in stream.blocks(len(opened.names))), stream.rate
            )
        pulses = [] if contents.trials else _triggers(spec, opened)
    references = {opened.parsed(name, opened.types[name] not in CONTACTS).reference for name in used}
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
    )


def _runs(contents: Contents, stream: Stream) -> list[tuple[float, int]]:
    runs = contents.edf.runs if contents.edf else []
    return [(start * stream.rate, round(length * stream.rate)) for start, length in runs] or [
        (0, stream.count)
    ]


def _triggers(spec: Spec, opened: Channels) -> list[Annotation]:
    names = triggers.channels_among(opened.types)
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
        for first, length, code in triggers.steps(values, opened.url.lower().endswith(".bdf")):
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
    with open_channels(files) as opened:
        sources, used = _sources(spec, opened, units)
        stream = opened.contents.stream(used)
        values = stream.read(0, stream.count)
    rows = dict(zip(used, values, strict=True))
    _to_one_unit(spec, opened, rows)
    signal, present = np.full((len(sources), stream.count), np.nan), np.zeros(len(sources), bool)
    for index, found in enumerate(sources):
        if not all(np.array_equal(rows[found[0]], rows[name], equal_nan=True) for name in found[1:]):
            raise UserError(
                f"{files.url}: {' and '.join(found)} are one channel with different signals. "
                "List one in units.channels."
            )
        if found and found[0] not in opened.bad and 0 < np.ptp(rows[found[0]][kept]) < np.inf:
            signal[index], present[index] = rows[found[0]], True
    signal, named = np.split(signal, [len(units.table)])
    if spec.clean.reference:
        electric = ~units.table.type.isin(TYPES["meg"]).to_numpy() & present[: len(signal)]
        if not present[len(signal) :].all() or not electric.any():
            raise UserError(
                f"clean.reference: in {files.url}, the electrodes that it needs are absent, flat or bad."
            )
        signal[electric] -= (named if len(named) else signal[electric]).mean(0)
    return signal.T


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

"""A recording's events: from a table, a hypnogram, or the file's own annotations, triggers or trials."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import pandas as pd

from brainscale.config.spec import Spec, Windows
from brainscale.errors import UserError
from brainscale.recordings import bids, event_files, formats, joins, markers, timing
from brainscale.recordings.event_files import CONDITIONS, LABELS, OTHER_LABELS, frame
from brainscale.recordings.formats import Header, Units
from brainscale.recordings.joins import without_codes
from brainscale.recordings.tables import canonical, is_workbook, read_bytes, require_column

ANNOTATIONS, TRIGGERS = "annotations", "triggers"
NO_EVENTS = "have no events, so their samples have no labels from them"
# What seizure corpora call the time between seizures.
NO_SEIZURE = "bckg"
_CHANNEL_COLUMNS = ("channel", "channels", "ch_name", "ch_names")
_FILE_COLUMNS = ("file", "filename", "file_name", "recording", "record", "path")


def _columns(events: pd.DataFrame, names: tuple[str, ...]) -> list[str]:
    return [column for column in events.columns if canonical(column) in names]


def label_columns(events: pd.DataFrame) -> list[str]:
    """Returns the columns that label time: `trial_type` or `label`, or without those every further one."""
    if usual := [name for name in LABELS if name in events and (events.empty or events[name].notna().any())]:
        return usual[:1] + _columns(events, OTHER_LABELS)
    return [name for name in events.columns if name not in ("onset", "duration", "sample")]


def background_of(windows: Windows, events: pd.DataFrame) -> str:
    """Returns the label of time without events. A seizure corpus's files are known by their columns."""
    is_default = windows.background == Windows().background
    of_seizures = "confidence" in events and _columns(events, _CHANNEL_COLUMNS)
    return NO_SEIZURE if is_default and of_seizures else windows.background


@cache
def _no_events() -> pd.DataFrame:
    return frame([])


@dataclass(frozen=True)
class EventReader:
    """Finds the events and the marks of one recording, which is a `row` of the catalogue."""

    dataset: bids.Dataset
    spec: Spec
    row: dict[str, Any]
    units: Units
    header: Header
    step: float | None  # seconds per time point

    @property
    def _path(self) -> str:
        return self.row["path"]

    @property
    def _is_sensors(self) -> bool:
        return formats.family(self._path, self.spec) == "sensors"

    @cached_property
    def _named_files(self) -> list[str]:
        if (pattern := self.spec.source.events) in (None, ANNOTATIONS, TRIGGERS):
            return []
        return list(map(self.dataset.url, self.dataset.companions(str(pattern), self.row, "source.events")))

    def _read(self, urls: list[str]) -> pd.DataFrame:
        """Reads one file, or a file for each condition, and keeps the rows that are for this recording."""
        source, url, recording = self.spec.source, urls[0], self.dataset.url(self._path)
        pattern = str(source.events) if source.events and urls == self._named_files else ""
        events = event_files.read_conditions(urls, bids.filled(pattern, self.row)) if pattern else None
        if events is None and len(urls) > 1:
            raise UserError(
                f"source.events: {len(urls)} files match {pattern}, for {self._path}. Write a pattern that "
                "names one file per recording, or only three-column files without a header."
            )
        if events is None:
            events = self._for_units(
                self._for_recording(event_files.read_file(url, source, recording), url, pattern)
            )
        elif nested := event_files.nested_conditions(self._conditions(events)):
            self.dataset.notes.add(
                "have conditions that lie within others' events, and are passed over "
                "(narrow source.events to use them)",
                self._path,
            )
            events = events[~events.trial_type.isin(nested)]
        if source.onsets_in == "scans" or (not source.onsets_in and url.lower().endswith(".mat")):
            step = timing.required(self.step, recording, "source.events")
            if (
                source.onsets_in
                or event_files.spm_unit(url, events, step, self.header.time_points) == "scans"
            ):
                events[events.columns.intersection(["onset", "duration"])] *= step
        return events

    def _for_recording(self, events: pd.DataFrame, url: str, pattern: str) -> pd.DataFrame:
        """Picks this recording's rows from a table that several share, by what its name leaves open."""
        settled, own = {*bids.named_in(pattern), *bids.entities(url)}, bids.entities(self._path)
        if "stem" in settled or (not pattern and own.keys() <= settled):
            return events
        name = posixpath.basename(self._path).casefold()
        for column in _columns(events, _FILE_COLUMNS):
            files = events[column].str.replace(r".*[/\\]", "", regex=True).str.casefold()
            stems = files.map(bids.stem, na_action="ignore")
            # The column could also name stimuli.
            if files.str.endswith(posixpath.splitext(name)[1]).any() or not self.dataset.stems.isdisjoint(
                stems
            ):
                events = events[stems.isna() | (stems == bids.stem(name))].drop(columns=column)
        for field, spellings in {"subject": joins.ID_COLUMNS, **joins.FURTHER_KEYS}.items():
            if field in settled or not (columns := _columns(events, spellings)):
                continue
            key = bids.subject_key if field == "subject" else joins.entity_key
            keys = events[columns[0]].map(key, na_action="ignore")
            if pd.notna(self.row.get(field)):
                is_own = keys == key(str(self.row[field]))
                # Within one run, `task` can name each trial's.
                if field != "task" or is_own.any():
                    events = events[is_own | keys.isna()].drop(columns=columns[0])
            elif field != "task" and _overlap(events.onset.groupby(keys)):
                raise UserError(
                    f"{url} has the events of several values of {columns[0]}, and {self._path} names none. "
                    f"Put {{{field}}} in source.recordings."
                )
        return events

    def _for_units(self, events: pd.DataFrame) -> pd.DataFrame:
        """Leaves out the rows for other channels than the units, and merges those that channels share."""
        if not (self._is_sensors and (columns := _columns(events, _CHANNEL_COLUMNS))):
            return events
        from brainscale.recordings.formats import channels

        cells = events[columns[0]]
        listed = {cell: [each.strip() for each in re.split("[,;]", cell)] for cell in cells.dropna().unique()}
        named = {name for names in listed.values() for name in names}
        others = channels.apart_from(named, self.units.table.name.tolist())
        if others is None:
            return events
        events = events[~cells.isin([cell for cell, names in listed.items() if others.issuperset(names)])]
        return events.drop_duplicates(events.columns.difference([*columns, "confidence"]).tolist())

    def _marked(self, events: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        """Tells which rows are bad stretches, and which are joints."""
        bad = joints = pd.Series(False, events.index)
        has_usual = not events.columns.intersection(LABELS).empty
        for name in _columns(events, (*LABELS, "value") if has_usual else CONDITIONS):
            labels = events[name].dropna().unique()
            bad = bad | events[name].isin(markers.bad_labels(labels, self.spec.source.bad_stretches))
            if self._is_sensors:
                joints = joints | events[name].isin(list(filter(markers.is_joint, labels)))
        return bad & ~joints, joints

    def _conditions(self, events: pd.DataFrame) -> pd.DataFrame:
        bad, joints = self._marked(events)
        return events[~bad & ~joints]

    def marks(self) -> tuple[list[tuple[float, float]], list[float]]:
        """Returns the onset and duration of each bad stretch, and the times of joints, wherever marked."""
        own = self.header.annotations + self.header.triggers
        tables = [frame(own)] if own else []
        # The tables beside a file of trials are on another clock.
        if not self.header.trials:
            nearest = self.dataset.nearest_table(self._path, "events")
            sources: set[tuple[str, ...]] = {(nearest,)} if nearest else set()
            with suppress(UserError):  # `events` says so
                sources.add(tuple(self._named_files))
            tables += [self._read(list(urls)) for urls in sorted(sources) if any(map(self._may_mark, urls))]
        stretches: list[tuple[float, float]] = []
        times: list[float] = []
        for table in (each.dropna(subset="onset") for each in tables):
            bad, joints = self._marked(table)
            stretches += table[bad].reindex(columns=["onset", "duration"]).fillna(0.0).itertuples(False, None)
            times += table.onset[joints].tolist()
        return stretches, times

    def _may_mark(self, url: str) -> bool:
        """Spares most tables a second parsing."""
        data = read_bytes(url)
        is_packed = is_workbook(data) or url.lower().endswith(".mat")
        return bool(
            self.spec.source.bad_stretches
            or is_packed
            or markers.HINT.search(posixpath.basename(url).encode() + data)
        )

    def takes_raw_events(self) -> bool:
        """Tells whether a derivative gets its events from the table of its raw recording."""
        raw = self.dataset.in_raw_data(self._path, "events", "tsv")
        if not raw or self.header.trials:
            return False
        if not self.spec.source.events:
            return self.dataset.nearest_table(self._path, "events") in raw
        return not set(map(posixpath.normpath, raw)).isdisjoint(map(posixpath.normpath, self._named_files))

    def events(self) -> pd.DataFrame | None:
        """Returns onset and duration in seconds and the other columns as text, or None for no labels."""
        windows, notes, path, trials = self.spec.windows, self.dataset.notes, self._path, self.header.trials
        asked, at_events = self.spec.source.events, windows.at == "events"
        if not (asked or at_events or windows.length or trials):
            return None
        # A table's onsets are not on the clock of trials that were cut out and laid end to end.
        nearest = None if asked or trials else self.dataset.nearest_table(path, "events")
        if urls := [nearest] if nearest else self._named_files:
            events = self._listed(urls)
        elif asked or at_events or trials:
            events = self._own()
            if events.empty and at_events:
                raise UserError(
                    f"windows.at is events, but {path} has no "
                    f"{asked or 'events.tsv, annotations or triggers'}. "
                    "Name its events in source.events, or their channel in source.trigger_channel."
                )
        else:
            events = None
        if events is None:
            notes.add(NO_EVENTS, path, held_back=not self.dataset.beside(path, "events"))
        elif events.empty:
            notes.add(
                f"have no events, so all of their samples are labelled {background_of(windows, events)}", path
            )
        else:
            notes.release(NO_EVENTS)
        return events

    def _own(self) -> pd.DataFrame:
        header, source = self.header, self.spec.source
        if header.trials:
            # At events, a sample starts at the trial's time zero. On a grid, the whole trial has its label.
            rows = []
            for start, zero, stop, label in header.trials:
                onset = zero if self.spec.windows.at == "events" and start <= zero < stop else start
                rows.append((onset, stop - onset, label))
            return frame(rows)  # type: ignore[arg-type]
        if not (header.annotations or header.triggers):  # `init` asks this of every recording, several times
            return _no_events().copy()
        annotations, triggers = (
            self._conditions(frame(each)) for each in (header.annotations, header.triggers)
        )
        if source.events == TRIGGERS or source.trigger_channel or annotations.empty:
            return triggers
        if len(triggers) and not source.events:
            self.dataset.notes.add(
                "took events from their annotations, and also have triggers (source.events=triggers)",
                self._path,
            )
        return annotations

    def _listed(self, urls: list[str]) -> pd.DataFrame | None:
        windows, source = self.spec.windows, self.spec.source
        events, at_events = self._conditions(self._read(urls)), windows.at == "events"
        if not at_events and not source.events and not ("duration" in events and label_columns(events)):
            return None
        if not (at_events and windows.length):
            require_column(events, "duration", urls[0])
        if not at_events and not label_columns(events):
            raise UserError(f"{urls[0]} has no column of labels. Add one, such as trial_type.")
        if self.header.doubt:
            raise UserError(f"Events cannot be placed, because {self.header.doubt}")
        others = events.columns.difference(["onset", "duration", "value", *LABELS])
        if len(others):
            events[others] = without_codes(events[others], source.missing, self.dataset.notes, "the events")
        return events


def _overlap(onsets: Any) -> bool:
    """Tells whether groups of onsets overlap in time, as those of runs with clocks of their own do."""
    spans = onsets.agg(["min", "max"]).sort_values("min")
    return bool((spans["min"] <= spans["max"].shift()).any())

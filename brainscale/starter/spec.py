"""Guesses a spec. Its cleaning and windows are those that did best on the public data sets."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from brainscale.config.spec import Windows
from brainscale.errors import UserError
from brainscale.recordings import formats
from brainscale.recordings.events import ANNOTATIONS, label_column, read_events
from brainscale.shards.plan import Plan
from brainscale.starter.draft import Draft
from brainscale.starter.folder import Folder
from brainscale.starter.source import best_plan, guess_source, unit_guesses

# Past this many units, a whole recording is too large a sample.
_MANY_UNITS, _SHORT_WINDOW = 5000, 64
# Seconds. An fMRI event that is shorter than a block gets a window that holds its response.
_BLOCK, _RESPONSE = 8, 12
_SENSOR_WINDOW, _LOW_PASS, _HIGHEST_RATE = 4, 45, 256
# The fewest annotations per recording that are taken for the trials of an experiment.
_TRIALS = 10
_SCALED = "Gives each unit a variance of 1."


def guess_spec(folder: Folder, draft: Draft, given: Draft) -> tuple[Draft, Plan]:
    """`given` has what the user set, which wins."""
    draft, catalogue = guess_source(folder, draft, given)
    try:
        draft, plan = _completed(folder, draft, given, catalogue)
    except UserError as error:
        raise UserError(
            f"With source.recordings={(draft | given).get('source.recordings')}: {error}"
        ) from error
    if plan.failures:
        why = f"These are left out. The first: {next(iter(plan.failures.values()))}"
        draft = draft.set("source.allow_failures", len(plan.failures), why)
    return draft | given, plan


def _completed(folder: Folder, draft: Draft, given: Draft, catalogue: pd.DataFrame) -> tuple[Draft, Plan]:
    """A first plan, of whole recordings, shows what cleaning and windows would suit them."""
    units, survey = best_plan(
        [draft | each for each in unit_guesses(folder, catalogue, given)], _lenient(catalogue) | given
    )
    settings = _for_fmri if survey.units.modality == "fmri" else _for_sensors
    neighbours = 6 if survey.units.modality != "fmri" else max(1, min(30, len(survey.units.table) // 5))
    graph = Draft().set("graph.neighbours", neighbours, "Each unit's edges go to its most correlated others.")
    return best_plan((units | each | graph for each in settings(folder, survey)), given)


def _lenient(catalogue: pd.DataFrame) -> Draft:
    """Lets EEG and MEG of any rate and reference be planned, so that their headers can be compared."""
    if formats.family_by_ending(catalogue.path[0]) != "sensors":
        return Draft()
    return Draft().set("clean.resample", 100).set("clean.reference", "average")


def _events(folder: Folder, survey: Plan) -> tuple[Draft, float] | None:
    """Where labelled events are, and their usual duration. None unless half the recordings have some."""
    rows, stated = survey.recordings.to_dict("records"), survey.spec.source.events
    patterns = [None, *dict.fromkeys(filter(None, (folder.events_pattern(row["path"]) for row in rows[:20])))]
    for pattern in [stated] if stated else [*patterns, ANNOTATIONS]:
        source = survey.spec.source.model_copy(update={"events": pattern})
        spec = survey.spec.model_copy(update={"source": source, "windows": Windows(length=2, at="events")})
        tables = {}
        for index, (row, entry) in enumerate(zip(rows, survey.entries, strict=True)):
            # Without a pattern, annotations would stand in for a table, but only at events.
            header = entry.recording.header if pattern else replace(entry.recording.header, annotations=[])
            with suppress(UserError):
                table = read_events(folder.dataset, spec, row, header)
                if table is not None and len(table) and (column := label_column(table)):
                    tables[index] = table.assign(label=table[column]).reindex(columns=["label", "duration"])
        if 2 * len(tables) < len(rows):
            continue
        events = pd.concat(tables)
        duration = float(events.duration.fillna(0).median())
        # A clinician's notes are few and have no duration, and are no labels.
        is_notes = (
            pattern == ANNOTATIONS and not stated and not duration and len(events) < _TRIALS * len(tables)
        )
        if is_notes or events.label.nunique() < (2 if pattern in (None, ANNOTATIONS) else 1):
            continue
        draft = (
            Draft().set("source.events", pattern, "Guessed: each recording's events.") if pattern else Draft()
        )
        if "task" in survey.recordings and not survey.spec.source.where:
            tasks = sorted(survey.recordings.task[list(tables)].dropna().unique())
            if len(tasks) < survey.recordings.task.nunique():
                draft = draft.set("source.where", {"task": tasks}, "The other tasks have no events.")
        return draft, duration
    return None


def _for_fmri(folder: Folder, survey: Plan) -> Iterator[Draft]:
    """The best settings first, and then those that ask less of the data."""
    cleanings = [Draft()]
    if any("desc-confounds" in path for path in folder.files):
        why = "Regresses out motion, white matter and CSF. Or scrubbing, compcor, or a list of columns."
        cleanings.insert(0, Draft().set("clean.confounds", "simple", why))
    first, count = survey.entries[0].recording, len(survey.units.table)
    parcels = first.family == "series" or survey.spec.units.atlas or ".ptseries." in first.path
    if found := _events(folder, survey):
        draft, duration = found
        length, why = (
            (duration, "The events' usual duration.")
            if duration >= _BLOCK
            else (_RESPONSE, "Holds the response to a short event.")
        )
        draft = draft.set(
            "windows.at", "events", "A sample starts at each onset. `delay: 5s` would shift it."
        )
        draft = draft.set("windows.length", f"{length:g}s", why).set("clean.standardize", "unit", _SCALED)
    else:
        scale, why = (
            ("recording", "Keeps the parcels' relative amplitudes, which are informative at rest.")
            if parcels
            else ("unit", _SCALED)
        )
        draft = Draft().set("clean.standardize", scale, why)
        if count > _MANY_UNITS and survey.recordings.time_points.median() > _SHORT_WINDOW + 10:
            draft = draft.set(
                "windows.length", _SHORT_WINDOW, "Time points. Whole recordings would be large."
            )
            draft = draft.set("windows.max_per_recording", 8)
        else:
            draft = draft.set("windows.length", None, "Each whole recording is a sample. Or 64, or 120s.")
    return (draft | cleaning for cleaning in cleanings)


def _for_sensors(folder: Folder, survey: Plan) -> Iterator[Draft]:
    recordings = [entry.recording for entry in survey.entries]
    rates = {round(1 / each.step, 3) for each in recordings if each.step}
    rate = min(rates) if min(rates) <= _HIGHEST_RATE else 200
    draft = Draft().set("clean.high_pass", 1, "In Hz. Removes drift.")
    if rate > 2 * _LOW_PASS:
        draft = draft.set("clean.low_pass", _LOW_PASS, "Stays below the frequency of the mains.")
    if rates != {rate}:
        listed = ", ".join(f"{each:g}" for each in sorted(rates))
        draft = draft.set("clean.resample", rate, f"In Hz. The files have {listed}.")
    if len({each.header.reference for each in recordings}) > 1:
        draft = draft.set("clean.reference", "average", "The files have different references.")
    grid = draft.set("windows.length", f"{_SENSOR_WINDOW}s", "Each recording is cut into windows this long.")
    if found := _events(folder, survey):
        events, duration = found
        if duration >= _SENSOR_WINDOW / 2:
            yield grid | events
        else:
            brief = (draft | events).set("windows.at", "events", "Guessed, because the events are brief.")
            yield brief.set("windows.length", "1s", "From each onset.")
    yield grid
    yield draft.set("windows.length", None, "The recordings are short, so each is one sample.")

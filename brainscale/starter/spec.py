"""Guesses a spec. Its cleaning and windows are those that did best on the public data sets."""

import logging
import math
from collections.abc import Iterator

import pandas as pd

from brainscale.errors import UserError
from brainscale.recordings import formats
from brainscale.recordings.bids import named_in
from brainscale.shards.plan import Plan
from brainscale.starter.draft import Draft
from brainscale.starter.events import find_events
from brainscale.starter.folder import Folder
from brainscale.starter.source import guess_source
from brainscale.starter.trials import best_plan
from brainscale.starter.units import unit_guesses

log = logging.getLogger(__name__)

# Past this many units, a whole recording is too large a sample.
_MANY_UNITS, _SHORT_WINDOW = 5000, 64
# Seconds. An fMRI event that is shorter than a block gets a window that holds its response.
_BLOCK, _RESPONSE = 8, 12
_SENSOR_WINDOW, _LOW_PASS, _HIGHEST_RATE = 4, 45, 256
# Seconds. A longer event is a state, such as a stage of sleep, and not a trial.
_LONGEST_TRIAL = 10
# Seconds. Events of one length up to this, as scored epochs are, are the samples.
_LONGEST_EPOCH = 60
# Fewer electrodes do not span the scalp, so that their mean is signal and no reference.
_FEWEST_TO_AVERAGE = 16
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
        [draft | each for each in unit_guesses(folder, catalogue, draft, given)], _lenient(catalogue) | given
    )
    survey = survey.with_labels(named_in(survey.spec.source.events or ""))
    settings = _for_fmri if survey.units.modality == "fmri" else _for_sensors
    neighbours = 6 if survey.units.modality != "fmri" else max(1, min(30, len(survey.units.table) // 5))
    graph = Draft().set("graph.neighbours", neighbours, "Each unit's edges go to its most correlated others.")
    return best_plan((units | each | graph for each in settings(folder, survey)), given)


def _lenient(catalogue: pd.DataFrame) -> Draft:
    """Lets EEG and MEG of any rate and reference be planned, so that their headers can be compared."""
    if formats.family_by_ending(catalogue.path[0]) != "sensors":
        return Draft()
    return Draft().set("clean.resample", 100).set("clean.reference", "average")


def _for_fmri(folder: Folder, survey: Plan) -> Iterator[Draft]:
    """The best settings first, and then those that ask less of the data."""
    cleanings = [Draft()]
    if any("desc-confounds" in path for path in folder.files):
        why = "Regresses out motion, white matter and CSF. Or scrubbing, compcor, or a list of columns."
        cleanings.insert(0, Draft().set("clean.confounds", "simple", why))
    elif "clean" not in survey.recordings.path[0] and (
        motion := folder.motion_pattern(list(survey.recordings.path))
    ):
        found = Draft().set("source.confounds", motion, "Guessed: each run's head motion.")
        cleanings.insert(0, found.set("clean.confounds", ["*"], "Regresses out all of its columns."))
    first, count = survey.entries[0].recording, len(survey.units.table)
    parcels = first.family == "series" or survey.spec.units.atlas or ".ptseries." in first.path
    events = find_events(folder, survey)
    if events and not any(entry.recording.step for entry in survey.entries):
        log.warning(
            "The events are not used, because no file gives the time between two volumes. To decode them, "
            "run init again with source.repetition_time=SECONDS."
        )
        events = None
    if events:
        # Where one event follows the other at once, a longer window would hold the next one too.
        if events.duration >= _BLOCK or (
            events.are_adjacent and events.duration >= 2 * (first.step or 1) - 1e-6
        ):
            length, why = events.duration, "The events' usual duration."
        else:
            length, why = _RESPONSE, "Holds the response to a short event."
        draft = events.source.set(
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
    if recordings[0].header.trials:
        yield Draft().set("windows.at", "events", "The files hold trials, which are taken as they are.")
    draft = Draft().set("clean.high_pass", 1, "In Hz. Removes drift.")
    if rate > 2 * _LOW_PASS:
        draft = draft.set("clean.low_pass", _LOW_PASS, "Stays below the frequency of the mains.")
    if rates != {rate}:
        listed = ", ".join(f"{each:g}" for each in sorted(rates))
        draft = draft.set("clean.resample", rate, f"In Hz. The files have {listed}.")
    if len({each.header.reference for each in recordings}) > 1:
        draft = draft.set("clean.reference", "average", "The files have different references.")
    grid = draft.set("windows.length", f"{_SENSOR_WINDOW}s", "Each recording is cut into windows this long.")
    if events := find_events(folder, survey):
        is_brief = events.duration < _SENSOR_WINDOW / 2
        if is_brief or (events.are_many and events.duration <= _LONGEST_TRIAL):
            yield from _at_trials(
                draft | events.source, 1 if is_brief else math.floor(events.duration), survey
            )
        elif events.are_many and events.are_alike and events.duration <= _LONGEST_EPOCH:
            epochs = draft.set("windows.at", "events", "Guessed: each event is a sample.") | events.source
            yield epochs.set("windows.length", f"{events.duration:g}s", "The events' duration.")
        yield grid | events.source
    yield grid
    yield draft.set("windows.length", None, "The recordings are short, so each is one sample.")


def _at_trials(draft: Draft, seconds: int, survey: Plan) -> Iterator[Draft]:
    draft = (
        draft.set("windows.at", "events", "Guessed: the events are trials, and a sample starts at each.")
        .set("windows.length", f"{seconds}s", "From each onset.")
        .set("clean.high_pass", 0.3, "In Hz. Removes drift, and keeps the slow evoked responses.")
    )
    if set(survey.units.table.type) == {"eeg"} and len(survey.units.table) >= _FEWEST_TO_AVERAGE:
        yield draft.set("clean.reference", "average", "Spreads the reference evenly over the scalp.")
    yield draft

"""Guesses at `source`: the recordings, and the tables that describe them."""

import itertools
import logging
import re
import shlex
from contextlib import suppress

import pandas as pd

from brainscale.config.loading import validate
from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.catalogue import first_parts
from brainscale.recordings.timing import LONGEST_REPETITION_TIME
from brainscale.starter.draft import Draft
from brainscale.starter.folder import Folder
from brainscale.starter.participants import guess_tables
from brainscale.starter.patterns import Layout
from brainscale.starter.people import People
from brainscale.starter.trials import catalogue_fails, catalogue_of, only, plan_of
from brainscale.starter.words import is_named

log = logging.getLogger(__name__)

_MOST_OFFERED = 6


def guess_source(folder: Folder, draft: Draft, given: Draft) -> tuple[Draft, pd.DataFrame]:
    """With the recordings and their tables filled in, and the catalogue that they give."""
    stated = validate(Source, (draft.set("source.recordings", "-") | given).values()["source"], "source")
    if given.get("source.recordings"):
        matches = first_parts(folder.dataset, bids.match(folder.dataset.root, stated.recordings))
        people = folder.people(set(matches), stated.participants)
        ids = {path: fields.get("subject") or fields.get("scan", "") for path, fields in matches.items()}
        draft |= guess_tables(folder, draft, given, people, ids)
    else:
        numerous = (layout for layout in folder.layouts(People()) if len(layout.paths) > 2)
        people = folder.people({path for layout in numerous for path in layout.paths}, stated.participants)
        draft = _with_recordings(folder, draft, given, people)
    try:
        table = catalogue_of(folder, draft | given)
    except UserError as error:
        if catalogue_fails(folder, draft | given | Draft().set("source.participants", [])):
            raise
        raise UserError(f"{error} Or name other tables in source.participants, or none with [].") from error
    for name in table.columns:
        if is_named(name, r"(repetition_?time|tr)(_?\(?(s|secs?|seconds)\)?)?"):
            with suppress(ValueError):
                if 0 < table[name].astype(float).max() <= LONGEST_REPETITION_TIME:
                    draft = draft.set("source.repetition_time", name, "Guessed: this column, in seconds.")
    return draft, table


def _with_recordings(folder: Folder, draft: Draft, given: Draft, people: People) -> Draft:
    if not (found := folder.layouts(people)):
        raise UserError(
            "Found no NIfTI, CIFTI, GIFTI, EEG, MEG or time-series files whose names tell subjects apart. "
            "Name them in source.recordings, with {subject} or BIDS's sub- in the pattern."
        )
    best = found[0]
    pattern, *others = _by_atlas(best, draft)
    others += [each.pattern for each in found[1:] if each.holds_signals and len(each.paths) > 1]
    comment = f"Guessed from files such as {best.paths[0]}."
    if "{" in pattern:
        comment += " Each {name} becomes a column. Check that {subject} is the person."
    if others:
        comment += f" Not used: {', '.join(others[:_MOST_OFFERED])}."
        offers = "".join(f"\n  {_override(each)}" for each in others[:_MOST_OFFERED])
        log.info(f"Using {pattern}. For the other recordings, run init with a new --name and one of:{offers}")
    draft = draft.set("source.recordings", pattern, comment)
    matches = first_parts(folder.dataset, bids.match(folder.dataset.root, pattern))
    ids = {path: subject for path, subject in zip(best.paths, best.subjects, strict=True) if path in matches}
    unlike = sorted({*best.nobodys, *matches} - {*ids, *itertools.chain(*folder.left_out.values())})
    ending = best.paths[0].removesuffix(".gz").rpartition(".")[2]
    for kind, paths in (folder.left_out | {"named unlike the people's recordings": unlike}).items():
        if alike := [path for path in paths if path.removesuffix(".gz").endswith(ending)]:
            log.warning(
                f"Left out of the recordings: {len(alike)} file(s) that are {kind}, such as {alike[0]}."
            )
    # A pattern can fit other files too, such as a table among the recordings.
    if strays := [path for path in matches if path not in ids]:
        why = "These fit the pattern, and do not look like the other recordings."
        draft = draft.set("source.where", {"path": [f"!= {path}" for path in strays]}, why)
    if best.doubt and not any(each.person_column() for each in people.listings(ids.values())):
        raise UserError(_question(best))
    return draft | guess_tables(folder, draft, given, people, ids)


def _override(pattern: str) -> str:
    """As it is typed in a shell. YAML needs quotes of its own around a pattern that starts with a brace."""
    quoted = pattern if re.fullmatch(r"\w[^:#'\"]*", pattern) else '"' + pattern.replace('"', '\\"') + '"'
    return "source.recordings=" + shlex.quote(quoted)


def _question(layout: Layout) -> str:
    choices = [
        f"{_override(pattern)} if it is {fields['subject']}"
        for pattern in filter(None, (layout.pattern, layout.other_pattern))
        if (fields := bids.entities(layout.paths[0]) | (bids.placeholders(pattern, layout.paths[0]) or {}))
        and "subject" in fields
    ]
    return (
        f"Cannot tell who the person is in {layout.paths[0]}: {layout.doubt}. A wrong guess would put one "
        "person on both sides of a split. Mark the person with {subject} in source.recordings"
        f"{': ' * bool(choices)}{', or '.join(choices)}. If a table gives each scan's person, put "
        "{scan} in the pattern, and set source.participants, source.id_column and source.subject_column."
    )


def _by_atlas(layout: Layout, draft: Draft) -> list[str]:
    """Returns a pattern for each value of an unknown word that tells one person's tables apart by shape.

    Those that hold no time series, such as matrices of connectivity, get none.
    """
    rows = [bids.placeholders(layout.pattern, path) or {} for path in layout.paths]
    table = pd.DataFrame(rows).assign(path=layout.paths, subject=layout.subjects)
    own = table[table.subject == table.subject.mode()[0]]
    draft = draft.set("source.recordings", layout.pattern).set("source.participants", [])
    for name in [name for name in own.columns if name.startswith("part") and layout.family == "series"]:
        shapes = {}
        for value, path in own.groupby(name).path.first().items():
            with suppress(UserError):
                plan = plan_of(draft | only([path]))
                shapes[str(value)] = len(plan.units.table), plan.entries[0].recording.time_points
        if len(set(shapes.values())) > 1 or 0 < len(shapes) < own[name].nunique():
            return [layout.pattern.replace(f"{{{name}}}", value) for value in shapes]
    return [layout.pattern]

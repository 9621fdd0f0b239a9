"""Guessing a spec's `source`."""

import itertools
import logging
import re
import shlex
from contextlib import suppress

import pandas as pd

from brainscale.cli.starter.draft import Draft, catalogue_fails, catalogue_of, only, plan_of
from brainscale.cli.starter.folder import Folder
from brainscale.cli.starter.naming import is_named, literal
from brainscale.cli.starter.patterns import TABLE_WORDS, Layout, Listing, People
from brainscale.config.loading import validate
from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.catalogue import first_parts
from brainscale.recordings.joins import ID_COLUMNS
from brainscale.recordings.tables import canonical
from brainscale.recordings.timing import LONGEST_REPETITION_TIME
from brainscale.runtime import storage

log = logging.getLogger(__name__)


# Guesses at the keys that join the participants' tables to the recordings.


def guess_tables(folder: Folder, draft: Draft, given: Draft, people: People, ids: dict[str, str]) -> Draft:
    """The fullest table, and those that add people, such as another site's, or that add columns."""
    listings = list(people.listings(ids.values()))
    if not listings:
        return Draft()
    pattern = (draft | given).get("source.recordings")
    if by_scan := _by_scan(folder, pattern, people, listings[0], ids, given):
        return by_scan
    wanted = set(map(bids.subject_key, ids.values()))
    chosen = listings[:1]
    listed, columns = listings[0].lists(wanted), set(map(canonical, listings[0].table))
    for listing in listings[1:]:
        own = set(map(canonical, listing.table))
        adds_people = listing.is_unique and not listing.keys & listed
        # If that table fails to join, so does init, because relatives would be split without it.
        adds_families = listing.has_families and not any(each.has_families for each in chosen)
        adds_columns = re.search(TABLE_WORDS, listing.path.lower()) and own - columns - {
            canonical(listing.id_column)
        }
        trial = draft | _joining(folder, [*chosen, listing]) | given
        if adds_people or adds_families or (adds_columns and not catalogue_fails(folder, trial)):
            chosen.append(listing)
            listed |= listing.lists(wanted)
            columns |= own
    return _joining(folder, chosen)


def _joining(folder: Folder, listings: list[Listing]) -> Draft:
    draft, paths = Draft(), _as_glob(folder, listings)
    if paths != ["participants.tsv"]:
        draft = draft.set("source.participants", _one_or_more(paths), "Guessed from the ids in it.")
    names = list(dict.fromkeys(each.id_column for each in listings))
    if any(_usual_id_column(each) != canonical(each.id_column) for each in listings):
        draft = draft.set("source.id_column", _one_or_more(names), "It holds the ids in the files' names.")
    if person := next(filter(None, (each.person_column() for each in listings)), None):
        why = "The names have scans' ids, and this column says whose each scan is."
        draft = draft.set("source.subject_column", person, why)
        draft = draft.set("source.id_column", _one_or_more(names), "It holds the ids in the files' names.")
    return draft


def _as_glob(folder: Folder, listings: list[Listing]) -> list[str]:
    """One pattern for tables that each hold other people, as those of sites or of single subjects do."""
    paths = [each.path for each in listings]
    keys = [key for each in listings for key in each.keys]
    if len(keys) > len(set(keys)) or len({path.count("/") for path in paths}) > 1 or len(paths) == 1:
        return paths
    levels = []
    for names in zip(*(path.split("/") for path in paths), strict=True):
        endings = (names[0][start:] for start in range(len(names[0]) + 1))
        ending = next(each for each in endings if all(name.endswith(each) for name in names))
        levels.append(literal(names[0]) if len(set(names)) == 1 else f"*{literal(ending)}")
    pattern = "/".join(levels)
    return [pattern] if storage.glob(folder.dataset.root, pattern) == sorted(paths) else paths


def _usual_id_column(listing: Listing) -> str | None:
    """The column that is taken where the spec names none."""
    return next((name for name in ID_COLUMNS if name in map(canonical, listing.table)), None)


def _one_or_more(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values


def _by_scan(
    folder: Folder, pattern: str, people: People, fullest: Listing, ids: dict[str, str], given: Draft
) -> Draft | None:
    """For a table with a row for each scan, whose id is in the names too."""
    if given.get("source.recordings") or (fullest.is_unique and not fullest.person_column()):
        return None
    fields = pd.DataFrame([bids.placeholders(pattern, path) or {} for path in ids])
    for name in fields.columns:
        for listing in people.listings(fields[name]) if fields[name].is_unique else ():
            if listing.path == fullest.path and listing.is_unique and listing.person_column():
                renamed = pattern.replace("{scan}", "{scan_number}") if name != "scan" else pattern
                why = "Guessed. {scan} joins each file to its row of the table."
                return _joining(folder, [listing]).set(
                    "source.recordings", renamed.replace(f"{{{name}}}", "{scan}"), why
                )
    return None


# Guesses at `source`: the recordings, and the tables that describe them.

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

"""Which recordings a spec names, with the columns that their paths and tables give them."""

import posixpath
import re
from collections import defaultdict

import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.fetch import fetch_hint
from brainscale.recordings import bids, joins
from brainscale.recordings.joins import VARIANTS, acquisition
from brainscale.recordings.selection import Selection, select
from brainscale.recordings.tables import canonical, require_column

MOST_RECORDINGS = 1_000_000


def find_recordings(
    dataset: bids.Dataset, source: Source, named: dict[str, dict[str, str]] | None = None
) -> tuple[Selection, list[str]]:
    """One row of text per recording, and the names of the columns that describe participants.

    `named` has the fields of files that the user gave one by one, in place of the pattern's matches.
    """
    matches = _first_parts(named or bids.match(dataset.root, source.recordings))
    if not matches:
        raise UserError(
            f"source.recordings: no files match {source.recordings} under {dataset.root}. "
            f"Check the pattern and source.root.{fetch_hint(dataset.root)}"
        )
    if len(matches) > MOST_RECORDINGS:
        raise UserError(
            f"source.recordings: {len(matches):,} files match {source.recordings}, and the limit for a store "
            f"is {MOST_RECORDINGS:,}. Narrow the pattern, and list several specs in the job's data."
        )
    table = pd.DataFrame([fields | {"path": path} for path, fields in matches.items()], dtype="str")
    if source.subject_column and "scan" in table:
        table["subject"] = table.scan
    _check_subjects(table)
    participants, per_session = joins.participants(dataset, source, table)
    # The more specific source wins, and the path is the most specific.
    for kind in ("scans", "sessions"):
        table = joins.add_columns(table, joins.per_folder(dataset, source, table, kind))
    taken = set(map(canonical, [*table.columns, *per_session]))
    participant_columns = [name for name in participants.columns if canonical(name) not in taken]
    selection = select(joins.add_columns(table, participants), source, dataset)
    for path in [*selection.left_out, *selection.failures]:
        dataset.notes.forget(path)
    _check_one_file_per_run(selection.table, matches)
    if source.subject_column:
        return _by_person(selection, participant_columns, source.subject_column)
    return selection, participant_columns


def _by_person(
    selection: Selection, participant_columns: list[str], column: str
) -> tuple[Selection, list[str]]:
    """Makes a column the subject, where the paths name scans."""
    table = selection.table
    if column.casefold() == "subject" and joins.PERSON in table:  # which the path's own has hidden until now
        column = joins.PERSON
    people = require_column(table, column, "source.subject_column")
    if people.isna().any():
        raise UserError(f"source.subject_column: {table.path[people.isna()].iloc[0]} has no {people.name}.")
    # One spelling for each person.
    people = people.groupby(people.map(bids.subject_key)).transform("first")
    table = table.assign(scan=table.subject, subject=people).drop(columns=joins.PERSON, errors="ignore")
    columns = table.columns.intersection(participant_columns).drop("subject", errors="ignore")
    constant = columns.difference(joins.varying(table[columns], table.subject), sort=False).tolist()
    return selection._replace(table=table), constant


def _first_parts(matches: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """A left hemisphere stands for its pair, a HEAD for its BRIK, and a split FIF's first part for all."""
    partners = {bids.right_hemisphere(path) for path in matches}
    heads = [path.removesuffix(".HEAD") for path in matches if path.endswith(".HEAD")]
    partners |= {f"{stem}{ending}" for stem in heads for ending in (".BRIK", ".BRIK.gz")}
    later = re.compile(r"(-\d+|_split-0*(?:[2-9]|[1-9]\d+)(_\w+))\.fif$")
    firsts = {
        path: later.sub(lambda part: f"_split-01{part[2]}.fif" if part[2] else ".fif", path)
        for path in matches
    }
    return {
        path: {
            key: value
            for key, value in fields.items()
            if key not in ("hemi", "split") or not path.endswith((".gii", ".fif"))
        }
        for path, fields in matches.items()
        if path not in partners and (firsts[path] == path or firsts[path] not in matches)
    }


def _check_subjects(table: pd.DataFrame) -> None:
    nameless = table.path[table.subject.isna()] if "subject" in table else table.path
    if len(nameless):
        raise UserError(
            f"source.recordings: {nameless.iloc[0]} names no subject. Use BIDS names such as sub-01, "
            "or put {subject} in the pattern."
        )
    spellings = table.subject.drop_duplicates()
    if len(
        alike := spellings[spellings.map(bids.subject_key).duplicated(keep=False)].sort_values(
            key=lambda s: s.map(bids.subject_key)
        )
    ):
        raise UserError(
            f"source.recordings: subjects {alike.iloc[0]} and {alike.iloc[1]} may be one person or two. "
            "Rename the files of one."
        )


def _check_one_file_per_run(table: pd.DataFrame, matches: dict[str, dict[str, str]]) -> None:
    runs = defaultdict(list)
    for path in table.path:
        own = {key: value for key, value in matches[path].items() if key not in VARIANTS}
        runs[posixpath.dirname(path), acquisition(path), *own.items()].append(path)
    for first, second, *_ in (paths for paths in runs.values() if len(paths) > 1):
        differing = [key for key in VARIANTS if matches[first].get(key) != matches[second].get(key)]
        differing = differing or sorted(set(re.split("[_.]", first)) ^ set(re.split("[_.]", second)))
        raise UserError(
            f"source.recordings: {first} and {second} count as one run, and differ in "
            f"{' and '.join(differing)}. Narrow the pattern to one, or tell them apart with a placeholder."
        )

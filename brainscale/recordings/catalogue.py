"""Finding and selecting the recordings that a spec names."""

import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from brainscale.config.spec import Source, Spec
from brainscale.errors import UserError
from brainscale.recordings import bids, confounds, joins
from brainscale.recordings.fetch import fetch_hint
from brainscale.recordings.joins import VARIANTS, acquisition, fields_of
from brainscale.recordings.tables import canonical, find_column, label_key, numbers, require_column

# `source.where`: which of the matched recordings are wanted.

MOTION = "mean_fd"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_READ_THREADS = 16


class Selection(NamedTuple):
    table: pd.DataFrame
    # Why, by path.
    left_out: dict[str, str]
    failures: dict[str, str]


def passing(cells: pd.Series, conditions: list[str], origin: str) -> pd.Series:
    """A cell must meet every comparison, and equal one of the plain values if there are any."""
    key = bids.subject_key if cells.name == "subject" else label_key
    keys, passes, plain = cells.map(key, na_action="ignore"), cells.notna(), []
    for condition in conditions:
        if bound := re.fullmatch(r"([<>]=?)\s*(.*)", condition):
            limit = numbers(pd.Series([bound[2]], [cells.name], name="the limit"), f"{origin},").iloc[0]
            passes &= _COMPARISONS[bound[1]](numbers(cells, f"{origin}, for"), limit)
        elif condition.startswith("!="):
            passes &= keys != key(condition[2:].strip())
        else:
            plain.append(key(condition))
    passes = passes & keys.isin(plain) if plain else passes
    if not passes.any():
        raise UserError(
            f"{origin}: no recording has {cells.name} {', '.join(conditions)}. "
            f"Its values include {', '.join(map(str, cells.dropna().unique()[:8]))}."
        )
    return passes


def select(table: pd.DataFrame, source: Source, dataset: bids.Dataset) -> Selection:
    def motion_of(row: dict[str, Any]) -> float | str:
        try:
            return confounds.mean_displacement(confounds.find(dataset, source, row))
        except UserError as error:
            return str(error)

    left_out: dict[str, str] = {}
    failures: dict[str, str] = {}
    # Motion comes last, because it is read from a file per recording.
    for name, conditions in sorted(source.where.items(), key=lambda item: item[0] == MOTION):
        if name == MOTION and not find_column(table, name):
            with ThreadPoolExecutor(_READ_THREADS) as pool:
                motion = dict(zip(table.path, pool.map(motion_of, fields_of(table, source)), strict=True))
            failures = {path: found for path, found in motion.items() if isinstance(found, str)}
            table = table[~table.path.isin(failures)]
            if table.empty:
                raise UserError(next(iter(failures.values())))
            table = table.assign(**{MOTION: [motion[path] for path in table.path]})
        cells = require_column(table, name, "source.where").set_axis(table.path)
        passes = passing(cells, conditions, "source.where")
        left_out |= {
            path: f"source.where: {name} is {cell}"
            for path, cell in cells[~passes].astype(object).fillna("blank").items()
        }
        table = table[passes.to_numpy()]
    return Selection(table.reset_index(drop=True), left_out, failures)


# Images in another space can overlap the units well, so only the declared spaces can tell.

# Stands for any of the MNI152 templates: nilearn's mask, or a file with just this in its name.
_ANY_MNI = "MNI152"


def _space(path: str) -> str | None:
    named = bids.entities(path)
    return (
        named.get("space")
        or named.get("tpl")
        or (_ANY_MNI if re.search("(?i)mni152", path.rsplit("/")[-1]) else None)
    )


def _declared(path: str) -> str | None:
    """AFNI's +orig view is the scanner's."""
    return bids.entities(path).get("space", "native" if "+orig." in path else None)


def common_space(spec: Spec, catalogue: pd.DataFrame, of_units: str | None = None) -> str | None:
    """The one space that the recordings and the units declare, if they declare any."""
    recordings = {_declared(path) or spec.source.space for path in catalogue.path}
    images = [spec.units.mask, *(spec.units.atlas or ()), spec.units.systems]
    units = {of_units, *(_space(path) for path in images if path)} - {None}
    spaces = {name.casefold(): name for name in {*recordings, *units, spec.source.space} if name}
    if any(name.startswith("mni152") and name != _ANY_MNI.casefold() for name in spaces):
        spaces.pop(_ANY_MNI.casefold(), None)
    if len(spaces) > 1:
        raise UserError(
            f"The recordings, units and source.space name different spaces: "
            f"{' and '.join(sorted(spaces.values()))}. "
            "brainscale never registers images, so use recordings and units that are in one space."
        )
    if None in recordings and any(name.startswith("mni") for name in spaces):
        raise UserError(
            "units are in a template's space, but a recording declares no space. brainscale never registers "
            "images: if the recordings are in that space already, say so with source.space."
        )
    if (
        spaces.keys() & {"t1w", "anat", "func", "native", "fsnative", "boldref"}
        and catalogue.subject.nunique() > 1
    ):
        raise UserError(
            f"The recordings are in each subject's own space ({next(iter(spaces.values()))}), where one "
            "mask or atlas cannot fit them all. brainscale never registers images, so use their outputs in "
            "a template's space."
        )
    return next(iter(spaces.values()), None)


# Which recordings a spec names, with the columns that their paths and tables give them.

MOST_RECORDINGS = 1_000_000
# An image with fewer volumes is a reference, a field map or a deformation, and fewer files are echoes.
FEWEST_VOLUMES = 4

# Each file's path, with its entities and placeholders.
Matches = dict[str, dict[str, str]]


def find_recordings(
    dataset: bids.Dataset, source: Source, named: Matches | None = None
) -> tuple[Selection, list[str]]:
    """One row of text per recording, and the names of the columns that describe participants.

    `named` has the fields of files that the user gave one by one, in place of the pattern's matches.
    """
    matches = first_parts(dataset, named or bids.match(dataset.root, source.recordings))
    dataset.stems = {bids.stem(posixpath.basename(path)).casefold() for path in matches}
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


def numbered_images(paths: Iterable[str]) -> Iterator[dict[int, str]]:
    """Yields each set of a folder's images whose names differ only in a counter, by its rising values."""
    alike: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(dict)
    for path in paths:
        if path.lower().endswith((".nii", ".nii.gz")):
            folder, name = posixpath.split(path)
            alike[folder, *re.split(r"\d+", name)][path] = list(map(int, re.findall(r"\d+", name)))
    for group in (each for each in alike.values() if len(each) >= FEWEST_VOLUMES):
        varying = [column for column in zip(*group.values(), strict=True) if len(set(column)) > 1]
        # SPM counts twice in each name. Any other number that varies is a run's.
        runs: dict[tuple[int, ...], dict[int, str]] = defaultdict(dict)
        others = [column for column in varying if column != varying[-1]]
        for path, counter, *run in zip(group, *varying[-1:], *others, strict=True) if varying else ():
            runs[tuple(run)][counter] = path
        yield from (dict(sorted(run.items())) for run in runs.values() if len(run) >= FEWEST_VOLUMES)


def _is_one_volume(url: str) -> bool:
    from brainscale.recordings.formats import nifti  # late, so that training needs no reader's library

    with suppress(UserError):  # planning reports it
        return nifti.read_header(url).volumes == 1
    return False


def _first_volumes(dataset: bids.Dataset, matches: Matches) -> Matches:
    """Lets the first of a run's 3-D images stand for all, and tells the data set which they are."""
    matches = dict(matches)
    for run in numbered_images(list(matches)):
        first, *later = run.values()
        shared = {
            key: value
            for key, value in matches[first].items()
            if all(matches[path].get(key) == value for path in later)
        }
        if not shared.keys() & {"subject", "scan"} or not _is_one_volume(dataset.url(first)):
            continue
        if absent := set(range(min(run), max(run))) - run.keys():
            raise UserError(
                f"source.recordings: the run that starts with {first} lacks volume {min(absent)}. "
                "Add it, or narrow the pattern to whole runs."
            )
        dataset.volumes[first], matches[first] = [first, *later], shared
        for path in later:
            del matches[path]
    return matches


def first_parts(dataset: bids.Dataset, matches: Matches) -> Matches:
    """Keeps one file of each recording: a left hemisphere, a HEAD, a first volume or a FIF's first part."""
    matches = _first_volumes(dataset, matches)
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


def _check_one_file_per_run(table: pd.DataFrame, matches: Matches) -> None:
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

"""Guessing which files are recordings, and whose."""

import dataclasses
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from brainscale.cli.starter import naming
from brainscale.cli.starter.naming import (
    ATLAS,
    FAMILY,
    PERSON,
    Field,
    choose_subject,
    found_in,
    hidden_repeat,
    is_named,
    joined,
    line_up,
    literal,
    pattern_of,
    spellings,
)
from brainscale.recordings import bids, formats
from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical

# The tables that describe the participants, found by the ids that they hold.

# In the name of such a table.
TABLE_WORDS = "participant|phenotyp|subject|demograph|metadata|restricted|clinical|famil|covariate|cohort"
_ID = r".*(id|code|name|number|no|scan|file)"
_SCAN = (
    r"(scan|image|img|series|session|visit|exam|record(ing)?|accession|file)_?(u?id|no|nr|num(ber)?|name)?"
)


@dataclass(frozen=True)
class Listing:
    """A table, and a column of it that could hold ids."""

    path: str
    table: pd.DataFrame
    id_column: str

    @cached_property
    def keys(self) -> set[str]:
        return set(map(subject_key, self.table[self.id_column].dropna().unique()))

    @cached_property
    def _as_labels(self) -> set[str]:
        """Its keys as BIDS's names spell them, in which `NDAR_INV01` is `NDARINV01`."""
        return {re.sub(r"[\W_]", "", key) for key in self.keys if re.search("[a-z]", key)}

    @property
    def names_people(self) -> bool:
        return is_named(self.id_column, PERSON)

    @property
    def is_unique(self) -> bool:
        return len(self.keys) == self.table[self.id_column].count()

    @property
    def has_families(self) -> bool:
        return any(is_named(name, FAMILY) for name in self.table.columns)

    def lists(self, wanted: set[str]) -> set[str]:
        """Those of the keys that it has, unless that is by chance, as when row numbers equal ids."""
        shared = (self.keys | self._as_labels) & wanted
        if self.names_people or not all(key.isdecimal() and int(key) < 1000 for key in shared):
            return shared
        is_likely = is_named(self.id_column, _ID) or re.search(TABLE_WORDS, self.path.lower())
        is_of_regions = found_in(self.path, ATLAS) or {"x", "y", "z"} <= set(map(canonical, self.table))
        return shared if is_likely and not is_of_regions and 2 * len(shared) >= len(self.keys) else set()

    def person_column(self) -> str | None:
        """Another column that names people, if the ids are those of their scans."""
        for name in self.table.columns:
            cells = self.table[name].dropna()
            # With two values, a column named `patient` is a diagnosis.
            if name != self.id_column and is_named(name, PERSON) and 2 < cells.nunique() < len(cells):
                return name
        return None


@dataclass(frozen=True)
class People:
    tables: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)

    @cached_property
    def _listings(self) -> list[Listing]:
        listings = (
            Listing(path, table, name)
            for path, table in self.tables.items()
            for name in table.columns
            if len(table.columns) > 1 and not is_named(name, FAMILY)
        )
        return [
            each for each in listings if each.names_people or each.table[each.id_column].dropna().is_unique
        ]

    @cached_property
    def keys(self) -> set[str]:
        """The ids of everybody in a column whose name says that it holds people."""
        return set().union(*(each.keys for each in self._listings if each.names_people))

    @cached_property
    def columns(self) -> set[str]:
        return {canonical(name) for table in self.tables.values() for name in table.columns}

    def matches(self, ids: Iterable[str]) -> int:
        """How many of the ids the tables list."""
        wanted = set(map(subject_key, set(ids)))
        return len(set().union(*(each.lists(wanted) for each in self._listings)))

    def are_people(self, ids: Iterable[str]) -> bool:
        """Whether a table lists the ids, other than as scans whose people it does not name."""
        return any(
            not is_named(each.id_column, _SCAN) or any(is_named(name, PERSON) for name in each.table.columns)
            for each in self.listings(ids)
        )

    def listings(self, ids: Iterable[str]) -> Iterator[Listing]:
        """Each table that lists some of the ids, with its id column. The fullest come first."""
        wanted, seen = set(map(subject_key, set(ids))), set()

        def merit(listing: Listing) -> tuple[int, ...]:
            return (
                len(listing.lists(wanted)),
                listing.path.endswith("participants.tsv"),
                bool(re.search(TABLE_WORDS, listing.path.lower())),
                listing.names_people,
                is_named(listing.id_column, _ID),
            )

        for listing in sorted(self._listings, key=merit, reverse=True):
            if listing.lists(wanted) and listing.path not in seen:
                seen.add(listing.path)
                yield listing


# From the names of a folder's files to patterns for `source.recordings`.

# BIDS entities that tell one acquisition from another. The rest tell versions of one apart.
_ACQUISITION = re.compile(r"(sub|ses|task|acq|ce|rec|dir|run|hemi|split|visit|wave|day|date|scan)-.+")
# What a file is, by its name, if it is no person's recording.
_OTHER_FILES = {
    "recordings of the empty room, or the scanner's calibration": (
        r"empty_?room|task-(rest)?noise(?![a-z])|cross_?talk|ct_sparse|acq-calibration"
    ),
    "results of an analysis": (
        r"(^|/)(\w*stats|[^/]*\.ds)/|_component_ica_|(^|/)(beta|con|ess|res|spm[tf])_\d{4}\.nii"
        r"|[-_](ave|cov|trans|fwd|inv|src|bem|sol|ica|proj)\.fif"
        r"|(?<![a-z0-9])(relmat|mixing|func_mean|f?alff|reho|vmhc|lfcd)(?![a-z])[^/]*$"
        r"|(correlation|fisher_?z|order_?key|center_?of_?mass|resultsroi)(?![^/]*(series|signal))[^/]*$"
    ),
    "masks, references, events or tables that go with the recordings": (
        r"(^|/)(sourcedata|code|stimuli|anat|dwi|fmap|perf|beh|figures|phenotype|logs?|freesurfer|evs)/"
        r"|(?<![a-z0-9])((brain)?mask|events|confounds|regressors|scans|sessions|channels|electrodes|physio"
        r"|boldref|sbref|dseg|xfm|motion|movement|outliers|readme|licen[cs]e|\w+sums|hypnogram"
        r"|participants|phenotyp[a-z]*|t[12]w|anat|mprage)(?![a-z])[^/]*$|[-_](eve|annot)\.(fif|txt)"
        r"|(?<![a-z0-9])t[12](?![a-z0-9])[^/]*\.nii(\.gz)?$|\.(surf|label|shape)\.gii$|\.d(label|scalar)\.nii$"
        r"|\.brik(\.gz)?$"
    ),
}
_FAMILIES = ("series", "surfaces", "volumes", "sensors")  # the preferred one last
_TEXT = (".tsv", ".csv", ".txt", ".xlsx", ".tsv.gz", ".csv.gz")


@dataclass(frozen=True)
class Layout:
    pattern: str
    family: str
    paths: list[str]
    subjects: tuple[str, ...]  # of each path
    doubt: str | None = None  # why these may not be people
    other_pattern: str | None = None  # under which the subject is another part of the names
    nobodys: tuple[str, ...] = ()  # files of the same kind, whose names are unlike those of the people's

    @property
    def holds_signals(self) -> bool:
        """False for tables with nothing in their names to say that they are time series."""
        text = self.pattern.lower()
        is_table = self.family == "series" and text.endswith((*_TEXT, ".mat"))
        return not is_table or bool(re.search("series|timecourse|roi|signal", text) or naming.version(text))


def other_kind(path: str) -> str | None:
    """Returns what a file is, if its name shows that it is no person's recording."""
    (empty_room, form), *others = _OTHER_FILES.items()
    if re.search(form, path.lower()):
        return empty_room
    # A task may be called `motion`.
    text = re.sub(r"(sub|task|acq)-[^\W_]+", "", path.lower())
    return next((kind for kind, form in others if re.search(form, text)), None)


def layouts(files: list[str], people: People) -> list[Layout]:
    """The sets of files that could be the recordings, likeliest first."""
    rights = set(map(bids.right_hemisphere, files))
    in_bids: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    plain: dict[tuple[str, str, int, tuple[str, ...]], list[str]] = defaultdict(list)
    for path in files:
        family = formats.family_by_ending(path)
        if not family or path in rights or other_kind(path):
            continue
        name = posixpath.basename(path)
        if _is_bids(path):
            above, below = _at_subject(path)
            in_bids[family, _bids_pattern(below), above.count("/")].append(path)
        else:
            endings = (name[-len(end) :] for end in formats.endings(family) if name.lower().endswith(end))
            ending = next(endings, ".nii")
            # HCP adds a word to the name with each step of processing.
            steps = ("_" * name.count("_"),) if family == "surfaces" else ()
            plain[family, ending, path.count("/"), naming.version(path) + steps].append(path)
    found = [
        layout
        for (family, pattern, _), paths in in_bids.items()
        for layout in _bids_layouts(family, pattern, paths, people)
    ]
    for (family, *_), paths in plain.items():
        usual = _of_people(paths)
        if layout := _plain_layout(family, usual, people):
            found.append(replace(layout, nobodys=tuple(sorted(set(paths) - set(usual)))))
    return sorted(map(_checked, found), key=lambda layout: _merit(layout, files), reverse=True)


def _checked(layout: Layout) -> Layout:
    if layout.doubt is None and (pair := hidden_repeat(layout.subjects)):
        return replace(layout, doubt=f"{pair[0]} and {pair[1]} could be two visits of one person")
    return layout


def _merit(layout: Layout, files: list[str]) -> tuple[int, ...]:
    """Recordings that are ready to compare across people come first, and then the most numerous."""
    text, is_sensors = layout.pattern.lower(), layout.family == "sensors"
    atlases = naming.found_in(text, naming.ATLAS)
    images = (path.lower() for path in files if path.endswith((".nii", ".nii.gz")))
    return (
        len(layout.paths) > 2 or "sub-" in text or not text.endswith((*_TEXT, ".nii", ".nii.gz")),
        layout.holds_signals,
        is_sensors or not re.search(r"space-(t1w|anat|func|native|fsnative)", text),
        not is_sensors and bool(atlases or re.search(r"preproc|clean|denoised|space-|series|nwmrda", text)),
        len(set(layout.subjects)),
        _FAMILIES.index(layout.family),
        "preproc" in text or "clean" in text,
        "space-" in text,
        "echo-" not in text,
        len(layout.paths),
        bool(atlases) and any(atlases[0] in posixpath.basename(image) for image in images),
    )


def _at_subject(path: str) -> tuple[str, str]:
    """The folders above the first `sub-`, and the rest."""
    start = f"/{path}".index("/sub-")
    return path[:start], path[start:]


def _is_bids(path: str) -> bool:
    """False also where a word outside BIDS's rules numbers the visits, as in `sub-01_20150529.npy`."""
    if not re.match(r"sub-[^\W_]+[_.]", posixpath.basename(path)):
        return False
    parts = re.split("[/_]", _at_subject(path)[1].partition(".")[0])
    return not any(naming.is_repeat(part) for part in parts if not re.match("[a-z]+-", part))


def _bids_pattern(path: str) -> str:
    """Without the session's folder, which only some subjects may have."""
    *folders, name = literal(path).split("/")
    stem, _, extension = name.partition(".")
    parts = "_".join("*" if _ACQUISITION.fullmatch(part) else part for part in stem.split("_"))
    folders = [re.sub(r"^sub-.*", "sub-*", folder) for folder in folders if not folder.startswith("ses-")]
    return "/".join([*folders, "sub-" + re.sub(r"\*(_\*)+", "*", parts) + f".{extension}"])


def _bids_layouts(family: str, pattern: str, paths: list[str], people: People) -> Iterator[Layout]:
    """Folders above the subjects may divide one cohort, as sites do, or hold versions of it."""
    if any("/ses-" in _at_subject(path)[1] for path in paths):
        pattern = pattern.replace("sub-*/", "sub-*/**/", 1)
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[_at_subject(path)[0]].append(path)
    levels = [Field(names) for names in zip(*(folder.split("/") for folder in by_folder), strict=True)]
    varying = [level for level in levels if level.varies]
    subjects = [subject for each in by_folder.values() for subject in set(_bids_subjects(each))]
    words_above = [field for field in line_up(list(by_folder)) if field.varies]
    if len(subjects) == len(set(subjects)) or all(field.meaning for field in words_above):
        names = _names(varying, people)
        above = "/".join(pattern_of([level], names) for level in levels)
        yield Layout(above + pattern, family, paths, _bids_subjects(paths))
    else:
        for folder, each in by_folder.items():
            yield Layout(literal(folder) + pattern, family, each, _bids_subjects(each))


def _bids_subjects(paths: list[str]) -> tuple[str, ...]:
    return tuple(bids.entities(path).get("subject", "") for path in paths)


def _of_people(paths: list[str]) -> list[str]:
    """Leaves out the files that are no one person's, such as a group's mean or the cohort's table.

    Where most paths have a numbered word of one form with many values, as `sub001`, it tells people apart. A
    path is nobody's if it has fewer numbered words than any of those, or is a table with a name of its own.
    """
    numbered = {path: re.findall(r"[^\W\d_]*\d[^\W_]*", path) for path in paths}
    values, having = defaultdict(set), defaultdict(set)
    for path in paths:
        for word in numbered[path]:
            values[form := re.sub(r"\d+", "0", word)].add(word)
            having[form].add(path)
    usual = max(values, key=lambda form: len(values[form]), default="")
    if len(values[usual]) > 2 and 2 * len(having[usual]) > len(paths):
        fewest = min(len(numbered[path]) for path in having[usual])
        paths = [path for path in paths if len(numbered[path]) >= fewest]
    forms = {path: re.sub(r"[\W\d_]", "", posixpath.basename(path)) for path in paths}
    counts = Counter(forms.values())
    common = [path for path in paths if counts[forms[path]] > 1 or not path.lower().endswith(_TEXT)]
    return common if 2 * len(common) > len(paths) else paths


def _plain_layout(family: str, paths: list[str], people: People) -> Layout | None:
    fields = line_up(paths)
    choice = choose_subject(fields, people.keys)
    in_names = _bids_subjects(paths)
    if len(set(in_names)) == 1 and in_names[0]:
        return Layout(pattern_of(fields, _names(fields, people)), family, paths, in_names)
    if choice is None:
        return None
    pattern, subjects = _pattern(fields, choice.field, people)
    if pattern is None:
        doubt = "no pattern picks the person out of all these names"
        return Layout(pattern_of(fields, {}), family, paths, subjects, doubt)
    if choice.doubt is None and _is_lone_number(fields, subjects) and _may_be_scans(fields, subjects, people):
        doubt = f"{subjects[0]} could be the number of a scan, and no table lists it as a person"
        return Layout(pattern, family, paths, subjects, doubt)
    other = _pattern(fields, choice.rival, people)[0] if choice.rival else None
    return Layout(pattern, family, paths, subjects, choice.doubt, other)


def _is_lone_number(fields: list[Field], subjects: tuple[str, ...]) -> bool:
    """True for names such as `83421.npy`: each starts with its own number, and has no date or visit."""
    names = map(posixpath.basename, joined(fields))
    return (
        len(set(subjects)) == len(subjects)
        and all(
            each.isdecimal() and name.startswith(each) for name, each in zip(names, subjects, strict=True)
        )
        and not any(field.varies and field.meaning in naming.REPEATS for field in fields)
    )


def _may_be_scans(fields: list[Field], subjects: tuple[str, ...], people: People) -> bool:
    """Where neither the paths nor a table give labels, there is no score that a wrong guess could raise."""
    has_labels = any(field.varies and field.values != subjects for field in fields)
    has_table = bool(people.keys or people.matches(subjects))
    return (has_labels or has_table) and not people.are_people(subjects)


def _pattern(fields: list[Field], subject: Field, people: People) -> tuple[str | None, tuple[str, ...]]:
    """A pattern that is checked to give each path its subject, spelt as the tables spell it."""
    spans = list(spellings(fields, subject))
    matches = [people.matches(joined(fields[each])) for each in spans]
    span = spans[matches.index(max(matches))]
    subjects, paths = joined(fields[span]), joined(fields)
    # The id may come twice, as in S001/S001R03.edf.
    width, merged, index = span.stop - span.start, [], 0
    while index < len(fields):
        is_subject = joined(fields[index : index + width]) == subjects
        merged.append(Field(subjects) if is_subject else fields[index])
        index += width if is_subject else 1
    others = _names([field for field in merged if field.values != subjects], people)
    for names in (others, {}):
        pattern = pattern_of(merged, names | {subjects: "subject"})
        found = ((bids.placeholders(pattern, path) or {}).get("subject") for path in paths)
        if tuple(found) == subjects:
            return pattern, subjects
    return None, subjects


def _names(fields: list[Field], people: People) -> dict[tuple[str, ...], str]:
    """A placeholder for each field that varies. It never hides a table's column."""
    names: dict[tuple[str, ...], str] = {}
    for field in fields:
        if not field.varies or field.values in names:
            continue
        name = field.meaning or ("number" if all(map(str.isdecimal, field.values)) else "part")
        # A table with a row for each session is joined by this name.
        taken = {*names.values(), "subject", "part", *(people.columns - {"session"})}
        numbered = (f"{name}{number or ''}" for number in range(len(taken) + 1))
        names[field.values] = next(each for each in numbered if each not in taken)
    return names

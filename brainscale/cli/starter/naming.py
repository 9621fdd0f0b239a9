"""Making sense of the names of files and columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical

# What the words in file names and column names usually mean.

# Forms of a column's canonical name.
PERSON = (
    r"(src_)?(sub|subj|subject|participant|patient|person|individual)s?_?(id|no|nr|num|number|code|key|name)?"
    r"|(pt|pat)_?id|[rep]id|guid|mrn|scan_?dir_id"
)
FAMILY = (
    r"(rel_)?(family|fam|pedigree|household|sibship|kinship|twin_?pair|pair)_?(id|no|nr|num|number|code)?"
    r"|fid|(twin|mother)_?id"
)
FOLD = r"(cv_)?fold|split|subset"

ATLAS = (
    r"aal\d*|cc\d+|ho|ez|tt|harvard_?oxford|\d+parcels|d\d+_ts\d|(rois?|parc)\d+"
    r"|(schaefer|dosenbach|power|shen|gordon|glasser|basc|msdl|difumo|craddock|brainnetome|destrieux)\d*"
)
# Steps and pipelines of ABIDE, ADHD-200, HCP and CONN. Each makes another version of one recording.
_PROCESSING = (
    r"cpac|ccs|dparsf|niak|(no)?filt|(no)?global|preproc|minimal|msmall|hp\d+|clean|denoised|condition\d{3}"
)

# The word before a number, as in `visit_2` or `R03`, by the column that the number then makes.
_BEFORE_NUMBER = {
    "subject": r"sub|subj|sbj|subject|participant|patient|person",
    "family": r"fam|family|pair",
    "site": r"site|cent(er|re)|scanner",
    "group": r"group|grp|class|cohort",
    "session": r"ses|sess|session|visit|vis|wave|tp|timepoint|time|day|week|month|year|night|fu|[vtdwmy]",
    "run": r"run|block|trial|epoch|seg|segment|part|chunk|take|rep|r",
    "scan": r"scan|img|image|series|acq|exam|study|rec|record|recording|file|i",
}
# Whole words, likewise.
_WORDS = {
    "dir": r"lr|rl|ap|pa",
    "session": (
        r"bl|base(line)?|sc|screening|follow_?up\d*|fu\d*|pre|post|retest|before|after|first|second|on|off"
        r"|init|(v|t|m|y|ses|visit|month|year)\d\d?|\d\d?(m|mo|y|yr)"
    ),
    "subset": r"train(ing)?|val|valid|validation|dev|eval|test(ing)?|holdout",
    "kind": r"[rt]fmri",
    "task": (
        r"rest(ing)?\d?|task|movie\d?|e[oc]|(eyes_?)?(open|closed)|sleep|awake|nback"
        r"|wm|motor|emotion|gambling|language|relational|social"
    ),
    "group": (
        r"(healthy_?)?controls?|healthy|normal|abnormal|patients?|cases?|ctr?l|con|hc|nc|cn|tdc?|ad|[el]?mci|smc"
        r"|ftd|pd|sz|scz|mdd|bd|asd|adhd|autism|(no_)?epilepsy|dementia|young|old|(fe)?male|[mfh]"
    ),
    # Of ABIDE and ADHD-200.
    "site": (
        r"(caltech|cmu|kki|leuven|max_?mun|nyu|ohsu|olin|pitt(sburgh)?|sbl|sdsu|stanford|trinity|ucla|um|usm"
        r"|yale|peking|neuroimage|brown|washu)(_\w)?|site_?[a-z]"
    ),
    "montage": r"0\d_tcp_\w+",
}
# Names of folders that say nothing of whose data they hold.
PART_OF_A_STUDY = (
    rf"data|raw|bids|eeg|meg|fmri|func|(node_)?time_?series|outputs?|(no)?filt_(no)?global|rois_\w+"
    rf"|{_WORDS['subset']}|{_PROCESSING}|{ATLAS}"
)
# The columns in which one person can have several values.
REPEATS = ("date", "session", "run", "scan", "dir", "kind", "task", "montage")


def is_named(column: str, form: str) -> bool:
    return bool(re.fullmatch(form, canonical(column)))


def found_in(path: str, form: str) -> tuple[str, ...]:
    """The different words of this form in a path."""
    matches = re.finditer(rf"(?<![a-z0-9])({form})(?![a-z0-9])", path.lower())
    return tuple(dict.fromkeys(match[0] for match in matches))


def version(path: str) -> tuple[str, ...]:
    """The words that say how a recording was processed."""
    return (*found_in(path, f"{ATLAS}|{_PROCESSING}"), *re.findall(r"s?f?nwmrda", path))


def meaning(values: Sequence[str], before: str = "") -> str | None:
    """The column that a part of the paths stands for, if its values or the word before them tell."""
    distinct = set(values)
    if all(re.match(r"\d", value) for value in distinct):
        for name, form in _BEFORE_NUMBER.items():
            if re.fullmatch(form, before.lower()):
                return name
    if are_dates(distinct):
        return "date"
    shares = {
        name: sum(is_named(value, form) for value in distinct) / len(distinct)
        for name, form in _WORDS.items()
    }
    likeliest = max(shares, key=lambda name: shares[name])
    # Among many people's initials, a few spell such words by chance.
    return likeliest if shares[likeliest] >= 1 / 3 else None


def is_repeat(word: str) -> bool:
    """True for a word such as `2`, `visit2`, `retest` or `20150529`."""
    numbered = re.fullmatch(r"([A-Za-z]*)[-_]?(\d+)", word)
    if numbered and (not numbered[1] or meaning([numbered[2]], numbered[1]) in REPEATS):
        return True
    return meaning([word]) in REPEATS


def are_dates(values: set[str]) -> bool:
    if all(re.match(r"\d{4}([-_.]\d\d){2}|(\d\d[-_.]){2}\d\d|\d\d?[A-Za-z]{3}\d\d", each) for each in values):
        return True
    if all(re.fullmatch(r"\d{8}(T?\d{4}|T?\d{6})?", each) for each in values):
        return any(_months({each[:8] for each in values}, form) for form in ("%Y%m%d", "%d%m%Y", "%m%d%Y"))
    # Six digits can be an id, as in HCP. Consecutive ids do not spread over the months of the year.
    if len(values) >= 8 and all(re.fullmatch(r"\d{6}", each) for each in values):
        return any(_months(values, form) >= 3 for form in ("%y%m%d", "%d%m%y", "%m%d%y", "%Y%m"))
    return False


def _months(values: set[str], form: str) -> int:
    """How many months of the year the dates fall in, or 0 if one is no date."""
    try:
        dates = [datetime.strptime(value, form) for value in values]
    except ValueError:
        return 0
    # Shifted dates, as in de-identified clinical data, can lie far from today.
    return len({date.month for date in dates}) if all(1850 < date.year < 2250 for date in dates) else 0


# Lines up a set of paths word by word, and writes a pattern for them.

# Words that hold separators: dates with a time, ADNI's subject ids, TUH's montages, and UUIDs.
_COMPOUND = (
    r"(?:19|20)\d\d[-_.][01]\d[-_.][0-3]\d(?:[T_ ]\d\d[-_.:]\d\d[-_.:]\d\d(?:\.\d)?)?"
    r"|[0-3]\d[-_.][0-3]\d[-_.](?:19|20)\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d"
    r"|\d{3}_S_\d{4,5}|0\d_tcp_[a-z]+(?:_a)?|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_WORD = re.compile(rf"((?:{_COMPOUND})(?![^-_. ])|[^-_. ]*)([-_. ]|$)")


@dataclass(frozen=True)
class Field:
    """One place in the paths, and what each path has there."""

    values: tuple[str, ...]
    is_word: bool = True  # and not a separator, or an addition that only some names have
    before: str = ""  # the word that all paths have in front of it

    @cached_property
    def count(self) -> int:
        return len(set(self.values))

    @cached_property
    def meaning(self) -> str | None:
        return meaning(self.values, self.before)

    @property
    def varies(self) -> bool:
        return self.is_word and self.count > 1

    @property
    def has_digits(self) -> bool:
        return all(re.search(r"\d", value) for value in set(self.values))


def literal(text: str) -> str:
    return re.sub(r"[*\[\]{}]", "?", text)


def line_up(paths: list[str]) -> list[Field]:
    """The paths must be equally deep. Joining the fields' values gives them back."""
    fields: list[Field] = []
    for names in zip(*(path.split("/") for path in paths), strict=True):
        if fields:
            fields.append(Field(("/",) * len(paths), is_word=False))
        before = ""
        for column in _columns([_pieces(name) for name in names]):
            fields += _unglued(column.values, before) if column.varies else [column]
            if column.is_word:
                # A single letter says something only where it touches the number.
                before = column.values[0] if column.count == 1 and len(column.values[0]) > 1 else ""
    return fields


def _pieces(name: str) -> list[str]:
    """Words and separators in turn, with a word at each end."""
    pieces = []
    for word, separator in _WORD.findall(name):
        pieces += [word, separator]
        if not separator:
            break
    return pieces[:-1]


def _columns(rows: list[list[str]]) -> list[Field]:
    width = min(map(len, rows))
    if any(len(row) > width for row in rows):
        first = next((i for i in range(0, width, 2) if len({row[i] for row in rows}) > 1), width - 1)
        shared = 0
        while first + shared + 2 < width and len({tuple(row[-shared - 2 :]) for row in rows}) == 1:
            shared += 2
        if shared and all(re.search(r"\d", row[first]) for row in rows):
            # Spare words after an id, as in 1001_retest.npy, are an addition to it.
            start = width - shared
            addition = Field(tuple("".join(row[start : 1 - shared]) for row in rows), is_word=False)
            ending = _columns([row[1 - shared :] for row in rows])
            return [*_columns([row[:start] for row in rows]), addition, *ending]
        # Otherwise they join the first word that varies, as in the site MAX_MUN.
        for row in rows:
            end = first + 1 + len(row) - width
            row[first:end] = ["".join(row[first:end])]
    return [Field(values, is_word=index % 2 == 0) for index, values in enumerate(zip(*rows, strict=True))]


def _unglued(values: tuple[str, ...], before: str) -> list[Field]:
    """Splits a word such as `run2` or `S001R03` at the letters that all paths share."""
    # Sleep-EDF puts the night's number right after the person's.
    if all(re.fullmatch(r"S[CT][47]\d\d[12][A-Z]\w", value) for value in values):
        nights = Field(tuple(value[5] for value in values), is_word=False)
        recorders = Field(tuple(value[6:] for value in values), is_word=False)
        return [Field(tuple(value[:5] for value in values)), nights, recorders]
    pairs = [match for value in values if (match := re.fullmatch(r"(.*\d)([A-Za-z]+)(\d+)", value))]
    if len(pairs) == len(values) and len({pair[2] for pair in pairs}) == 1:
        heads, letters, numbers = zip(*(pair.groups() for pair in pairs), strict=True)
        if letters[0].lower() == "s" or meaning(["1"], letters[0]) in REPEATS:
            return [*_unglued(heads, before), Field(letters), Field(numbers, before=letters[0])]
    prefix = re.split(r"\d", values[0])[0]
    if prefix and all(re.match(rf"{re.escape(prefix)}\d", value) for value in values):
        numbers = tuple(value.removeprefix(prefix) for value in values)
        return [Field((prefix,) * len(values)), Field(numbers, before=prefix)]
    return [Field(values, before=before)]


def joined(fields: list[Field]) -> tuple[str, ...]:
    return tuple(map("".join, zip(*(field.values for field in fields), strict=True)))


def pattern_of(fields: list[Field], names: dict[tuple[str, ...], str]) -> str:
    """`names` has a placeholder for some fields' values. The others that vary become wildcards."""
    parts = []
    for field in fields:
        if field.is_word and field.values in names:
            parts.append(f"{{{names[field.values]}}}")
        elif field.count == 1:
            parts.append(literal(field.values[0]))
        elif field.is_word and len(set(map(len, field.values))) == 1:
            parts.append("?" * len(field.values[0]))
        else:
            # A hyphen comes first, where it makes no range.
            firsts = "".join(sorted({value[:1] for value in field.values}, key=lambda c: (c != "-", c)))
            parts.append(f"[{firsts}]" + "*" * any(len(value) > 1 for value in field.values))
    return "".join(parts)


# Which part of a path names the person.
#
# A date, a visit or a scan number in that place would put one person on both sides of a split. So a field is
# taken only if a table or a word says so, or if every other field is seen to be something else.


class Choice(NamedTuple):
    field: Field
    doubt: str | None = None  # why it may not be the person
    rival: Field | None = None


def choose_subject(fields: list[Field], listed: set[str]) -> Choice | None:
    """`listed` has the keys of the people whom the tables name. None if all paths are alike."""
    varying: list[Field] = []
    for field in fields:
        if field.varies and all(field.values != other.values for other in varying):
            varying.append(field)
    if not varying:
        return None
    if named := [field for field in fields if field.varies and field.meaning == "subject"]:
        return Choice(named[0])
    if found := _in_tables(fields, varying, listed):
        return Choice(found)
    unexplained = [field for field in varying if field.meaning is None]
    if not unexplained:
        finest = max(varying, key=lambda field: field.count)
        return Choice(
            finest, f"{finest.before}{finest.values[0]} looks like a {finest.meaning}, not a person"
        )
    candidates = [
        field
        for field in unexplained
        if not any(_describes(field, other, varying) for other in unexplained if other is not field)
    ]
    first, *others = sorted(candidates or unexplained, key=lambda field: not field.has_digits)
    others = [other for other in others if not _same_groups(first, other)]
    others += [field for field in varying if field.meaning in REPEATS and _contradicts(field, first, varying)]
    if others:
        return Choice(
            first, f"either {first.values[0]} or {others[0].values[0]} could be the person", others[0]
        )
    return Choice(first)


def spellings(fields: list[Field], subject: Field) -> Iterator[slice]:
    """The runs of fields that a table may have as the id, the likeliest first: `S01`, `01`, `KKI_S01`."""
    end = [field.values for field in fields].index(subject.values) + 1
    has_prefix = end > 1 and fields[end - 2].is_word
    if has_prefix:
        yield slice(end - 2, end)
    yield slice(end - 1, end)
    for start in range(end - 2 - has_prefix, -1, -1):
        field = fields[start]
        is_label = field.meaning in ("site", "group", "family") or not (field.meaning or field.has_digits)
        if field.values[0] == "/" or (field.varies and not (is_label and field.count < subject.count)):
            return
        if field.is_word:
            yield slice(start, end)


def _in_tables(fields: list[Field], varying: list[Field], listed: set[str]) -> Field | None:
    """The one field whose values the tables list as people."""
    found = []
    for field in varying:
        keys = (set(map(subject_key, set(joined(fields[span])))) for span in spellings(fields, field))
        matched = max(len(each & listed) for each in keys)
        # Visits 1 to 3 are also among people 1 to 30.
        by_chance = _counts(field) and 2 * matched < len(listed) and len(varying) > 1
        # A table of scans may call them subjects.
        is_finer = any(
            other.meaning is None
            and other.has_digits
            and other.count < field.count
            and _determines(field, other)
            for other in varying
        )
        if 2 * matched >= field.count and not by_chance and not (field.meaning and is_finer):
            found.append((field.meaning is None, matched, field))
    found.sort(key=lambda each: each[:2], reverse=True)
    if not found or (len(found) > 1 and found[0][:2] == found[1][:2]):
        return None
    best = found[0][2]
    has_rival = any(field.meaning is None and field.count >= best.count for field in varying)
    return None if best.meaning and has_rival else best


def _groups(field: Field, by: Field) -> list[set[str]]:
    groups = defaultdict(set)
    for key, value in zip(by.values, field.values, strict=True):
        groups[key].add(value)
    return list(groups.values())


def _determines(field: Field, other: Field) -> bool:
    return all(len(group) == 1 for group in _groups(other, field))


def _same_groups(field: Field, other: Field) -> bool:
    return _determines(field, other) and _determines(other, field)


def _numbers(field: Field) -> list[int]:
    """Empty unless each value is one."""
    distinct = set(field.values)
    return sorted(map(int, distinct)) if all(map(str.isdecimal, distinct)) else []


def _counts(field: Field) -> bool:
    """True for 1, 2, 3 and so on, with some gaps."""
    numbers = _numbers(field)
    return bool(numbers) and numbers[0] <= 3 and numbers[-1] <= 2 * len(numbers) + 3


def _describes(field: Field, person: Field, order: list[Field]) -> bool:
    """True if `field` is a visit, a condition or a trait of `person`, and cannot be the other way round."""
    is_later = order.index(field) > order.index(person)
    groups = _groups(field, person)
    repeats = 2 * sum(len(group) > 1 for group in groups) >= len(groups)
    numbers = _numbers(field)
    if _counts(field) and repeats and not _counts(person):
        # 1001_1 to 1001_40, but a few words around many numbers may be groups of people.
        return field.count <= person.count or (
            is_later and min(map(len, person.values)) > 3 and person.has_digits
        )
    if field.count >= person.count:
        return False
    if numbers:
        is_year = numbers[0] >= 1980 and numbers[-1] <= 2040
        return is_later and (numbers[-1] <= 9 or (repeats and (is_year or _counts(field))))
    return repeats and not field.has_digits and (is_later or not _counts(person))


def _contradicts(repeat: Field, person: Field, order: list[Field]) -> bool:
    """True where `person` behaves as a visit or a scan number would, with `repeat` as the person."""
    if repeat.count > person.count:
        recurs = 2 * sum(len(group) > 1 for group in _groups(person, repeat)) >= repeat.count
        trails = person.count < 10 and order.index(person) > order.index(repeat)
        return _counts(person) and (recurs or trails) and repeat.meaning in ("date", "scan", "session")
    # People come back for a second visit, and scan numbers do not.
    is_visit = repeat.meaning in ("session", "run", "scan")
    return is_visit and repeat.count < person.count and _determines(person, repeat)


def hidden_repeat(ids: Sequence[str]) -> tuple[str, str] | None:
    """Two ids that look like visits of one person, such as `1001a` and `1001b`, or `ann` and `ann_2`."""
    # ADNI's ids start with the site's number.
    distinct = sorted(each for each in set(ids) if not re.fullmatch(r"(ADNI)?\d{3}_?S_?\d{4,5}", each))
    readings = [list(map(_stem, distinct))]
    # 1001E1, 1001E2 and so on: the same text between two numbers.
    pairs = [match for each in distinct if (match := re.fullmatch(r"(\D*\d+)(\D+)\d+\W?", each))]
    if len(pairs) == len(distinct) and len({pair[2] for pair in pairs}) == 1:
        readings.append([pair[1] for pair in pairs])
    # ann1, ann2, bo1, bo2, cy1 and so on: more names than numbers.
    names = [each.rstrip("0123456789") for each in distinct]
    if len(set(names)) > max(2, len(set(map(str.removeprefix, distinct, names)))):
        readings.append(names)
    for stems in readings:
        first: dict[str, str] = {}
        for each, stem in zip(distinct, stems, strict=True):
            if first.setdefault(stem, each) != each:
                return first[stem], each
    return None


def _stem(text: str) -> str:
    if re.fullmatch(r".+\d{8}", text) and re.search(r"\d", text[:-8]) and are_dates({text[-8:]}):
        return text[:-8]
    if parts := re.fullmatch(r"([A-Za-z]*[-_]?\d+)[-_. ]?(\D.*)", text):
        stem, rest = parts.groups()
        if len(rest) == 1 or is_repeat(rest) or not text[len(stem)].isalnum():
            return stem
    parts = re.fullmatch(r"(.+?)[-_. ]+\(?([A-Za-z]*\d?)\)?", text)
    return parts[1] if parts and is_repeat(parts[2]) else text

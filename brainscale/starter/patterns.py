"""From the names of a folder's files to patterns for `source.recordings`."""

import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

from brainscale.recordings import bids, formats

# BIDS entities that tell one acquisition from another. The rest tell versions of one apart.
_ACQUISITION = re.compile(r"(sub|ses|task|acq|ce|rec|dir|run|hemi|split)-.+")
_OTHER_FILES = re.compile(
    r"(?i)(^|/)(sourcedata|code|stimuli|anat|dwi|fmap|perf|beh|figures|phenotype|logs?|freesurfer)/"
    r"|(mask|events|confounds|regressors|scans|sessions|channels|electrodes|physio|boldref|sbref|dseg|xfm"
    r"|mixing|relmat|motion|outliers|readme|(?<![a-z])(t[12]w?|anat|mprage)(?![a-z0-9]))[^/]*$"
    r"|\.(surf|label|shape)\.gii$"
)
_FAMILIES = ("series", "surfaces", "volumes", "sensors")  # the preferred one last
_REPEATS = {"run": r"run[-_]?\d+", "session": r"(ses|sess|session|visit)[-_]?\d+", "dir": "lr|rl|ap|pa"}


class Layout(NamedTuple):
    pattern: str
    family: str
    paths: list[str]


def _literal(text: str) -> str:
    return re.sub(r"[*\[\]{}]", "?", text)


def _bids_pattern(path: str) -> str:
    """Without the session's folder, which only some subjects may have."""
    *folders, name = _literal(path).split("/")
    stem, _, extension = name.partition(".")
    parts = "_".join("*" if _ACQUISITION.fullmatch(part) else part for part in stem.split("_"))
    folders = [re.sub(r"^sub-.*", "sub-*", folder) for folder in folders if not folder.startswith("ses-")]
    return "/".join([*folders, "sub-" + re.sub(r"\*(_\*)+", "*", parts) + f".{extension}"])


def _columns(names: list[str]) -> list[tuple[str, ...]]:
    """Lines up the words of some names. Spare words, as in the site MAX_MUN, join the first that varies."""
    rows = [name.split("_") for name in names]
    width = min(map(len, rows))
    first = next((i for i in range(width) if len({row[i] for row in rows}) > 1), width - 1)
    ends = [first + 1 + len(row) - width for row in rows]
    joined = (
        [*row[:first], "_".join(row[first:end]), *row[end:]] for row, end in zip(rows, ends, strict=True)
    )
    return list(zip(*joined, strict=True))


def _placeholders(fields: list[tuple[str, ...]], ids: set[str]) -> dict[tuple[str, ...], str]:
    """A name for each column that varies. `ids` are the subjects that a table lists."""
    names = {
        values: name
        for name, form in _REPEATS.items()
        for values in [each for each in fields if all(re.fullmatch(form, v.lower()) for v in each)][:1]
    }
    rest = [values for values in fields if values not in names]

    def likeness(values: tuple[str, ...]) -> tuple[int, ...]:
        return (
            len({bids.subject_key(value) for value in values} & ids),
            all(re.match(r"(?i)su?b|[sp]\d", value) for value in values),
            any(all(map(str.startswith, other, values)) for other in rest if other != values),
            all(re.search(r"\d", value) for value in values),
            len(set(values)),
        )

    if rest:
        names[max(rest, key=likeness)] = "subject"
    others = (values for values in rest if values not in names)
    return names | {values: f"part{number}" for number, values in enumerate(others, 1)}


def _plain_pattern(paths: list[str], ending: str, ids: set[str]) -> str:
    levels = zip(*(path.removesuffix(ending).split("/") for path in paths), strict=True)
    columns = [_columns(list(level)) for level in levels]
    fields = dict.fromkeys(values for level in columns for values in level if len(set(values)) > 1)
    names = _placeholders(list(fields), ids)
    words = ([f"{{{names[v]}}}" if v in names else _literal(v[0]) for v in level] for level in columns)
    return "/".join(map("_".join, words)) + ending


def _merit(layout: Layout) -> tuple[int, ...]:
    """Recordings that are ready to compare across people come first, and then the most numerous."""
    text = layout.pattern.lower()
    return (
        layout.family != "series" or not text.endswith((".tsv", ".csv", ".txt", ".mat")) or "series" in text,
        layout.family == "sensors" or not re.search(r"space-(t1w|anat|func|native|fsnative)", text),
        bool(re.search(r"preproc|clean|denoised|space-|series", text)) and layout.family != "sensors",
        len({_subject(layout, path) for path in layout.paths}),
        _FAMILIES.index(layout.family),
        "preproc" in text or "clean" in text,
        len(layout.paths),
    )


def _subject(layout: Layout, path: str) -> str | None:
    return (bids.entities(path) | (bids.placeholders(layout.pattern, path) or {})).get("subject")


def layouts(files: list[str], ids: set[str]) -> list[Layout]:
    """The sets of files that could be the recordings, likeliest first."""
    rights = set(map(bids.right_hemisphere, files))
    groups: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for path in files:
        if path in rights or _OTHER_FILES.search(path) or not (family := formats.family_by_ending(path)):
            continue
        name = posixpath.basename(path)
        ending = next(name[-len(each) :] for each in formats.endings(family) if name.lower().endswith(each))
        if name.startswith("sub-"):
            groups[family, ending, _bids_pattern(path), ""].append(path)
        elif not re.search(r"(?i)participants|phenotyp|\.d(label|scalar)\.nii$", name):
            # HCP adds a word to the name with each step of processing.
            shape = f"{path.count('/')} {name.count('_') * (family == 'surfaces')}"
            groups[family, ending, "", shape].append(path)
    found = []
    for (family, ending, pattern, _), paths in groups.items():
        if any("/ses-" in path for path in paths):
            pattern = pattern.replace("sub-*/", "sub-*/**/", 1)
        layout = Layout(pattern or _plain_pattern(paths, ending, ids), family, paths)
        if _subject(layout, paths[0]):
            found.append(layout)
    return sorted(found, key=_merit, reverse=True)

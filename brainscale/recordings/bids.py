"""A data set's folder: its file names, and its sidecars."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from glob import escape, has_magic
from typing import Any

from brainscale.errors import UserError
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.tables import label_key, read_text
from brainscale.runtime import storage

# What planning found that the user should know, gathered over the recordings.

_EXAMPLES = 3


class Notes:
    """Threads may add to it."""

    def __init__(self) -> None:
        self._paths: dict[str, set[str]] = defaultdict(set)
        self._sentences: set[str] = set()
        self._released: set[str] = set()

    def say(self, sentence: str) -> None:
        self._sentences.add(sentence)

    def add(self, finding: str, path: str, held_back: bool = False) -> None:
        """`finding` continues "2 recording(s)". One that is held back is told only if it is released."""
        self._paths[finding].add(path)
        if not held_back:
            self.release(finding)

    def release(self, finding: str) -> None:
        self._released.add(finding)

    def forget(self, path: str) -> None:
        for paths in self._paths.values():
            paths.discard(path)

    def lines(self) -> list[str]:
        lines = sorted(self._sentences)
        for finding, paths in sorted(self._paths.items()):
            if paths and finding in self._released:
                examples = ", ".join(sorted(paths)[:_EXAMPLES]) + ", ..." * (len(paths) > _EXAMPLES)
                lines.append(f"{len(paths)} recording(s) {finding}: {examples}")
        return lines


# File names as BIDS and placeholders define them, and the files that belong to a recording.

LONG_NAMES = {"sub": "subject", "ses": "session"}
_PLACEHOLDER = r"\{(\w+)\}"
# AFNI ends a name with the image's coordinate system.
_VIEW = re.compile(r"\+(orig|acpc|tlrc)$")


def entities(path: str) -> dict[str, str]:
    """The `key-value` pairs in a file's name, and the subject and session in its folders."""
    *folders, name = path.split("/")
    parts = [folder for folder in folders if folder.startswith(("sub-", "ses-"))]
    parts += _parts(name)
    pairs = (re.fullmatch(r"([a-z][a-z0-9]*)-(.+)", part) for part in parts)
    return {LONG_NAMES.get(pair[1], pair[1]): pair[2] for pair in pairs if pair}


def stem(path: str) -> str:
    """What `{stem}` stands for: the path without its extension."""
    return re.sub(r"\.[^./]+(\.gz)?$", "", path)


def suffix(path: str) -> str:
    return _parts(path)[-1]


def subject_key(subject: Any) -> str:
    """Equal for `sub-0050772` and `50772`."""
    return label_key(str(subject).casefold().removeprefix("sub-"))


def right_hemisphere(path: str) -> str | None:
    """The other file of a left-hemisphere GIFTI file."""
    folder, name = posixpath.split(path)
    for left, right in (
        (r"(?<=hemi-)L", "R"),
        (r"(?<=[._])L(?=[._])", "R"),
        (r"(?<![a-z])lh(?![a-z])", "rh"),
    ):
        if name.lower().endswith(".gii") and re.search(left, name):
            return posixpath.join(folder, re.sub(left, right, name))
    return None


@lru_cache
def _expression(pattern: str) -> re.Pattern[str]:
    parts: list[str] = []
    for token in re.findall(r"\{\w+\}|\*\*/|\[[^]]+\]|.", pattern):
        if re.fullmatch(_PLACEHOLDER, token):
            group = f"(?P<{token[1:-1]}>[^/]+?)"
            parts.append(f"(?P={token[1:-1]})" if group in parts else group)
        elif len(token) > 1 and token.startswith("["):
            parts.append(token.replace("[!", "[^"))
        else:
            parts.append({"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}.get(token, re.escape(token)))
    return re.compile("".join(parts))


def match(root: str, pattern: str) -> dict[str, dict[str, str]]:
    """Each matching file's path under `root`, with its entities and placeholders."""
    pattern = pattern.removeprefix("./")
    if unclear := re.search(r"\*\{\w+\}|\{\w+\}[*{]|\{\d\w*\}|[^/]\*\*|\*\*[^/]", pattern):
        raise UserError(
            f"source.recordings: cannot match {unclear[0]} in {pattern}. Name a placeholder with a word, "
            "keep text between it and any *, and use ** only for whole folders."
        )
    found = {}
    for path in storage.glob(root, re.sub(_PLACEHOLDER, "*", pattern)):
        if (fields := placeholders(pattern, path)) is not None and not posixpath.basename(path).startswith(
            "."
        ):
            found[path] = entities(path) | fields
    return found


def named_in(text: str) -> list[str]:
    """The columns that the placeholders in a text name."""
    return re.findall(_PLACEHOLDER, text)


def _of_path(path: str) -> dict[str, str]:
    return {"stem": stem(path), "folder": posixpath.dirname(path) or "."}


def filled(pattern: str, fields: dict[str, Any]) -> str:
    """Fills a pattern's placeholders with a recording's columns, its `{stem}` and its `{folder}`."""
    fields, quote = _of_path(fields["path"]) | fields, escape if has_magic(pattern) else str
    return re.sub(_PLACEHOLDER, lambda name: quote(str(fields[name[1]])), pattern).removeprefix("./")


def placeholders(pattern: str, path: str) -> dict[str, str] | None:
    """None where the path does not fit the pattern."""
    loose = _expression(pattern)
    # Where both fit, underscores go to the other fields: MAX_MUN_0051318 is site MAX_MUN, subject 0051318.
    fit = re.fullmatch(loose.pattern.replace("<subject>[^/]+?", "<subject>[^/_]+?"), path) or loose.fullmatch(
        path
    )
    return fit.groupdict() if fit else None


def _parts(path: str) -> list[str]:
    return _VIEW.sub("", posixpath.basename(path).split(".")[0]).split("_")


def _part_key(part: str) -> str:
    """Equal for `run-1` and `run-01`."""
    key, dash, value = part.partition("-")
    return key + dash + label_key(value)


# A folder's files by suffix and extension, and then by the first part of their name.
_Listing = dict[tuple[str, str], dict[str, list[str]]]


class Dataset:
    """Finds a recording's companion files, listing each folder once."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.notes = Notes()
        # The names of the recordings that a spec matches, and the files of those that have one per volume.
        self.stems: set[str] = set()
        self.volumes: dict[str, list[str]] = {}
        self._listings: dict[str, _Listing] = {}
        self._raw: dict[str, Dataset] = {}

    def url(self, path: str) -> str:
        return storage.join(self.root, path)

    def _listing(self, folder: str) -> _Listing:
        if folder not in self._listings:
            listing: _Listing = {}
            for name in storage.names(self.url(folder)):
                *parts, kind = _parts(name)
                alike = listing.setdefault((kind, name.partition(".")[2].removesuffix(".gz")), {})
                alike.setdefault(_part_key(parts[0]) if parts else "", []).append(
                    posixpath.join(folder, name)
                )
            self._listings[folder] = listing
        return self._listings[folder]

    def inherited(self, path: str, kind: str, extension: str, desc: str = "", free: str = "") -> list[str]:
        """The files that apply to a recording by BIDS's inheritance principle, most specific last.

        Every part of such a file's name, but for its suffix, `desc` and the entity `free`, is in the
        recording's too.
        """
        folders = path.split("/")[:-1]
        whole = [self._listing("/".join(folders[:depth])) for depth in range(len(folders) + 1)]
        listings = [listing[kind, extension] for listing in whole if (kind, extension) in listing]
        if not listings:
            return []
        exact = {*_parts(path), *(folder for folder in folders if folder.startswith(("sub-", "ses-")))}
        own = set(map(_part_key, exact))
        if desc:
            own = {part for part in own if not part.startswith("desc-")} | {f"desc-{desc}"}

        def applies(file: str) -> bool:
            return all(_part_key(part) in own or part.startswith(f"{free}-") for part in _parts(file)[:-1])

        def rank(file: str) -> tuple[int, int, str]:
            return len(_parts(file)), len(exact.intersection(_parts(file))), file

        found = []
        for listing in listings:
            listed = (file for first in {"", *own} for file in listing.get(first, ()))
            found += sorted(filter(applies, listed), key=rank)
        return found

    def in_raw_data(self, path: str, kind: str, extension: str) -> list[str]:
        """For a file under derivatives/, the URLs of those that apply to it in the data set above."""
        above, derivatives, below = self.url(path).rpartition("/derivatives/")
        if not derivatives:
            return []
        raw = self._raw.setdefault(above, Dataset(above))
        in_subject = re.search(r"(?<![^/])sub-[^/]*/.*", below)
        with suppress(UserError):  # what lies above the root need not be readable
            found = raw.inherited(
                in_subject[0] if in_subject else posixpath.basename(below), kind, extension, free="echo"
            )
            return [raw.url(file) for file in found]
        return []

    def nearest_table(self, path: str, kind: str) -> str | None:
        """The URL of the table that applies most closely. A derivative without one takes the raw data's."""
        urls = [self.url(file) for file in self.inherited(path, kind, "tsv")]
        raw = [url for url in self.in_raw_data(path, kind, "tsv") if url not in urls]
        # With the raw data as the root, its general tables are among `urls`, and are the least specific.
        derived = [url for url in urls if "/derivatives/" in url]
        return next(iter((derived or raw or urls)[::-1]), None)

    def beside(self, path: str, kind: str) -> bool:
        """Whether the recording's folder has any table with this suffix."""
        return (kind, "tsv") in self._listing(posixpath.dirname(path))

    def sidecar(self, path: str) -> dict[str, Any]:
        return merged(map(self.url, self.inherited(path, suffix(path), "json")))

    def companion(self, pattern: str, fields: dict[str, Any], key: str) -> str:
        """Returns the one file that `pattern`, the value of `key`, names for a recording's `fields`."""
        first, *others = self.companions(pattern, fields, key)
        if others:
            raise UserError(
                f"{key}: {1 + len(others)} files match {self.url(filled(pattern, fields))}, for "
                f"{fields['path']}. Write a pattern that names one file per recording."
            )
        return first

    def companions(self, pattern: str, fields: dict[str, Any], key: str) -> list[str]:
        """Returns the files, at least one, that `pattern` names once a recording's columns fill it."""
        fields = _of_path(fields["path"]) | fields
        if unknown := [name for name in named_in(pattern) if name not in fields]:
            raise UserError(f"{key}: {{{unknown[0]}}} is not a column. The columns are {', '.join(fields)}.")
        path = filled(pattern, fields)
        if has_magic(pattern):
            matches = storage.glob(self.root, path)
        elif storage.exists(self.url(path)):
            matches = [path]
        else:
            check_fetched(self.url(path))
            matches = []
        if not (matches := matches or self._padded_otherwise(pattern, fields)):
            raise UserError(
                f"{key}: 0 files match {self.url(path)}, for {fields['path']}. "
                "Write a pattern that names one file per recording."
            )
        return matches

    def _padded_otherwise(self, pattern: str, fields: dict[str, Any]) -> list[str]:
        """The files that match if the placeholders' numbers have other leading zeros."""

        def loose(name: re.Match[str]) -> str:
            value = str(fields[name[1]])
            return f"\0{int(value)}" if value.isdecimal() else escape(value)

        if "\0" not in (marked := re.sub(_PLACEHOLDER, loose, pattern)):
            return []
        expression = _expression(marked).pattern.replace("\0", "0*")
        found = storage.glob(self.root, re.sub(r"\*?\x00", "*", marked))
        return [path for path in found if re.fullmatch(expression, path)]


def merged(urls: Iterable[str]) -> dict[str, Any]:
    """Reads sidecars into one, in which the later ones win."""
    return {key: value for url in urls for key, value in read_object(url).items()}


def read_object(url: str) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(url))}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{url} is not a JSON object: {error}. Correct it.") from error

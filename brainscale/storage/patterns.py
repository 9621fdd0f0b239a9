"""Glob patterns, matched folder by folder. fsspec would list all that lies under the first wildcard."""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import repeat

_THREADS = 32


def _fixed_start(part: str) -> str:
    return re.split(r"[*?\[]", part)[0]


def matching(names: list[str], part: str) -> list[str]:
    """Of sorted names. As in a shell, a wildcard does not match a leading dot."""
    start = _fixed_start(part)
    alike = names[bisect_left(names, start) : bisect_left(names, start + chr(sys.maxunicode))]
    return [name for name in alike if (start or not name.startswith(".")) and fnmatchcase(name, part)]


def walk(
    root: str, pattern: str, names: Callable[[str, str], list[str]], deep: Callable[[str, str], list[str]]
) -> list[str]:
    """The matching paths, which start with `root`.

    `names` gives a folder's sorted names, of which it may leave out those that lack a start. `deep` gives the
    matches of a pattern that starts with `**` in a folder.
    """
    found, parts = [root], pattern.split("/")
    with ThreadPoolExecutor(_THREADS) as pool:
        for depth, part in enumerate(parts):
            if part == "**":
                matches = pool.map(deep, found, repeat("/".join(parts[depth:])))
                return [path for paths in matches for path in paths]
            if has_magic(part) or depth == len(parts) - 1:
                listings = zip(found, pool.map(names, found, repeat(_fixed_start(part))), strict=True)
                found = [f"{folder}/{name}" for folder, inside in listings for name in matching(inside, part)]
            else:
                found = [f"{folder}/{part}" for folder in found]
    return found

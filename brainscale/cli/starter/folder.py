"""A data folder's files, and the tables and images among them that go with the recordings."""

import fnmatch
import os
import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from brainscale.cli.starter.naming import PART_OF_A_STUDY, is_named
from brainscale.cli.starter.patterns import TABLE_WORDS, Layout, People, layouts, other_kind
from brainscale.errors import UserError
from brainscale.recordings import bids, formats
from brainscale.recordings.catalogue import FEWEST_VOLUMES, numbered_images
from brainscale.recordings.confounds import MOTION_FILES
from brainscale.recordings.formats import nifti
from brainscale.recordings.tables import read_table
from brainscale.runtime import storage

TABLE, IMAGE = r"\.(tsv|csv|xlsx)$", r"(?<!series)(?<!dlabel)(?<!scalar)\.nii(\.gz)?$"
# Of the tables whose names say nothing, this many are searched for the subjects' ids.
_MOST_TABLES = 30
_NOT_OF_PEOPLE = r"(?i)(events|confounds\w*|timeseries|channels|electrodes|scans|sessions)\.\w+$"
# Stands for a volume's number, so that a run's many files line up as one.
_COUNTER = "\N{NUMERO SIGN}"
# So many images with names of one form show whether such images are series.
_TRIED = 3


def dataset_name(root: str) -> str:
    """The same for a study's folder, a link to it, and the folders in it, which all hold the same people."""
    root = root if "://" in root else os.path.realpath(root)
    root = re.sub(r"/(derivatives|sourcedata|rawdata)(/[^/]+){0,2}$", "", root) or root
    while root.count("/") > 1 + 2 * ("://" in root) and is_named(posixpath.basename(root), PART_OF_A_STUDY):
        root = posixpath.dirname(root)
    above = posixpath.dirname(root)
    marks = (storage.join(above, file) for file in ("participants.tsv", "dataset_description.json"))
    with suppress(UserError):  # the folder above may be closed to this user
        if not storage.exists(storage.join(root, "participants.tsv")) and any(map(storage.exists, marks)):
            root = above
    return posixpath.basename(root)


def _without_counter(first: str, last: str) -> str:
    """Returns the name that stands for a run's volumes, from the first one's path and the last one's."""
    parts = zip(re.split(r"(\d+)", first), re.split(r"(\d+)", last), strict=True)
    return "".join(one if one == other else _COUNTER for one, other in parts)


def _earlier_steps(images: set[str]) -> set[str]:
    """Finds the images from which SPM has made others, by putting a letter before the name at each step."""
    earlier = set()
    for folder, name in map(posixpath.split, images):
        steps = len(name) - len(name.lstrip("abdmrsuw"))
        earlier |= {posixpath.join(folder, name[count + 1 :]) for count in range(steps)}
    return earlier & images


class Folder:
    def __init__(self, root: str) -> None:
        self.dataset = bids.Dataset(root)
        self.files = [path for path in storage.glob(root, "**/*.*") if not re.search(r"(^|/)\.", path)]
        if not self.files:
            raise UserError("It is not a folder, or holds no files. Name the folder of the recordings.")
        # Labels stay in the raw data set, above its derivatives.
        self._raw = "../../" if posixpath.basename(posixpath.dirname(root)) == "derivatives" else ""

    @cached_property
    def _sifted(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        """The possible recordings, by the names that they line up under, and what the other files are."""
        kinds = {path: other_kind(path) for path in self.files if formats.family_by_ending(path)}
        images = [path for path in kinds if not kinds[path] and formats.family_by_ending(path) == "volumes"]
        single = self._single_images(images)
        kinds |= dict.fromkeys(single, "single images, and no series of volumes")
        names = {}
        for first, *later in (each.values() for each in numbered_images(single)):
            kinds[first] = None
            names[first] = _without_counter(first, later[-1])
            for path in later:
                del kinds[path]
        series = {path for path in images if path in kinds and not kinds[path]}
        kinds |= dict.fromkeys(_earlier_steps(series), "earlier steps of the preprocessing")
        left_out = defaultdict(list)
        for path, kind in kinds.items():
            left_out[kind].append(path)
        candidates = {names.get(path, path): path for path in left_out.pop(None, [])}
        return candidates, {str(kind): paths for kind, paths in left_out.items()}

    def _single_images(self, images: list[str]) -> list[str]:
        alike = defaultdict(list)
        for path in images:
            alike[re.sub(r"\d+", "0", path)].append(path)
        return [
            path for each in alike.values() if all(map(self._is_no_series, each[:_TRIED])) for path in each
        ]

    def _is_no_series(self, path: str) -> bool:
        with suppress(UserError):
            return nifti.read_header(self.dataset.url(path)).volumes < FEWEST_VOLUMES
        return False

    @property
    def left_out(self) -> dict[str, list[str]]:
        """The files in a recording's format that are no person's recording, by what they are."""
        return self._sifted[1]

    def layouts(self, people: People) -> list[Layout]:
        """Returns the sets of files that could be the recordings, likeliest first."""
        paths = self._sifted[0]
        return [
            replace(
                layout,
                pattern=layout.pattern.replace(_COUNTER, "[0-9]*"),
                other_pattern=layout.other_pattern and layout.other_pattern.replace(_COUNTER, "[0-9]*"),
                paths=[paths[name] for name in layout.paths],
                nobodys=tuple(paths[name] for name in layout.nobodys),
            )
            for layout in layouts(list(paths), people)
        ]

    def shared(self, words: str, ending: str) -> list[str]:
        """The files with no `sub-` whose names have one of the words, nearest the top first."""
        found = [
            path
            for path in self.files
            if re.search(f"(?i)({words})[^/]*{ending}", posixpath.basename(path))
            and "subject" not in bids.entities(path)
        ]
        return sorted(found, key=lambda path: path.count("/"))

    def people(self, recordings: set[str], given: list[str] | None) -> People:
        """The tables that may describe participants: those that the user named, or any but the recordings."""
        named = [
            path
            for path in self.files
            if re.search(rf"(?i)({TABLE_WORDS})[^/]*({TABLE}|\.txt$)", posixpath.basename(path))
            and path not in recordings
        ]
        if "participants.tsv" not in self.files:
            named.append(f"{self._raw or '../'}participants.tsv")
        others = [
            path
            for path in self.shared("", TABLE)
            if path not in recordings and not re.search(_NOT_OF_PEOPLE, path)
        ]
        tables = {}
        if given is None:
            paths = [*named, *others[:_MOST_TABLES]]
        else:
            paths = [path for each in given for path in fnmatch.filter(self.files, each) or [each]]
        for path in dict.fromkeys(paths):
            with suppress(UserError):
                tables[path] = read_table(self.dataset.url(path))
        return People(tables)

    @cached_property
    def _homes(self) -> set[str]:
        """The folders that hold images or sensors' recordings, at any depth."""
        paths = [path for path in self._sifted[0].values() if formats.family_by_ending(path) != "series"]
        return {path[: slash.end()] for path in paths for slash in re.finditer("/", path)}

    def goes_with(self, path: str, recording: str) -> bool:
        """Tells whether a file lies no nearer to another recording's folder than to this one's."""
        above = (path[: slash.end()] for slash in re.finditer("/", path))
        return all(recording.startswith(folder) for folder in above if folder in self._homes)

    def motion_pattern(self, recordings: list[str]) -> str | None:
        """Returns the pattern of the motion files, if each recording has a folder of its own with one."""
        folders = sorted(map(posixpath.dirname, recordings))
        for form in MOTION_FILES:
            having = [posixpath.dirname(path) for path in fnmatch.filter(self.files, f"*/{form}")]
            if sorted(filter(set(folders).__contains__, having)) == folders == sorted(set(folders)):
                return f"{{folder}}/{form}"
        return None

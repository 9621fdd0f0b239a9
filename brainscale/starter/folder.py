"""A data folder's files, and the tables and images among them that go with the recordings."""

import posixpath
import re
from contextlib import suppress

from brainscale import storage
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.catalogue import ID_COLUMNS
from brainscale.recordings.tables import read_table

TABLE, IMAGE = r"\.(tsv|csv)$", r"(?<!series)(?<!dlabel)(?<!scalar)\.nii(\.gz)?$"
# Each candidate is tried on the recordings, which takes time.
_MOST_CANDIDATES = 4


class Folder:
    def __init__(self, root: str) -> None:
        self.dataset = bids.Dataset(root)
        self.files = [path for path in storage.glob(root, "**/*.*") if not re.search(r"(^|/)\.", path)]
        if not self.files:
            raise UserError("It is not a folder, or holds no files. Name the folder of the recordings.")
        # Labels and events stay in the raw data set, above its derivatives.
        self._raw = "../../" if posixpath.basename(posixpath.dirname(root)) == "derivatives" else ""

    def shared(self, words: str, ending: str) -> list[str]:
        """The files of no one subject whose names have one of the words, nearest the top first."""
        found = [
            path
            for path in self.files
            if re.search(f"(?i)({words})[^/]*{ending}", posixpath.basename(path))
            and "subject" not in bids.entities(path)
        ]
        return sorted(found, key=lambda path: path.count("/"))[:_MOST_CANDIDATES]

    def participants(self) -> dict[str, set[str]]:
        """The tables that list subjects, each with its ids."""
        paths = self.shared("participants|phenotyp|subjects|demograph|labels|metadata|restricted", TABLE)
        tables = {}
        for path in [*paths, f"{self._raw}participants.tsv"]:
            with suppress(UserError):
                ids = read_table(self.dataset.url(path), ID_COLUMNS)[ID_COLUMNS[0]].dropna()
                tables[path] = set(ids.map(bids.subject_key))
        return tables

    def events_pattern(self, path: str) -> str | None:
        """For a recording whose events are not where BIDS's inheritance finds them."""
        stem, own = bids.stem(path), bids.entities(path)
        for ending in ("_events.tsv", "_events.csv", ".csv_bi"):
            if stem + ending in self.files:
                return "{stem}" + ending
        nested = re.search(r"(^|/)(sub-[^/]+/.*)", path)
        raw = bids.Dataset(self.dataset.url(self._raw) if self._raw else self.dataset.root)
        if not nested or not (found := raw.inherited(nested[2], "events", "tsv")):
            return None

        def placeholder(entity: re.Match[str]) -> str:
            name = bids.LONG_NAMES.get(entity[1], entity[1])
            return f"{entity[1]}-{{{name}}}" if name in own else entity[0]

        return self._raw + re.sub(r"([a-z]+)-[^_/]+", placeholder, found[-1])

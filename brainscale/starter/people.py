"""The tables that describe the participants, found by the ids that they hold."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical
from brainscale.starter.words import ATLAS, FAMILY, PERSON, found_in, is_named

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
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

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
        """Of everybody in a column whose name says that it holds people."""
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

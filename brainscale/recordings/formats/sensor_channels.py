"""A recording's channels, with their types, and which of them a name stands for."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.formats import channels, sensor_files
from brainscale.recordings.formats.common import Files
from brainscale.recordings.formats.contents import Contents
from brainscale.recordings.tables import label_key, read_table, with_columns_named

TYPES = {
    "eeg": ["eeg"],
    "meg": ["mag", "grad"],
    "mag": ["mag"],
    "grad": ["grad"],
    "seeg": ["seeg"],
    "ecog": ["ecog"],
    "dbs": ["dbs"],
}
# The scalp's names and positions say nothing about these.
CONTACTS = ("seeg", "ecog", "dbs")


def _word(cell: str) -> str:
    return label_key(cell).rstrip(".")


class Channels:
    """A recording whose samples have not been read."""

    def __init__(self, files: Files, contents: Contents) -> None:
        self.url, self.contents = files.url, contents
        self.names, self.types, self.bad = list(contents.types), dict(contents.types), set(contents.bad)
        self._own = channels.without_numbering(self.names)
        self._by_key: dict[tuple[bool, str], list[str]] = {}
        for name, on_scalp in itertools.product(self.names, (True, False)):
            self._by_key.setdefault((on_scalp, self.parsed(name, on_scalp).key), []).append(name)
        # EDF has no types, so MNE calls every channel EEG.
        self.untyped = {name for name, kind in self.types.items() if kind == "eeg"}
        self.retype({name: kind for name in self.names if (kind := channels.type_in_label(name))})
        if files.channels:
            self._apply_table(files.channels)
        if bids.suffix(files.url) == "ieeg":
            self.take_for("seeg")

    def retype(self, types: dict[str, str]) -> None:
        self.types |= {name: kind for name, kind in types.items() if self.contents.types[name] == "eeg"}
        self.untyped -= types.keys()

    def take_for(self, kind: str) -> None:
        """Gives contacts a type, in a file that has none."""
        if not set(self.types.values()).intersection(CONTACTS):
            self.retype({name: kind for name in self.untyped if not channels.is_accessory(name)})

    def _apply_table(self, url: str) -> None:
        """BIDS's channels.tsv, which may spell the names differently from the file."""
        table = with_columns_named(read_table(url, ["name"]), ["type", "status"]).dropna(subset="name")
        rows = table.reindex(columns=["name", "type", "status"]).fillna("").itertuples(index=False)
        listed = [
            (own, _word(kind), _word(status))
            for name, kind, status in rows
            for own in self.matching(name, _word(kind))
        ]
        if not listed:
            raise UserError(f"{url} names no channel of {self.url}, such as {self.names[0]}. Correct it.")
        self.bad |= {name for name, _, status in listed if status == "bad"}
        self.retype({name: kind for name, kind, _ in listed if kind})

    def parsed(self, name: str, on_scalp: bool) -> channels.Channel:
        return channels.parse(self._own.get(name, name), on_scalp)

    def matching(self, name: str, kind: str = "") -> list[str]:
        """The file's channels for a unit of this type, or of any type."""
        is_contact = kind in CONTACTS
        found = (
            [name] if name in self.types else self._by_key.get((False, channels.parse(name, False).key), [])
        )
        if is_contact or (not kind and any(self.types[each] in CONTACTS for each in found)):
            return found
        if name not in self.types:
            found = self._by_key.get((True, channels.parse(name).key), [])
        return [each for each in found if self.types[each] not in CONTACTS or each == name]

    def is_derived(self, name: str, kind: str = "") -> bool:
        """Tells whether the name is of a pair, such as `Fp1-F7` or `T4-A2`, that the file does not hold."""
        key, reference = channels.parse(name, kind not in CONTACTS)
        found = self.matching(name, kind)
        if reference in channels.EARS:
            return all(self.parsed(each, True).reference != reference for each in found)
        return "-" in key and not found

    def terms(self, name: str, kind: str = "") -> list[list[str]]:
        """Returns the file's channels for a unit, and for a derived pair also those to subtract from them."""
        if not self.is_derived(name, kind):
            return [self.matching(name, kind)]
        pair = [self.matching(each, kind) for each in name.rsplit("-", 1)]
        on_scalp = kind not in CONTACTS
        references = {self.parsed(each, on_scalp).reference for found in pair for each in found}
        return pair if all(pair) and len(references) == 1 else [[]]


@contextmanager
def open_channels(files: Files, compensation: int | None = None) -> Iterator[Channels]:
    with sensor_files.opened(files.url, compensation) as contents:
        yield Channels(files, contents)

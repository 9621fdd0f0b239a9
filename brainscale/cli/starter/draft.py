"""Guessed settings, and trying them."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import yaml

from brainscale.cli.starter.folder import Folder
from brainscale.config.loading import escaped, validate
from brainscale.config.spec import Source, Spec
from brainscale.data.planning import Plan, plan_store
from brainscale.errors import UserError
from brainscale.recordings.catalogue import find_recordings

# Settings with a comment on each, and their YAML.

_WIDTH = 110
# What YAML could read as something else, such as `no`, `010` or `*.nii`, is quoted.
_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z_/][A-Za-z0-9_./*-]*|\d+(\.\d+)?s")


@dataclass(frozen=True)
class Draft:
    # A value and its comment, by `key` or `section.key`.
    entries: dict[str, tuple[Any, str]] = field(default_factory=dict)

    def set(self, key: str, value: Any, comment: str = "") -> "Draft":
        return Draft(self.entries | {key: (value, comment)})

    def __or__(self, other: "Draft") -> "Draft":
        return Draft(self.entries | other.entries)

    def get(self, key: str) -> Any:
        return self.entries.get(key, (None, ""))[0]

    def section(self, name: str) -> "Draft":
        return Draft({key: entry for key, entry in self.entries.items() if key.partition(".")[0] == name})

    def values(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for dotted, (value, _) in self.entries.items():
            section, _, key = dotted.partition(".")
            nested[section] = nested.get(section, {}) | {key: value} if key else value
        return nested

    def text(self, title: str, order: list[str]) -> str:
        """`order` is that of the top-level keys."""
        lines, previous = _comment(title, ""), None
        for dotted in sorted(self.entries, key=lambda dotted: order.index(dotted.partition(".")[0])):
            (section, _, key), (value, comment) = dotted.partition("."), self.entries[dotted]
            if section != previous:
                lines += ["", f"{section}:"] if key else [""] * bool(comment)
            indent, previous = "  " * bool(key), section
            lines += [*_comment(comment, indent), f"{indent}{_flow(key or section)}: {_flow(value)}"]
        return "\n".join(lines) + "\n"


def _comment(text: str, indent: str) -> list[str]:
    """It may quote the user's names, and a line break in one must not end it."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    lines = textwrap.wrap(printable, _WIDTH - len(indent) - 2, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    return yaml.safe_dump(escaped(value), default_style='"', allow_unicode=True, width=2**30).strip()


# Whatever is guessed is tried, by planning a store with it.


def plan_of(draft: Draft) -> Plan:
    return plan_store(validate(Spec, draft.values(), "the spec"))


def catalogue_of(folder: Folder, draft: Draft) -> pd.DataFrame:
    return find_recordings(folder.dataset, validate(Source, draft.values()["source"], "source"))[0].table


def catalogue_fails(folder: Folder, draft: Draft) -> bool:
    try:
        catalogue_of(folder, draft)
    except UserError:
        return True
    return False


def only(paths: list[str]) -> Draft:
    """Keeps a trial to these recordings."""
    return Draft().set("source.where", {"path": paths})


def best_plan(drafts: Iterable[Draft], given: Draft) -> tuple[Draft, Plan]:
    """The first draft under which most recordings can be read. Else the first one's error."""
    errors = []
    for draft in drafts:
        try:
            plan = plan_of(draft | given)
            if len(plan.failures) < len(plan.entries):
                return draft, plan
            raise UserError(next(iter(plan.failures.values())))
        except UserError as error:
            errors.append(error)
    raise errors[0]

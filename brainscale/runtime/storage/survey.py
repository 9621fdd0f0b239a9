"""What a piece of work saw in storage, so that a later command can tell cheaply that nothing has changed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from brainscale.runtime.storage import s3

T = TypeVar("T")
# By kind of question, the answer for each location. A file's stamp is taken before it is read.
Answers = dict[str, dict[str, Any]]


@dataclass
class Survey:
    ignored: tuple[str, ...]  # folders
    answers: Answers = field(default_factory=dict)
    # The stamps that an object store's listings gave, which save a request for each file.
    listed: dict[str, str | None] = field(default_factory=dict)
    # The folders' sorted names, which save a listing for each pattern.
    folders: dict[str, list[str]] = field(default_factory=dict)
    # False once something has happened that cannot be asked again, such as a failure.
    is_whole: bool = True


# Of the whole process, so that it sees into every pool of threads. Seeing too much only costs work.
_current: list[Survey] = []
_turns = threading.Lock()


@contextmanager
def surveying(*ignored: str) -> Iterator[Survey]:
    """Records what this process asks of storage, but for what lies in the `ignored` folders."""
    with _turns:
        _current.append(Survey(ignored))
        try:
            yield _current[0]
        finally:
            _current.clear()


def current(location: str) -> Survey | None:
    """The survey that is to record a question about this location."""
    for survey in _current:
        # Other servers give no stamp without a read, and their URLs may hold passwords.
        if "://" in location and not location.startswith(s3.SCHEMES):
            survey.is_whole = False
        elif not location.startswith(survey.ignored):
            return survey
    return None


def spoil(location: str) -> None:
    if survey := current(location):
        survey.is_whole = False


def listed_stamp(url: str) -> str | None:
    survey = current(url)
    return survey.listed.get(url) if survey else None


def asked(kind: str, location: str, ask: Callable[[], T]) -> T:
    """Asks, and records the first answer. A file is stamped only once in a survey."""
    survey = current(location)
    if survey is None:
        return ask()
    answers = survey.answers.setdefault(kind, {})
    if kind == "stamp" and location in answers:
        return cast(T, answers[location])
    answer = ask()
    answers.setdefault(location, answer)
    return answer

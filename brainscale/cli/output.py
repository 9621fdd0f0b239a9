"""What the commands print. Scores go to standard output, and all else to standard error."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from brainscale.errors import UserError
from brainscale.progress import console
from brainscale.storage import redact


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bar, and never reads the user's names as markup."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(redact(record.getMessage()), highlight=False)


def log_to_console() -> None:
    logger = logging.getLogger("brainscale")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)


@contextmanager
def explained(file: str) -> Iterator[None]:
    """Names the file that the keys in a message belong to."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{file}: {error}") from error


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(redact(line))


def print_scores(heads: dict[str, dict[str, Any]]) -> None:
    for name, scores in heads.items():
        print(
            f"\n{name}: {scores['n']} test {scores['level']}s; the baseline is {scores['baseline']['name']}"
        )
        print(f"  {'':<18}{'model':>10}{'baseline':>10}")
        for metric, value in scores["test"].items():
            cells = (
                "n/a" if each is None else f"{each:.3f}"
                for each in (value, scores["baseline"]["test"][metric])
            )
            print(f"  {metric:<18}" + "".join(f"{cell:>10}" for cell in cells))

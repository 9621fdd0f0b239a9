"""What the commands print. Scores go to standard output, and all else to standard error."""

import logging
import os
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


def _cell(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def print_scores(heads: dict[str, dict[str, Any]]) -> None:
    for name, scores in heads.items():
        others = [method for method in ("baseline", "covariates") if method in scores]
        folds = f" in {len(scores['folds'])} folds" if "folds" in scores else ""
        print(f"\n{name}: {scores['n']} test {scores['level']}s{folds}")
        print("".join(f"  {method}: {scores[method]['name']}\n" for method in others), end="")
        print(f"  {'':<18}{'model':>10}{'95% interval':>18}" + "".join(f"{method:>12}" for method in others))
        for metric, value in scores["test"].items():
            interval = " to ".join(map(_cell, scores["interval"][metric] or [None]))
            beside = "".join(f"{_cell(scores[method]['test'][metric]):>12}" for method in others)
            print(f"  {metric:<18}{_cell(value):>10}{interval:>18}{beside}")


def conclude(output: str, heads: dict[str, dict[str, Any]], whole: bool) -> None:
    """The scores come first, so that a fault in the report cannot hide them."""
    print_scores(heads)
    if whole and os.environ.get("RANK", "0") == "0":  # torchrun runs the command on every rank
        from brainscale.report.page import write_report

        write_report(output)

"""The commands' common arguments and output."""

import logging
import os
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from brainscale.report.text import aligned, number, score_lines
from brainscale.runtime.progress import console
from brainscale.runtime.storage import redact

# The arguments that several commands take.

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as compute.workers=2.", show_default=False),
]
MaxSteps = Annotated[
    int | None, typer.Option(min=1, help="Checkpoint and stop after this step of the schedule.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and write nothing.")]


# What the commands print. Scores go to standard output, and all else to standard error.


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bar, and never reads the user's names as markup."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(redact(record.getMessage()), highlight=False)


def log_to_console() -> None:
    logger = logging.getLogger("brainscale")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(redact(line))


def print_scores(heads: dict[str, dict[str, Any]]) -> None:
    for name, scores in heads.items():
        print_lines(["", *score_lines(name, scores)])


def print_choice(output: str, trials: Any) -> None:
    """Prints the best row of each fold, from the table that `tune` gave."""
    best = trials[trials.best == 1].drop(columns=["best", "state", "folder", "error"]).dropna(axis=1)
    rows = [[number(each) if isinstance(each, float) else str(each) for each in row] for row in best.values]
    job = f"{output.rstrip('/')}/tune/best.yaml"
    print_lines(["", *aligned([list(best.columns), *rows]), ""])
    print_lines(["These scores chose the settings, so they are too good. For a test:"])
    print_lines([f"  brainscale run {shlex.quote(job)}"])


def conclude(output: str, heads: dict[str, dict[str, Any]], whole: bool) -> None:
    """The scores come first, so that a fault in the report cannot hide them."""
    print_scores(heads)
    if heads:
        from brainscale.training.record import read_staleness

        print_lines(f"\nNot current: {fact}" for fact in read_staleness(output))
    if whole and os.environ.get("RANK", "0") == "0":  # torchrun runs the command on every rank
        from brainscale.report.page import write_report

        write_report(output)

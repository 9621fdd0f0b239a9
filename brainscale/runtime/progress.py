"""A progress bar on a terminal, and occasional plain lines in a log."""

import logging
import math
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)
console = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 15


class ProgressBar:
    def __init__(self, label: str, total: int, logs_first: bool = False) -> None:
        self._label, self._total = label, total
        self._first: tuple[float, int] | None = None
        self._logged = -math.inf if logs_first else time.monotonic()
        name, detail = (
            TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}")
        )
        columns = name, BarColumn(20), MofNCompleteColumn(), detail
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task(label, total=total, detail="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def show(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        # Timed from the first report, so that start-up and resumed work do not skew the estimate.
        started, done_before = self._first = self._first or (now, done)
        if done_before < done < self._total:
            left = (now - started) / (done - done_before) * (self._total - done)
            detail = f"{detail}  {timedelta(seconds=round(left))} left".strip()
        self._bar.update(self._task, completed=done, detail=detail)
        if not console.is_terminal and (done == self._total or now - self._logged > _SECONDS_BETWEEN_LINES):
            self._logged = now
            log.info(f"{self._label} {done}/{self._total}  {detail}".strip())

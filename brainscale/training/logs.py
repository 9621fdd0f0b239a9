"""The logs of the libraries and of each rank."""

import logging
import os
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from brainscale.errors import BrainscaleError
from brainscale.runtime import storage

log = logging.getLogger(__name__)


# What Ray, DeepSpeed and Python's warnings have to say. It goes to a file, and errors to our own log.

_LOGGERS = ("ray", "DeepSpeed", "py.warnings")
_MOST_RECORDS = 10_000


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.lines: deque[str] = deque(maxlen=_MOST_RECORDS)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))
        if record.levelno >= logging.ERROR:
            log.error(f"{record.name}: {record.getMessage()}")


@contextmanager
def collected(output: str, name: str | None) -> Iterator[None]:
    """Writes RUN/logs/TIME-NAME.log on exit, if there is a name."""
    collector, loggers = _Collector(), [logging.getLogger(each) for each in _LOGGERS]
    before = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [collector], False
        logger.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        for logger, (handlers, level, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        if name and collector.lines:
            url = storage.join(output, f"logs/{time.strftime('%Y%m%d-%H%M%S')}-{name}.log")
            with suppress(BrainscaleError):  # storage may be what failed
                storage.write(url, storage.redact("\n".join(collector.lines) + "\n").encode())


# Each rank's own output. NCCL and CUDA write their last words there, and then abort the process.

_MOST_BYTES = 2**22
_SECONDS_BETWEEN_COPIES = 30
_LAST_LINES = 15
# The stacks that Ray, torch and Python print after a fatal signal. They would push its cause out of view.
_CRASH_DUMP = re.compile(
    r'\s*$|(PC:)?\s+@ |frame #\d|\[.*\] logging\.cc|  File ".*", line \d+ in |Stack \(most|Extension modules:'
)


@dataclass(frozen=True)
class RankLog:
    path: str  # on the rank's node, where it outlasts the process
    url: str | None  # its copy in the run folder

    def read(self) -> str:
        """The end of the file. Only the rank's node can call this."""
        with open(self.path, "rb") as file:
            file.seek(max(0, os.path.getsize(self.path) - _MOST_BYTES))
            return storage.redact(file.read().decode(errors="replace"))

    def save(self, text: str) -> None:
        if self.url:
            storage.write(self.url, text.encode())

    def saved(self) -> str:
        if self.url:
            with suppress(FileNotFoundError, BrainscaleError):
                return storage.read(self.url).decode()
        return ""

    def _copy_until(self, ended: threading.Event) -> None:
        """As the rank goes, because its node may be lost."""
        copied = 0
        while not ended.wait(_SECONDS_BETWEEN_COPIES):
            size = os.path.getsize(self.path)
            if size > copied:
                with suppress(BrainscaleError):  # training notices an outage by itself
                    self.save(self.read())
                    copied = size

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Takes over the process's output for good. After a failure, the command makes the last copy."""
        with open(self.path, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger = logging.getLogger("brainscale")
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        ended = threading.Event()
        copier = threading.Thread(target=self._copy_until, args=[ended], name="rank log", daemon=True)
        copier.start()
        try:
            yield
        except Exception:
            traceback.print_exc()
            raise
        finally:
            ended.set()
            sys.stdout.flush()
            sys.stderr.flush()
        copier.join()
        with suppress(BrainscaleError):
            self.save(self.read())


def read_all(logs: dict[int, RankLog]) -> dict[int, str]:
    return {rank: log.read() for rank, log in logs.items()}


def last_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if not _CRASH_DUMP.match(line)][-_LAST_LINES:]

"""What a job on a cluster and the commands that follow it tell each other, in RUN/cluster/.

It needs no scheduler, so it works from any machine, and after the scheduler has forgotten the job.
"""

import time
from dataclasses import asdict, dataclass, field
from typing import Literal

from brainscale import storage

HEARTBEAT_SECONDS = 15
_SILENCE_SECONDS = 8 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Report:
    """The job's own account of itself."""

    state: Literal["running", "finished", "failed", "interrupted", "stopped"]
    exit_code: int | None = None
    message: str = ""
    written: float = field(default_factory=time.time)

    @property
    def is_recent(self) -> bool:
        return time.time() - self.written < _SILENCE_SECONDS


@dataclass(frozen=True)
class Journal:
    output: str
    name: str

    def url(self, suffix: str) -> str:
        return storage.join(self.output, "cluster", f"{self.name}.{suffix}")

    def report(self) -> Report | None:
        """None until the job has started."""
        try:
            return Report(**storage.read_json(self.url("json")))
        except FileNotFoundError:
            return None

    def write(self, report: Report) -> None:
        storage.write_json(self.url("json"), asdict(report))

    def log(self) -> str:
        try:
            return storage.read(self.url("log")).decode()
        except FileNotFoundError:
            return ""

    def write_log(self, text: str) -> None:
        storage.write(self.url("log"), text.encode(errors="replace"))

    def request_stop(self) -> None:
        storage.write(self.url("stop"), b"")

    def stop_requested(self) -> bool:
        return storage.exists(self.url("stop"))

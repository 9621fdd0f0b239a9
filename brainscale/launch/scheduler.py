"""The interface of a scheduler, and the files that follow a submitted job."""

import os
import subprocess
import time
from abc import abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field

from brainscale.errors import UserError
from brainscale.launch.job_request import Request
from brainscale.runtime import storage

# Files that are the user's alone, unlike those of a run folder, which others may read and write.


def path(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "brainscale", name)


def write(file: Path, content: bytes) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(mode=0o600)
    file.write_bytes(content)


# What a job on a cluster and the commands that follow it tell each other, in RUN/cluster/.
#
# It needs no scheduler, so it works from any machine, and after the scheduler has forgotten the job.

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


# What brainscale asks of a scheduler.

_LONGEST_ANSWER = 120


class SchedulerError(UserError):
    """It cannot be reached from here, does not know the job, or refuses."""


@dataclass(frozen=True)
class State:
    name: str  # in the scheduler's own words
    ended: bool
    exit_code: int | None = None
    reason: str = ""
    suspended: bool = False  # by a queue, which will start it, or by `stop`


class ScheduledJob(BaseModel):
    """The fields find the job again, and are kept in the run folder."""

    # The field, and the profile's key, that decides where the user's credentials are sent.
    route: ClassVar[str | None] = None

    name: str = Field(pattern=r"^brainscale(-[a-z0-9]+)+$")

    @classmethod
    @abstractmethod
    def render(cls, request: Request, profile: Any) -> str:
        """What `submit` would send."""

    @classmethod
    @abstractmethod
    def submit(cls, request: Request, profile: Any) -> Self: ...

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def log(self) -> str: ...

    @abstractmethod
    def cancel(self) -> None: ...

    def clean_up(self) -> None:
        """Removes what `submit` left on this machine, once the job has ended."""


def call(*command: str, text: str = "", env: dict[str, str] | None = None) -> str:
    """The output of one of the scheduler's own programs, given `text` as its input."""
    try:
        result = subprocess.run(
            command, input=text, env=env, capture_output=True, errors="replace", timeout=_LONGEST_ANSWER
        )
    except FileNotFoundError:
        raise SchedulerError(f"{command[0]} is not on the PATH. Use a machine that has it.") from None
    except subprocess.TimeoutExpired:
        raise SchedulerError(
            f"{command[0]} got no answer in {_LONGEST_ANSWER} s. Check the cluster."
        ) from None
    if result.returncode:
        raise SchedulerError(f"{command[0]} says: {' '.join(result.stderr.split()).rstrip('.')}.")
    return result.stdout

"""Ray's processes on one node, with ports that the system picks and a temporary folder of their own.

They block the signals that stop a job, because a scheduler sends those to every process, and the workers need
Ray until they have checkpointed. They end when the command does, even if it is killed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainscale import signals
from brainscale.errors import BrainscaleError

# Ray opens its folder to all users, so that lies inside a private one.
RAY_FOLDER = "r"
# Ray adds about 70 bytes to its folder's name for sockets, whose paths may have 107.
_LONGEST_TEMP_ROOT = 20
# Ray would give these fixed numbers, which a second job on the node could not have.
_PORTS = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}


@dataclass(frozen=True)
class Node:
    process: subprocess.Popen[bytes]
    folder: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            log = (self.folder / "node.log").read_text(errors="replace")
            raise BrainscaleError(f"Ray failed on {os.uname().nodename}:\n{log[-2000:]}")


@dataclass(frozen=True)
class HeadNode:
    address: str
    folder: Path

    @property
    def ray_folder(self) -> Path:
        return self.folder / RAY_FOLDER


@contextmanager
def start_node(*flags: str, **options: Any) -> Iterator[Node]:
    """The flags and options are those of `ray start`."""
    root = tempfile.gettempdir()
    folder = Path(
        tempfile.mkdtemp(prefix="bs-", dir=root if len(root.encode()) <= _LONGEST_TEMP_ROOT else "/tmp")
    )
    # A head that finds no provider in its home asks the clouds' metadata addresses for one.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    options["temp_dir"] = folder / RAY_FOLDER
    options["include_log_monitor"] = False  # each rank keeps its own log
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in (_PORTS | options).items())
    try:
        with (folder / "node.log").open("w") as log, signals.blocked():
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "brainscale.ray_runtime.keeper", str(folder), *flags],
                env={**os.environ, "HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        with process:
            yield Node(process, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def start_head(**options: Any) -> Iterator[HeadNode]:
    """Its nodes are given, so it has no autoscaler."""
    with start_node("--head", "--no-monitor", port=0, include_dashboard=False, **options) as node:
        import ray  # noqa: F401 (slow, so it is done while the head starts)

        written = node.folder / RAY_FOLDER / "ray_current_cluster"
        while not (address := written.exists() and written.read_text().strip()):
            node.check()
            time.sleep(0.05)
        yield HeadNode(address, node.folder)

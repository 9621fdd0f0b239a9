"""Starting Ray, or connecting to a cluster. No other module may."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainscale.errors import BrainscaleError
from brainscale.runtime import signals

log = logging.getLogger(__name__)


# Ray's processes on one node, with ports that the system picks and a temporary folder of their own.
#
# They block the signals that stop a job, because a scheduler sends those to every process, and the workers
# need Ray until they have checkpointed. They end when the command does, even if it is killed.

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
                [sys.executable, "-P", "-m", "brainscale.runtime.ray_keeper", str(folder), *flags],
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


# The one place that starts Ray, or connects to a cluster.
#
# By default a command gets a private, loopback-only instance that ends with it. Inside `on_cluster`, it uses
# that cluster instead.

# With usage statistics off, a head still tells Ray's server so, unless that URL is no URL.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
# Ray reads these once, when it is imported. Its processes inherit them.
SETTINGS = NO_REPORTS | {
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside any other work
    "RAY_raylet_start_wait_time_s": "180",  # Ray's 30 are too few on a busy node or a slow file system
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
# Whatever its name, this binds Ray to loopback.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Cluster:
    folder: Path  # temporary, and on this node alone
    gpus: bool  # whether the job may use them
    patience: float  # the seconds to wait for nodes that are not there


_cluster: Cluster | None = None


def cluster() -> Cluster | None:
    """None where Ray is this command's own, on this machine."""
    return _cluster


class RayRuntime(ExitStack):
    """Starts Ray when it is first needed, and stops it on exit."""

    folder: Path | None = None

    def start(self) -> Path:
        """Returns a temporary folder that lasts as long as the instance."""
        if self.folder is None:
            self.folder = _cluster.folder if _cluster else self.enter_context(_private_ray())
        return self.folder


def configure(settings: dict[str, str]) -> None:
    if "ray" in sys.modules and not settings.items() <= os.environ.items():
        raise RuntimeError("Ray was imported before brainscale could configure it.")
    os.environ.update(settings)


@contextmanager
def _private_ray() -> Iterator[Path]:
    configure(SETTINGS | LOOPBACK)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    log.info("Starting Ray")
    with start_head() as head, _connected(head):
        yield head.folder


@contextmanager
def on_cluster(head: HeadNode | None, gpus: bool, patience: float) -> Iterator[None]:
    """Without a head of our own, the cluster is the one whose Jobs API started this process."""
    global _cluster
    if head is None:
        os.environ.update(SETTINGS)
    with tempfile.TemporaryDirectory(prefix="bs-") as folder, _connected(head):
        _cluster = Cluster(Path(folder), gpus, patience)
        try:
            yield
        finally:
            _cluster = None


@contextmanager
def _connected(head: HeadNode | None) -> Iterator[None]:
    import ray

    options: dict[str, Any] = {"address": "auto"}
    if head:
        # Tasks need the user's own home, for credentials and caches.
        environment = {"env_vars": {"HOME": str(Path.home())}}
        options = {"address": head.address, "runtime_env": environment, "_temp_dir": str(head.ray_folder)}
    try:
        with signals.preserved():
            ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
        yield
    except ray.exceptions.RayError as error:
        raise BrainscaleError(f"Ray failed. Run the same command to go on. The cause: {error}") from error
    finally:
        ray.shutdown()

"""The one place that starts Ray, or connects to a cluster.

By default a command gets a private, loopback-only instance that ends with it. Inside `on_cluster`, it uses
that cluster instead.
"""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainscale import signals
from brainscale.errors import BrainscaleError
from brainscale.ray_runtime.nodes import HeadNode, start_head

log = logging.getLogger(__name__)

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

"""The one place that starts Ray: a private, loopback-only instance that ends with the command.

The head lives in a child that runs this module. The child has its own session, so that signals meant for the
command do not kill the workers before they checkpoint. It shuts Ray down when its input closes, which also
happens when the command is killed.
"""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from brainscale.errors import BrainscaleError

log = logging.getLogger(__name__)

# Ray reads these once, when it is imported. Its processes inherit them.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # whatever its name, this binds Ray to loopback
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
# Ray adds about 70 bytes to its folder's name for sockets, whose paths may have 107.
_LONGEST_TEMP_ROOT = 20


class RayRuntime(ExitStack):
    """Starts Ray when it is first needed, and stops it on exit."""

    folder: Path | None = None

    def start(self) -> Path:
        """Returns the instance's temporary folder."""
        if self.folder is None:
            self.folder = self.enter_context(_private_ray())
        return self.folder


@contextmanager
def _private_ray() -> Iterator[Path]:
    if "ray" in sys.modules and not _SETTINGS.items() <= os.environ.items():
        raise RuntimeError("Ray was imported before brainscale could confine it to this machine.")
    os.environ.update(_SETTINGS)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    log.info("Starting Ray")
    root = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="bs-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"))
    # A head that finds no provider in its home asks the clouds' metadata addresses for one.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with (
        (folder / "head.log").open("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder)],
            env={**os.environ, "HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as head,
    ):
        import ray

        assert head.stdout is not None
        if not (address := head.stdout.readline().strip()):
            errors.seek(0)
            raise BrainscaleError(f"Ray did not start:\n{errors.read()[-2000:]}")
        try:
            # Tasks need the user's own home, for credentials and caches.
            environment = {"env_vars": {"HOME": str(Path.home())}}
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env=environment)
            yield folder
        except ray.exceptions.RayError as error:
            raise BrainscaleError(f"Ray failed. Run the same command to go on. The cause: {error}") from error
        finally:
            ray.shutdown()


def _serve_head(folder: str) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # only the address goes to the parent
    import ray

    try:
        ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=folder)
        print(ray.get_runtime_context().gcs_address, file=answer, flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve_head(sys.argv[1])

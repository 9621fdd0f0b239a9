"""The child that runs `ray start --block`, and ends the node when its own input closes."""

import atexit
import os
import shutil
import signal
import sys
import threading
from typing import Any


def without_client_server(parameters: Any, head: bool) -> None:
    """It would take port 10001, and `ray start` has no flag against it."""
    parameters.ray_client_server_port = None


def _keep(folder: str, *flags: str) -> None:
    released = threading.Event()

    def wait() -> None:
        os.read(0, 1)
        released.set()
        os.kill(os.getpid(), signal.SIGTERM)  # Ray then ends the processes that it started, and no others

    @atexit.register
    def clean_up() -> None:
        # The parent may have been killed. If Ray failed instead, the parent still needs the log.
        if released.is_set():
            shutil.rmtree(folder, ignore_errors=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=wait, daemon=True).start()
    os.environ["RAY_START_HOOK"] = "brainscale.ray_runtime.keeper.without_client_server"
    os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # by then, the work is over
    from ray.scripts.scripts import cli

    cli(["start", "--block", *flags])


if __name__ == "__main__":
    _keep(*sys.argv[1:])

"""The child that runs `ray start --block`, and ends the node when its own input closes."""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

import psutil

_EXIT_SECONDS = 5


def without_client_server(parameters: Any, head: bool) -> None:
    """It would take port 10001, and `ray start` has no flag against it."""
    parameters.ray_client_server_port = None


def _end_node(folder: str) -> None:
    """By now the work is over. Ray would try SIGTERM on each process in turn, which they all block."""
    children = psutil.Process().children()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(children, _EXIT_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)  # the parent may have been killed
    os._exit(0)


def _keep(folder: str, *flags: str) -> None:
    main_thread = threading.get_ident()

    def wait() -> None:
        os.read(0, 1)
        # In the main thread, so that Ray neither starts more processes nor exits over the dead ones.
        signal.pthread_kill(main_thread, signal.SIGUSR2)

    signal.signal(signal.SIGUSR2, lambda *_: _end_node(folder))
    threading.Thread(target=wait, daemon=True).start()
    os.environ["RAY_START_HOOK"] = "brainscale.runtime.ray_keeper.without_client_server"
    from ray.scripts.scripts import cli

    cli(["start", "--block", *flags])


if __name__ == "__main__":
    _keep(*sys.argv[1:])

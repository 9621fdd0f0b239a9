"""Compiling kernels, with caches that suit read-only installs and nodes that share a folder."""

import atexit
import hashlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any


def _first_writable(*choices: str | Path | None) -> Path | None:
    for folder in map(Path, filter(None, choices)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    return None


def _own_folders() -> tuple[Path, Path]:
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(__file__).with_name("__pycache__"), Path(user, "brainscale")


def prepare_triton_cache() -> None:
    """Points Triton at a folder that can be written, if its own cannot. It compiles nothing without one.

    On a GPU, DeepSpeed writes to the same folder when it is imported.
    """
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    if _first_writable(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton")):
        return
    folder = _first_writable(*(root / "triton" for root in _own_folders()))
    if folder is None:
        folder = Path(tempfile.mkdtemp(prefix="brainscale-triton-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["TRITON_CACHE_DIR"] = str(folder)


@cache
def cache_root() -> Path | None:
    """Finds the first of Numba's own choices that can be written, if any can."""
    return _first_writable(import_module("numba").config.CACHE_DIR, *_own_folders())


@cache
def _version(sources: Path) -> str:
    """Names a folder for each kind of CPU and each state of the sources.

    In one folder, Numba gives the same file name to two CPUs that compile at the same time. It also misses
    changes to a function that is called from another file.
    """
    from numba.core.registry import cpu_target

    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for file in sorted(sources.glob("*.py")):
        digest.update(file.read_bytes())
    return f"numba-{digest.hexdigest()[:16]}"


def compiled(*signature: Any, **options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, without the GIL, and cached wherever that is possible."""
    numba = import_module("numba")  # which a machine that only trains on GPUs need not have

    def decorate(function: Any) -> Any:
        root, before = cache_root(), numba.config.CACHE_DIR
        if root:
            numba.config.CACHE_DIR = str(root / _version(Path(inspect.getfile(function)).parent))
        try:
            return numba.njit(*signature, nogil=True, cache=bool(root), **options)(function)
        finally:
            numba.config.CACHE_DIR = before

    return decorate

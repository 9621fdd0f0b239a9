"""Numba compilation, with a cache that suits read-only installs and nodes that share a folder."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

# Numba's annotations know neither its settings nor all of its options.
_numba: Any = numba


@cache
def cache_root() -> Path | None:
    """The first of Numba's own choices that can be written, if any can."""
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    choices = _numba.config.CACHE_DIR, Path(__file__).with_name("__pycache__"), Path(user, "brainscale")
    for folder in map(Path, filter(None, choices)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    return None


@cache
def _version(sources: Path) -> str:
    """Names a folder for each kind of CPU and each state of the sources.

    In one folder, Numba gives the same file name to two CPUs that compile at the same time. It also misses
    changes to a function that is called from another file.
    """
    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for file in sorted(sources.glob("*.py")):
        digest.update(file.read_bytes())
    return f"numba-{digest.hexdigest()[:16]}"


def compiled(*signature: Any, **options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, without the GIL, and cached wherever that is possible."""

    def decorate(function: Any) -> Any:
        root, before = cache_root(), _numba.config.CACHE_DIR
        if root:
            _numba.config.CACHE_DIR = str(root / _version(Path(inspect.getfile(function)).parent))
        try:
            return _numba.njit(*signature, nogil=True, cache=bool(root), **options)(function)
        finally:
            _numba.config.CACHE_DIR = before

    return decorate

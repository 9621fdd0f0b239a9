"""Importing the large libraries quickly."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Triton reports a leak at exit unless its objects can be collected.
atexit.register(gc.unfreeze)


@contextmanager
def lasting() -> Iterator[None]:
    """What is made here lives as long as the process, so the garbage collector need not search it."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()

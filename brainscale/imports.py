"""Importing the large libraries quickly, in the processes that are brainscale's own."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib import import_module
from inspect import unwrap
from typing import Any

_claimed = False


def claim_process() -> None:
    """For the command and the workers. In a user's process, `lasting` leaves the garbage collector alone."""
    global _claimed
    if not _claimed:
        atexit.register(_before_exit)
    _claimed = True


def _before_exit() -> None:
    """Collecting everything takes most of a second, but Triton reports a leak unless that is done."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def has_no_threads() -> bool:
    """Python cannot count OpenMP's threads, so the libraries that start them must not be loaded yet."""
    return threading.active_count() == 1 and not {"torch", "sklearn"} & sys.modules.keys()


@contextmanager
def lasting() -> Iterator[None]:
    """What is made here lives as long as the process, so the garbage collector need not search it."""
    if not _claimed:
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()


def _until_compiler_loads(plain: Callable[..., Any], guarded: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(guarded)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (guarded if "torch._dynamo" in sys.modules else plain)(*arguments, **keywords)

    return call


def _spare_compiler() -> None:
    """torch and DeepSpeed load torch's compiler, which takes as long as torch, only to say what it must skip.

    Until something else has loaded it, nothing is being compiled, and their plain functions do the same.
    """
    import torch
    from torch.optim import Adam, Optimizer

    library: Any = torch
    guard = library._disable_dynamo

    def lazy_guard(function: Any = None, recursive: bool = True) -> Any:
        if function is None:
            return partial(lazy_guard, recursive=recursive)
        return _until_compiler_loads(function, guard(function, recursive))

    library._disable_dynamo = lazy_guard
    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        setattr(Optimizer, name, lazy_guard(unwrap(getattr(Optimizer, name))))
    # Its guard also switches gradients off.
    library.optim.Adam.step = _until_compiler_loads(torch.no_grad()(unwrap(Adam.step)), Adam.step)


def _import_without(module: str, unwanted: str) -> None:
    """For a module that uses `unwanted` only where it is installed."""
    if unwanted in sys.modules:
        return
    sys.modules[unwanted] = None  # type: ignore[assignment]
    try:
        import_module(module)
    finally:
        del sys.modules[unwanted]


@contextmanager
def for_training() -> Iterator[None]:
    """As `lasting`, around the first import of DeepSpeed. It leaves out what training does not use."""
    with lasting():
        if _claimed and "deepspeed" not in sys.modules:
            _spare_compiler()
            _import_without("deepspeed", "mlflow")  # for its autotuner
            if os.environ.get("DS_ACCELERATOR") == "cpu":
                _import_without("deepspeed.ops.triton_ops", "triton")
        yield

"""Keeping a ZeRO-3 worker's resident memory to its share of a large model."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from brainscale.errors import StorageError

# Smaller weights stay in memory, since each file takes a descriptor.
_LEAST_PAGED_BYTES = 2**22
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, with the bytes that each is set to.
_MALLOC_OPTIONS = {-1: 2**26, -3: 2**22}


def _in_a_file(parameter: nn.Parameter) -> mmap.mmap:
    try:
        with tempfile.TemporaryFile() as file:
            # On a full disk, a write to a page that has no room yet would kill the process.
            os.posix_fallocate(file.fileno(), 0, parameter.nbytes)
            pages = mmap.mmap(file.fileno(), parameter.nbytes)
    except OSError as error:
        raise StorageError(
            f"Cannot keep the initial weights in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "folder with room for 4 bytes a parameter for each worker of the machine."
        ) from error
    parameter.data = (
        torch.frombuffer(pages, dtype=parameter.dtype).view(parameter.shape).copy_(parameter.data)
    )
    return pages


@contextmanager
def paged_weights() -> Iterator[None]:
    """The large weights of the modules that are built inside lie in temporary files, and not in memory.

    They are ordinary tensors. So any code initialises them as it always does, to the same values for any
    number of workers. A weight's file goes when ZeRO has taken this rank's partition of it.
    """
    mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def release() -> None:
        for pages in mapped:
            pages.madvise(mmap.MADV_DONTNEED)  # the file keeps what was written

    def page(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and parameter.is_cpu and parameter.nbytes >= _LEAST_PAGED_BYTES:
            release()
            mapped.add(_in_a_file(parameter))

    with nn.modules.module.register_module_parameter_registration_hook(page):
        yield
    release()


def return_freed_memory() -> None:
    """For the whole process. glibc would keep freed blocks of up to 32 MB in its heap, where the weights and
    gradients that ZeRO-3 gathers and frees at each layer leave holes that add up to several models."""
    libc = ctypes.CDLL(None)
    for option, value in _MALLOC_OPTIONS.items():
        libc.mallopt(option, value)

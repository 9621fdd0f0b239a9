"""What a worker of a large model asks of glibc and Linux, to keep its resident memory to its share."""

import ctypes
import mmap

import torch

_LIBC = ctypes.CDLL(None)
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, with the bytes that each is set to.
_MALLOC_OPTIONS = {-1: 2**26, -3: 2**22}


def return_freed_memory() -> None:
    """For the whole process. glibc would keep freed blocks of up to 32 MB in its heap, where the weights and
    gradients that ZeRO-3 gathers and frees at each layer leave holes that add up to several models."""
    for option, value in _MALLOC_OPTIONS.items():
        _LIBC.mallopt(option, value)
    _LIBC.malloc_trim(0)


def drop_pages(storage: torch.UntypedStorage) -> None:
    """Of a shared mapping of a file, which keeps what was written. Any other memory would be zeroed."""
    _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)

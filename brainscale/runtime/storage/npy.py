"""Reading .npy files from any thread."""

import io
import math
import threading
from functools import lru_cache

import numpy as np

# NumPy refuses a header longer than 10,000 bytes.
LONGEST_HEADER = 2**14
# It parses with `ast`, which in Python 3.11 fails now and then when two threads use it (CPython gh-106905).
_PARSER = threading.Lock()


@lru_cache(1024)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file, formats = io.BytesIO(header), np.lib.format
    read = (
        formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    )
    with _PARSER:
        return read(file)


def _header(start: bytes) -> bytes:
    """After the magic string and the version comes the length of the rest."""
    end = 10 if start[6:7] == b"\1" else 12
    return start[: min(end + int.from_bytes(start[8:end], "little"), LONGEST_HEADER)]


def layout(start: bytes) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type, from the file's first bytes."""
    shape, _, dtype = _parse(_header(start))
    return shape, dtype


def load(data: bytes) -> np.ndarray:
    """A read-only view, so nothing is allocated on the header's word."""
    shape, is_fortran, dtype = _parse(header := _header(data))
    values = np.frombuffer(data, dtype, math.prod(shape), len(header))
    return values.reshape(shape, order="F" if is_fortran else "C")

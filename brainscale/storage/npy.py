"""The header of a .npy file, from any thread."""

import io
import threading

import numpy as np

# NumPy refuses a header longer than 10,000 bytes.
LONGEST_HEADER = 2**14
# It parses with `ast`, which in Python 3.11 fails now and then when two threads use it (CPython gh-106905).
_PARSER = threading.Lock()


def layout(start: bytes) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type, from the file's first bytes."""
    file, formats = io.BytesIO(start), np.lib.format
    read = (
        formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    )
    with _PARSER:
        shape, _, dtype = read(file)
    return shape, dtype

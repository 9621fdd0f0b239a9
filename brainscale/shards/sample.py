"""A sample, and its bytes: three members of a WebDataset tar. A shard is these, joined end to end."""

import io
import json
import math
import tarfile
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from brainscale.storage import npy

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
# Three headers, the JSON, and the arrays' headers and padding, on average.
SAMPLE_OVERHEAD = 11 * tarfile.BLOCKSIZE // 2
# What `np.save` writes before an array of three axes.
_NPY_HEADER = 128
# Of a tar header, in octal. tarfile would take longer over the headers than all the rest of decoding does.
_SIZE_FIELD = slice(124, 135)


@dataclass(frozen=True)
class Sample:
    key: str
    signal: np.ndarray  # windows × units × time
    neighbours: np.ndarray  # windows × units × k, -1 where there is none
    present: np.ndarray  # units; False where the recording has no signal
    repetition_time: float = field(default=math.nan, kw_only=True)  # in seconds, where it is known

    @property
    def nbytes(self) -> int:
        return self.signal.nbytes + self.neighbours.nbytes + self.present.nbytes


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


def encode(sample: Sample, about: dict[str, Any]) -> bytes:
    members = {
        "signal.npy": _npy(sample.signal),
        "neighbours.npy": _npy(sample.neighbours),
        "json": json.dumps(about | {"missing_units": np.flatnonzero(~sample.present).tolist()}).encode(),
    }
    blocks = []
    for extension, data in members.items():
        member = tarfile.TarInfo(f"{sample.key}.{extension}")
        member.size = len(data)
        blocks += [member.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(blocks)


# Parsing a header takes longer than copying a megabyte.
_layout = lru_cache(1024)(npy.layout)


def _array(data: memoryview) -> np.ndarray:
    shape, dtype = _layout(bytes(data[:_NPY_HEADER]))
    return np.frombuffer(data[_NPY_HEADER:], dtype).reshape(shape).copy()


def decode(key: str, data: bytes | memoryview, repetition_time: float = math.nan) -> Sample:
    """Of bytes that have passed their checksum. Runs and unpickles nothing."""
    members, rest = [], memoryview(data)
    while rest:
        size = int(bytes(rest[_SIZE_FIELD]), 8)
        members.append(rest[tarfile.BLOCKSIZE :][:size])
        rest = rest[tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE :]
    signal, neighbours = map(_array, members[:2])
    present = np.ones(signal.shape[1], bool)
    present[json.loads(bytes(members[2]))["missing_units"]] = False
    return Sample(key, signal, neighbours, present, repetition_time=repetition_time)

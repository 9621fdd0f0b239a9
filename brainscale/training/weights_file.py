"""A model's safetensors file, written a tensor at a time. The library's writer needs them all at once."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from brainscale import storage
from brainscale.training.paging import release


@dataclass(frozen=True)
class Weights:
    """A state dict whose values are fetched one by one. Under ZeRO, every rank has to fetch them all."""

    like: dict[str, Tensor]  # of the same shapes and types, on any device
    values: Iterator[Tensor]  # in that order

    @classmethod
    def of(cls, state: dict[str, Tensor]) -> Self:
        return cls(state, iter(state.values()))


def header_bytes(entries: dict[str, dict[str, object]]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _type_name(dtype: torch.dtype) -> str:
    return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


def write_weights(url: str, weights: Weights) -> str:
    """Returns the file's checksum."""
    entries: dict[str, dict[str, object]] = {}
    starts, size = {}, 0
    # The widest types come first, so that every tensor is aligned.
    for name, like in sorted(weights.like.items(), key=lambda item: -item[1].itemsize):
        starts[name] = size
        size += like.nbytes
        offsets = [starts[name], size]
        entries[name] = {"dtype": _type_name(like.dtype), "shape": like.shape, "data_offsets": offsets}
    header = header_bytes(entries)
    with storage.writing(url) as file:
        file.write(header)
        for name, value in zip(weights.like, weights.values, strict=True):
            file.seek(len(header) + starts[name])
            file.write(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            release(value)
        file.flush()
        return storage.file_checksum(file.name)

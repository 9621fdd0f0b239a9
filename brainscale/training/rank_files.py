"""One rank's checkpoint file: safetensors, cut into blocks that can be read and checked one by one.

A block is up to `_BLOCK_VALUES` consecutive elements of one parameter, once for each kind of state.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from brainscale import storage
from brainscale.jobs.checkpoint_folder import Block, RankFile
from brainscale.training.partitions import Partition
from brainscale.training.weights_file import header_bytes

# A rank that loads another layout reads at most this much too many, at each end of each partition.
_BLOCK_VALUES = 2**18
_READ_THREADS = 8


def pack(partitions: dict[str, Partition], kinds: list[str]) -> tuple[bytearray, list[Block]]:
    """The file's bytes, which are the only copy that is made of the state.

    safetensors' own writer makes two: 387 MiB at its peak for 192 MiB of state, where this takes 194.
    """
    header: dict[str, dict[str, object]] = {}
    blocks, size = [], 0
    for name, partition in partitions.items():
        for offset in range(partition.offset, partition.offset + partition.count, _BLOCK_VALUES):
            count = min(_BLOCK_VALUES, partition.offset + partition.count - offset)
            blocks.append(Block(name, offset, count, size))
            for kind in kinds:
                offsets = [size, size + 4 * count]
                header[f"{name}/{kind}@{offset}"] = {
                    "dtype": "F32",
                    "shape": [count],
                    "data_offsets": offsets,
                }
                size += 4 * count
    head = header_bytes(header)
    data = bytearray(len(head) + size)
    data[: len(head)] = head
    blocks = [block._replace(start=block.start + len(head)) for block in blocks]
    for block in blocks:
        partition = partitions[block.parameter]
        rows = torch.frombuffer(data, dtype=torch.float32, count=len(kinds) * block.count, offset=block.start)
        for kind, row in zip(kinds, rows.view(len(kinds), -1), strict=True):
            row.copy_(partition.tensors[kind].narrow(0, block.offset - partition.offset, block.count))
    return data, blocks


def describe(data: bytearray, blocks: list[Block], kinds: list[str]) -> RankFile:
    """The file's entry in the manifest."""
    view, header = memoryview(data), blocks[0].start if blocks else len(data)
    return RankFile(
        size=len(data),
        header=(header, storage.checksum(view[:header])),
        blocks=[b._replace(checksum=storage.checksum(view[b.start : b.end(len(kinds))])) for b in blocks],
    )


def _overlapping(
    partitions: dict[str, Partition], files: dict[str, RankFile]
) -> Iterator[tuple[str, Block, range]]:
    for url, entry in files.items():
        for block in entry.blocks:
            partition = partitions[block.parameter]
            if common := range(
                max(block.offset, partition.offset),
                min(block.offset + block.count, partition.offset + partition.count),
            ):
                yield url, block, common


def read_into(partitions: dict[str, Partition], files: dict[str, RankFile], kinds: list[str]) -> None:
    """Fills the partitions from the blocks that overlap them, whatever layout wrote `files`."""

    def read(item: tuple[str, Block, range]) -> None:
        url, block, common = item
        data = storage.read_checked(url, block.checksum, block.start, block.end(len(kinds)))
        rows = np.frombuffer(data, np.float32).reshape(len(kinds), -1)
        partition, first = partitions[block.parameter], common.start - block.offset
        for kind, row in zip(kinds, torch.tensor(rows[:, first : first + len(common)]), strict=True):
            partition.tensors[kind].narrow(0, common.start - partition.offset, len(common)).copy_(row)

    with ThreadPoolExecutor(_READ_THREADS) as pool:
        list(pool.map(read, _overlapping(partitions, files)))

"""Checkpoints that resume on any number of workers."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from brainscale.config.job import Pretrain, Stage
from brainscale.errors import DamagedError
from brainscale.runtime import storage
from brainscale.runtime.storage.lease import Lease
from brainscale.training import run_folder
from brainscale.training.buffers import Buffers
from brainscale.training.engine import Engine, Partition
from brainscale.training.paging import header_bytes
from brainscale.training.run_folder import Best, Block, CheckpointFolder, Manifest, RankFile, check_header

log = logging.getLogger(__name__)


# One rank's checkpoint file: safetensors, cut into blocks that can be read and checked one by one.
#
# A block is up to `_BLOCK_VALUES` consecutive elements of one parameter, once for each kind of state.

# A rank that loads another layout reads at most this much too many, at each end of each partition.
_BLOCK_VALUES = 2**18
_READ_THREADS = 8


def pack_rank_file(partitions: dict[str, Partition], kinds: list[str]) -> tuple[bytearray, list[Block]]:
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


def describe_rank_file(data: bytearray, blocks: list[Block], kinds: list[str]) -> RankFile:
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


# Saving and restoring a stage's state. Uploads and metrics go through one thread, behind the training.


def _buffers_file(rank: int) -> str:
    return f"buffers-{rank:05d}.safetensors"


class BestWeights:
    """This rank's part of the model that validated best. It travels in every checkpoint."""

    def __init__(self, engine: Engine, buffers: Buffers) -> None:
        self._engine, self._buffers = engine, buffers
        self.found: Best | None = None
        self.values: dict[str, Tensor] = {
            name: partition.tensors["value"].to("cpu", copy=True)
            for name, partition in engine.partitions().items()
        }
        # A buffer may change for the first time after the best step.
        self.buffers: dict[str, Tensor] = {
            name: buffer.to("cpu", copy=True).contiguous()
            for name, buffer in engine.model.named_buffers()
            if name not in engine.frozen
        }

    def offer(self, step: int, loss: float) -> None:
        if self.found is None or loss < self.found.loss:
            self.found = Best(step=step, loss=loss)
            for name, partition in self._engine.partitions().items():
                self.values[name].copy_(partition.tensors["value"])
            self.buffers |= self._buffers.changed()

    def apply(self) -> None:
        if self.found is not None:
            for name, partition in self._engine.partitions().items():
                partition.tensors["value"].copy_(self.values[name])
            self._engine.adopt_partitions(self.found.step)
            self._buffers.load(self.buffers)


class Checkpoints:
    """Writes and reads a stage's checkpoints. With `keeps_best`, they hold its best weights too."""

    def __init__(
        self, url: str, stage: Stage, settings: dict[str, Any], lease: Lease, engine: Engine, keeps_best: bool
    ) -> None:
        self._url, self._stage, self._settings, self._lease = url, stage, settings, lease
        self._engine, self._ranks = engine, engine.ranks
        self.buffers = Buffers(engine.model, engine.ranks)
        self.best = BestWeights(engine, self.buffers) if keeps_best else None
        self._folder = CheckpointFolder(url)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: object) -> None:
        # Also after a failure, so that the last good checkpoint is committed.
        self._thread.shutdown()
        if failure is None:
            self.raise_failures()

    def _partitions(self) -> tuple[dict[str, Partition], list[str]]:
        partitions = self._engine.partitions()
        if self.best is not None:
            for name, partition in partitions.items():
                partition.tensors["best"] = self.best.values[name]
        return partitions, list(next(iter(partitions.values())).tensors)

    def restore(self) -> int:
        """Loads the newest checkpoint that is complete and sound, and returns its step, or 0 without any.

        Where there are checkpoints and none can be used, it stops, so that they are not overwritten.
        """
        ranks = self._ranks
        lost = []
        for step in ranks.exchange(self._folder.steps() if ranks.rank == 0 else None)[0]:
            manifest, problem, buffers = None, None, {}
            try:
                if manifest := self._folder.manifest(step):
                    self._read(step, manifest)
                    buffers = self._read_buffers(step, manifest)
            except DamagedError as error:
                problem = str(error)
            outcomes = ranks.exchange((manifest is not None, problem))
            complete = [found for found, _ in outcomes]
            if problems := [problem for _, problem in outcomes if problem]:
                log.warning(f"The checkpoint of step {step} is damaged and will not be used: {problems[0]}")
                lost.append(problems[0])
            elif manifest and all(complete):
                self._engine.adopt_partitions(step)
                self.buffers.load(buffers.get("value", {}))
                if self.best is not None:
                    self.best.found = manifest.best
                    self.best.buffers |= buffers.get("best", {})
                return step
            elif any(complete):
                lost.append(f"rank {complete.index(False)} cannot see {self._folder.url(step)}")
            elif step > self._stage.checkpoint_every:  # so an earlier one was committed
                lost.append(f"{self._folder.url(step)} has no manifest")
        if lost:
            raise DamagedError(
                f"None of the checkpoints in {self._url} can be used: {lost[0]}. They are untouched. "
                "Check the storage and its mounts, or move that folder away to start the stage again."
            )
        return 0

    def _read(self, step: int, manifest: Manifest) -> None:
        files = {self._folder.url(step, name): entry for name, entry in manifest.files.items()}
        for url in list(files)[self._ranks.rank :: self._ranks.size]:
            check_header(url, files[url])
        read_into(self._partitions()[0], files, manifest.kinds)

    def _read_buffers(self, step: int, manifest: Manifest) -> dict[str, dict[str, Tensor]]:
        """Reads this rank's buffers by kind and name, or rank 0's after a change in the number of ranks."""
        name = _buffers_file(self._ranks.rank if len(manifest.files) == self._ranks.size else 0)
        found: dict[str, dict[str, Tensor]] = {}
        if name in manifest.buffers:
            data = storage.read_checked(self._folder.url(step, name), manifest.buffers[name])
            for key, tensor in safetensors.torch.load(data).items():
                buffer, _, kind = key.rpartition("/")
                found.setdefault(kind, {})[buffer] = tensor
        return found

    def _packed_buffers(self) -> bytes | None:
        changed, best = self.buffers.changed(), self.best.buffers if self.best else {}
        tensors = {f"{name}/value": buffer for name, buffer in changed.items()}
        tensors |= {f"{name}/best": best[name] for name in changed if name in best}
        return safetensors.torch.save(tensors) if tensors else None

    @property
    def best_step(self) -> int | None:
        return self.best.found.step if self.best and self.best.found else None

    def offer_as_best(self, step: int, loss: float) -> None:
        if self.best is not None:
            self.best.offer(step, loss)

    def save(self, step: int, lines: list[run_folder.Line]) -> None:
        """Returns once the state is copied. It first waits for the save before, so there is only one copy."""
        self.raise_failures(wait=True)
        partitions, kinds = self._partitions()
        manifest = Manifest(
            settings=self._settings,
            best=self.best.found if self.best else None,
            kinds=kinds,
            shapes={name: list(shape) for name, shape in self._engine.shapes.items()},
        )
        name, (data, blocks) = f"rank-{self._ranks.rank:05d}.safetensors", pack_rank_file(partitions, kinds)
        buffers, buffers_name = self._packed_buffers(), _buffers_file(self._ranks.rank)

        def upload() -> dict[str, Any]:
            self._write_metrics(lines)  # first, so that a committed step always has its lines
            storage.write(self._folder.url(step, name), data)
            if buffers:
                storage.write(self._folder.url(step, buffers_name), buffers)
            return {
                "files": {name: describe_rank_file(data, blocks, kinds).model_dump(mode="json")},
                "buffers": {buffers_name: storage.checksum(buffers)} if buffers else {},
            }

        self._pending.append(self._thread.submit(self._commit, step, manifest, upload))

    def _commit(self, step: int, manifest: Manifest, upload: Callable[[], dict[str, Any]]) -> None:
        uploaded = self._ranks.together(upload, background=True)
        for part in uploaded:
            manifest.files |= {name: RankFile(**entry) for name, entry in part["files"].items()}
            manifest.buffers |= part["buffers"]

        def commit() -> None:
            if self._ranks.rank == 0:
                self._lease.check()
                self._folder.commit(step, manifest)
                stable = self._stage.stable_steps if isinstance(self._stage, Pretrain) else 0
                self._folder.prune(step, self._stage.keep_last, self._stage.keep_every, stable)

        # No rank begins the next checkpoint before this one is committed.
        self._ranks.together(commit, background=True)

    def write_metrics(self, lines: list[run_folder.Line]) -> None:
        if self._ranks.rank == 0:
            self._pending.append(self._thread.submit(self._write_metrics, lines))

    def _write_metrics(self, lines: list[run_folder.Line]) -> None:
        self._lease.check()
        if self._ranks.rank == 0:
            run_folder.write_segment(self._url, lines)

    def raise_failures(self, wait: bool = False) -> None:
        while self._pending and (wait or self._pending[0].done()):
            self._pending.popleft().result()

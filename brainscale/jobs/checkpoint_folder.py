"""A stage's checkpoints, as far as their manifests go. One is complete once it has its manifest."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from brainscale import storage
from brainscale.errors import DamagedError

FORMAT, FORMAT_VERSION = "brainscale-checkpoint", 2


class Block(NamedTuple):
    parameter: str
    offset: int
    count: int  # type: ignore[assignment]
    start: int  # in the file
    checksum: str = ""

    def end(self, kinds: int) -> int:
        return self.start + 4 * kinds * self.count


class RankFile(BaseModel):
    size: int
    header: tuple[int, str]  # its length and checksum
    blocks: list[Block]


class Best(BaseModel):
    """The step that has validated best."""

    step: int
    loss: float


class Manifest(BaseModel):
    settings: dict[str, Any]
    best: Best | None
    kinds: list[str]
    shapes: dict[str, list[int]]
    files: dict[str, RankFile] = {}
    buffers: dict[str, str] = {}  # the checksum of each rank's file of buffers, if it has one


def check_header(url: str, file: RankFile) -> None:
    size, checksum = file.header
    storage.read_checked(url, checksum, 0, size)
    if storage.info(url)["size"] != file.size:
        raise DamagedError(f"{url} has the wrong size")


@dataclass(frozen=True)
class CheckpointFolder:
    stage_url: str

    def url(self, step: int, *names: str) -> str:
        return storage.join(self.stage_url, f"checkpoints/step-{step:08d}", *names)

    def steps(self) -> list[int]:
        """Newest first, complete or not."""
        names = storage.names(storage.join(self.stage_url, "checkpoints"))
        return sorted((int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name)), reverse=True)

    def is_committed(self, step: int) -> bool:
        return storage.exists(self.url(step, "manifest.json"))

    def manifest(self, step: int) -> Manifest | None:
        """None for an incomplete checkpoint."""
        url = self.url(step, "manifest.json")
        try:
            manifest = storage.read_json(url)
        except FileNotFoundError:
            return None
        # Checked before the version, so that a flipped bit is not taken for a later release.
        if not isinstance(manifest, dict) or manifest.pop("checksum", None) != storage.digest(manifest):
            raise DamagedError(f"{url} fails its checksum")
        storage.check_format(manifest, url, FORMAT, FORMAT_VERSION, oldest=1)
        return Manifest.model_validate(manifest)

    def newest_manifest(self) -> Manifest | None:
        """Reads that of the newest checkpoint that is complete and whose manifest is sound."""
        for step in self.steps():
            with suppress(DamagedError):
                if manifest := self.manifest(step):
                    return manifest
        return None

    def commit(self, step: int, manifest: Manifest) -> None:
        # An earlier try at this step may have had more workers.
        for name in set(storage.names(self.url(step))) - {*manifest.files, *manifest.buffers}:
            storage.remove(self.url(step, name))
        values = {"format": FORMAT, "format_version": FORMAT_VERSION, "step": step}
        values |= manifest.model_dump(mode="json")
        storage.write(
            self.url(step, "manifest.json"),
            json.dumps(values | {"checksum": storage.digest(values)}).encode(),
        )

    def withdraw(self, step: int) -> None:
        storage.remove(self.url(step, "manifest.json"))

    def prune(self, newest: int, keep_last: int, keep_every: int | None) -> None:
        """Keeps `newest`, the complete ones before it up to `keep_last` in all, and the milestones."""
        kept = 1
        for step in self.steps():
            milestone = keep_every is not None and step % keep_every == 0
            if step >= newest or (milestone and kept >= keep_last):
                continue
            if kept < keep_last and self.is_committed(step):
                kept += 1
            else:
                self.withdraw(step)
                storage.remove_folder(self.url(step))

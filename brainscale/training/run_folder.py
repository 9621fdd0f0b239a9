"""A run's folder: its stages, the manifests of their checkpoints, and their metrics."""

import io
import json
import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from brainscale.config.job import Job
from brainscale.errors import DamagedError
from brainscale.runtime import storage

# The runs and stages that a job's output holds. `status` needs no more, so this imports little.

PRETRAIN = "pretrain"
# Within a head's folder, that of its network's second training.
REFIT = "refit"


def _subfolders(folder: str, prefix: str = "") -> list[str]:
    return [storage.join(folder, name) for name in storage.names(folder) if name.startswith(prefix)]


def fold_folders(output: str) -> list[str]:
    """The runs below a job's output: `fold-K`, `seed-N` or `seed-N/fold-K`. A job of one run has none."""
    seeds = _subfolders(output, "seed-")
    return _subfolders(output, "fold-") + [
        run for seed in seeds for run in _subfolders(seed, "fold-") or [seed]
    ]


def control_stages(job: Job, name: str) -> dict[str, str]:
    """Names the stage of each of a head's controls. It is the head's own where nothing would differ."""
    head, own = job.head(name), f"finetune/{name}"
    random = own if head.init == "scratch" else f"{own}/controls/random_encoder"
    return {"random_encoder": random, "no_scans": f"{own}/controls/no_scans"} if head.controls else {}


def possible_stages(output: str) -> list[str]:
    """Pretraining, and each head and control that has a folder, whether or not the job still names it."""
    stages = [PRETRAIN]
    for name in storage.names(storage.join(output, "finetune")):
        if "." not in name:
            controls = storage.names(storage.join(output, "finetune", name, "controls"))
            stages += [f"finetune/{name}", *(f"finetune/{name}/controls/{each}" for each in controls)]
    return stages


def training_urls(stage_url: str) -> list[str]:
    """Where a stage has metrics and checkpoints: its own folder, and that of a refit that has begun."""
    refit = storage.join(stage_url, REFIT)
    return [stage_url, refit] if storage.names(refit) else [stage_url]


def head_of(stage: str) -> tuple[str, str | None]:
    """The head's name in a stage `finetune/NAME` or one below it, and the control if the stage is one."""
    path, _, control = stage.removeprefix("finetune/").partition("/controls/")
    return path.partition("/")[0], control or None


def permutation_stage(name: str) -> str:
    """All of a head's permutations are one stage. Its folder holds only the one that is under way."""
    return f"finetune/{name}/permutations"


def read_permutations(stage_url: str) -> list[dict[str, Any]]:
    """Reads the scores of those that are finished: `test`, and each member's in `members`."""
    return storage.read_json(f"{stage_url}.json") if storage.exists(f"{stage_url}.json") else []


def member_table(member: str) -> str:
    """Names a member's test predictions within its head's folder."""
    return f"members/{member}.tsv"


def is_finished(stage_url: str) -> bool:
    """A model's config.json is written last."""
    return storage.exists(storage.join(stage_url, "model", "config.json"))


# A stage's checkpoints, as far as their manifests go. One is complete once it has its manifest.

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

    def prune(self, newest: int, keep_last: int, keep_every: int | None, stable: int = 0) -> None:
        """Keeps `newest`, the complete ones before it up to `keep_last` in all, and the milestones.

        The last one up to the step `stable` is a milestone too, since a lengthened run goes back to it.
        """
        kept, steps = 1, self.steps()
        last_stable = next((step for step in steps if step <= stable and self.is_committed(step)), None)
        for step in steps:
            milestone = step == last_stable or (keep_every is not None and step % keep_every == 0)
            if step >= newest or (milestone and kept >= keep_last):
                continue
            if kept < keep_last and self.is_committed(step):
                kept += 1
            else:
                self.withdraw(step)
                storage.remove_folder(self.url(step))


# A stage's metrics as TensorBoard reads them. Like the lines, they are written in segments, then joined.

_PREFIX = "events.out.tfevents."
# A record is its length in 8 bytes, a checksum, the event, and another checksum.
_HEAD, _TAIL = 12, 4


def _events_url(stage_url: str, step: int) -> str:
    return storage.join(stage_url, f"tensorboard/{_PREFIX}{step:010d}")


def _write_events(stage_url: str, lines: list[dict[str, Any]]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer, clock = RecordWriter(buffer := io.BytesIO()), time.time() - sum(line["seconds"] for line in lines)
    for line in lines:
        event = Event(wall_time=(clock := clock + line["seconds"]), step=line["step"])
        for name in (name for name in line if name != "step"):
            event.summary.value.add(tag=name, simple_value=line[name])
        writer.write(event.SerializeToString())
    storage.write(_events_url(stage_url, lines[0]["step"]), buffer.getvalue())


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each one's step and bytes. They are not written anew, because TensorBoard's checksum is slow."""
    from tensorboard.compat.proto.event_pb2 import Event

    start = 0
    while start < len(data):
        end = start + _HEAD + struct.unpack_from("<Q", data, start)[0] + _TAIL
        yield Event.FromString(data[start + _HEAD : end - _TAIL]).step, data[start:end]
        start = end


def _join_events(stage_url: str, last_step: int | None) -> None:
    folder = storage.join(stage_url, "tensorboard")
    urls = [storage.join(folder, name) for name in storage.names(folder) if name.startswith(_PREFIX)]
    by_step = dict(record for url in urls for record in _records(storage.read(url)))
    kept = [by_step[step] for step in sorted(by_step) if last_step is None or step <= last_step]
    if kept:
        storage.write(_events_url(stage_url, 0), b"".join(kept))
    for url in set(urls) - {_events_url(stage_url, 0) if kept else None}:
        storage.remove(url)


# A stage's metrics.jsonl. Object stores cannot append, so lines go to segments that are joined later.

Line = dict[str, Any]


def _encode(lines: list[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _segments(stage_url: str) -> list[str]:
    folder = storage.join(stage_url, "metrics")
    return [storage.join(folder, name) for name in storage.names(folder) if name.endswith(".jsonl")]


def write_segment(stage_url: str, lines: list[Line]) -> None:
    if lines:
        storage.write(storage.join(stage_url, f"metrics/from-{lines[0]['step']:08d}.jsonl"), _encode(lines))
        _write_events(stage_url, lines)


def read_metrics(stage_url: str) -> list[Line]:
    """Each step once, with the segments of a live or killed job."""
    by_step: dict[int, Line] = {}
    for url in [storage.join(stage_url, "metrics.jsonl"), *_segments(stage_url)]:
        with suppress(FileNotFoundError):
            by_step |= {line["step"]: line for line in map(json.loads, storage.read(url).splitlines())}
    return [by_step[step] for step in sorted(by_step)]


def join_segments(stage_url: str, last_step: int | None = None) -> None:
    """Steps after `last_step` are dropped, because a resumed run takes them again."""
    lines = [line for line in read_metrics(stage_url) if last_step is None or line["step"] <= last_step]
    storage.write(storage.join(stage_url, "metrics.jsonl"), _encode(lines))
    _join_events(stage_url, last_step)
    storage.remove_folder(storage.join(stage_url, "metrics"))


def read_resumes(stage_url: str) -> list[int]:
    """The steps after which training was taken up again."""
    url = storage.join(stage_url, "resumes.json")
    return storage.read_json(url) if storage.exists(url) else []


def note_resume(stage_url: str, step: int) -> None:
    storage.write_json(storage.join(stage_url, "resumes.json"), sorted({*read_resumes(stage_url), step}))

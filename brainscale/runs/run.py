"""One job on one split of one store version, and what its folder says has been done."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

from brainscale import storage
from brainscale.config.job import Job
from brainscale.errors import DamagedError
from brainscale.inference.model_config import read_config
from brainscale.runs.checkpoint_folder import CheckpointFolder
from brainscale.runs.lease import Lease

PRETRAIN = "pretrain"


def stage_names(job: Job) -> list[str]:
    """Each is also the stage's folder within the run."""
    return [PRETRAIN] * (job.pretrain is not None) + [f"finetune/{name}" for name in job.finetune]


def stage_settings(job: Job, stage: str) -> dict[str, Any]:
    """The part of the job that decides a stage's result."""
    settings = job.model_dump(mode="json", include={"seed", "split", "model"})
    head = job.finetune.get(stage.removeprefix("finetune/")) if stage != PRETRAIN else None
    if job.pretrain is not None and (head is None or job.starts_pretrained(head)):
        settings["pretrain"] = job.pretrain.settings()
    if head is not None:
        settings["finetune"] = {stage.removeprefix("finetune/"): head.settings()}
    return settings


def recorded_settings(stage_url: str) -> dict[str, Any] | None:
    """What a stage has been trained with, or None if it has left neither a model nor a checkpoint."""
    if config := read_config(storage.join(stage_url, "model")):
        return config["settings"]
    checkpoints = CheckpointFolder(stage_url)
    for step in checkpoints.steps():
        with suppress(DamagedError):
            if manifest := checkpoints.manifest(step):
                return manifest["settings"]
    return None


def is_finished(stage_url: str) -> bool:
    return read_config(storage.join(stage_url, "model")) is not None


@dataclass(frozen=True)
class Run:
    """All that a worker needs. Its locations are absolute."""

    job: Job
    store_url: str
    fingerprint: str
    split: pd.DataFrame | None
    lease: Lease

    def url(self, *names: str) -> str:
        return storage.join(self.job.output, *names)

    def settings(self, stage: str) -> dict[str, Any]:
        members = None if self.split is None else storage.digest(self.split.to_numpy().tolist())
        return stage_settings(self.job, stage) | {"store": self.fingerprint, "split.tsv": members}


# The stages that each run still has to train.
Work = list[tuple[Run, list[str]]]

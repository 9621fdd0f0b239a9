"""One job on one seed and one split of its stores' versions: all that a worker needs."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from brainscale import storage
from brainscale.config.job import Job
from brainscale.config.loading import differences
from brainscale.inference.model_config import require_config
from brainscale.jobs.folders import PRETRAIN, control_stages, head_of, is_finished
from brainscale.jobs.labels import labelled_data, narrowed
from brainscale.jobs.record import Settings, begun_stages, refuse_changes
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.store import open_store
from brainscale.storage.lease import Lease

# A store's URL and fingerprint.
Version = tuple[str, str]


def stage_names(job: Job) -> list[str]:
    """In the order of training. Each is also the stage's folder within the run."""
    stages = [PRETRAIN] if job.pretrain else []
    for name in job.finetune:
        stages += [f"finetune/{name}", *control_stages(job, name).values()]
    return list(dict.fromkeys(stages))


def stage_settings(job: Job, stage: str) -> Settings:
    """The part of the job that decides a stage's result, but for the split, whose folds can be subjects."""
    settings = job.model_dump(mode="json", include={"seed", "model"})
    name, _ = head_of(stage)
    if job.pretrain is not None and (stage == PRETRAIN or job.head(name).init == "pretrained"):
        settings["pretrain"] = job.pretrain.settings()
    if stage != PRETRAIN:
        settings["finetune"] = {name: job.head(name).settings()}
    return settings


@dataclass(frozen=True)
class Run:
    """Its job has every default filled in, and its locations are absolute."""

    job: Job
    stores: list[Version]
    split: pd.DataFrame | None
    lease: Lease
    extra_stores: list[Version]
    labels: list[Version]  # of each of `stores`, the version whose labels count

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "job": self.job.model_dump(mode="json"),
            "split": None if self.split is None else self.split.to_dict("list"),
            "lease": asdict(self.lease),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Run":
        typed = {
            "job": Job.model_validate(values["job"]),
            "split": values["split"] and pd.DataFrame(values["split"]),
            "lease": Lease(**values["lease"]),
        }
        return cls(**values | typed)

    def url(self, *names: str) -> str:
        return storage.join(self.job.output, *names)

    def title(self, stage: str) -> str:
        """A stage's name among those of all seeds and folds, such as `seed-1/fold-2/pretrain`."""
        top = self.lease.folder.rpartition("/")[0]
        return self.url(stage).removeprefix(f"{top}/")

    def data(self) -> Cohorts:
        stores = [open_store(*version) for version in self.stores]
        labels = stores if self.labels == self.stores else [open_store(*version) for version in self.labels]
        return labelled_data(self.job, stores, labels)

    def pretraining_data(self, data: Cohorts) -> Cohorts:
        """`data`, whose samples keep their indices, and then the extra data."""
        extra = [narrowed(self.job, open_store(*store)) for store in self.extra_stores]
        return Cohorts([*data.stores, *extra]) if extra else data

    def start_url(self, stage: str) -> str | None:
        """The model that a stage starts from."""
        if stage == PRETRAIN:
            return self.job.pretrain.init if self.job.pretrain else None
        head = self.job.head(head_of(stage)[0])
        return self.url(PRETRAIN, "model") if head.init == "pretrained" else head.init_url

    def settings(self, stage: str) -> Settings:
        settings = stage_settings(self.job, stage)
        settings["store"] = "+".join(fingerprint for _, fingerprint in self.stores)
        settings["split.tsv"] = None if self.split is None else storage.digest(self.split.to_numpy().tolist())
        if stage == PRETRAIN and self.extra_stores:
            settings["extra_data"] = "+".join(fingerprint for _, fingerprint in self.extra_stores)
        return settings

    def checkpoint_settings(self, stage: str) -> Settings:
        """Also what tells another run's model, since a checkpoint holds none of its frozen weights."""
        url = self.start_url(stage)
        if url is None or url == self.url(PRETRAIN, "model"):
            return self.settings(stage)
        return self.settings(stage) | {"init": require_config(url)["checksums"]["model.safetensors"]}

    def check_unchanged(self) -> None:
        """The stores and the split's members are known only once the stores are written."""
        for stage, recorded in begun_stages(self.job.output).items():
            if stage in stage_names(self.job):
                now = (
                    self.settings(stage) if is_finished(self.url(stage)) else self.checkpoint_settings(stage)
                )
                refuse_changes(self.job.output, differences(recorded, now))


# The stages that each run still has to train. Runs do not depend on one another.
Work = list[tuple[Run, list[str]]]

"""A run, and the versions of the stores that it trains on."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from brainscale.config.job import Job
from brainscale.config.loading import differences, redacted
from brainscale.config.spec import Spec
from brainscale.data.cohorts import Cohorts
from brainscale.data.planning import Plan, plan_store
from brainscale.data.store import Store, open_store
from brainscale.data.versions import pin
from brainscale.data.writer import write_store
from brainscale.errors import BrainscaleError
from brainscale.inference.model_config import require_config
from brainscale.models.external import reads_graphs
from brainscale.runtime import storage
from brainscale.runtime.ray_runtime import RayRuntime
from brainscale.runtime.storage.lease import Lease
from brainscale.training.record import Record, Settings, begun_stages, labelled_data, narrowed, refuse_changes
from brainscale.training.run_folder import (
    PRETRAIN,
    control_stages,
    head_of,
    is_finished,
    permutation_stage,
    read_permutations,
)

log = logging.getLogger(__name__)


# A job's data: the store versions that its run began with and keeps, and what the data are now.


@dataclass(frozen=True)
class PinnedSource:
    """One entry of `data` or `pretrain.extra_data`. Until it is `written`, a store may be the plan of one."""

    samples: Store | Plan  # what the run trains on
    current: Store | Plan  # where its labels come from
    unchecked: str | None = None  # why `current` is only the store's newest version

    def written(self, runtime: RayRuntime | None, output: str) -> "PinnedSource":
        """Shards what is missing, and pins both versions, so that `prune` keeps them."""
        if self.samples is self.current:
            store = _written(self.samples, runtime, output)
            return PinnedSource(store, store, self.unchecked)
        pinned = _written(self.samples, runtime, output)
        try:
            return PinnedSource(pinned, _written(self.current, runtime, output), self.unchecked)
        except BrainscaleError as error:
            return PinnedSource(pinned, _written(open_store(pinned.url), runtime, output), str(error))


def stores_of(parts: list[Store | Plan]) -> list[Store]:
    stores = [part for part in parts if isinstance(part, Store)]
    assert len(stores) == len(parts)
    return stores


def _written(part: Store | Plan, runtime: RayRuntime | None, output: str) -> Store:
    if isinstance(part, Plan):
        return write_store(part, runtime, pinned_by=output)
    pin(part, output)
    return part


def _source(named: Spec | str, pinned: Store | None) -> PinnedSource:
    """A run that has begun does not need its recordings, so it goes on where they cannot be read."""
    try:
        current = plan_store(named) if isinstance(named, Spec) else open_store(named)
    except BrainscaleError as error:
        if pinned is None:
            raise
        return PinnedSource(pinned, open_store(pinned.url), str(error))
    if (
        isinstance(current, Store)
        and current.manifest["left_out"]
        and "bad_stretches_excluded" not in current.manifest
    ):
        log.warning(
            f"{current.url} is of an earlier release, and left samples out. Where stretches were bad, "
            "they shaped the scale of the other samples. Run `brainscale shard` on its spec, and train anew."
        )
    return PinnedSource(current if pinned is None else pinned, current)


def _content(spec: Spec) -> dict[str, Any]:
    """What decides the samples of a recording. Locations may move, and tables of labels be corrected."""
    ignored = {"root", "allow_failures", "participants", "id_column"}
    free: dict[str, Any] = {"store": True, "source": ignored, "graph": {"stored"}}
    return redacted(spec.model_dump(mode="json", exclude=free))


def _with_stored_graphs(source: Spec | str) -> Spec | str:
    if isinstance(source, str):
        return source
    return source.model_copy(update={"graph": source.graph.model_copy(update={"stored": True})})


def _pinned(output: str, key: str, before: Spec | str, now: Spec | str, fingerprint: str) -> Store | None:
    if isinstance(now, Spec) and isinstance(before, Spec):
        refuse_changes(output, differences(_content(before), _content(now), key))
    url = now.store if isinstance(now, Spec) else now
    if not storage.exists(storage.join(storage.absolute(url), f"versions/{fingerprint}.json")):
        return None
    store = open_store(url, fingerprint)
    if isinstance(now, Spec) and not isinstance(before, Spec):
        refuse_changes(output, differences(_content(Spec.model_validate(store.spec)), _content(now), key))
    return store


def open_sources(job: Job, record: Record | None) -> list[PinnedSource]:
    """`data` and then `pretrain.extra_data`. It writes nothing."""
    count = len(job.sources)
    pinned: list[Store | None] = [None] * (count + len(job.extra_sources))
    if record:
        before, provenance = record.job, record.provenance
        refuse_changes(job.output, differences(len(before.sources), count, "the number of stores in data"))
        versions = zip(before.sources, job.sources, provenance.store.split("+"), strict=True)
        pinned[:count] = [_pinned(job.output, "data", *each) for each in versions]
        # Where their number has changed, pretraining's own settings tell whether it has begun.
        if job.extra_sources and len(before.extra_sources) == len(job.extra_sources):
            versions = zip(
                before.extra_sources, job.extra_sources, provenance.extra_store.split("+"), strict=True
            )
            pinned[count:] = [_pinned(job.output, "pretrain.extra_data", *each) for each in versions]
    sources = job.sources + job.extra_sources
    return list(map(_source, map(_with_stored_graphs, sources) if reads_graphs(job) else sources, pinned))


# One job on one seed and one split of its stores' versions: all that a worker needs.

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
    pretrained_in: str | None = None  # the output of another run, whose pretraining a trial shares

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

    def has_finished(self, stage: str) -> bool:
        name, _ = head_of(stage)
        if stage == permutation_stage(name):
            return len(read_permutations(self.url(stage))) >= self.job.finetune[name].permutations
        return is_finished(self.url(stage))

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
        pretrained = storage.join(self.pretrained_in or self.job.output, PRETRAIN, "model")
        return pretrained if head.init == "pretrained" else head.init_url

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

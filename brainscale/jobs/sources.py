"""A job's data: the store versions that its run began with and keeps, and what the data are now."""

import logging
from dataclasses import dataclass
from typing import Any

from brainscale import storage
from brainscale.config.job import Job
from brainscale.config.loading import differences, redacted
from brainscale.config.spec import Spec
from brainscale.errors import BrainscaleError
from brainscale.jobs.record import Record, refuse_changes
from brainscale.ray_runtime import RayRuntime
from brainscale.shards.pins import pin
from brainscale.shards.plan import Plan, plan_store
from brainscale.shards.store import Store, open_store
from brainscale.shards.writer import write_store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One entry of `data` or `pretrain.extra_data`. Until it is `written`, a store may be the plan of one."""

    samples: Store | Plan  # what the run trains on
    current: Store | Plan  # where its labels come from
    unchecked: str | None = None  # why `current` is only the store's newest version

    def written(self, runtime: RayRuntime | None, output: str) -> "Source":
        """Shards what is missing, and pins both versions, so that `prune` keeps them."""
        if self.samples is self.current:
            store = _written(self.samples, runtime, output)
            return Source(store, store, self.unchecked)
        pinned = _written(self.samples, runtime, output)
        try:
            return Source(pinned, _written(self.current, runtime, output), self.unchecked)
        except BrainscaleError as error:
            return Source(pinned, _written(open_store(pinned.url), runtime, output), str(error))


def stores_of(parts: list[Store | Plan]) -> list[Store]:
    stores = [part for part in parts if isinstance(part, Store)]
    assert len(stores) == len(parts)
    return stores


def _written(part: Store | Plan, runtime: RayRuntime | None, output: str) -> Store:
    if isinstance(part, Plan):
        return write_store(part, runtime, pinned_by=output)
    pin(part, output)
    return part


def _source(named: Spec | str, pinned: Store | None) -> Source:
    """A run that has begun does not need its recordings, so it goes on where they cannot be read."""
    try:
        current = plan_store(named) if isinstance(named, Spec) else open_store(named)
    except BrainscaleError as error:
        if pinned is None:
            raise
        return Source(pinned, open_store(pinned.url), str(error))
    if (
        isinstance(current, Store)
        and current.manifest["left_out"]
        and "bad_stretches_excluded" not in current.manifest
    ):
        log.warning(
            f"{current.url} is of an earlier release, and left samples out. Where stretches were bad, "
            "they shaped the scale of the other samples. Run `brainscale shard` on its spec, and train anew."
        )
    return Source(current if pinned is None else pinned, current)


def _content(spec: Spec) -> dict[str, Any]:
    """What decides the samples of a recording. Locations may move, and tables of labels be corrected."""
    ignored = {"root", "allow_failures", "participants", "id_column"}
    return redacted(spec.model_dump(mode="json", exclude={"store": True, "source": ignored}))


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


def open_sources(job: Job, record: Record | None) -> list[Source]:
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
    return list(map(_source, job.sources + job.extra_sources, pinned))

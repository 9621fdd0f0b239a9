"""What is sent to a cluster, and what its nodes must reach."""

import math
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel

from brainscale.config.compute import Compute
from brainscale.config.job import Job
from brainscale.config.loading import differences, redacted
from brainscale.config.profile import Allocation, KubeRayProfile, Profile, RayProfile, SlurmProfile, is_secret
from brainscale.errors import UserError
from brainscale.runtime import storage

# The places that a job reads and writes, and whether all nodes can reach them.

Values = dict[str, Any]

_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def sources(job: Values) -> list[Values | str]:
    """Each is a spec, or the URL of a store."""
    return [holder[place] for _, holder, place in _source_slots(job)]


def _source_slots(job: Values) -> Iterator[tuple[str, Any, Any]]:
    for key, holder, name in (("data", job, "data"), ("pretrain.extra_data", _pretrain(job), "extra_data")):
        if isinstance(holder.get(name), list):
            yield from ((f"{key}.{number}", holder[name], number) for number in range(len(holder[name])))
        elif holder.get(name):
            yield key, holder, name


def _pretrain(job: Values) -> Values:
    return job.get("pretrain") or {}


def _slots(job: Values) -> Iterator[tuple[str, Any, Any]]:
    """The key of each location that is relative to the working directory, and where the job holds it."""
    yield "output", job, "output"
    for key, holder, place in _source_slots(job):
        source = holder[place]
        if isinstance(source, str):
            yield key, holder, place
        else:
            yield f"{key}.store", source, "store"
            yield f"{key}.source.root", source["source"], "root"
    if _pretrain(job).get("init"):
        yield "pretrain.init", job["pretrain"], "init"
    for name, head in job["finetune"].items():
        if head.get("init", "pretrained") not in ("pretrained", "scratch"):
            yield f"finetune.{name}.init", head, "init"


def make_absolute(job: Values) -> None:
    for _, holder, place in _slots(job):
        holder[place] = storage.absolute(holder[place].removeprefix("file://"))


def _plugin_slots(job: Values) -> Iterator[tuple[str, Values, str]]:
    """Those that name a class of the user's as FILE.py:Class."""
    slots = [("model.encoder", job.get("model", {}), "encoder")]
    slots += [("pretrain.objective", _pretrain(job), "objective")]
    for name, head in job["finetune"].items():
        slots += [(f"finetune.{name}.{key}", head, key) for key in ("task", "model")]
    return ((key, holder, place) for key, holder, place in slots if ".py:" in (holder.get(place) or ""))


def make_plugins_absolute(job: Values) -> None:
    for _, holder, place in _plugin_slots(job):
        holder[place] = os.path.abspath(holder[place])


def folders(job: Values) -> dict[str, str]:
    """By dotted key."""
    return {key: holder[place] for key, holder, place in _slots(job)}


def _files_elsewhere(job: Values) -> Iterator[tuple[str, str]]:
    """The user's own classes, and a spec's masks, atlases and tables that do not lie under its root."""
    for key, holder, place in _plugin_slots(job):
        yield key, os.path.abspath(holder[place].rpartition(":")[0])
    for spec in (source for source in sources(job) if isinstance(source, dict)):
        root = spec["source"]["root"]
        for section in ("source", "units"):
            for key, value in spec[section].items():
                for each in value if isinstance(value, list) else [value]:
                    if key == "root" or not isinstance(each, str):
                        continue
                    if each.startswith(("/", "file://")):
                        yield f"data.{section}.{key}", each.removeprefix("file://")
                    elif is_path(root) and is_path(each):
                        path = os.path.normpath(os.path.join(root, each))
                        if not _inside(path, [root]):  # by way of .. or of a link
                            yield f"data.{section}.{key}", path


def mount_points(job: Values) -> set[str]:
    """What a container must see. A file brings its folder, because an atlas's labels lie next to it."""
    paths = set(filter(is_path, folders(job).values()))
    for _, pattern in _files_elsewhere(job):
        literal = re.split(r"[*?\[{]", pattern)[0]
        # A link is of no use without its target.
        for path in (literal, os.path.realpath(literal) + "/" * literal.endswith("/")):
            folder = os.path.dirname(path)
            paths.add(path if folder == "/" else folder)
    return paths - {"/"}


def is_path(location: str) -> bool:
    return "://" not in location


def _inside(path: str, parents: list[str]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(each)) for each in parents)


def _shared(profile: Profile) -> list[str]:
    if isinstance(profile, KubeRayProfile):
        return list(profile.volumes.values())
    assert isinstance(profile, RayProfile | SlurmProfile)
    return profile.shared


def is_reachable(location: str, profile: Profile) -> bool:
    """Slurm's nodes are taken to share all but their temporary folders, and others to share nothing."""
    if not is_path(location):
        return not location.startswith("memory://")
    if _inside(location, _shared(profile)):
        return True
    return isinstance(profile, SlurmProfile) and not _inside(
        location, [*_NODE_LOCAL, *filter(None, [profile.scratch])]
    )


def check_path(key: str, location: str, profile: Profile) -> None:
    if is_reachable(location, profile):
        return
    listing = "volumes" if isinstance(profile, KubeRayProfile) else "shared"
    raise UserError(
        f"{key}: {location} is on this machine alone, and data does not travel with a job. Use an s3:// URL "
        f"or a folder that all nodes mount, and list that folder under {listing} in the profile."
    )


def check_reach(job: Values, profile: Profile) -> None:
    """Judges by the profile, and contacts nothing."""
    for key, location in (*folders(job).items(), *_files_elsewhere(job)):
        check_path(key, location, profile)


def unmounted(job: Values, profile: Profile) -> list[str]:
    """The keys whose shared folder the nodes have, but this machine has not."""
    absent = [folder for folder in _shared(profile) if not os.path.isdir(folder)]
    places = (*folders(job).items(), *_files_elsewhere(job))
    return [key for key, location in places if is_path(location) and _inside(location, absent)]


# What travels to the cluster: the resolved job, sized for the profile.

Stage = Literal["shard", "pretrain", "finetune", "tune", "doctor", "apply"]

VARIABLE = "BRAINSCALE_REQUEST"
# What the cluster runs, after the name of Python. -P keeps the working directory off the import path.
ENTRY = ["-P", "-m", "brainscale", "on-cluster"]
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# KubeRay allows 47 characters, of which the suffix takes 7.
_LONGEST_NAME = 40
_SHORTEST_SECRET = 12
_CHECKUP_SECONDS = 15 * 60


class Request(BaseModel):
    name: str
    job: dict[str, Any]
    stage: Stage | None
    nodes: int | None  # that it starts with; unknown on a standing cluster
    demand: list[dict[str, int]] = []  # the nodes to ask the job's own autoscaler for
    wait: int
    seconds: int | None  # of work, before it checkpoints and ends

    def encode(self) -> str:
        """Has no `$`, which Ray and Kubernetes would both expand."""
        return self.model_dump_json().replace("$", r"\u0024")

    @property
    def output(self) -> str:
        return self.job["output"]

    @property
    def uses_gpus(self) -> bool:
        return self.stage != "shard" and self.job["compute"]["device"] != "cpu"


def prepare(job: Job, profile: Profile, stage: Stage | None, overrides: list[str]) -> tuple[Request, Profile]:
    """Also returns the profile for this stage. Contacts nothing."""
    values = job.as_written()
    make_absolute(values)
    # A class's name is one of the run's settings, so it stays as written where the working directory does.
    if profile.scheduler != "slurm":
        make_plugins_absolute(values)
    _refuse_passwords(values)
    check_reach(values, profile)
    if stage == "shard" and all(isinstance(source, str) for source in sources(values)):
        raise UserError("data names a store, so there is nothing to shard. Name its spec, or drop --stage.")
    if stage in ("pretrain", "finetune", "tune") and not getattr(job, stage):
        raise UserError(f"The job has no {stage} section. Add one, or drop --stage.")

    given = {override.partition("=")[0] for override in overrides}
    sizes = _sizes(job.compute, profile)
    sizes = {key: value for key, value in sizes.items() if f"compute.{key}" not in given}
    return _sized(values, job.compute.model_copy(update=sizes), profile, stage)


def _sized(
    values: dict[str, Any], compute: Compute, profile: Profile, stage: Stage | None
) -> tuple[Request, Profile]:
    values["compute"] = compute.model_dump(mode="json") | {"launcher": "ray"}
    if isinstance(profile, Allocation):
        if stage == "shard" or compute.device == "cpu":
            profile = profile.model_copy(update={"gpus": 0})
        if stage != "shard":
            _check_size(compute.worker_range[0], compute.device, profile)
    return _request(values, profile, stage), profile


def prepare_application(
    order: dict[str, Any], places: dict[str, Any], output: str, profile: Profile, sizes: dict[str, Any]
) -> tuple[Request, Profile]:
    """A job that applies a model. `places` are the URLs and the spec that it uses, by argument."""
    values = {"output": output, "data": list(places.values()), "finetune": {}, "order": order}
    _refuse_passwords(values)
    for key, place in places.items():
        if isinstance(place, str):
            check_path(key, place, profile)
    check_reach(values, profile)
    if profile.scheduler == "slurm":  # it has no checkpoints, so more time would not help it
        profile = profile.model_copy(update={"requeues": 0})
    return _sized(values, Compute.model_validate(_sizes(Compute(), profile) | sizes), profile, "apply")


def prepare_checkup(urls: list[str], profile: Profile) -> tuple[Request, Profile]:
    """A short job that trains nothing, and keeps its journal in memory."""
    compute = Compute.model_validate(_sizes(Compute(), profile) | {"workers": 1})
    values: dict[str, Any] = {"output": "memory://doctor", "data": urls, "finetune": {}}
    values["compute"] = compute.model_dump(mode="json")
    make_absolute(values)
    _refuse_passwords(values)
    for url in values["data"]:
        check_path("URL", url, profile)
    brief = {
        "time": min(profile.time or _CHECKUP_SECONDS, _CHECKUP_SECONDS),
        "grace": min(profile.grace, 30),
        "env": profile.env | {"NCCL_DEBUG": "INFO"},  # NCCL then names its transport
    }
    if profile.scheduler == "slurm":
        brief["requeues"] = 0
    profile = profile.model_copy(update=brief)
    return _request(values, profile, "doctor"), profile


def _refuse_passwords(values: dict[str, Any]) -> None:
    changes = differences(redacted(values), values)
    if changes:
        raise UserError(
            f"{changes[0].partition(':')[0]}: a URL with a password or a signature cannot be sent to a "
            "cluster. Remove it, and give the nodes their own credentials."
        )


def _request(values: dict[str, Any], profile: Profile, stage: Stage | None) -> Request:
    words = re.findall(r"[a-z0-9]+", PurePosixPath(values["output"]).name.lower())
    nodes = profile.nodes if isinstance(profile, Allocation) else None
    demand = []
    # Kueue admits a job whole, and refuses one with an autoscaler.
    if isinstance(profile, KubeRayProfile) and stage != "shard" and QUEUE_LABEL not in profile.labels:
        workers = values["compute"]["workers"]
        needed = math.ceil(workers[0] / (profile.gpus or 1)) if isinstance(workers, list) else profile.nodes
        if needed < profile.nodes:
            nodes = needed
            demand = [{"CPU": profile.cpus}] * profile.nodes
    return Request(
        name=f"{'-'.join(['brainscale', *words])[:_LONGEST_NAME].rstrip('-')}-{secrets.token_hex(3)}",
        job=values,
        stage=stage,
        nodes=nodes,
        demand=demand,
        wait=profile.wait,
        # Slurm keeps the time itself.
        seconds=profile.time - profile.grace if profile.time and profile.scheduler != "slurm" else None,
    )


def _sizes(compute: Compute, profile: Profile) -> dict[str, Any]:
    """The job's own `compute` was written for another machine."""
    if isinstance(profile, RayProfile):
        return {"workers": profile.workers or compute.workers, "device": profile.device or compute.device}
    assert isinstance(profile, Allocation)
    workers = profile.workers or max(1, profile.nodes * max(1, profile.gpus) // compute.parallel_runs)
    return {"workers": workers, "device": "cuda" if profile.gpus or compute.device == "cuda" else "cpu"}


def _check_size(fewest: int, device: str, profile: Allocation) -> None:
    key = "gpus" if device == "cuda" or profile.gpus else "cpus"
    if fewest > (room := profile.nodes * getattr(profile, key)):
        raise UserError(
            f"workers: {fewest} can never start, because the profile's nodes × {key} is {room}. "
            f"Ask for fewer, or raise nodes or {key}."
        )


def refuse_secrets(text: str) -> None:
    """`${oc.env:...}` can bring a secret in under any key."""
    for name, value in os.environ.items():
        if is_secret(name) and len(value) >= _SHORTEST_SECRET and value in text and not os.path.exists(value):
            raise UserError(
                f"The value of {name} would be sent as plain text. Remove it from the job and the profile."
            )

"""What travels to the cluster: the resolved job, sized for the profile."""

import math
import os
import re
import secrets
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel

from brainscale.clusters import locations
from brainscale.config.compute import Compute
from brainscale.config.job import Job
from brainscale.config.loading import differences, redacted
from brainscale.config.profile import Allocation, KubeRayProfile, Profile, RayProfile, is_secret
from brainscale.errors import UserError

Stage = Literal["shard", "pretrain", "finetune", "doctor", "apply"]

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
    locations.make_absolute(values)
    # A class's name is one of the run's settings, so it stays as written where the working directory does.
    if profile.scheduler != "slurm":
        locations.make_plugins_absolute(values)
    _refuse_passwords(values)
    locations.check_reach(values, profile)
    if stage == "shard" and all(isinstance(source, str) for source in locations.sources(values)):
        raise UserError("data names a store, so there is nothing to shard. Name its spec, or drop --stage.")
    if stage in ("pretrain", "finetune") and not getattr(job, stage):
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
            locations.check_path(key, place, profile)
    locations.check_reach(values, profile)
    if profile.scheduler == "slurm":  # it has no checkpoints, so more time would not help it
        profile = profile.model_copy(update={"requeues": 0})
    return _sized(values, Compute.model_validate(_sizes(Compute(), profile) | sizes), profile, "apply")


def prepare_checkup(urls: list[str], profile: Profile) -> tuple[Request, Profile]:
    """A short job that trains nothing, and keeps its journal in memory."""
    compute = Compute.model_validate(_sizes(Compute(), profile) | {"workers": 1})
    values: dict[str, Any] = {"output": "memory://doctor", "data": urls, "finetune": {}}
    values["compute"] = compute.model_dump(mode="json")
    locations.make_absolute(values)
    _refuse_passwords(values)
    for url in values["data"]:
        locations.check_path("URL", url, profile)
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

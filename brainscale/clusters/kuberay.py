"""A job on Kubernetes: a KubeRay RayJob, applied with kubectl."""

import json
from importlib.metadata import version
from typing import Any, Self

import yaml

from brainscale.clusters.request import ENTRY, VARIABLE, Request
from brainscale.clusters.scheduler import ScheduledJob, State, call
from brainscale.config.profile import KubeRayProfile
from brainscale.ray_runtime import NO_REPORTS

Object = dict[str, Any]

_ENDED = ("Complete", "Failed", "ValidationFailed", "Suspended")
_HEAD_HOME = {"name": "home", "mountPath": "/home/head"}
# A head that finds no provider in its home asks the clouds' metadata addresses for one.
_NAME_PROVIDER = "echo 'provider: {type: local}' > ray_bootstrap_config.yaml"


def _present(values: Object) -> Object:
    return {key: value for key, value in values.items() if value}


def _resources(cpus: int, mebibytes: int, gpus: int = 0) -> Object:
    amounts = _present({"cpu": str(cpus), "memory": f"{mebibytes}Mi", "nvidia.com/gpu": gpus})
    return {"requests": amounts, "limits": dict(amounts)}


def _pod(profile: KubeRayProfile, container: Object) -> Object:
    return _present(
        {
            "containers": [{"image": profile.image} | container],
            "serviceAccountName": profile.service_account,
            "imagePullSecrets": profile.image_pull_secret and [{"name": profile.image_pull_secret}],
        }
    )


def _ray_pod(profile: KubeRayProfile, resources: Object, variables: dict[str, str]) -> Object:
    variables = profile.env | NO_REPORTS | variables
    if "nvidia.com/gpu" not in resources["limits"]:  # a CUDA image would show it all the node's
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    volumes = {"/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": f"{profile.shared_memory}Mi"}}}
    volumes |= {
        path: {"persistentVolumeClaim": {"claimName": claim}} for claim, path in profile.volumes.items()
    }
    names = ["shared-mem", *(f"claim-{number}" for number in range(1, len(volumes)))]
    container = {
        "name": "ray",
        "resources": resources,
        # Kubernetes expands $(NAME), and reads $$ as $.
        "env": [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in profile.secrets],
        "volumeMounts": [
            {"name": name, "mountPath": path} for name, path in zip(names, volumes, strict=True)
        ],
    }
    described = [{"name": name, **source} for name, source in zip(names, volumes.values(), strict=True)]
    return _pod(profile, _present(container)) | {"volumes": described}


def _head(request: Request, profile: KubeRayProfile) -> Object:
    """It runs the command, and no workers, so that it needs no GPU."""
    variables = {"HOME": _HEAD_HOME["mountPath"], VARIABLE: request.encode()}
    pod = _ray_pod(profile, _resources(2, profile.head_memory), variables)
    pod["volumes"].append({"name": _HEAD_HOME["name"], "emptyDir": {}})
    pod["containers"][0]["volumeMounts"].append(dict(_HEAD_HOME))
    pod["initContainers"] = [
        {
            "name": "home",
            "image": profile.image,
            "command": ["sh", "-c", _NAME_PROVIDER],
            "workingDir": _HEAD_HOME["mountPath"],
            "volumeMounts": [dict(_HEAD_HOME)],
            "resources": _resources(1, 64),
        }
    ]
    return {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": {"spec": pod}}


def _workers(request: Request, profile: KubeRayProfile) -> Object:
    pod = _ray_pod(profile, _resources(profile.cpus, profile.memory, profile.gpus), {})
    tolerations = [each.model_dump(exclude_none=True) for each in profile.tolerations]
    # GPU nodes are not for sharding alone.
    pod |= (
        _present({"nodeSelector": profile.node_selector, "tolerations": tolerations})
        if request.stage != "shard"
        else {}
    )
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), profile.nodes)
    return {"groupName": "workers", **counts, "rayStartParams": {}, "template": {"spec": pod}}


def _manifest(request: Request, profile: KubeRayProfile) -> Object:
    submitter = _pod(profile, {"name": "submitter", "resources": _resources(1, 1024)})
    spec = {
        "entrypoint": " ".join(["python", *ENTRY]),
        "shutdownAfterJobFinishes": True,
        "preRunningDeadlineSeconds": profile.wait,
        # The job ends itself in time. This counts from its creation, and catches one that hangs.
        "activeDeadlineSeconds": profile.time and profile.time + profile.wait,
        "submitterPodTemplate": {"spec": submitter | {"restartPolicy": "Never"}},
        "rayClusterSpec": {
            "rayVersion": version("ray"),
            # The operator makes a token, and keeps it in a Secret.
            "authOptions": {"mode": "token"},
            "headGroupSpec": _head(request, profile),
            "workerGroupSpecs": [_workers(request, profile)],
        },
    }
    metadata = _present({"name": request.name, "namespace": profile.namespace, "labels": profile.labels})
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": _present(spec)}


class KubeRayJob(ScheduledJob):
    context: str | None
    namespace: str | None

    @classmethod
    def render(cls, request: Request, profile: KubeRayProfile) -> str:
        return yaml.safe_dump(_manifest(request, profile), sort_keys=False, allow_unicode=True)

    @classmethod
    def submit(cls, request: Request, profile: KubeRayProfile) -> Self:
        job = cls(name=request.name, context=profile.context, namespace=profile.namespace)
        # As JSON, because kubectl's YAML reads more words as numbers than PyYAML quotes.
        manifest = json.dumps(_manifest(request, profile))
        applied = job._kubectl("apply", "--validate=strict", "--filename=-", "--output=json", text=manifest)
        return job.model_copy(update={"namespace": json.loads(applied)["metadata"]["namespace"]})

    def _kubectl(self, *arguments: str, text: str = "") -> str:
        where = _present({"context": self.context, "namespace": self.namespace})
        return call("kubectl", *(f"--{name}={value}" for name, value in where.items()), *arguments, text=text)

    @property
    def title(self) -> str:
        return f"RayJob {self.namespace}/{self.name}"

    def state(self) -> State:
        status = json.loads(self._kubectl("get", f"rayjob/{self.name}", "--output=json")).get("status", {})
        name, outcome = status.get("jobDeploymentStatus") or "New", status.get("jobStatus")
        # After the job's own failure, the message only repeats the log.
        reason = (
            " ".join(status.get("message", "").split())
            if name.endswith("Failed") and outcome != "FAILED"
            else ""
        )
        if name == "Initializing" and (cluster := status.get("rayClusterName")):
            reason = self._obstacles(cluster)
        code = 0 if outcome == "SUCCEEDED" else 1 if name.endswith("Failed") else None
        return State(name, name in _ENDED, code, reason)

    def _obstacles(self, cluster: str) -> str:
        """Why pods do not start: no node that fits, no such image, no such Secret."""
        pods = json.loads(
            self._kubectl("get", "pods", f"--selector=ray.io/cluster={cluster}", "--output=json")
        )
        messages = []
        for status in (pod["status"] for pod in pods["items"]):
            containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
            causes = [each for each in status.get("conditions", []) if each["type"] == "PodScheduled"]
            causes += [each["state"].get("waiting", {}) for each in containers]
            messages += [cause["message"] for cause in causes if cause.get("message")]
        return " ".join(dict.fromkeys(messages))

    def log(self) -> str:
        return self._kubectl("logs", f"job/{self.name}", "--pod-running-timeout=1s")

    def cancel(self) -> None:
        """The operator deletes a suspended job's pods, and keeps its status."""
        self._kubectl("patch", f"rayjob/{self.name}", "--type=merge", '--patch={"spec": {"suspend": true}}')

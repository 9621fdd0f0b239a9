"""A job on Kubernetes: a KubeRay RayJob, applied with kubectl."""

import json
from importlib.metadata import version
from typing import Any, Self

import yaml

from brainscale.config.profile import KubeRayProfile
from brainscale.launch.job_request import ENTRY, QUEUE_LABEL, VARIABLE, Request
from brainscale.launch.ray_jobs import STOP_WAIT
from brainscale.launch.scheduler import ScheduledJob, State, call
from brainscale.runtime.ray_runtime import NO_REPORTS

Object = dict[str, Any]

_ENDED = ("Complete", "Failed", "ValidationFailed")
# For Ray to end its processes, after the time for a checkpoint.
_EXIT_SECONDS = 15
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
    # A pod's SIGTERM goes to Ray, which marks the node as draining and keeps it up while it has work.
    drain = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(profile.grace)}
    variables = profile.env | NO_REPORTS | drain | variables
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
    security: Object = {} if profile.user is None else {"runAsUser": profile.user}
    if profile.volumes and profile.fs_group is not False:
        # Without the policy, every start would walk through all of a volume's files.
        security |= {"fsGroup": profile.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
    settings = {
        "volumes": described,
        "securityContext": security,
        "terminationGracePeriodSeconds": profile.grace + _EXIT_SECONDS,
    }
    return _pod(profile, _present(container)) | _present(settings)


def _head(request: Request, profile: KubeRayProfile) -> Object:
    """It runs the command, and no workers, so that it needs no GPU."""
    variables = {"HOME": _HEAD_HOME["mountPath"], VARIABLE: request.encode(), STOP_WAIT: str(profile.grace)}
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
    template = {"spec": pod}
    if request.stage != "shard":  # GPU nodes are not for sharding alone
        tolerations = [each.model_dump(exclude_none=True) for each in profile.tolerations]
        pod |= _present({"nodeSelector": profile.node_selector, "tolerations": tolerations})
        container = pod["containers"][0]
        for amounts in container["resources"].values():
            amounts |= profile.resources
        if profile.capabilities:
            container["securityContext"] = {"capabilities": {"add": profile.capabilities}}
        if profile.annotations:
            template["metadata"] = {"annotations": profile.annotations}
    # The operator starts the job only once all the replicas are up.
    counts = {"replicas": request.nodes, "minReplicas": request.nodes, "maxReplicas": profile.nodes}
    return {"groupName": "workers", **counts, "rayStartParams": {}, "template": template}


def _submission(request: Request, profile: KubeRayProfile) -> Object:
    """A submitter pod relays the log, but fails a healthy job if that stream breaks.

    So only `doctor` has one: its job is short, and has no run folder for a log.
    """
    if request.stage != "doctor":
        return {"submissionMode": "HTTPMode"}
    submitter = _pod(profile, {"name": "submitter", "resources": _resources(1, 1024)})
    return {"submitterPodTemplate": {"spec": submitter | {"restartPolicy": "Never"}}}


def _manifest(request: Request, profile: KubeRayProfile) -> Object:
    spec = {
        "entrypoint": " ".join(["python", *ENTRY]),
        "shutdownAfterJobFinishes": True,
        "preRunningDeadlineSeconds": profile.wait,
        # The job ends itself in time. This counts from its creation, and catches one that hangs.
        "activeDeadlineSeconds": profile.time and profile.time + profile.wait,
        **_submission(request, profile),
        "rayClusterSpec": {
            "enableInTreeAutoscaling": bool(request.demand),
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
    route = "context"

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

    def _resource(self) -> Object:
        return json.loads(self._kubectl("get", f"rayjob/{self.name}", "--output=json"))

    def state(self) -> State:
        status = self._resource().get("status", {})
        name = status.get("jobDeploymentStatus") or "New"
        reason = ""
        if name.endswith("Failed"):
            # After the job's own failure, the message is the end of its log.
            reason = status.get("message", "").strip().rpartition("\n")[2]
        elif name == "Initializing" and status.get("rayClusterName"):
            reason = self._obstacles(status["rayClusterName"])
        code = 0 if status.get("jobStatus") == "SUCCEEDED" else 1 if name.endswith("Failed") else None
        return State(name, name in _ENDED, code, reason, suspended=name == "Suspended")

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
        """The submitter's. Without one this fails, and the journal's copy is shown."""
        return self._kubectl("logs", f"job/{self.name}", "--pod-running-timeout=1s")

    def cancel(self) -> None:
        """The operator deletes a suspended job's pods, and keeps its status. Kueue would resume it."""
        job = f"rayjob/{self.name}"
        if QUEUE_LABEL in self._resource()["metadata"].get("labels", {}):
            self._kubectl("delete", job, "--wait=false")
        else:
            self._kubectl("patch", job, "--type=merge", '--patch={"spec": {"suspend": true}}')

"""The RayJob against KubeRay's schema, and kubectl against an API server. No pod runs."""

import json
import re
import subprocess

import jsonschema
import pytest
import yaml

from brainscale.config.job import load_job
from brainscale.config.profile import load_profile
from brainscale.launch.job_request import QUEUE_LABEL, VARIABLE, Request, prepare, prepare_checkup
from brainscale.launch.kuberay import KubeRayJob
from tests.support.cohorts import save_yaml, small_job
from tests.support.commands import ROOT
from tests.support.hosts import require
from tests.support.schedulers import Kubernetes

PROFILE = str(ROOT / "cluster/kuberay.yaml")
AWKWARD = """it's a "run" $(HOME) $$ 1e3\n#"""
EVERY_KEY = [
    "namespace=research",
    "image_pull_secret=login",
    "service_account=trainer",
    "volumes={recordings: /data}",
    "node_selector={pool: 8}",
    "labels={team: true}",
    "workers=[3, 8]",
    "resources={rdma/hca: 1}",
    "capabilities=[IPC_LOCK]",
    "annotations={k8s.v1.cni.cncf.io/networks: rdma-net}",
    "user=0",
    f"env={json.dumps({'NOTE': AWKWARD, 'COUNT': '1e3'})}",
]


@pytest.fixture(scope="module")
def schema(shared_data):
    return json.loads((shared_data / "schemas/rayjob.v1.schema.json").read_text())


def closed(schema):
    """Kubernetes drops unknown fields, where JSON Schema would let them pass."""
    if not isinstance(schema, dict):
        return schema
    result = {key: closed(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False} | result
        if schema.get("type") == "object" and "properties" in schema
        else result
    )


def manifest(tmp_path, overrides=(), stage=None):
    spec = {"store": "s3://b/store", "source": {"root": "s3://b/raw", "recordings": "*.nii"}}
    job = load_job(save_yaml(tmp_path / "job.yaml", small_job(spec, f"s3://b/{AWKWARD}")))
    return yaml.safe_load(KubeRayJob.render(*prepare(job, load_profile(PROFILE, overrides), stage, [])))


def pods(rayjob):
    cluster = rayjob["spec"]["rayClusterSpec"]
    return (group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))


def variables(pod):
    """As the kubelet expands them."""
    expand = {"$$": "$", "$(HOME)": "/root"}
    return {
        each["name"]: re.sub(r"\$\$|\$\(HOME\)", lambda found: expand[found[0]], each["value"])
        for each in pod["containers"][0]["env"]
    }


@pytest.mark.parametrize("overrides", [[], EVERY_KEY])
def test_the_manifest_fits_the_schema_with_no_unknown_field(schema, tmp_path, overrides):
    validator, rayjob = jsonschema.Draft7Validator(closed(schema)), manifest(tmp_path, overrides)
    validator.validate(rayjob)
    next(pods(rayjob))["containers"][0]["volumeMounts"][0]["mountpath"] = "/"
    assert not validator.is_valid(rayjob)


def test_workers_get_gpus_shared_memory_and_secrets_and_text_stays_text(tmp_path):
    rayjob = manifest(tmp_path, EVERY_KEY)
    head, worker = pods(rayjob)
    assert worker["containers"][0]["resources"]["limits"] == {
        "cpu": "32",
        "memory": "204800Mi",
        "nvidia.com/gpu": 4,
        "rdma/hca": 1,
    }
    assert "nvidia.com/gpu" not in head["containers"][0]["resources"]["limits"]
    for pod in (head, worker):
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {each["mountPath"]: volumes[each["name"]] for each in pod["containers"][0]["volumeMounts"]}
        assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16384Mi"}
        assert mounted["/data"]["persistentVolumeClaim"] == {"claimName": "recordings"}
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "brainscale-s3"}}]
        assert variables(pod)["NOTE"] == AWKWARD
        assert (pod["securityContext"]["fsGroup"], pod["securityContext"]["runAsUser"]) == (1000, 0)
        drain = int(variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert pod["terminationGracePeriodSeconds"] > drain == 300
    assert worker["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    (group,) = rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert group["template"]["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "rdma-net"}
    assert rayjob["spec"]["submissionMode"] == "HTTPMode"
    assert "fsGroup" not in json.dumps(manifest(tmp_path, [*EVERY_KEY, "fs_group=false"]))
    request = Request.model_validate_json(variables(head)[VARIABLE])
    assert request.output == f"s3://b/{AWKWARD}" and request.job["compute"]["workers"] == [3, 8]
    assert rayjob["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert "nvidia.com/gpu" not in json.dumps(manifest(tmp_path, stage="shard"))


@pytest.mark.parametrize(
    ("overrides", "first"),
    [([], 3), (["workers=[5, 12]"], 2), (["workers=[5, 12]", f"labels={{{QUEUE_LABEL}: research}}"], 3)],
)
def test_a_range_of_workers_starts_on_the_fewest_pods_unless_kueue_admits_it(tmp_path, overrides, first):
    rayjob = manifest(tmp_path, ["nodes=3", *overrides])
    cluster = rayjob["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    assert (group["replicas"], group["minReplicas"], group["maxReplicas"]) == (first, first, 3)
    request = Request.model_validate_json(variables(next(pods(rayjob)))[VARIABLE])
    assert request.nodes == first and cluster["enableInTreeAutoscaling"] == (first < 3)
    assert request.demand == ([{"CPU": 32}] * 3 if first < 3 else [])


def test_doctors_job_fits_the_schema_and_has_a_submitter_for_its_log(schema):
    rayjob = yaml.safe_load(KubeRayJob.render(*prepare_checkup([], load_profile(PROFILE, EVERY_KEY))))
    jsonschema.Draft7Validator(closed(schema)).validate(rayjob)
    assert "submitterPodTemplate" in rayjob["spec"] and "submissionMode" not in rayjob["spec"]
    assert rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 2


def test_the_head_has_no_cause_to_call_out(tmp_path):
    head = next(pods(manifest(tmp_path)))
    (first,) = head["initContainers"]
    subprocess.run(first["command"], cwd=tmp_path, check=True)
    assert yaml.safe_load((tmp_path / "ray_bootstrap_config.yaml").read_text()) == {
        "provider": {"type": "local"}
    }
    assert variables(head)["HOME"] == first["workingDir"] == first["volumeMounts"][0]["mountPath"]
    assert variables(head)["RAY_USAGE_STATS_REPORT_URL"] == "none"
    assert first["volumeMounts"][0] in head["containers"][0]["volumeMounts"]


def test_kubectl_applies_the_job_reads_its_state_and_suspends_it(schema, small_store, tmp_path):
    require("kubectl", "kube-apiserver", "etcd", "openssl")
    (folder := tmp_path / "api").mkdir()
    job = save_yaml(tmp_path / "job.yaml", small_job(small_store.url, tmp_path / "run"))
    overrides = [
        f"cluster.{each}" for each in (*EVERY_KEY, f"volumes={{recordings: {tmp_path.parent}}}", "grace=1s")
    ]
    with Kubernetes(folder, schema) as api:
        refused = api.brainscale("submit", job, "--cluster", PROFILE, *overrides, check=False)
        assert refused.returncode == 2 and '"research" not found' in refused.stderr
        api.run("kubectl", "create", "namespace", "research")
        name = (
            api.brainscale("submit", job, "--cluster", PROFILE, *overrides).stdout.strip().rpartition("/")[2]
        )
        kubectl = ["kubectl", "--namespace=research"]
        applied = json.loads(api.run(*kubectl, "get", "rayjob", name, "--output=json").stdout)

        # The test stands in for the operator. The server checks the pods as it would the operator's.
        for number, spec in enumerate(pods(applied)):
            metadata = {"name": f"p{number}", "namespace": "research", "labels": {"ray.io/cluster": "c"}}
            api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        unmet = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}
        patch = json.dumps({"status": {"conditions": [unmet]}})
        api.run(*kubectl, "patch", "pod/p1", "--subresource=status", f"--patch={patch}")
        patch = json.dumps({"status": {"jobDeploymentStatus": "Initializing", "rayClusterName": "c"}})
        api.run(*kubectl, "patch", "rayjob", name, "--type=merge", f"--patch={patch}")

        status = api.brainscale("status", job).stdout
        assert f"RayJob research/{name}: Initializing, Insufficient nvidia.com/gpu" in status

        # A job that a queue holds is still to come. One that `stop` has suspended is over.
        patch = json.dumps({"status": {"jobDeploymentStatus": "Suspended"}})
        api.run(*kubectl, "patch", "rayjob", name, "--type=merge", f"--patch={patch}")
        queued = [*overrides, f"cluster.labels={{{QUEUE_LABEL}: research}}"]
        refused = api.brainscale("submit", job, "--cluster", PROFILE, *queued, check=False)
        assert refused.returncode == 2 and "Stop it" in refused.stderr
        api.brainscale("stop", job)
        assert api.run(*kubectl, "get", "rayjob", name, "--output=jsonpath={.spec.suspend}").stdout == "true"
        api.brainscale("submit", job, "--cluster", PROFILE, *queued)
        api.brainscale("stop", job)
        assert api.run(*kubectl, "get", "rayjobs", "--output=name").stdout.split() == [
            f"rayjob.ray.io/{name}"
        ]

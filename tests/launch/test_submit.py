"""Profiles, and the checks that come before anything is sent."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from brainscale.config.job import load_job
from brainscale.config.profile import load_profile
from brainscale.errors import UserError
from brainscale.launch import job_request
from brainscale.launch.checkup import nccl_transport
from brainscale.launch.job_request import VARIABLE, Request, prepare, refuse_secrets
from brainscale.launch.slurm import SlurmJob
from tests.support.cohorts import save_yaml, series_cohort, small_job, write
from tests.support.commands import COMMAND, ROOT, command

AWKWARD = """it's "a", $HOME $(id) `id`: 5%"""


def profile(name, *overrides):
    return load_profile(str(ROOT / f"cluster/{name}.yaml"), overrides)


@pytest.fixture
def job(tmp_path):
    spec = {"store": "s3://b/store", "source": {"root": "s3://b/raw", "recordings": "*.nii"}}
    path = save_yaml(tmp_path / "job.yaml", small_job(spec, "s3://b/run"))
    return lambda *overrides: load_job(path, overrides)


@pytest.mark.parametrize("name", ["ray", "slurm", "kuberay"])
def test_a_dry_run_of_the_shipped_files_contacts_nothing_and_shows_no_secret(
    name, loopback_only, tmp_path, monkeypatch
):
    secrets = {"AWS_SECRET_ACCESS_KEY": "a-secret-that-must-not-leak", "RAY_AUTH_TOKEN": "7" * 64}
    for variable, value in (secrets | {"BRAINSCALE_DATA": "s3://bucket/study"}).items():
        monkeypatch.setenv(variable, value)
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "calls", "-e", "trace=connect,execve"]
    arguments = ["submit", "jobs/whole-brain.yaml", "--cluster", f"cluster/{name}.yaml", "--dry-run"]
    result = subprocess.run(
        [*loopback_only, *watch, *COMMAND, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (
        0,
        "",
    ) and "s3://bucket/study/runs/whole-brain" in result.stdout
    assert not any(secret in result.stdout for secret in secrets.values())
    assert not re.search("AF_INET|sbatch|kubectl", (tmp_path / "calls").read_text().partition("\n")[2])


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("slurm", "scheduler=pbs", "scheduler must be ray, slurm or kuberay"),
        ("slurm", "partiton=gpu", "unknown key partiton. Did you mean partition?"),
        ("ray", "nodes=2", "unknown key nodes"),
        ("slurm", "time=12:00", "time: cannot read '12:00'"),
        ("slurm", "time=5m", "time must exceed grace"),
        ("slurm", "memory=64", "memory: cannot read '64'"),
        ("slurm", "cpus=2", "Raise cpus to 4"),
        ("slurm", "workers=[4, 2]", "workers: cannot read"),
        ("slurm", 'account="a\\n#SBATCH --qos=b"', "account: cannot use"),
        ("slurm", "directives=[-C ib]", "one long option"),
        ("slurm", "directives=[--signal=USR1]", "brainscale decides --signal"),
        ("slurm", "image=docker://brainscale", "Nodes download nothing"),
        ("slurm", "setup=[export AWS_SECRET_ACCESS_KEY=hunter2]", "would be written into the script"),
        ("kuberay", "env={AWS_SECRET_ACCESS_KEY: hunter2}", "holds a secret"),
        ("kuberay", "env={PROXY: 'http://me:hunter2@proxy'}", "holds a secret"),
        ("kuberay", "shared_memory=1T", "counts toward memory"),
        ("kuberay", "resources={nvidia.com/gpu: 2}", "the key gpus decides"),
        ("ray", "env={RAY_AUTH_MODE: disabled}", "how Ray checks its token"),
        ("ray", "env={NOTE: $HOME}", "Ray would expand"),
        ("ray", "address=http://me:hunter2@head:8265", "with no password"),
    ],
)
def test_a_mistake_in_a_profile_is_named(name, override, message):
    with pytest.raises(UserError) as caught:
        profile(name, override)
    assert f"{name}.yaml: " in (text := str(caught.value)) and message in text and "hunter2" not in text


def test_times_and_sizes_are_read_as_people_write_them():
    assert {profile("slurm", f"time={each}").time for each in ("36h", "1.5d", "1-12:00:00", "36:00:00")} == {
        129600
    }
    assert {profile("slurm", f"memory={each}").memory for each in ("2G", "2 GB", "2Gi", "2048M")} == {2048}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ray", ["output=/lab/run"], "output: /lab/run is on this machine alone"),
        (
            "kuberay",
            ["data.source.root=file:///lab/raw"],
            "data.source.root: /lab/raw is on this machine alone",
        ),
        ("kuberay", ["data.units.mask=/lab/mask.nii"], "data.units.mask: /lab/mask.nii"),
        ("slurm", ["data.store=/tmp/store"], "data.store: /tmp/store is on this machine alone"),
        ("ray", ["data=[s3://b/store, /lab/store]"], "data.1: /lab/store is on this machine alone"),
        ("ray", ["finetune.plain.init=/lab/model"], "finetune.plain.init: /lab/model"),
        ("ray", ["pretrain.init=/lab/model"], "pretrain.init: /lab/model"),
        ("ray", ["pretrain.extra_data=[/lab/store]"], "pretrain.extra_data.0: /lab/store"),
        ("ray", ["pretrain.objective=/lab/mine.py:Mine"], "pretrain.objective: /lab/mine.py is on"),
        ("slurm", ["data=memory://store"], "data: memory://store"),
        ("ray", ["data=https://me:hunter2@host/store"], "data: a URL with a password"),
        ("slurm", ["compute.workers=9"], "workers: 9 can never start"),
    ],
)
def test_a_job_that_cannot_run_there_is_refused(job, name, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(job(*overrides), profile(name), None, overrides)


def test_a_users_class_is_found_from_any_working_directory(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request, _ = prepare(job("model={encoder: mine.py:Mine}"), profile("ray", f"shared={tmp_path}"), None, [])
    assert request.job["model"]["encoder"] == f"{tmp_path}/mine.py:Mine"


def test_a_secret_that_comes_in_under_another_name_is_refused(job, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-secret-that-must-not-leak")
    slurm = profile("slurm", "env.NOTE=${oc.env:AWS_SESSION_TOKEN}", "logs=/lab")
    with pytest.raises(UserError, match="The value of AWS_SESSION_TOKEN would be sent"):
        refuse_secrets(SlurmJob.render(*prepare(job(), slurm, None, [])))


def test_the_profile_sizes_the_job_unless_the_command_line_does(job):
    def sized(name, *overrides, stage=None):
        request, used = prepare(job(*overrides), profile(name), stage, list(overrides))
        return *map(request.job["compute"].get, ("launcher", "workers", "device")), getattr(
            used, "gpus", None
        )

    assert sized("slurm") == ("ray", 8, "cuda", 4)
    assert sized("slurm", "compute.workers=3", "compute.device=cpu") == ("ray", 3, "cpu", 0)
    assert sized("slurm", "compute.parallel_runs=4") == ("ray", 2, "cuda", 4)
    assert sized("slurm", stage="shard")[-1] == 0
    assert sized("ray") == ("ray", [1, 8], "cpu", None)


def test_a_mistake_in_the_job_is_found_before_the_scheduler_is_asked(tmp_path):
    job = save_yaml(tmp_path / "job.yaml", small_job(series_cohort(tmp_path), tmp_path / "run"))
    arguments = [
        "--cluster",
        ROOT / "cluster/slurm.yaml",
        f"cluster.shared={tmp_path}",
        "finetune.fst.target=mood",
    ]
    result = command("submit", job, *arguments, env={"PATH": "", "PYTHONPATH": str(ROOT)})
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "finetune.fst.target: there is no column mood" in line
    assert not (tmp_path / "run").exists()
    result = command("status", job)
    assert result.returncode == 2 and "No job has been submitted" in result.stderr


def test_the_shell_passes_names_on_as_text(job, tmp_path):
    """A program that prints its arguments takes Apptainer's place, since only the script is under test."""
    echo = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], sys.stderr)"
    write(tmp_path / "apptainer", f"#!{sys.executable}\n{echo}")
    write(tmp_path / "srun", "#!/bin/sh\n")
    for program in ("apptainer", "srun"):
        (tmp_path / program).chmod(0o755)
    keys = {
        "image": f"/lab/{AWKWARD}.sif",
        "env": {"NOTE": f"{AWKWARD}\nnext"},
        "scratch": str(tmp_path / AWKWARD),
    }
    slurm = profile("slurm", "nodes=1", *(f"{key}={json.dumps(value)}" for key, value in keys.items()))
    files = ["data.units.atlas=/atlases/aal/aal.nii", "data.source.mask='/masks/{subject}/brain.nii'"]
    script = SlurmJob.render(
        *prepare(job(f"output={json.dumps('/lab/' + AWKWARD)}", *files), slurm, None, [])
    )
    result = subprocess.run(
        ["bash"], input=script, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, capture_output=True, text=True
    )
    arguments, environment = json.loads(result.stderr)
    assert (
        result.returncode == 0
        and "--nv" in arguments
        and arguments[arguments.index("python") - 1] == keys["image"]
    )
    quoted = AWKWARD.replace('"', '""')
    assert f'--mount=type=bind,"source=/lab/{quoted}","destination=/lab/{quoted}"' in arguments
    for folder in ("/atlases/aal", "/masks"):
        assert f"--mount=type=bind,source={folder},destination={folder}" in arguments
    assert environment["NOTE"] == keys["env"]["NOTE"] and environment["TMPDIR"] == keys["scratch"]
    assert Request.model_validate_json(environment[VARIABLE]).output == f"/lab/{AWKWARD}"


def test_a_container_sees_the_files_that_links_and_paths_lead_to_outside_the_root(job, tmp_path):
    root = tmp_path / "raw"
    root.mkdir()
    (root / "atlas.nii").symlink_to(write(tmp_path / "atlases/aal.nii", ""))
    (root / "linked").symlink_to(Path(write(tmp_path / "tables/people.tsv", "")).parent)
    keys = {"root": root, "participants": "linked/people.tsv", "mask": "'./../masks/{subject}.nii'"}
    values = job("data.units.atlas=atlas.nii", *(f"data.source.{key}={value}" for key, value in keys.items()))
    expected = {str(tmp_path / name) for name in ("raw", "atlases", "tables", "masks")}
    assert job_request.mount_points(values.as_written()) >= expected


@pytest.mark.parametrize(
    ("reason", "hopeless"),
    [("QOSMinGRES", True), ("MaxMemPerLimit", True), ("InvalidAccount", False), ("QOSMaxGRESPerUser", False)],
)
def test_later_calls_go_to_the_cluster_that_took_the_job(job, reason, hopeless, tmp_path, monkeypatch):
    """Several clusters, and limits of a QOS, need Slurm's database. So its programs' answers are scripted."""
    slurm = profile("slurm", "directives=['--clusters=east,west']", f"logs={tmp_path}", f"shared={tmp_path}")
    request, slurm = prepare(job(), slurm, None, [])
    shown = f"JobName={request.name} JobState=PENDING Reason={reason} ExitCode=0:0"
    for program, answer in {"sbatch": "7;west", "scontrol": shown, "scancel": ""}.items():
        write(tmp_path / program, f'#!/bin/sh\necho {program} "$@" >> {tmp_path}/calls\necho "{answer}"\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(UserError, match=reason) if hopeless else nullcontext():
        assert SlurmJob.submit(request, slurm).title == "Slurm job 7 on west"
    later = [line.split()[:2] for line in (tmp_path / "calls").read_text().splitlines()[1:]]
    assert later == [["scontrol", "--clusters=west"]] + [["scancel", "--clusters=west"]] * hopeless
    assert len(list(tmp_path.glob("brainscale/*.env"))) == (not hopeless)


@pytest.mark.parametrize(
    ("said", "adapters", "text", "failed"),
    [
        ("NCCL INFO Using network IB\nvia NET/IB/0/GDRDMA", ["mlx5_0"], "over IB, with GPUDirect", False),
        ("NCCL INFO Using network Socket\n", ["mlx5_0"], "although the node has mlx5_0", True),
        ("NCCL INFO Using network Socket\n", [], "NCCL over TCP", False),
    ],
)
def test_doctor_fails_nccl_on_tcp_only_where_there_is_rdma(said, adapters, text, failed):
    finding = nccl_transport(said, 2, adapters)
    assert text in finding.text and finding.failed == failed


def test_the_image_is_built_from_files_that_reach_the_builder():
    text = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", "")
    copied = {name for line in re.findall(r"(?m)^COPY (.*)", text) for name in shlex.split(line)[:-1]}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all(list(ROOT.glob(name)) for name in copied)
    for step in re.findall(r"(?m)^RUN (.*)", text):
        subprocess.run(["sh", "-n", "-c", step], check=True)


def test_an_unset_objective_or_encoder_names_no_file():
    job = {"data": "/store", "output": "/run", "finetune": {}}
    job |= {"model": {"encoder": None}, "pretrain": {"objective": None, "batch_size": None}}
    job_request.make_plugins_absolute(job)
    assert job_request.mount_points(job) == {"/store", "/run"}

"""A head and two nodes, each in namespaces of its own, with MinIO and no shared folder.

Each start of workers takes many seconds, so the tests that train check several things at once.
"""

import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from brainscale.data.store import open_store
from brainscale.launch.submission import find
from brainscale.runtime import storage
from brainscale.training.record import read_record
from tests.support.cohorts import merged, save_yaml, series_cohort, small_job
from tests.support.commands import assert_same_run, history, newest_checkpoint, run
from tests.support.hosts import frozen, require, until
from tests.support.minio import SECRET_KEY
from tests.support.schedulers import RAY, WORKER, RayCluster

AWKWARD = """it's a "run" $HOME ${HOME} $(id) 5%j"""
# They write on the head, where the command runs.
LOCAL_TRACKERS = [
    "cluster.env.MLFLOW_TRACKING_URI=sqlite:////mnt/mlflow.db",
    "cluster.env.WANDB_MODE=offline",
    "cluster.env.WANDB_DIR=/mnt",
]


@pytest.fixture(scope="module")
def cluster(minio_server, tmp_path_factory):
    require()
    with RayCluster(tmp_path_factory.mktemp("ray"), minio_server) as running:
        yield running


@pytest.fixture
def profile(cluster, tmp_path):
    # The kernels would compile anew for each upload of the code.
    values = {
        "scheduler": "ray",
        "address": f"http://{cluster.HEAD}:8265",
        "env": {"BRAINSCALE_SCAN": "reference"},
    }
    return save_yaml(tmp_path / "ray.yaml", values | {"workers": [1, 2]})


@pytest.fixture
def job(small_store, bucket, minio_server, tmp_path):
    minio_server.client().put(small_store.url, f"{bucket}/store", recursive=True)
    return save_yaml(tmp_path / "job.yaml", small_job(f"{bucket}/store", f"{bucket}/run"))


def wait_for(condition, cluster, output):
    """For a text in the job's log, or for a function to be true. Fails at once if the job has."""
    submission = find(output)

    def log():
        return cluster.job_log(submission.job.name)

    def met():
        assert "\nbrainscale: " not in log() and "\nTraceback" not in log(), log()
        return condition in log() if isinstance(condition, str) else condition()

    until(met, 600, explain=log)


def test_a_wrong_token_is_refused(cluster, profile, job, bucket):
    result = cluster.brainscale(
        "submit", job, "--cluster", profile, env={"RAY_AUTH_TOKEN": "0" * 64}, check=False
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "ray.yaml: address: the token" in line and "RAY_AUTH_TOKEN" in line
    assert not storage.sizes(f"{bucket}/run")


def test_a_folder_that_the_nodes_do_not_share_fails_the_job(cluster, profile, job, tmp_path):
    cluster.brainscale(
        "submit", job, "--cluster", profile, f"cluster.shared={tmp_path}", f"output={tmp_path}/run"
    )
    result = cluster.brainscale("logs", "--follow", tmp_path / "run", check=False)
    assert result.returncode == 2 and re.search(r"output: the node 10.77.0.\d cannot reach", result.stdout)


def test_workers_that_can_never_start_fail_the_job(cluster, profile, job):
    cluster.brainscale("submit", job, "--cluster", profile, "cluster.device=cuda", "cluster.wait=1s")
    result = cluster.brainscale("logs", "--follow", job, check=False)
    cause = "the job needs 1 worker(s) with 1 CPU and 1 GPU each, and the cluster has room for 0"
    assert result.returncode == 2 and cause in result.stdout and "Traceback" not in result.stdout
    status = cluster.brainscale("status", job).stdout
    assert "FAILED, exit code 2" in status and f"error: workers: {cause}" in status


def test_doctor_checks_every_node_and_names_those_that_miss_a_store(cluster, profile, job, bucket):
    cluster.resize(2)
    result = cluster.brainscale(
        "doctor", "--cluster", profile, f"{bucket}/store", "s3://no-such-bucket/runs", check=False
    )
    for finding in (
        "cpu: the scan's back end is reference",
        rf"{bucket}/store: 24 samples read and checked, at [\d.]+ MB/s",
        "s3://no-such-bucket/runs: FAILED: Cannot write",
        r"all-reduce: [\d.]+ GB/s bus bandwidth among 2 ranks",
        "transport: gloo over TCP, on lan0",
    ):
        assert len(set(re.findall(rf"(10.77.0.\d+) rank \d: {finding}", result.stdout))) == 2, result.stdout
    assert result.returncode == 1 and re.search(r"runs failed on 10.77.0.\d+, 10.77.0.\d+\.", result.stdout)


def test_a_job_shards_on_all_nodes_takes_one_in_outlives_another_and_gives_the_local_losses(
    cluster, profile, schedule, local_run, bucket, minio_server, tmp_path
):
    spec = merged(series_cohort(tmp_path), store=f"{bucket}/store", source={"root": f"{bucket}/raw"})
    minio_server.client().put(str(tmp_path / "raw"), f"{bucket}/raw", recursive=True)
    output = f"{bucket}/{AWKWARD}"
    values = small_job(
        save_yaml(tmp_path / "spec.yaml", spec), output.replace("${", r"\${"), pretrain=schedule
    )
    job = save_yaml(tmp_path / "job.yaml", merged(values, finetune={"fst": None}, track=["mlflow", "wandb"]))

    cluster.resize(2)
    cluster.brainscale("submit", job, "--cluster", profile, "--stage", "shard")
    cluster.brainscale("logs", "--follow", job)
    assert len(open_store(f"{bucket}/store")) == 24 and storage.names(output) == ["cluster"]
    for node in cluster.nodes:
        node.run("sh", "-c", "grep -q actor_name:_Worker /mnt/ray/session_latest/logs/worker-*")

    cluster.resize(1)
    cluster.brainscale("submit", job, "--cluster", profile, *LOCAL_TRACKERS)
    with cluster.background("logs", "--follow", job) as following:
        wait_for(lambda: newest_checkpoint(output), cluster, output)
        with frozen(cluster.nodes[0].find(WORKER)):
            again = cluster.brainscale("submit", job, "--cluster", profile, check=False)
            assert again.returncode == 2 and "Stop it, or use another output" in again.stderr
            cluster.resize(2)
            wait_for("More nodes have joined", cluster, output)
        wait_for("resumes from", cluster, output)
        resumed = newest_checkpoint(output)
        wait_for(lambda: newest_checkpoint(output) > resumed, cluster, output)
        cluster.resize(1)
        assert following.finish() == 0, following.output
    story = (
        r"(?s)Starting 1 CPU.*nodes have joined.*checkpointed at step (\d+) .*Starting 2 CPU.*resumes from "
        r"step \1\n.*A worker failed.*Rank \d on [\d.]+ was lost with its node.*Starting 1 CPU.*resumes from"
    )
    assert re.search(story, following.output), following.output
    assert_same_run(output, local_run, ["pretrain"], tolerance=1e-4)
    assert "plain: 6 test subjects" in following.output
    assert_tracked(cluster.head.path("/mnt"), output, tmp_path)

    status = cluster.brainscale("status", output).stdout
    progress = r"pretrain: step 60, loss [\d.]+, [\d.]+ samples/s, last checkpoint 60, finished"
    assert "SUCCEEDED" in status and re.search(progress, status)
    written = b"".join(storage.read(f"{output}/{name}") for name in storage.sizes(output))
    for secret in (cluster.token, SECRET_KEY):
        assert secret.encode() not in written and secret not in following.output
    # The code travelled to nodes that have none, and nothing else did.
    node = cluster.nodes[0]
    assert "No module named" in node.run(cluster.python, "-Ic", "import brainscale", check=False).stderr
    assert read_record(output).provenance.versions["brainscale"] is None
    sent = node.run("find", "/mnt/ray/session_latest/", "-path", "*_ray_pkg_*/*", "-type", "f").stdout
    assert "/brainscale/launch/pipeline.py" in sent and all(
        "/brainscale/" in path for path in sent.splitlines()
    )

    # From a machine that has the bucket, but no way to the cluster.
    no_route = ["--cluster", profile, "cluster.address=http://127.0.0.1:8265"]
    elsewhere = cluster.brainscale("status", output, *no_route).stdout
    assert "unknown here" in elsewhere and "job: finished" in elsewhere and re.search(progress, elsewhere)
    copy = cluster.brainscale("logs", output, *no_route).stdout
    assert "Starting 1 CPU" in copy and "plain: 6 test subjects" in copy


def assert_tracked(folder, output, scratch):
    """Each step reached MLflow once, whatever the restarts, and the scores reached W&B."""
    query = "select step, value from metrics where key = 'pretrain/loss' order by step"
    with closing(sqlite3.connect(shutil.copy(folder / "mlflow.db", scratch))) as database:
        steps, losses = zip(*database.execute(query), strict=True)
    expected = history(output, "pretrain")
    assert list(steps) == [line["step"] for line in expected]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    (offline,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert b"pretrain/loss" in offline.read_bytes() and b"test_auroc" in offline.read_bytes()


def test_folds_train_side_by_side_and_neither_a_drain_nor_rays_own_stop_costs_a_step(
    cluster, profile, job, small_store, bucket, tmp_path
):
    # Neither fold can finish, so the second has steps only if it does not wait for the first.
    endless = {
        "split": {"folds": 3, "test": "all"},
        "pretrain": {"steps": 100000, "checkpoint_every": 100000},
    }
    output = f"{bucket}/run"
    save_yaml(Path(job), small_job(f"{bucket}/store", output, compute={"parallel_runs": 2}, **endless))
    folds = [f"{output}/fold-{number}" for number in range(2)]
    cluster.resize(2)
    cluster.brainscale("submit", job, "--cluster", profile, "--stage", "pretrain", "cluster.workers=1")
    with cluster.background("logs", "--follow", job) as following:
        begun = [f"{fold}/pretrain/metrics.jsonl" for fold in folds]
        wait_for(lambda: all(map(storage.exists, begun)), cluster, output)
        leaving = cluster.drain()
        with frozen(cluster.nodes[0].find(WORKER)):
            wait_for("checkpointed at", cluster, output)
            until(lambda: not leaving.find("raylet/raylet"))
            leaving.kill()
            stop = [
                "job",
                "stop",
                "--no-wait",
                f"--address=http://{cluster.HEAD}:8265",
                find(output).job.name,
            ]
            cluster.run(RAY, *stop, env={"RAY_AUTH_MODE": "token"})
            time.sleep(4)  # by its own setting, Ray would have killed the job by now
        assert following.finish() == 143, following.output
    assert re.search("(?s)A node is shutting down.*checkpointed at.*checkpointed at", following.output)
    assert "A worker failed" not in following.output
    run(small_job(small_store.url, tmp_path / "in-turn", **endless), "pretrain", max_steps=3)
    for number, fold in enumerate(folds):
        losses = [line["loss"] for line in history(fold, "pretrain")]
        assert f"fold-{number}/pretrain is checkpointed at step {len(losses)} of" in following.output
        assert newest_checkpoint(fold) == len(losses)
        expected = [line["loss"] for line in history(tmp_path / f"in-turn/fold-{number}", "pretrain")]
        assert losses[:3] == pytest.approx(expected[: len(losses)], rel=1e-4)


def test_stop_ends_a_job_that_waits(cluster, profile, job, bucket):
    cluster.brainscale("submit", job, "--cluster", profile, "cluster.device=cuda")
    journal = find(f"{bucket}/run").journal
    until(lambda: "Waiting" in journal.log(), explain=journal.log)
    assert "STOPPED\njob: stopped" in cluster.brainscale("stop", job).stdout


def test_a_signal_to_the_head_reaches_the_job(cluster, profile, job, bucket):
    """It is the last test, because it ends the cluster."""
    cluster.brainscale("submit", job, "--cluster", profile, "cluster.device=cuda")
    journal = find(f"{bucket}/run").journal
    until(lambda: "Waiting" in journal.log(), explain=journal.log)
    cluster.head.find("ray start").terminate()
    until(lambda: journal.report().state == "interrupted", explain=journal.log)
    assert "the head node is shutting down" in journal.log()

"""Fixtures import what they need themselves, so that tests/gpu runs without Ray, Zarr or S3."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other process's core
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # On busy cores, gloo's collectives take 40% less time if a thread that wakes does not preempt its waker.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import torch

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

# These go first, so that no process starts one of them when the others have nearly finished. Those that
# start many processes alternate with those that start few, so that three clusters seldom run at once.
SLOWEST = (
    "launch/test_ray.py",
    "test_wheel.py",
    "launch/test_slurm.py",
    "test_docs.py",
    "test_recipes.py",
    "cli/test_faults.py",
    "training/test_default_model.py",
    "data/test_shipped_specs.py",
    "training/test_layouts.py",
    "inference/test_export.py",
    "cli/test_commands.py",
    "training/test_fake_cuda.py",
    "runtime/test_storage.py",
    "data/test_upkeep.py",
    "test_examples.py",
    "training/test_ranks.py",
    "training/test_members.py",
    "training/test_loop.py",
    "training/test_heads.py",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI supplies data and services, so there only the lack of a GPU excuses a skip."""
    report = yield
    if report.skipped and os.environ.get("BRAINSCALE_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("BRAINSCALE_DATA")
    if not folder or not Path(folder, "haxby").is_dir():
        pytest.skip("needs the public recordings: set BRAINSCALE_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    from tests.support.minio import Minio

    if not shutil.which("minio"):
        pytest.skip("needs a MinIO server: put `minio` on the PATH")
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio_server, monkeypatch):
    """The URL of an empty bucket, with the environment set up to reach it."""
    for name, value in minio_server.environment().items():
        monkeypatch.setenv(name, value)
    return minio_server.new_bucket()


@pytest.fixture(scope="session")
def small_store(tmp_path_factory):
    """Read-only: 24 subjects with recordings of unequal length, and one missing unit."""
    from tests.support import cohorts

    return cohorts.small_store(tmp_path_factory.mktemp("small"))


@pytest.fixture
def proxy(bucket, minio_server, monkeypatch):
    """Stands between brainscale and the bucket."""
    from tests.support.proxy import Proxy

    with Proxy(minio_server.port) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.port}")
        yield running


@pytest.fixture(scope="session")
def reference(small_store, tmp_path_factory):
    """Read-only: the small job's output, from one process that was never interrupted."""
    from tests.support import cohorts, commands

    output = tmp_path_factory.mktemp("reference")
    compute = {"zero_stage": 0, "micro_batch_size": "auto"}
    commands.run(cohorts.small_job(small_store.url, output, compute=compute))
    return output


@pytest.fixture
def loopback_only():
    """A command prefix that runs in a network namespace with nothing but loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces, with `unshare` and `ip`")
    return prefix

"""The real command, on real Ray."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from brainscale.errors import UserError
from tests.support.cohorts import AFFINE, save_image, save_yaml, series_cohort, small_job, voxel_cohort
from tests.support.commands import COMMAND, assert_same_run, command, invoke

ON_RAY = {"launcher": "ray", "workers": 2, "zero_stage": 2}
STAGES = ("pretrain", "finetune/plain")


def one_head(data, output, compute):
    job = small_job(data, output, compute=compute)
    del job["finetune"]["fst"]
    return job


def voxel_job(folder):
    save_image(folder / "raw/far.nii", np.ones((2, 2, 2)), AFFINE + 500 * np.eye(4, k=3))
    spec = save_yaml(folder / "spec.yaml", voxel_cohort(folder))
    return save_yaml(folder / "job.yaml", small_job(spec, folder / "run", compute=ON_RAY))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.source.recordings=nothing/*.nii", "no files match nothing/*.nii"),
        ("data.units.mask=far.nii", "only 0% of far.nii lies inside"),
        ("pretrain.stepz=3", "unknown key pretrain.stepz"),
        ("data.clean.detrnd=true", "spec.yaml: unknown key clean.detrnd"),
        ("finetune.plain.target=mood", "finetune.plain.target: there is no column mood"),
    ],
)
def test_bad_input_is_refused_before_ray_starts_or_anything_is_written(
    tmp_path, monkeypatch, override, message
):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(UserError, match=re.escape(message)) as error:
        invoke("run", voxel_job(tmp_path), override)
    (line,) = str(error.value).splitlines()
    assert ".yaml" in line
    assert {path.name for path in tmp_path.iterdir()} == {"raw", "spec.yaml", "job.yaml"}


def test_a_refusal_is_one_line_and_exit_code_2(tmp_path):
    result = command("run", voxel_job(tmp_path), "data.source.recordings=nothing/*.nii")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "no files match nothing/*.nii" in line


def test_ray_gives_the_losses_of_one_process_and_contacts_only_loopback(tmp_path, reference, loopback_only):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    job = save_yaml(tmp_path / "job.yaml", one_head(series_cohort(tmp_path), "run", ON_RAY))
    watch = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        "calls",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
    ]
    # A deep temporary folder would make Ray's socket paths too long.
    (deep := tmp_path / ("deep" * 20)).mkdir()
    environment = os.environ | {"TMPDIR": str(deep)}
    result = subprocess.run(
        [*loopback_only, *watch, *COMMAND, "run", job],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert (
        re.search(r"pretrain 10/10 +loss [\d.]+ +[\d.]+ samples/s", result.stderr)
        and "auroc" in result.stdout
    )
    assert_same_run(tmp_path / "run", reference, STAGES, tolerance=1e-4)
    addresses = re.findall(
        r'port=htons\((\d+)\)[^}]*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text()
    )
    assert len(addresses) > 20 and "53" not in {port for port, _ in addresses}
    assert {address for _, address in addresses} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_torchrun_trains_without_ray(tmp_path, small_store, reference, loopback_only):
    job = save_yaml(
        tmp_path / "job.yaml", one_head(small_store.url, tmp_path / "run", {"workers": 2, "zero_stage": 1})
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [*loopback_only, *torchrun, "-m", "brainscale", "run", job], capture_output=True, text=True
    )
    assert result.returncode == 0 and "Ray" not in result.stderr and result.stdout.count("plain:") == 1, (
        result.stderr
    )
    assert_same_run(tmp_path / "run", reference, STAGES, tolerance=1e-4)

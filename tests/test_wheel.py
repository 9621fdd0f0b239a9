"""The wheel, in an environment that sees the project's dependencies but not the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.support.cohorts import series_cohort
from tests.support.commands import ROOT, run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools would reuse what an earlier build left in the checkout."""
    source = tmp_path_factory.mktemp("source")
    for name in ("brainscale", "cluster"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs one of the environment's programs."""
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], env=environment, check=True
    )
    # Python reads no .pth files in a folder that a .pth file adds, so the editable install stays out.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def call(program, *arguments, cwd=home):
        command = [home / "bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1100)

    assert Path(call("python", "-c", "import brainscale; print(brainscale.__file__)").stdout).is_relative_to(
        home
    )
    return call


def test_the_wheel_holds_every_file_of_the_package(wheel):
    folders = os.walk(ROOT / "brainscale", followlinks=True)
    files = {os.path.relpath(f"{folder}/{name}", ROOT) for folder, _, names in folders for name in names}
    wanted = {file for file in files if not re.search(r"__pycache__|/\.|Dockerfile$", file)}
    assert "brainscale/py.typed" in wanted and wanted - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_init_brings_the_cluster_profiles(installed, tmp_path):
    series_cohort(tmp_path, subjects=6)
    result = installed("brainscale", "init", "raw", cwd=tmp_path)
    assert result.returncode == 0 and "brainscale run raw-job.yaml" in result.stdout, result.stderr
    for scheduler in ("ray", "slurm", "kuberay"):
        shipped, written = ((top / f"cluster/{scheduler}.yaml").read_text() for top in (ROOT, tmp_path))
        assert written.endswith(shipped)


def test_the_demo_finds_the_planted_difference_and_shuffled_labels_give_chance(installed, tmp_path):
    # The controls would train the head twice more, and tests/training covers them.
    result = installed("brainscale", "demo", tmp_path, "finetune.group.controls=false")
    assert result.returncode == 0 and "simulated" in result.stderr, result.stderr
    head = tmp_path / "run/finetune/group"
    for each in (head, head.with_name("group-fst")):
        scores = json.loads((each / "scores.json").read_text())
        static = max(found["test"]["auroc"] for found in (scores["baseline"], scores["members"]["linear"]))
        for found in (scores, scores["members"]["network"]):
            assert found["test"]["auroc"] > max(0.85, static + 0.05), each.name
    by_system = pd.read_csv(head / "attribution.tsv", sep="\t").groupby("system").attribution.mean()
    assert set(by_system.nlargest(2).index) == {"visual", "frontal"}
    page = (tmp_path / "run/report.html").read_text()
    assert "<td>simulated</td>" in page and "Hidden and predicted signal" in page

    people = pd.read_csv(tmp_path / "simulated/participants.tsv", sep="\t")
    people["group"] = np.random.default_rng(0).permutation(people.group)
    people.to_csv(tmp_path / "simulated/participants.tsv", sep="\t", index=False)
    job, spec = (
        yaml.safe_load((tmp_path / name).read_text()) for name in ("demo-job.yaml", "demo-spec.yaml")
    )
    job |= {
        "data": spec,
        "output": str(tmp_path / "shuffled"),
        "compute": {"launcher": "direct", "device": "cpu"},
    }
    del job["pretrain"], job["finetune"]["group-fst"]
    job["finetune"]["group"]["controls"] = False
    # With 50 people in each group, chance gives an AUROC of 0.5 with a standard deviation of 0.06.
    scores = run(job | {"split": {"folds": 2}})["group"]
    assert scores["n"] == 100 and 0.3 < scores["test"]["auroc"] < 0.7

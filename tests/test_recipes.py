"""The shipped jobs."""

import re

import pytest

from brainscale.config.job import load_job
from brainscale.launch.pipeline import check_job
from tests.support.commands import ROOT, invoke

PAPERS = ROOT / "jobs/papers"


@pytest.mark.parametrize("path", sorted(PAPERS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_papers_recipe_has_the_papers_model(path):
    job = load_job(str(path))
    for head in map(job.head, job.finetune):
        assert job.model.preset == head.fst.preset == "paper" and head.batch_size == 64
        assert head.mode == ("frozen" if path.stem.startswith("brainmamba") else "full")
        assert head.loss in ("cross-entropy", None)


def test_each_listed_ablation_is_a_different_job():
    for section, name in zip(
        (PAPERS / "README.md").read_text().split("\n## ")[1:], ("brainmamba", "fst-mamba"), strict=True
    ):
        rows = ["", *re.findall(r"`([^`]+=[^`]+)`", section)]
        jobs = {load_job(f"{PAPERS}/{name}-hcp.yaml", row.split()).model_dump_json() for row in rows}
        assert len(jobs) == len(rows) > 8


@pytest.mark.parametrize(
    "name", ["abide", "haxby", "eeg-arithmetic", "eeg-motor", "movie", "anaesthesia", "ssvep"]
)
def test_a_recipe_fits_its_data_in_every_fold_and_can_be_sized(
    name, shared_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(ROOT)
    overrides = ["split.test=all", f"output={tmp_path}/run", f"data.store={tmp_path}/store"]
    if name != "eeg-arithmetic":  # one is enough for `auto`, which takes each stage's fake step several times
        overrides.append("compute.micro_batch_size=8")
    invoke("inspect", f"jobs/{name}.yaml", *overrides)
    assert re.search(
        r"pretrain: \d+ steps.*\n.*to train: [\d,]+\n.*per worker: about .*\n.*checkpoint",
        capsys.readouterr().out,
    )
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("name", ["mixed-fmri", "mixed-eeg"])
def test_a_mixed_recipe_fits_its_data(name, shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data_shards").symlink_to(ROOT / "data_shards")
    job = load_job(f"{ROOT}/jobs/{name}.yaml")
    assert len(job.sources) > 1
    check_job(job)


@pytest.mark.parametrize("path", sorted(PAPERS.glob("*-hcp.yaml")), ids=lambda path: path.stem)
def test_hcps_recipes_keep_families_together(path):
    assert load_job(str(path)).split.group == "Family_ID"

from pathlib import Path

import pytest

from brainscale.config.job import load_job
from brainscale.config.spec import load_spec
from brainscale.errors import UserError
from tests.support.cohorts import write

SPEC = "store: s\nsource: {root: r, recordings: '*.npy'}\nunits: {table: u.tsv}\n"
JOB = "data: some/store\noutput: out\npretrain: {steps: 5}\nfinetune: {head: {target: age}}\n"
ROOT = Path(__file__).parents[2]


def test_overrides_reach_the_job_and_its_spec(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", "/elsewhere")
    overrides = [f"data={write(tmp_path / 'spec.yaml', SPEC)}", "data.windows.length=5 S", "pretrain.lr=1e-4"]
    overrides += ["output=${oc.env:WHERE}/run", "model.preset=paper", "model.width=12", "finetune.head=null"]
    job = load_job(write(tmp_path / "job.yaml", JOB), overrides)
    assert (job.data.windows.length, job.pretrain.lr, job.pretrain.steps) == ("5.0s", 1e-4, 5)
    assert (job.output, job.model.width, job.model.linear_path, job.finetune) == (
        "/elsewhere/run",
        12,
        False,
        {},
    )


def test_aliases_merges_and_interpolations_of_ordinary_size_work(tmp_path):
    heads = "finetune:\n  a: &head {target: age, lr: '${pretrain.lr}'}\n"
    heads += "  b: {<<: *head, epochs: '${...pretrain.steps}'}"
    job = load_job(
        write(tmp_path / "job.yaml", "data: s\noutput: o\npretrain: {steps: 5, lr: 0.1}\n" + heads)
    )
    assert (job.finetune["b"].target, job.finetune["b"].lr, job.finetune["b"].epochs) == ("age", 0.1, 5)


def test_codes_that_yaml_would_misread_stay_as_typed(tmp_path):
    spec = load_spec(write(tmp_path / "s.yaml", SPEC), ["source.where={subject: [010, 0050772], site: NO}"])
    assert spec.source.where == {"subject": ["010", "0050772"], "site": ["NO"]}
    job = load_job(write(tmp_path / "j.yaml", JOB), ["pretrain.steps=010", "finetune.head.positive=True"])
    assert (job.pretrain.steps, job.finetune["head"].positive) == (10, "True")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    saved = write(tmp_path / "a.yaml", JOB.replace("\n", "\r\n").encode(encoding))
    assert load_job(saved) == load_job(write(tmp_path / "b.yaml", JOB))


@pytest.mark.parametrize(
    ("extra", "overrides", "message"),
    [
        ("", ["pretrain.stpes=3"], "unknown key pretrain.stpes. Did you mean steps?"),
        ("Seed: 3", [], "unknown key Seed. Did you mean seed?"),
        ("", ["finetune.head.fst.depth=[1]"], "unknown key finetune.head.fst.depth"),
        ("", ["compute.zero_stage=4"], "compute.zero_stage: Input should be less than or equal to 3"),
        ("", ["[a=1"], "no place for the override [a"),
        ("", ["pretrain.lr=fast"], "pretrain.lr: Input should be a valid number"),
        ("", ["pretrain.lr=nan"], "pretrain.lr: Input should be a finite number"),
        ("", ["finetune.other.epochs=2"], "finetune.other: target is required"),
        ("", ["compute.offload=true", "compute.zero_stage=0"], "compute: offload needs ZeRO"),
        ("", ["finetune={../up: {target: age}}"], "finetune.../up"),
        ("", ["pretrain=null", "finetune=null"], "nothing to train"),
        ("", ["output=${oc.env:NOT_SET_ANYWHERE}"], "output: the environment variable NOT_SET_ANYWHERE"),
        ("output: again", [], "line 5: output is given twice"),
        ("seed: [1", [], "line 5"),
        ("seed:\xa01", [], "line 5 has a no-break space"),
        ("model:\n\xa0\xa0preset: tiny", [], "line 6 has a no-break space"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, extra, overrides, message):
    with pytest.raises(UserError) as error:
        load_job(write(tmp_path / "job.yaml", JOB + extra), overrides)
    assert "job.yaml" in str(error.value) and message in str(error.value)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_jobs_load(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("BRAINSCALE_DATA", "/data")
    assert all(spec.source.root.startswith("/data/") for spec in load_job(str(path)).sources)

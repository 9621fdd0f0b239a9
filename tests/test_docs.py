"""The manual: its commands and Python run, and what it points to exists."""

import doctest
import json
import os
import re
import shlex
from contextlib import nullcontext

import numpy
import pandas as pd
import pytest
import torch
import typer

import brainscale
from brainscale.cli import app
from tests.support.commands import ROOT, command, invoke

# In reading order, because a page uses what those before it made.
FIRST = ["README.md", *(f"docs/{name}.md" for name in ("starting", "data", "training", "heads", "tutorial"))]
PAGES = [ROOT / name for name in FIRST]
PAGES += sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("jobs/*/*.md")} - set(PAGES))
ON_S3 = ROOT / "docs/tutorial-cluster.md"
STUDY = ROOT / "docs/tutorial-study.md"
SMALL_STUDY = ["data.source.where={site: [OLIN, SBL], fold: [0, 1, 2]}", "data.windows.length=32"]
SMALL_STUDY += ["data.windows.max_per_recording=1", "model={preset: tiny, regions: 8}"]
SMALL_STUDY += ["pretrain.steps=2", "compute.micro_batch_size=64", "tune.trials=2", "split.test=0"]
SMALL_STUDY += ["finetune.autism.epochs=2", "finetune.autism.permutations=2", "finetune.eegnet.epochs=1"]
# The job keeps its data and the heads that the manual uses, and is cut to a few steps in this process.
SHORT = ["compute.launcher=direct", "compute.workers=1", "compute.zero_stage=0", "pretrain.steps=2"]
EPOCHS = {
    "jobs/haxby.yaml": ["finetune.category.epochs=1", "finetune.dynamics=null"],
    "objects-job.yaml": ["finetune.trial-type.epochs=1"],
}
# Their own tests start the scheduler, the processes or the installation that these need.
ELSEWHERE = {"fetch", "status", "logs", "stop", "demo"}


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def commands_in(text):
    lines = (re.match(r"(?:\S+=\S+ )?(?:\.venv/bin/)?brainscale (.*)", line) for line in text.splitlines())
    return [shlex.split(os.path.expandvars(line[1]), comments=True) for line in lines if line]


def parse(name, arguments):
    typer.main.get_command(app).commands[name].make_context(name, arguments)


def follow(text):
    """Returns how many commands there were."""
    commands = commands_in(text)
    for name, *arguments in commands:
        if name in ELSEWHERE or (name == "doctor" and "--cluster" in arguments):
            parse(name, arguments)
        elif name != "submit" and arguments and arguments[0] in EPOCHS:
            invoke(name, *arguments, *SHORT, *EPOCHS[arguments[0]])
        else:
            invoke(name, *arguments, *["--dry-run"] * (name == "submit"))
    return len(commands)


@pytest.fixture
def checkout(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAINSCALE_DATA", str(shared_data))
    # Sharding then stays in this process.
    monkeypatch.setattr("brainscale.runtime.ray_runtime.RayRuntime", nullcontext)
    for name in ("jobs", "data_shards", "cluster"):
        os.symlink(ROOT / name, name)


def test_the_commands_and_the_python_run(checkout, monkeypatch):
    assert follow("".join(blocks("sh", [page for page in PAGES if page not in (ON_S3, STUDY)]))) > 15
    for block in blocks("python"):
        exec(block, {})
    # The examples of the Python reference.
    public, runner = {name: getattr(brainscale, name) for name in brainscale.__all__}, doctest.DocTestRunner()
    monkeypatch.setattr(brainscale, "run", lambda job: public["run"](job, [*SHORT, *EPOCHS[job]]))
    for name, value in public.items():
        names = {"brainscale": brainscale, "numpy": numpy, "pandas": pd, "torch": torch}
        example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
        assert example.examples and not runner.run(example).failed, name


def test_the_cluster_tutorial_runs_on_s3(checkout, shared_data, bucket, tmp_path):
    invoke("init", shared_data / "haxby", "--name", "objects")
    follow("".join(blocks("sh", [ON_S3])).replace("s3://lab", bucket))
    assert "Held-out skill" in (tmp_path / "objects.html").read_text()


def test_the_whole_study_runs_on_a_few_people(checkout, tmp_path):
    (tmp_path / "study.yaml").write_text(*blocks("yaml", [STUDY]))
    _, tune, run, explain, export = commands_in("".join(blocks("sh", [STUDY])))
    invoke("shard", "data_shards/abide.yaml", *(each[5:] for each in SMALL_STUDY if each.startswith("data.")))
    tuned = command(*tune, *SMALL_STUDY)  # in a process of its own, for Ray
    assert tuned.returncode == 0, tuned.stderr
    trials = pd.read_csv("runs/study/tune/trials.tsv", sep="\t")
    assert sorted(trials.best) == [0, 1]
    assert trials.validation_auroc.max() == trials.validation_auroc[trials.best.idxmax()]
    assert not [*tmp_path.glob("runs/**/predictions.tsv"), *tmp_path.glob("runs/**/scores.json")]
    invoke(*run)
    heads = tmp_path / "runs/study/tune/best/finetune"
    autism, eegnet = (json.loads((heads / name / "scores.json").read_text()) for name in ("autism", "eegnet"))
    assert autism["p_value"] >= 1 / 3 and list(autism["by"]["site"]) == ["OLIN", "SBL"]
    assert eegnet["n"] == autism["n"] and eegnet["confounds"] == ["site", "age"]
    invoke(*explain, "--samples", 6, "--steps", 2)
    invoke(*(each.replace("/fold-0", "") for each in export), "--member", "linear")
    for name in ("autism.nii.gz", "autism-connections.tsv", "autism-export/model.onnx"):
        assert (tmp_path / name).stat().st_size


def test_the_commands_that_are_too_long_to_run_can_be_parsed():
    commands = commands_in("".join(blocks("text")))
    assert commands
    for name, *arguments in commands:
        parse(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


def test_each_equations_code_and_test_exist():
    source, tests = (
        "".join(path.read_text() for path in ROOT.glob(f"{folder}/**/*.py"))
        for folder in ("brainscale", "tests/models")
    )
    rows = re.findall(r"\| `(\w+)`[^|]*\| `(test_\w+)`", (ROOT / "docs/models.md").read_text())
    assert len(rows) > 15
    for name, test in rows:
        assert re.search(rf"(def|class) {name}\b", source) and f"def {test}" in tests

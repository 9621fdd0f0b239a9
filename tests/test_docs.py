"""The manual: its commands and Python run, and what it points to exists."""

import doctest
import inspect
import json
import os
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import nibabel
import numpy
import pandas as pd
import pytest
import torch
import typer

import brainscale
from brainscale.cli import app
from tests.support.commands import ROOT, command, history, invoke

# The README comes before docs/, which uses its run.
PAGES = [page for pattern in ("*.md", "docs/*.md", "jobs/*/*.md") for page in sorted(ROOT.glob(pattern))]
TUTORIAL, STUDY, RECIPES = (ROOT / f"docs/{name}.md" for name in ("tutorial", "tutorial-study", "recipes"))
# Their own tests start the scheduler, the server or the installation that these need.
ELSEWHERE = {"fetch", "logs", "stop", "demo"}

FEW_PEOPLE = ["source.where={site: [OLIN, SBL], fold: [0, 1, 2]}", "windows.length=32"]
FEW_PEOPLE += ["windows.max_per_recording=1"]
SMALL_ABIDE = [*(f"data.{each}" for each in FEW_PEOPLE), "split.test=0"]
SMALL_EEG = ["data.source.where={fold: [0, 1]}", "data.windows.max_per_recording=2"]
TINY = ["model={preset: tiny, regions: 8}", "compute.micro_batch_size=64"]
HERE = ["compute.launcher=direct", "compute.zero_stage=0"]  # in this process, without Ray
SHORT = [*HERE, "pretrain.steps=2"]
# The overrides that cut each job or spec to a few samples and steps.
CUTS = {
    "jobs/haxby.yaml": [
        *SHORT,
        *TINY,
        "finetune.category={target: trial_type, epochs: 1}",
        "finetune.dynamics=null",
    ],
    "jobs/abide.yaml": [*SMALL_ABIDE, *SHORT, *TINY, "finetune={autism: {target: diagnosis, epochs: 1}}"],
    "jobs/whole-brain.yaml": ["model.preset=tiny", "finetune.sex=null", "finetune.age=null"],
    "objects-job.yaml": [*SHORT, *TINY, "finetune.trial-type.epochs=1"],
    "study.yaml": [
        *(*SMALL_ABIDE, *TINY, "pretrain.steps=2", "tune.trials=2"),
        *("finetune.autism.epochs=2", "finetune.autism.permutations=2"),
    ],
    "diagnosis.yaml": [*SMALL_ABIDE, *SHORT, *TINY, "finetune.autism.epochs=1"],
    "trials.yaml": [*SHORT, *TINY, "finetune.object.epochs=1"],
    "depth.yaml": [
        *(*SHORT, *TINY, "finetune.depth.epochs=1"),
        "data.source.recordings=sub-0[1246]/eeg/*_eeg.edf",
    ],
    "data_shards/abide.yaml": FEW_PEOPLE,
    "encoder.yaml": ["pretrain.steps=2", *TINY],
    "jobs/eeg-motor.yaml": [*SHORT, *TINY, "data.source.where={run: 3}", "data.windows.max_per_recording=2"],
    "transfer.yaml": [*HERE, *SMALL_EEG, "model.regions=8", "finetune.task.epochs=1"],
    "mine.yaml": [
        *HERE,
        *SMALL_EEG,
        "model.regions=8",
        "finetune.power.epochs=1",
        "finetune.eegnet.epochs=1",
    ],
}


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def commands_in(text, language="sh"):
    lines = "".join(blocks(language, text)).splitlines()
    found = (re.match(r"(?:\.venv/bin/)?brainscale (.*)", line) for line in lines)
    return [shlex.split(os.path.expandvars(line[1]), comments=True) for line in found if line]


def parse(name, *arguments):
    typer.main.get_command(app).commands[name].make_context(name, list(arguments))


def follow(commands):
    for name, *arguments in commands:
        if name in ELSEWHERE or (name == "doctor" and "--cluster" in arguments):
            parse(name, *arguments)
        elif name == "submit":
            invoke(name, *arguments, "--dry-run")
        elif name == "explain":
            invoke(name, *arguments, "--samples", 6, "--steps", 2)
        else:
            invoke(name, *arguments, *CUTS.get(arguments[0], ()))


def recipe(title, bucket="s3://lab"):
    """Saves a recipe's files, and gives its commands."""
    (text,) = (part for part in RECIPES.read_text().split("\n## ") if part.startswith(title))
    text = text.replace("s3://lab", bucket)
    for block in blocks("(?:yaml|python)", text):
        Path(block.split()[1]).write_text(block)
    return commands_in(text)


def scores(head):
    return json.loads(Path(head, "scores.json").read_text())


@pytest.fixture
def checkout(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAINSCALE_DATA", str(shared_data))
    # Sharding then stays in this process.
    for module in ("commands", "runtime.ray_runtime"):
        monkeypatch.setattr(f"brainscale.{module}.RayRuntime", nullcontext)
    for name in ("jobs", "data_shards", "cluster"):
        os.symlink(ROOT / name, name)


def test_the_guides_commands_and_python_run(checkout, monkeypatch):
    text = "".join(page.read_text() for page in PAGES if page not in (TUTORIAL, STUDY, RECIPES))
    commands = commands_in(text)
    assert len(commands) > 5
    follow(commands)
    for block in blocks("python", text):
        exec(block, {})
    # The examples of the Python reference.
    public, runner = {name: getattr(brainscale, name) for name in brainscale.__all__}, doctest.DocTestRunner()
    monkeypatch.setattr(brainscale, "run", lambda job: public["run"](job, CUTS[job]))
    for name, value in public.items():
        names = {"brainscale": brainscale, "numpy": numpy, "pandas": pd, "torch": torch}
        example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
        result = runner.run(example)
        assert result.attempted and not result.failed, name


@pytest.mark.parametrize("name", brainscale.__all__)
def test_the_python_reference_names_each_parameter(name):
    value = getattr(brainscale, name)
    described = [(value, value.__doc__)]
    if inspect.isclass(value):
        own = [getattr(value, key) for key in vars(value) if not key.startswith("_")]
        described = [(each, each.__doc__) for each in own if inspect.isroutine(each) and each.__doc__]
        described += [(value.__init__, value.__doc__)] * inspect.isfunction(value.__init__)
    for function, text in described:
        if function.__module__.startswith("brainscale"):
            for parameter in inspect.signature(function).parameters.keys() - {"self"}:
                assert re.search(rf"\b{parameter}\b", text), f"{function.__qualname__}: {parameter}"


def test_the_first_tutorial(checkout):
    follow(commands_in(TUTORIAL.read_text()))
    report = Path("runs/objects/report.html").read_text()
    names = re.findall(r"(?m)^\| ([A-Z][\w ]+) \|", TUTORIAL.read_text())
    assert names and all(f"<th>{name}" in report for name in names)
    assert len(pd.read_csv("objects.tsv", sep="\t")) == 96


def test_the_whole_study(checkout, tmp_path):
    (tmp_path / "study.yaml").write_text(*blocks("yaml", STUDY.read_text()))
    _, tune, run, explain, export = commands_in(STUDY.read_text())
    follow([["shard", "data_shards/abide.yaml"]])
    tuned = command(*tune, *CUTS["study.yaml"])  # in a process of its own, for Ray
    assert tuned.returncode == 0, tuned.stderr
    trials = pd.read_csv("runs/study/tune/trials.tsv", sep="\t")
    assert sorted(trials.best) == [0, 1]
    assert trials.validation_auroc.max() == trials.validation_auroc[trials.best.idxmax()]
    assert not [*tmp_path.glob("runs/**/predictions.tsv"), *tmp_path.glob("runs/**/scores.json")]
    follow([run, explain, [*(each.replace("/fold-0", "") for each in export), "--member", "linear"]])
    autism = scores("runs/study/tune/best/finetune/autism")
    assert autism["p_value"] >= 1 / 3 and list(autism["by"]["site"]) == ["OLIN", "SBL"]
    for name in ("autism.nii.gz", "autism-connections.tsv", "autism-export/model.onnx"):
        assert (tmp_path / name).stat().st_size


def test_recipe_a_diagnosis(checkout):
    follow(recipe("A diagnosis"))
    found = scores("runs/diagnosis/finetune/autism")
    assert found["level"] == "subject" and "covariates" in found
    assert Path("runs/diagnosis/report.html").exists()


def test_recipe_decoding_trials(checkout):
    follow(recipe("Decoding trials"))
    assert scores("runs/trials/finetune/object")["n"] == 6
    assert nibabel.load("faces.nii.gz").get_fdata().any() and Path("faces-time.png").exists()


def test_recipe_labels_along_eeg(checkout):
    follow(recipe("Labels along"))
    predicted = pd.read_csv("depth.tsv", sep="\t").prediction
    assert len(predicted) > 100 and predicted.notna().all()


def test_recipe_pretraining_from_s3(checkout, bucket):
    *start, status = recipe("Pretraining on a cluster", bucket)
    # The submitted job runs here, since tests/launch has the real schedulers.
    follow([*start, ["run", "encoder.yaml"], status])
    assert len(brainscale.load_model(f"{bucket}/runs/encoder/pretrain/model").units) == 200


def test_recipe_resuming(checkout):
    _, stop, resume, status = recipe("Resuming")
    cut = [*TINY, "pretrain.steps=23"]
    invoke(*stop, *cut, *HERE)
    assert len(history("runs/resumed", "pretrain")) == 20
    resumed = command(*resume, *cut)  # in a process of its own, for Ray
    assert resumed.returncode == 0, resumed.stderr
    invoke(*status)
    invoke("pretrain", "jobs/haxby.yaml", *cut, *HERE)
    losses = [[line["loss"] for line in history(f"runs/{run}", "pretrain")] for run in ("resumed", "haxby")]
    numpy.testing.assert_allclose(*losses, rtol=1e-4)


def test_recipe_fine_tuning(checkout):
    follow(recipe("Fine-tuning"))
    assert not scores("runs/transfer/finetune/task")["controls"]["random_encoder"]["is_head"]


def test_recipe_your_own_model(checkout):
    follow(recipe("Bringing your own"))
    power, eegnet = (scores(f"runs/mine/finetune/{name}") for name in ("power", "eegnet"))
    assert power["n"] == eegnet["n"] and "network" in eegnet["members"]
    assert "p_arithmetic" in pd.read_csv("mine.tsv", sep="\t")


def test_every_recipe_has_a_test():
    assert RECIPES.read_text().count("\n## ") == sum(name.startswith("test_recipe_") for name in globals())


def test_the_commands_with_placeholders_can_be_parsed():
    commands = commands_in("".join(page.read_text() for page in PAGES), "text")
    assert commands
    for each in commands:
        parse(*each)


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

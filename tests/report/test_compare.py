import json
import shutil

import pandas as pd
import pytest

from brainscale.errors import UserError
from tests.support.cohorts import small_job
from tests.support.commands import invoke, run

HEAD = {"target": "group", "epochs": 1, "batch_size": 12}
ODD = "=b_&|"


def auroc(folder, head):
    return json.loads((folder / f"finetune/{head}/scores.json").read_text())["test"]["auroc"]


@pytest.fixture(scope="module")
def other(small_store, tmp_path_factory):
    """On the split of `reference`, with another seed, no pretraining, and a head of another name."""
    output = tmp_path_factory.mktemp("compared") / ODD
    job = small_job(small_store.url, output, seed=5, split={"seed": 0}, pretrain=None)
    run(job | {"finetune": {"quick": HEAD}})
    return output


def test_runs_are_paired_and_their_settings_shown(reference, other, tmp_path, capsys):
    invoke("compare", reference, other, "--out", tmp_path / "table.csv")
    shown = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "seed 0 5" in shown and "pretrain yes none" in shown
    assert not any(line.startswith(("output", "compute")) for line in shown)
    row = pd.read_csv(tmp_path / "table.csv").query("head == 'quick' and metric == 'auroc'").iloc[0]
    assert (row.run, row.against) == (f"'{ODD}", f"{reference.name}/plain")
    assert row.difference == pytest.approx(auroc(other, "quick") - auroc(reference, "plain"))
    assert row.difference_low <= row.difference <= row.difference_high


def test_a_run_does_not_differ_from_its_copy(other, tmp_path):
    shutil.copytree(other, tmp_path / "copy")
    invoke("compare", other, tmp_path / "copy", "--out", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv").query("run == 'copy'")
    assert table.filter(like="difference").to_numpy() == pytest.approx(0)


@pytest.mark.parametrize(("ending", "escaped"), [("md", r"=b\_\&\|"), ("tex", r"=b\_\&\textbar{}")])
def test_names_stay_text(reference, other, tmp_path, ending, escaped):
    for _ in range(2):
        invoke("compare", reference, other, "--out", tmp_path / f"table.{ending}", "--metric", "accuracy")
    written = (tmp_path / f"table.{ending}").read_text()
    assert escaped in written and ODD not in written and "accuracy" in written


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("split.tsv", "test", "train", "different splits"),
        ("finetune/quick/predictions.tsv", "\ta\t", "\tb\t", "different labels"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(other, tmp_path, file, old, new, message):
    shutil.copytree(other, tmp_path / "copy")
    (tmp_path / "copy" / file).write_text((other / file).read_text().replace(old, new, 3))
    with pytest.raises(UserError, match=message):
        invoke("compare", other, tmp_path / "copy")


def test_mistakes_are_named_and_a_users_file_is_kept(reference, other, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    for arguments, message in [
        ([other, "--out", tmp_path / "mine.csv"], "did not write it"),
        ([other, "--out", tmp_path / "table.doc"], "must end in"),
        ([other, "--metric", "f1"], "no head has f1"),
        ([tmp_path], "has no scores"),
        ([reference], "named twice"),
    ]:
        with pytest.raises(UserError, match=message):
            invoke("compare", reference, *arguments)
    assert (tmp_path / "mine.csv").read_text() == "mine"

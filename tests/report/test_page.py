"""The report as a browser shows it."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from brainscale.errors import UserError
from brainscale.runtime import storage
from brainscale.training import run_folder
from tests.support.cohorts import merged, save_yaml, series_cohort, small_job
from tests.support.commands import invoke, run

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td>$a_{$"
FORMULA = "=1+1"
# Stands in for the page's own policy, which allows no script.
_PROBE = """<pre id=probe></pre><script>onload = () => probe.textContent = encodeURIComponent(JSON.stringify({
    title: document.title, text: document.body.textContent, wide: document.body.scrollWidth > innerWidth,
    images: [...document.images].map(image => [image.alt, image.naturalWidth, image.src.slice(0, 5)]),
    rows: [...summary.rows].map(row => [...row.cells].map(cell => cell.textContent.trim())),
    fetched: performance.getEntriesByType("resource").map(entry => entry.name)}))</script>"""


@pytest.fixture
def browse(tmp_path, loopback_only):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")

    def load(url):
        page = re.sub("<meta http-equiv.*", "", storage.read(str(url)).decode())
        (tmp_path / "page.html").write_text(page.replace("</body>", f"{_PROBE}</body>"))
        # In the namespace we are root, as which Chromium starts only without its sandbox.
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--dump-dom",
        ]
        command = [
            *loopback_only,
            chromium,
            *flags,
            f"--user-data-dir={tmp_path}/browser",
            f"{tmp_path}/page.html",
        ]
        dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
        return json.loads(unquote(re.search('id="probe">(.*?)<', dom)[1]))

    return load


def test_a_resumed_run_shows_everything_and_users_text_stays_text(tmp_path, browse):
    spec = merged(series_cohort(tmp_path), source={"where": {"subject": "!=23"}})
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people = people.assign(group=people.group.map({"a": MARKUP, "b": FORMULA}), site=[MARKUP, "x", "y"] * 8)
    people.to_csv(path, sep="\t", index=False)
    heads = {"plain": {"covariates": "site"}, "age": {"task": "regression", "target": "age", "epochs": 1}}
    job = save_yaml(tmp_path / "job.yaml", small_job(spec, tmp_path / "run", finetune=heads))
    invoke("pretrain", job, "--max-steps", 3)
    invoke("run", job)

    page, scores = (
        browse(tmp_path / "run/report.html"),
        storage.read_json(f"{tmp_path}/run/finetune/plain/scores.json"),
    )
    assert page["title"] == "run: brainscale report" and not page["fetched"] and not page["wide"]
    shown = "{:.3f} {:.3f} to {:.3f}".format(scores["test"]["auroc"], *scores["interval"]["auroc"])
    assert page["rows"][1] == ["pretrain", "finished", ""]  # its skill is no test score
    assert page["rows"][2][:5] == [
        "plain",
        "finished",
        "AUROC",
        shown,
        f"{scores['baseline']['test']['auroc']:.3f}",
    ]
    for text in (
        MARKUP,
        "Resumed after step 3.",
        "source.where: subject is 23",
        "AUROC by site",
        "brainscale run",
        "torch",
    ):
        assert text in page["text"]
    # The units, the hidden signal, four stages' curves, and three heads' predictions and maps.
    assert [width > 300 and source == "data:" for _, width, source in page["images"]] == [True] * 12
    assert f"\t'{FORMULA}" in (tmp_path / "run/finetune/plain/predictions.tsv").read_text()


def test_an_unfinished_run_on_s3_whose_store_is_out_of_reach(small_store, bucket, tmp_path, browse):
    shutil.copytree(small_store.url, tmp_path / "store")
    run(small_job(str(tmp_path / "store"), f"{bucket}/run", split={"test": "all", "folds": 2}), "pretrain", 3)
    shutil.rmtree(tmp_path / "store")
    invoke("report", f"{bucket}/run")
    page = browse(f"{bucket}/run/report.html")
    assert [row[:2] for row in page["rows"][1:3]] == [
        ["pretrain", "finished in 0 of 2 folds"],
        ["plain", "finished in 0 of 2 folds"],
    ]
    assert page["rows"][0] == ["Stage", "State"]  # nothing has been tested
    assert "The store cannot be read" in page["text"] and len(page["images"]) == 1
    with pytest.raises(UserError, match="is not a run"):
        invoke("report", tmp_path)


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    def segment(steps, loss):
        run_folder.write_segment(
            str(tmp_path), [{"step": step, "loss": loss, "seconds": 1.0} for step in steps]
        )

    segment([1, 2], 0.5), segment([3, 4], 9.0), run_folder.join_segments(str(tmp_path))
    run_folder.join_segments(str(tmp_path), 2), segment([3], 0.25)
    for _ in range(2):
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
        assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.5), (3, 0.25)]
        run_folder.join_segments(str(tmp_path))
    assert len(os.listdir(tmp_path / "tensorboard")) == 1

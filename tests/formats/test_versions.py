"""Every format version's store, checkpoint and models open, and give the numbers that they gave."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.training.run_folder import read_metrics, read_resumes
from tests.support.commands import invoke


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name, autouse=True
)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_the_store_is_whole():
    invoke("inspect", "store", "--verify")
    store = brainscale.open_store("store")
    assert len(store) == 4 and set(store.samples.group) == {"control", "patient"}
    np.testing.assert_array_equal(store.recording(3), store[3].signal[0])


def test_the_checkpoint_resumes():
    invoke("pretrain", "job.yaml")
    expected = pd.read_json("pretrain.jsonl", lines=True).loss[2:]
    assert read_resumes("run/pretrain") == [2]
    np.testing.assert_allclose([line["loss"] for line in read_metrics("run/pretrain")], expected, rtol=1e-4)


@pytest.mark.parametrize("head", ["brainmamba", "fst-mamba"])
def test_the_model_predicts(head):
    invoke("predict", head, "store", "--out", "now.tsv")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{name}.tsv", sep="\t") for name in ("now", head)), atol=1e-4
    )

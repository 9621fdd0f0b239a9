"""Heads that read a window together with its neighbours."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import brainscale
from brainscale.errors import UserError
from brainscale.models.building import build_model
from brainscale.models.context import Neighbours
from tests.support.cohorts import build, merged, series_cohort, small_job
from tests.support.commands import assert_same_run, invoke, run
from tests.support.models import batch, model, randomised, sample, unit_set


def in_context(causal, encoder="sources"):
    architecture = replace(model("brainmamba", encoder).architecture, context=4, causal=causal)
    return randomised(build_model(architecture, [unit_set()])).eval()


@pytest.mark.parametrize("encoder", ["sources", "paper"])
@pytest.mark.parametrize(("causal", "reached"), [(True, [4, 5, 6, 7]), (False, [3, 4, 5, 6])])
def test_a_window_changes_the_predictions_of_its_context_and_no_others(causal, reached, encoder):
    head, samples = in_context(causal, encoder), [sample(seed) for seed in range(10)]
    before = head(batch(samples).in_sequence())
    samples[4] = sample(99)
    changed = (head(batch(samples).in_sequence()) != before).any(1)
    assert changed.nonzero().flatten().tolist() == reached
    with pytest.raises(UserError, match="in_sequence"):
        head(batch(samples))


def test_any_batches_give_each_recordings_own_sequence():
    head, samples = in_context(False), [sample(seed, 12 - seed % 2) for seed in range(9)]
    whole = torch.cat([head(batch(part).in_sequence()) for part in (samples[:5], samples[5:])])
    neighbours = Neighbours(head.architecture, np.repeat([0, 1], [5, 4]))
    chosen = np.array([8, 4, 5, 0, 0])
    given = neighbours.batch(chosen, lambda indices: batch([samples[index] for index in indices]))
    torch.testing.assert_close(head(given), whole[chosen])


@pytest.fixture(scope="module")
def echoes(tmp_path_factory):
    """A window's label is the sign of the pattern in the window before it. The first has no label."""
    root, rng = tmp_path_factory.mktemp("echoes"), np.random.default_rng(0)
    spec = series_cohort(root, subjects=16)
    for path in sorted((root / "raw").glob("*.npy")):
        signs = rng.choice([-1, 1], 25)
        np.save(path, rng.standard_normal((75, 13)) + 2 * np.outer(signs.repeat(3), np.arange(13) % 2))
        labels = ["n/a", *np.where(signs[:-1] > 0, "up", "down")]
        events = pd.DataFrame(
            {"onset": 3 * np.arange(25), "duration": 3, "trial_type": "any", "echo": labels}
        )
        events.to_csv(path.with_name(f"{path.stem}_events.tsv"), sep="\t", index=False)
    source = {"events": "sub-{subject}_events.tsv", "repetition_time": 1}
    store = build(merged(spec, source=source, windows={"at": "events", "length": 3}))
    head = {"target": "echo", "context": 3, "causal": True, "epochs": 8, "batch_size": 32, "lr": 0.02}
    job = small_job(store.url, root / "run", pretrain=None) | {"finetune": {"head": head}}
    return root, store, job, run(merged(job, finetune={"head": {"controls": True}}))["head"]


def test_the_scan_finds_a_label_that_lies_in_an_earlier_window(echoes):
    scores = echoes[3]
    assert scores["members"]["network"]["test"]["accuracy"] > 0.9 and scores["test"]["accuracy"] > 0.9
    for other in (scores["controls"]["no_scans"], scores["members"]["linear"], scores["baseline"]):
        assert other["test"]["accuracy"] < 0.65


def test_predict_and_explain_read_the_same_context_as_the_run(echoes, tmp_path):
    root, store, *_ = echoes
    head = root / "run/finetune/head"
    tested = pd.read_csv(head / "predictions.tsv", sep="\t", index_col="key")
    found = brainscale.predict(head / "model", store).set_index("key")
    np.testing.assert_allclose(found.p_up[tested.index], tested.p_up, atol=1e-5)
    invoke("explain", head / "model", store.url, "--out", tmp_path / "map", "--samples", 3, "--steps", 2)
    assert len(pd.read_csv(tmp_path / "map.tsv", sep="\t")) == 13


def test_a_resume_with_other_micro_batches_gives_the_same_run(echoes, tmp_path):
    job = merged(echoes[2], finetune={"head": {"epochs": 1}})
    run(job | {"output": str(tmp_path / "whole")})
    run(job | {"output": str(tmp_path / "parts")}, "finetune", 3)
    run(merged(job, output=str(tmp_path / "parts"), compute={"micro_batch_size": 7}))
    assert_same_run(tmp_path / "parts", tmp_path / "whole", ["finetune/head"], 1e-4)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"context": 4}, "each recording is one sample"),
        ({"causal": True}, "causal needs a context"),
        ({"context": 4, "model": "fst-mamba"}, "context is not for FST-Mamba"),
    ],
)
def test_a_context_that_cannot_be_read_is_refused(small_store, tmp_path, head, message):
    with pytest.raises(UserError, match=message):
        run(small_job(small_store.url, tmp_path / "run", finetune={"plain": head}))

"""A simulated cohort whose site shows in the signal, and goes with both labels."""

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import build, small_job
from tests.support.commands import run


def cohort(root, people, sites=("north", "south"), seed=0):
    """`false` has nothing but the site to do with the signal. `true` couples four other units."""
    rng = np.random.default_rng(seed)
    site = np.arange(people) % 2
    false, true = (np.where(rng.random(people) < 0.8, site, 1 - site) for _ in range(2))
    for number in range(people):
        series = rng.standard_normal((24, 8))
        series[:, :4] += 1.5 * site[number] * rng.standard_normal((24, 1))
        series[:, 4:] += 1.0 * true[number] * rng.standard_normal((24, 1))
        np.save(root / f"sub-{number:03d}.npy", series)
    table = {
        "participant_id": [f"sub-{number:03d}" for number in range(people)],
        "site": np.array(sites)[site],
    }
    table |= {
        "false": false,
        "true": true,
        "age": rng.integers(20, 60, people),
        "family": np.arange(people) // 2,
    }
    table = pd.DataFrame(table).assign(motion=lambda rows: rows.age.where(rows.index > 2))
    table.assign(family="f" + table.family.astype(str)).to_csv(
        root / "participants.tsv", sep="\t", index=False
    )
    source = {"root": str(root), "recordings": "sub-*.npy", "dataset": f"cohort-{seed}"}
    return build({"store": str(root / "store"), "source": source})


def job(store, output, **heads):
    shared = {"epochs": 4, "batch_size": 25, "lr": 0.01}
    heads = {name: shared | head for name, head in heads.items()}
    return small_job(store.url, output, split={"folds": 2}) | {"pretrain": None, "finetune": heads}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("confounds")
    store, confounds = cohort(root, 300), {"confounds": ["site", "age"]}
    heads = {
        "fooled": {"target": "false"},
        **{name: {"target": name} | confounds for name in ("false", "true")},
    }
    return store, root / "run", run(job(store, root / "run", **heads))


def aurocs(scores):
    return [each["test"]["auroc"] for each in (scores, scores["baseline"], *scores["members"].values())]


def test_a_label_that_only_the_site_explains_falls_to_chance_and_a_true_effect_survives(study):
    found = {name: aurocs(scores) for name, scores in study[2].items()}
    assert min(found["fooled"]) > 0.7
    assert found["false"] == pytest.approx([0.5] * 5, abs=0.1)
    assert min(found["true"]) > 0.7
    within = study[2]["true"]["by"]["site"]
    assert list(within) == ["north", "south"] and all(each["test"]["auroc"] > 0.9 for each in within.values())


def test_predict_takes_the_confounds_out_as_the_test_did(study, caplog):
    store, output, _ = study
    tested = pd.read_csv(output / "finetune/true/predictions.tsv", sep="\t", dtype={"subject": str})
    found = brainscale.predict(output / "finetune/true/model", store).set_index("subject")
    np.testing.assert_allclose(found.p_1[tested.subject], tested.p_1, atol=1e-4)
    assert "training average" not in caplog.text


def test_a_new_site_counts_as_the_training_average_and_is_named(study, tmp_path, caplog):
    other = cohort(tmp_path, 20, ("north", "east"), seed=1)
    found = brainscale.evaluate(study[1] / "finetune/true/model", other)
    assert "For 10 of 20 sample(s), the confound site is missing or has a value" in caplog.text
    assert found.baseline["test"]["auroc"] > 0.7 and found.predictions.p_1.notna().all()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("true", "true is the target"),
        ("motion", "motion is missing for 3 subject"),
        ("family", "holds no participant's id"),
        ("scanner", "there is no column scanner"),
    ],
)
def test_a_confound_that_cannot_serve_is_refused_before_any_work(study, tmp_path, column, message):
    with pytest.raises(UserError, match=message):
        run(job(study[0], tmp_path / "run", head={"target": "true", "confounds": [column]}))
    assert not (tmp_path / "run").exists()

"""Pretraining's patience, and its warmup-stable-decay schedule."""

import pytest
from safetensors.numpy import load_file

from brainscale.errors import UserError
from tests.support.cohorts import merged, small_job
from tests.support.commands import assert_same_run, history, run, weights


def job(store, output, **pretrain):
    return merged(
        small_job(store.url, output, pretrain=pretrain), finetune={"fst": None, "plain": {"epochs": 1}}
    )


def test_a_finished_run_that_is_lengthened_ends_as_a_long_one_does(small_store, tmp_path):
    schedule = {"decay": 0.5, "warmup_steps": 2, "keep_last": 1}
    run(job(small_store, tmp_path / "long", steps=14, **schedule))
    rates = [line["lr"] / 0.003 for line in history(tmp_path / "long", "pretrain")]
    assert rates[:7] == pytest.approx([0.5, 1, 1, 1, 1, 1, 1]) and rates[-1] == pytest.approx(0.01)
    for steps in (10, 14):
        run(job(small_store, tmp_path / "run", steps=steps, **schedule))
    assert (tmp_path / "run/pretrain/resumes.json").read_text().strip("[] \n") == "4"
    assert_same_run(tmp_path / "run", tmp_path / "long", ["pretrain", "finetune/plain"])
    assert (tmp_path / "run/earlier/1/finetune/plain/scores.json").exists()
    for changes in ({"steps": 12}, {"steps": 20, "lr": 0.1}):
        with pytest.raises(UserError, match="other settings"):
            run(job(small_store, tmp_path / "run", **schedule | changes))
    assert not (tmp_path / "run/earlier/2").exists()


def test_pretraining_stops_on_patience_and_keeps_its_best_weights(small_store, tmp_path):
    patient = job(small_store, tmp_path / "run", steps=200, lr=0.2, validate_every=1, patience=2)
    run(patient, "pretrain")
    losses = [line["validation_loss"] for line in history(tmp_path / "run", "pretrain")]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 200
    run(merged(patient, output=str(tmp_path / "short")), "pretrain", best)
    checkpoint = tmp_path / f"short/pretrain/checkpoints/step-{best:08d}/rank-00000.safetensors"
    saved, kept = load_file(checkpoint), weights(tmp_path / "run", "pretrain")
    names = [name for name in kept if f"{name}/value@0" in saved]
    assert names and all((saved[f"{name}/value@0"] == kept[name].ravel()).all() for name in names)

"""Applying a model on several workers, and as a cluster's job."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import zarr

from brainscale.cli import orders
from brainscale.commands import applying
from brainscale.errors import UserError
from brainscale.launch import submission
from tests.support.cohorts import build, save_yaml, series_cohort
from tests.support.commands import ROOT, invoke
from tests.support.studies import study

# One Ray and one pair of workers serve all three commands. A worker is killed at its first piece.
ON_WORKERS = """
import json, sys

from brainscale.cli.orders import Order
from brainscale.commands import place_of
from brainscale.inference import predict, evaluate

order = Order.model_validate_json(sys.argv[1])
with order.opened(place_of("cpu", 2)) as application:
    predict.write_embeddings(application, "spread.zarr")
    import ray
    ray.kill(application._pool._idle[-1])
    predict.write_predictions(predict.prediction_tables(application), "spread.tsv")
    print(json.dumps(evaluate.evaluate_model(application).scores()))
"""


def test_workers_give_what_one_process_gives_though_one_dies(first_study, tmp_path):
    model, spec = (
        first_study[1] / "finetune/group/model",
        save_yaml(tmp_path / "b.yaml", study(tmp_path, "b")),
    )
    order = orders.Order(
        command="predict", model=str(model), data=[spec], overrides=[], out=None, allow_code=False, options={}
    )
    result = subprocess.run(
        [sys.executable, "-c", ON_WORKERS, order.model_dump_json()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "another takes its place" in result.stderr, result.stderr
    for command, name in [("embed", "alone.zarr"), ("predict", "alone.tsv"), ("evaluate", "alone.json")]:
        invoke(command, model, spec, "--out", tmp_path / name)
    alone, spread = (zarr.open_group(tmp_path / f"{name}.zarr", mode="r") for name in ("alone", "spread"))
    for name in ("brain", "units"):
        np.testing.assert_allclose(spread[name][:], alone[name][:], atol=1e-5)
    assert len(alone["brain"][:]) > 16 and (tmp_path / "spread.zarr/samples.tsv").exists()
    tables = (pd.read_csv(tmp_path / f"{name}.tsv", sep="\t") for name in ("alone", "spread"))
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    scores = json.loads((tmp_path / "alone.json").read_text())
    assert json.loads(result.stdout)["test"] == pytest.approx(scores["test"], abs=1e-5)


@pytest.fixture
def submitted(monkeypatch, tmp_path):
    """Calls a command with a Slurm profile, and returns the request that would have gone to sbatch."""
    profile = save_yaml(tmp_path / "slurm.yaml", {"scheduler": "slurm", "nodes": 3, "shared": ["/tmp"]})

    class Sent(Exception):
        pass

    def send(request, _):
        raise Sent(request)

    def call(*arguments):
        with pytest.raises(Sent) as sent:
            invoke(*arguments, "--cluster", profile)
        return sent.value.args[0]

    monkeypatch.setattr(submission, "submit", send)
    return call


def test_a_submitted_order_needs_nothing_of_the_machine_that_sent_it(
    reference, submitted, tmp_path, monkeypatch
):
    model, spec = reference / "finetune/plain/model", series_cohort(tmp_path)
    spec["source"]["root"] = "raw"
    monkeypatch.chdir(tmp_path)
    save_yaml(tmp_path / "spec.yaml", spec)
    request = submitted("predict", model, "spec.yaml", "cluster.nodes=5", "--out", "out.tsv")
    assert request.output == f"{tmp_path}/out.tsv.job" and request.job["compute"]["workers"] == 5
    invoke("predict", model, "spec.yaml", "--out", "here.tsv")
    (tmp_path / "spec.yaml").unlink()
    monkeypatch.chdir("/")
    orders.carry_out(orders.Order.model_validate(json.loads(request.encode())["job"]["order"]), "cpu")
    assert (tmp_path / "out.tsv").read_text() == (tmp_path / "here.tsv").read_text()


def test_what_the_job_would_refuse_is_refused_before_it_queues(reference, small_store, submitted, tmp_path):
    model, out = reference / "finetune/plain/model", ["--out", tmp_path / "out.tsv"]
    for arguments, message in [
        ([reference / "pretrain/model", small_store.url, *out], "predicts nothing"),
        ([model, small_store.url, small_store.url, *out], "takes one DATA"),
        ([model, small_store.url, *out, "cluster.shared=[]"], "MODEL: .* is on this machine alone"),
        ([model, small_store.url, *out, "--workers", 1000], "1000 can never start"),
    ]:
        with pytest.raises(UserError, match=message):
            submitted("predict", *arguments)


def test_of_a_wide_table_only_the_needed_columns_are_read(reference, tmp_path):
    spec = series_cohort(tmp_path)
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    spare = pd.DataFrame(1, people.index, [f"field{number}" for number in range(300)])
    pd.concat([people.iloc[:, :1], spare, people.iloc[:, 1:]], axis=1).to_csv(path, sep="\t", index=False)
    model = reference / "finetune/plain/model"
    for data in (build(spec).url, tmp_path / "raw"):
        with applying(model, data, [], "cpu", False, labels=["field299"]) as inference:
            columns = set(inference.source.samples)
        assert {"group", "field299"} <= columns and not {"age", "field298"} & columns

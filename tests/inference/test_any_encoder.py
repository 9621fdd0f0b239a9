"""The commands reach a model through the `Encoder` interface alone."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
import zarr

import brainscale
from brainscale.errors import UserError
from brainscale.inference.explain import attribute
from tests.support.cohorts import build, merged, save_yaml, small_job
from tests.support.commands import invoke, run
from tests.support.studies import study


class Located(brainscale.Encoder):
    """Each unit's power, its position and the rate."""

    takes_any_units = True
    unit_width = 4

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.embed = torch.nn.Linear(5, 4)

    def forward(self, batch):
        power = batch.masked_signal().square().sum((1, 3)) / batch.lengths[:, None]
        places = torch.tensor(batch.units.positions / 50).float().expand(len(power), -1, -1)
        seconds = torch.tensor(batch.repetition_time).float()[:, None].expand_as(power)
        values = torch.cat([power[..., None], seconds[..., None], places], -1)
        return brainscale.Encoding(self.embed(values).tanh() * batch.present[..., None])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("located")
    job = small_job(study(root, "First-study"), root / "run", pretrain=None)
    job["model"] = {"encoder": f"{__file__}:Located", "width": 10}
    heads = {"head": {"target": "group", "epochs": 2}}
    return brainscale.run(save_yaml(root / "job.yaml", job | {"finetune": heads}))


def test_run_returns_the_scores_and_the_card_repeats_them(results, capsys):
    scores, table = results.scores["head"], results.table.set_index("metric")
    assert table.score.to_dict() == scores["test"] and table.baseline.to_dict() == scores["baseline"]["test"]
    invoke("inspect", f"{results.output}/finetune/head/model")
    card = capsys.readouterr().out
    for expected in [
        "classes a, b",
        "units: 13 of fmri",
        "cleaning: detrend True",
        "rate: 2s",
        "answers as: the ensemble (network ",
        "20 to 24 time points",
        "First-study: 18 recording(s) of 18 subject(s)",
        f"baseline: {scores['baseline']['name']}",
        f"{scores['test']['auroc']:.3f}",
    ]:
        assert expected in card
    assert "first_study" not in card


def test_inspect_says_what_has_changed_since_a_run(tmp_path, capsys):
    spec = study(tmp_path, "first")
    run(small_job(spec, tmp_path / "run", pretrain={"steps": 1}) | {"finetune": {}})
    invoke("inspect", tmp_path / "run")
    assert "stale" not in capsys.readouterr().out
    (tmp_path / "raw/sub-07.npy").unlink()
    build(spec)
    invoke("inspect", tmp_path / "run")
    assert re.search(r"stale: .*1 .*removed", capsys.readouterr().out)


def test_explain_imports_the_encoder_only_if_allowed(results, tmp_path):
    arguments = (
        f"{results.output}/finetune/head/model",
        f"{results.output}/../store",
        "--out",
        tmp_path / "map",
    )
    with pytest.raises(UserError, match="--allow-code"):
        invoke("explain", *arguments)
    invoke("explain", *arguments, "--allow-code", "--samples", 4, "--steps", 2)
    values = pd.read_csv(tmp_path / "map.tsv", sep="\t").attribution
    head = brainscale.load_model(arguments[0], allow_code=True)
    batch, _ = next(iter(torch.utils.data.DataLoader(brainscale.Dataset(arguments[1], "group"))))
    found = attribute(head, batch, 1, 16)
    assert len(values) == 13 and abs(found.change) > 0.01
    assert found.values.sum() == pytest.approx(found.change, rel=0.01)


def test_it_embeds_units_and_a_rate_that_it_never_saw(results, tmp_path):
    url, spec = f"{results.output}/finetune/head/model", study(tmp_path, "second")
    units = pd.read_csv(path := tmp_path / "raw/units.tsv", sep="\t")
    units.assign(name="far " + units.name, x=units.x + 500).to_csv(path, sep="\t", index=False)
    store = build(merged(spec, source={"repetition_time": 0.8}))
    invoke("embed", url, store.url, "--out", tmp_path / "out.zarr", "--allow-code")
    batch = next(iter(torch.utils.data.DataLoader(brainscale.Dataset(store), batch_size=24)))
    with torch.no_grad():
        expected = brainscale.load_model(url, allow_code=True).encoder(batch).units
    written = zarr.open_group(tmp_path / "out.zarr", mode="r")
    np.testing.assert_allclose(written["units"][:], expected, atol=1e-5)
    X = [store[index].signal[0] for index in range(24)]
    features = brainscale.Embedder(url, store.units, 0.8, allow_code=True).fit_transform(X)
    np.testing.assert_allclose(features, written["brain"][:], atol=1e-5)
    with pytest.raises(UserError, match="are not the model's"):
        brainscale.predict(url, store, allow_code=True)

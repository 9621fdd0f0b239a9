"""Other libraries' models as heads."""

import numpy as np
import pandas as pd
import pytest
import torch

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import small_job
from tests.support.commands import ROOT, assert_same_run, invoke, on_ranks, run, weights

EEGNET = {
    "model": "braindecode.models:EEGNet",
    # As text, which is how a job's file gives numbers.
    "options": {"kernel_length": "5", "pool1_kernel_size": 2, "pool2_kernel_size": 2, "drop_prob": "0.3"},
}
GRAPH = {"model": f"{ROOT}/examples/graph_network.py:GraphNetwork", "options": {"width": 4}}


class Unpooled(torch.nn.Conv1d):
    def __init__(self, n_chans, n_outputs, n_times):
        super().__init__(n_chans, n_outputs, 1)


def job(store, output, heads, **compute):
    shared = {"target": "group", "epochs": 2, "batch_size": 6}
    heads = {name: shared | head for name, head in heads.items()}
    return small_job(store.url, output, compute=compute) | {"pretrain": None, "finetune": heads}


@pytest.fixture(scope="module")
def runs(small_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    heads = {"eegnet": EEGNET, "graph": GRAPH | {"confounds": ["age"], "permutations": 1}}
    whole, resumed = (job(small_store, folder / name, heads, zero_stage=3) for name in ("whole", "resumed"))
    on_ranks(2, [[whole], [resumed, "finetune", 2], [resumed]])
    return folder


def test_batch_norm_and_dropout_resume_exactly_under_zero_3(runs):
    trained = weights(runs / "whole", "finetune/eegnet")
    assert trained["network.module.conv_temporal.weight"].shape[-1] == 5
    assert trained["network.module.bnorm_1.num_batches_tracked"] >= 6
    assert_same_run(runs / "resumed", runs / "whole", ["finetune/eegnet", "finetune/graph"])
    whole, resumed = (runs / name / "finetune/graph/permutations.json" for name in ("whole", "resumed"))
    assert whole.read_text() == resumed.read_text()


@pytest.mark.parametrize("name", ["eegnet", "graph"])
def test_a_model_needs_leave_to_import_its_class_and_then_predicts_as_it_was_tested(runs, small_store, name):
    head = runs / "whole/finetune" / name
    with pytest.raises(UserError, match="--allow-code"):
        brainscale.load_model(head / "model")
    tested = pd.read_csv(head / "members/network.tsv", sep="\t", dtype={"subject": str})
    found = brainscale.predict(head / "model", small_store, member="network", allow_code=True)
    np.testing.assert_allclose(found.set_index("subject").p_b[tested.subject], tested.p_b, atol=1e-5)


def test_the_graph_network_reads_the_graph_and_is_explained(runs, small_store, tmp_path):
    url = runs / "whole/finetune/graph/model"
    network, batch = (
        brainscale.load_model(url, allow_code=True).network,
        brainscale.Batch.of([small_store.with_graphs(True)[0]]),
    )
    before = network(batch)
    batch.neighbours.fill_(-1)
    assert not torch.allclose(network(batch), before)
    options = ["--member", "network", "--samples", 6, "--steps", 2, "--allow-code"]
    invoke("explain", url, small_store.url, "--out", tmp_path / "map", *options)
    assert pd.read_csv(tmp_path / "map.tsv", sep="\t").attribution.abs().sum() > 0


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"model": "eegnet"}, "there is no model eegnet"),
        ({"model": "torch.nn:Linear"}, "must take the arguments n_chans, n_outputs, n_times"),
        ({"model": "pathlib:Path"}, "not a subclass of torch.nn.Module"),
        ({"model": f"{__file__}:Unpooled"}, "must map batch × units × time to batch × 2"),
        (GRAPH | {"options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        (GRAPH | {"controls": True}, "controls and context are not for"),
    ],
)
def test_a_class_that_does_not_fit_is_refused_before_any_work(small_store, tmp_path, head, message):
    with pytest.raises(UserError, match=message):
        run(job(small_store, tmp_path / "run", {"theirs": head}))
    assert not (tmp_path / "run").exists()

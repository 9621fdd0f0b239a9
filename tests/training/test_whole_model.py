"""No rank needs the whole model in memory to build, load, run or export it."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

from brainscale.errors import DamagedError, StorageError
from brainscale.inference.model_folder import Trained
from brainscale.runtime import storage
from brainscale.training import paging
from brainscale.training.paging import Weights, write_weights
from tests.support.cohorts import small_job
from tests.support.commands import assert_same_run, on_ranks, run
from tests.training.test_engine import engine_of


def layers():
    """Of 4 MiB each. The first is changed after the others have pushed it out of memory."""
    torch.manual_seed(0)
    built = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    nn.init.normal_(built[0].weight)
    return built


def resident_kb(tensor):
    """None where no mapping starts at the tensor."""
    found = re.search(
        rf"^{tensor.data_ptr():x}-.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    return found and int(found[1])


def test_paged_weights_are_not_resident_and_reach_the_engine_unchanged(tmp_path):
    with paging.paged_weights():
        paged = layers()
    assert [resident_kb(layer.weight) for layer in paged] == [0, 0, 0]
    before = len(list(Path("/proc/self/fd").iterdir()))
    with paging.paged_weights():
        layers()
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    with engine_of(paged, zero_stage=3) as engine:
        write_weights(str(tmp_path / "weights"), engine.weights())
    written = safetensors.torch.load_file(tmp_path / "weights")
    torch.testing.assert_close(written, dict(layers().state_dict()), rtol=0, atol=0)


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(StorageError, match=r"gone.*TMPDIR"), paging.paged_weights():
        layers()


def test_safetensors_reads_what_is_written_a_tensor_at_a_time(tmp_path):
    state = {
        "flags": torch.tensor([True, False, True]),
        "turned": torch.arange(6.0).view(2, 3).T,
        "one": torch.tensor(7),
        "none": torch.empty(0, 4),
        "half": torch.ones(3, dtype=torch.bfloat16),
    }
    checksum = write_weights(str(tmp_path / "weights"), Weights.of(state))
    data = (tmp_path / "weights").read_bytes()
    assert checksum == storage.checksum(data)
    torch.testing.assert_close(safetensors.torch.load(data), state, rtol=0, atol=0)


def residents(model):
    return [resident_kb(layer.weight) > 0 for layer in model]


def test_a_weight_is_resident_only_while_it_is_used(tmp_path):
    given = torch.randn(2, 1024)
    with paging.paged_weights():
        source, paged = layers(), layers()
        paged.load_state_dict(source.state_dict())
        assert residents(source) == residents(paged) == [False] * 3
    seen = []
    for layer in paged:
        layer.register_forward_hook(lambda *_: seen.append(residents(paged)))
    with torch.no_grad():
        assert torch.equal(paging.placed(paged, torch.device("cpu"))(given), layers()(given))
    assert seen == torch.eye(3, dtype=torch.bool).tolist()
    write_weights(str(tmp_path / "weights"), Weights.of(paged.state_dict()))
    assert residents(paged) == [False] * 3


class _Fused(nn.Module):
    zero3 = "fused"

    def __init__(self):
        super().__init__()
        self.child = nn.Linear(1024, 1024)

    def forward(self, values):
        return values @ self.child.weight + self.child.bias


def test_a_device_has_a_paged_weight_only_during_its_modules_forward():
    device = torch.device("meta")
    with paging.paged_weights():
        model = nn.Sequential(*layers(), _Fused())

    def on_device():
        return [each.is_meta for each in model.parameters() if each.ndim > 1]

    seen = []
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(on_device()))
    paging.placed(model, device)
    with pytest.raises(RuntimeError):
        model(torch.empty(2, 7, device=device))
    model(torch.empty(2, 1024, device=device))
    assert seen == torch.eye(4, dtype=torch.bool).tolist()
    assert not any(on_device()) and model[0].bias.is_meta


def test_a_trial_step_takes_the_room_of_one_paged_weight_and_changes_none():
    with paging.paged_weights():
        model = layers()
    with paging.standing_in(model, torch.device("cpu")):
        assert len({layer.weight.data_ptr() for layer in model}) == 1
        for _ in range(2):
            model(torch.ones(2, 1024)).sum().backward()
    assert residents(model) == [False] * 3
    assert all(layer.weight.grad is None for layer in model)
    torch.testing.assert_close(model.state_dict(), layers().state_dict(), rtol=0, atol=0)


def wide_job(store, output, **compute):
    """Its Mamba block's projections are large enough to be paged."""
    head = {"target": "group", "epochs": 1, "batch_size": 6}
    job = small_job(store.url, output, compute=compute, pretrain={"steps": 2})
    heads = {"full": head | {"mode": "full"}, "frozen": head | {"mode": "frozen", "controls": True}}
    return job | {"model": {"preset": "tiny", "width": 512, "sources": 4}, "finetune": heads}


@pytest.fixture(scope="module")
def wide_run(small_store, tmp_path_factory):
    run(wide_job(small_store, output := tmp_path_factory.mktemp("wide"), zero_stage=0))
    return output


def test_two_workers_that_page_their_weights_train_as_one_does(small_store, wide_run, tmp_path):
    on_ranks(2, [[wide_job(small_store, tmp_path, zero_stage=3)]])
    folders = sorted(each.parent.relative_to(wide_run) for each in wide_run.rglob("predictions.tsv"))
    assert len(folders) == 4  # two heads, and one's two controls
    trained = [str(each) for each in folders if (wide_run / each / "checkpoints").exists()]
    assert_same_run(tmp_path, wide_run, ["pretrain", *trained], tolerance=1e-3)
    for folder in folders:
        ours, theirs = (pd.read_table(each / folder / "predictions.tsv") for each in (tmp_path, wide_run))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


def test_a_model_is_loaded_into_paged_weights(wide_run, tmp_path):
    with paging.paged_weights():
        loaded = Trained.load(f"{wide_run}/pretrain/model").module
    assert [resident_kb(each) for each in loaded.parameters() if paging.is_paged(each)] == [0, 0]
    stored = safetensors.torch.load_file(wide_run / "pretrain/model/model.safetensors")
    torch.testing.assert_close(dict(loaded.state_dict()), stored, rtol=0, atol=0)

    weights = shutil.copytree(wide_run / "pretrain/model", tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(DamagedError, match="fails its checksum"):
        Trained.load(str(weights.parent))
    weights.unlink()
    with pytest.raises(DamagedError, match="is missing"):
        Trained.load(str(weights.parent))

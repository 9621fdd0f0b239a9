"""No rank needs the whole model in memory to build it or to export it."""

import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from brainscale import storage
from brainscale.errors import StorageError
from brainscale.training import host_memory
from brainscale.training.weights_file import Weights, write_weights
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
    with host_memory.paged_weights():
        paged = layers()
    assert [resident_kb(layer.weight) for layer in paged] == [0, 0, 0]
    before = len(list(Path("/proc/self/fd").iterdir()))
    with host_memory.paged_weights():
        layers()
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    with engine_of(paged, zero_stage=3) as engine:
        write_weights(str(tmp_path / "weights"), engine.weights())
    written = safetensors.torch.load_file(tmp_path / "weights")
    torch.testing.assert_close(written, dict(layers().state_dict()), rtol=0, atol=0)


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(StorageError, match=r"gone.*TMPDIR"), host_memory.paged_weights():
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

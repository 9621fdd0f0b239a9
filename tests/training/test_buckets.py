"""ZeRO on a model that is larger than its buckets, with blocks that read raw input or are called often."""

import pytest
import torch
from torch import nn

from brainscale import Batch, Mamba
from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.config.model import BrainMambaConfig
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.models.paper import VariateEncoder
from brainscale.models.sequences import NormedMamba
from brainscale.training.loader import Layout


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        config = BrainMambaConfig(width=8)
        self.leaf, self.bare = VariateEncoder(3, config), Mamba(8, selective=False)
        self.shared = NormedMamba(config)

    def forward(self, batch):
        mask = torch.ones(2, 1, 1, 3, 1, dtype=torch.bool)
        units = self.leaf(batch.signal[:, None], mask)[:, 0]
        return self.shared(self.shared(units) + self.bare(batch.signal)) + self.shared(batch.signal)


def trained(monkeypatch, **options):
    compute = Compute(device="cpu", threads=1, **options)
    ranks = DirectLauncher(compute).ranks
    from brainscale.training import engine as module  # after the ranks, which tell DeepSpeed its device

    monkeypatch.setattr(module, "_BUCKET_VALUES", (300, 300))
    torch.manual_seed(0)
    engine, norms = module.Engine(Blocks(), Stage(), compute, Layout(2, 2), ranks), []
    for _ in range(3):
        for signal in torch.randn(2, 2, 5, 8):
            engine.backward(100 * (engine(Batch(signal, None, None, None)) * signal).sum())
        norms.append(engine.gradient_norm())
    state = engine.weights()
    weights = dict(zip(state.like, state.values, strict=True))
    engine.close()
    return torch.tensor(norms), weights


@pytest.mark.parametrize(("stage", "threshold"), [(1, 0), (2, 0), (3, 0), (3, 100), (3, 100_000)])
@pytest.mark.parametrize("offload", [False, True])
def test_zero_gives_the_updates_of_a_plain_optimizer(monkeypatch, stage, threshold, offload):
    ours = trained(monkeypatch, zero_stage=stage, persistence_threshold=threshold, offload=offload)
    torch.testing.assert_close(ours, trained(monkeypatch, zero_stage=0), rtol=1e-4, atol=1e-5)

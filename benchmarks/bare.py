"""The yardstick for work on voxels: the least model that has weights for each voxel and a scan."""

import statistics
import time

import torch
from torch import nn

from brainscale.models.mamba import Mamba

WIDTH = 48


class Bare(nn.Module):
    """A free vector for each voxel, and one Mamba block. It takes samples × time × voxels."""

    def __init__(self, voxels):
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(voxels, WIDTH) / voxels**0.5)
        self.mamba = Mamba(WIDTH)

    def forward(self, signal):
        tokens = signal @ self.vectors
        return tokens + self.mamba(tokens)

    def masked_loss(self, signal):
        hidden = (torch.rand(len(signal), 1, signal.shape[2]) < 0.5).float()
        return ((self(signal * (1 - hidden)) @ self.vectors.T - signal) * hidden).square().mean()


def cpu_seconds(work, rounds=5):
    """The median, after one round that is not timed."""
    seconds = []
    for _ in range(rounds + 1):
        began = time.process_time()
        work()
        seconds.append(time.process_time() - began)
    return statistics.median(seconds[1:])


def step_seconds(samples, voxels, frames, pretraining=True):
    """A step with AdamW: on the masked squared loss, or else on a loss of the mean token, as a head's is."""
    model, signal = Bare(voxels), torch.randn(samples, frames, voxels)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        (model.masked_loss(signal) if pretraining else model(signal).mean(1).square().mean()).backward()
        optimizer.step()

    return cpu_seconds(step)

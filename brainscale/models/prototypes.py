"""Prototypes: the states that recur in windows at events, which pretraining finds without labels."""

import torch
from torch import Tensor, nn

from brainscale.models.architecture import Shape
from brainscale.models.classical import Bins
from brainscale.models.sources import SAME_RATE
from brainscale.models.whitening import of_eigenvalues

# Of the samples that are fitted: each state and each dimension needs this many.
_SAMPLES_OF_A_STATE, _SAMPLES_OF_A_DIMENSION, _FEWEST_STATES = 40, 32, 4
_MOST_SAMPLES, _MOST_VALUES = 2**14, 2**25
_ITERATIONS, _FIRST_REACH = 50, 0.6
# A state's mean is shrunk as if it had this many more samples at the centre.
_PRIOR_SAMPLES, _RIDGE = 5, 0.002
_UNUSED_LOGIT = -1e4


def _mixture(points: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Expectation maximisation of Gaussians with one covariance, on centred points.

    It gives their whitened means, and the weights and biases of their logits. The covariance starts as that
    of all the points, so that no state forms where only noise is strong. scikit-learn's mixture starts from
    k-means, which follows just those directions, and it does not shrink its means.
    """
    total = points.T @ points / len(points)
    ridge = _RIDGE * total.diagonal().mean() * torch.eye(len(total))
    first = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:count]
    means, covariance, sizes = _FIRST_REACH * points[first], total, points.new_ones(count)
    for iteration in range(_ITERATIONS + 1):
        weights = torch.linalg.solve(covariance + ridge, means.T)
        biases = sizes.log() - (means.T * weights).sum(0) / 2
        if iteration < _ITERATIONS:
            shares = torch.addmm(biases, points, weights).softmax(1)
            sizes = shares.sum(0) + _PRIOR_SAMPLES
            means = shares.T @ points / sizes[:, None]
            covariance = total - (means.T * sizes) @ means / len(points)
    return means @ of_eigenvalues(covariance + ridge, torch.rsqrt), weights, biases


class Prototypes(nn.Module):
    """Attention from the sources' course in a window to the typical courses. It gives the expected one.

    That takes the noise out of a window as no linear filter can, so that a few labels reach all the samples
    that share a state. Until it is fitted, and for windows of another length, it gives zeros.
    """

    keys: Tensor
    biases: Tensor
    values: Tensor

    def __init__(self, shape: Shape, sources: int, count: int, width: int) -> None:
        super().__init__()
        self.shape, self.bins = shape, Bins.of(shape, sources)
        self.register_buffer("keys", torch.zeros(sources * shape.windows * self.bins.count, count))
        self.register_buffer("biases", torch.zeros(count))
        self.register_buffer("values", torch.zeros(count, width))

    @property
    def most_samples(self) -> int:
        return min(_MOST_SAMPLES, _MOST_VALUES // max(len(self.keys), 1))

    def suits(self, other: "Prototypes") -> bool:
        """Whether the two describe windows of one length and rate."""
        ours, theirs = self.shape.repetition_time, other.shape.repetition_time
        same_rate = ours is None or theirs is None or abs(ours / theirs - 1) < SAME_RATE
        return same_rate and self.bins == other.bins and self.keys.shape == other.keys.shape

    def course(self, sources: Tensor) -> Tensor:
        """Batch × features, from batch × windows × sources × time."""
        return self.bins(sources).flatten(1)

    @torch.no_grad()
    def fit(self, courses: Tensor) -> None:
        """From the training samples' `course`, on the CPU. Too few samples leave it unfitted."""
        for buffer in self.buffers():
            buffer.zero_()
        count = min(len(self.biases), len(courses) // _SAMPLES_OF_A_STATE)
        centre = courses.double().mean(0)
        centred = courses - centre
        if count < _FEWEST_STATES or not centred.any():
            return
        dimensions = min(self.values.shape[1], len(centre), len(courses) // _SAMPLES_OF_A_DIMENSION)
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :dimensions]
        # An eigenvector's sign is arbitrary, and would differ with the rounding of another worker count.
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        means, weights, biases = _mixture(centred @ axes, count)
        self.biases.fill_(_UNUSED_LOGIT)
        self.keys[:, :count].copy_(axes @ weights)
        self.biases[:count].copy_(biases - centre @ axes @ weights)
        self.values[:count, :dimensions].copy_(means / means.square().mean().sqrt())

    def forward(self, sources: Tensor, lengths: Tensor) -> Tensor:
        """Batch × width, from batch × windows × sources × time."""
        if sources.shape[1] != self.shape.windows:
            return sources.new_zeros(len(sources), self.values.shape[1])
        with torch.autocast(sources.device.type, enabled=False):
            expected = torch.addmm(self.biases, self.course(sources), self.keys).softmax(1) @ self.values
        return expected * ((lengths >= self.shape.shortest) & (lengths <= self.shape.longest))[:, None]

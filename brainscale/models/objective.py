"""The interface of a way to pretrain, and what a step is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from brainscale.config import plugins
from brainscale.models.architecture import InputSpec
from brainscale.models.encoder import Encoder
from brainscale.models.inputs import Average, Batch, Features

# What an objective or a task is given for one step: its micro-batches, and the engine that runs them.

# `loss`, and any other terms to log.
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    weights: Tensor  # 1 over the global batch's count; 0 for padding
    truth: Tensor | None = None  # for a head
    features: Features | None = None  # from a frozen encoder, where they were computed beforehand


class Collectives(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def sum(self, values: Tensor) -> Tensor: ...

    def concatenate(self, values: Tensor) -> Tensor: ...


class Learner(Protocol):
    @property
    def ranks(self) -> Collectives: ...

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the model, or one of its methods, under ZeRO and in the job's precision."""

    def backward(self, loss: Tensor) -> None:
        """Call once for each micro-batch. The weights are updated after the last."""


def accumulate(
    learner: Learner, micro_batches: list[MicroBatch], losses: Callable[[MicroBatch], Terms]
) -> Terms:
    """This rank's part of each term's mean over the global batch, from one value for each sample.

    It makes the backward pass too, if gradients are enabled. Sums over samples do not depend on how the
    samples are divided among ranks and micro-batches.
    """
    totals: Terms = {}
    for micro in micro_batches:
        terms = {}
        for name, values in losses(micro).items():
            if values.shape != micro.weights.shape:
                raise ValueError(
                    f"{name} needs one value for each sample, not the shape {tuple(values.shape)}."
                )
            terms[name] = values.to(micro.weights.dtype) @ micro.weights
        if torch.is_grad_enabled():
            learner.backward(terms["loss"])
        totals = {name: totals.get(name, 0) + value.detach() for name, value in terms.items()}
    return totals


# The interface of a way to pretrain.

OBJECTIVES = {
    "masked": "brainscale.models.masked:Masked",
    "contrastive": "brainscale.models.contrastive:Contrastive",
}


class Objective(nn.Module, plugins.Configurable):
    """An encoder with the loss that pretrains it. Name a subclass in a job's `pretrain.objective`.

    A subclass writes `losses`, and may own layers, such as a decoder. Masks and noise come from
    `batch.uniform`: they are new at each step, and always the same for a validation sample. Calling the
    module gives the brain's encoding.

    Parameters
    ----------
    encoder : Encoder
        It becomes `self.encoder`, and its config `self.config`.
    options : Options
        The job's `pretrain.options`, checked against the class's `Options`.

    Examples
    --------
    >>> class Variance(brainscale.Objective):
    ...     def __init__(self, encoder, options):
    ...         super().__init__(encoder, options)
    ...         self.decoder = torch.nn.Linear(encoder.unit_width, 1)
    ...     def losses(self, batch):
    ...         predicted = self.decoder(self.encoder(batch).units)[..., 0]
    ...         variance = batch.masked_signal().square().sum((1, 3)) / batch.lengths[:, None]
    ...         return {"loss": ((predicted - variance) * batch.present).square().mean(1)}
    """

    @classmethod
    def check(cls, encoder: type[Encoder]) -> None:
        """Raises UserError if it cannot train the class `encoder`, before the job does any work."""

    def __init__(self, encoder: Encoder, options: Any = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.config = encoder.config
        self.options = options

    def prepare(self, spec: InputSpec, average: Average) -> None:
        """Fits buffers on the training samples of one kind of input, after the encoder's `fit`.

        It is called before the first step, and again after a resume.

        Parameters
        ----------
        spec : InputSpec
            The kind of input, which is one of the encoder's `specs`.
        average : callable
            `average(function)` is the mean over training samples of the function's value on a batch of one.
        """

    def losses(self, batch: Batch) -> Terms:
        """Gives a dict of `loss` and any other terms to log, with one value for each sample of `batch`."""
        raise NotImplementedError

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Gives what to log as `validation_NAME`, from the terms' `means` over the validation samples.

        A ratio of sums, such as the share of variance explained, is the ratio of two such means.
        """
        return means

    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        """Computes a step's losses and gradients. Override it only for a loss that couples the samples.

        Parameters
        ----------
        learner : Learner
            Its `run` calls the model under ZeRO, and its `backward` takes each micro-batch's loss.
        micro_batches : list of MicroBatch
            This worker's share of the step, each with a `batch` and its samples' `weights`.

        Returns
        -------
        dict of Tensor
            This worker's part of each term's mean.
        """
        return accumulate(learner, micro_batches, lambda micro: learner.run(self.losses, micro.batch))

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives the brain's encoding of `batch`, or else the mean of the units', and each unit's."""
        units, brain, _ = self.encoder(batch)
        if brain is None:
            brain = units.sum(1) / batch.present.sum(1, keepdim=True).clamp(min=1)
        return brain, units

    def forward(self, batch: Batch) -> Tensor:
        """Gives the brain's encoding of each sample of `batch`."""
        return self.embed(batch)[0]


def objective_class(name: str) -> type[Objective]:
    """Finds the class of this name, and imports it if it is a user's."""
    return plugins.find_class(name, OBJECTIVES, Objective, "pretrain.objective")

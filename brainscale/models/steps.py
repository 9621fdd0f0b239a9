"""What an objective or a task is given for one step: its micro-batches, and the engine that runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from brainscale.models.inputs import Batch, Features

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

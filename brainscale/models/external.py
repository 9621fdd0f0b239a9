"""Another library's model as a head's network."""

import inspect
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from brainscale.config.job import Job
from brainscale.config.plugins import find_class
from brainscale.errors import UserError
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.heads import Contribution, Head, Integrate
from brainscale.models.inputs import Batch, Features

_SIZES = ("n_chans", "n_outputs", "n_times")
_MOST_CROPS = 8


def external_class(name: str, key: str = "model") -> type[nn.Module]:
    """Imports the class, and checks that it takes the sizes by braindecode's names."""
    found = find_class(name, {}, nn.Module, key)
    try:
        inspect.signature(found).bind_partial(**dict.fromkeys(_SIZES))
    except TypeError as error:
        raise UserError(
            f"{key}: {name} must take the arguments {', '.join(_SIZES)}, but {error}. Wrap it in a class "
            "that takes them."
        ) from error
    return found


def takes_graphs(name: str, key: str = "model") -> bool:
    return "neighbours" in inspect.signature(external_class(name, key).forward).parameters


def reads_graphs(job: Job) -> bool:
    """Whether the job's own encoder, or the class of one of its heads, reads the samples' graphs."""
    heads = {f"finetune.{name}.model": head.model for name, head in job.finetune.items() if head.is_external}
    return job.model.reads_graphs or any(takes_graphs(model, key) for key, model in heads.items())


def with_numbers(value: Any) -> Any:
    """A job's scalars are text until a schema converts them, and such a class has no schema."""
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number if math.isfinite(number := kind(value)) else value
    return value


class ExternalHead(Head):
    """Wraps a module that maps batch × units × time to outputs.

    The module gets as many time points as the shortest training sample has. A longer sample is cropped at
    random in training, and is otherwise answered by the mean over evenly spaced crops.
    """

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        kind, shape = external_class(architecture.model), spec.shape
        self.crops = min(math.ceil(shape.longest / shape.shortest), _MOST_CROPS)
        given: dict[str, Any] = dict(
            zip(_SIZES, (len(spec.units), architecture.outputs, shape.shortest), strict=True)
        )
        if shape.repetition_time and "sfreq" in inspect.signature(kind).parameters:
            given["sfreq"] = 1 / shape.repetition_time
        signal = torch.zeros(2, len(spec.units), shape.shortest)
        try:
            self.module = kind(**given | architecture.options)
            with torch.no_grad():  # which also gives lazy layers their weights
                outputs = self.eval()._call(signal, signal[..., :1].expand(-1, -1, shape.neighbours).long())
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise UserError(
                f"{architecture.model} fails on {len(spec.units)} units and {shape.shortest} time points: "
                f"{error}. Check the head's options."
            ) from error
        if (found := getattr(outputs, "shape", type(outputs))) != (2, architecture.outputs):
            raise UserError(
                f"{architecture.model} must map batch × units × time to batch × {architecture.outputs}, "
                f"and for a batch of 2 it gives {found}. Wrap it in a class that does."
            )
        if len(dict(self.named_parameters())) < len(dict(self.named_parameters(remove_duplicate=False))):
            raise UserError(f"{architecture.model} has one weight under two names. Register each layer once.")
        # Its layers may read one another's weights, so ZeRO-3 gathers it whole.
        self.train().module.zero3 = "leaf"  # type: ignore[assignment]

    def _call(self, signal: Tensor, neighbours: Tensor) -> Tensor:
        return self.module(signal, **({"neighbours": neighbours} if self.architecture.graphs else {}))

    def _crops(self, batch: Batch) -> Tensor:
        """Gives batch × crops × windows × units × time. A sample that is too short is padded."""
        signal, time = batch.masked_signal(), self.spec.shape.shortest
        spare = (batch.lengths - time).clamp(min=0)[:, None]
        if self.training:
            starts = (batch.uniform("crop", 1).double() * (spare + 1)).long()
        else:
            starts = spare * torch.arange(self.crops, device=spare.device) // max(self.crops - 1, 1)
        points = (starts[..., None] + torch.arange(time, device=spare.device)).flatten(1)
        crops = nn.functional.pad(signal, (0, time)).gather(
            3, points[:, None, None].expand(-1, *signal.shape[1:3], -1)
        )
        return crops.unflatten(3, (-1, time)).permute(0, 3, 1, 2, 4)

    def read(self, features: Features, batch: Batch) -> Tensor:
        batch.require_shape(self.spec)
        crops = self._crops(batch)
        neighbours = batch.neighbours[:, None].expand(-1, crops.shape[1], -1, -1, -1)
        outputs = self._call(crops.flatten(0, 2), neighbours.flatten(0, 2).long())
        return outputs.unflatten(0, (-1, crops.shape[1] * crops.shape[2])).mean(1)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        raise UserError(f"{self.architecture.model} gives no encodings. Embed with a pretrained model.")

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        (found,) = integrate(lambda signal: self(replace(batch, signal=signal)), (batch.masked_signal(),))
        return [Contribution(found[0].sum((0, 2)))]

"""What the models are given: a batch of samples."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from brainscale.errors import UserError
from brainscale.features.unit_sets import UnitSet
from brainscale.models import random_numbers
from brainscale.models.architecture import InputSpec
from brainscale.models.devices import sent


class Features(NamedTuple):
    """All that a head reads from its encoder. What it has no use for is empty."""

    units: Tensor  # batch × units × the encoder's unit width
    order: Tensor  # batch × units
    brain: Tensor  # batch × the encoder's brain width

    def to(self, device: torch.device) -> "Features":
        return Features(*(sent(part, device) for part in self))


class Context(NamedTuple):
    """The windows around a batch's samples, for a head with `context`."""

    others: "Batch | None"  # those that are not among the samples themselves
    # Samples × context: rows of the batch followed by `others`. Unset, the samples follow one another.
    rows: Tensor | None


def require_repetition_times(seconds: np.ndarray | None, typical: float | None) -> None:
    """Refuses samples of unknown rate, for a model whose training samples had a `typical` repetition time."""
    if typical and (seconds is None or np.isnan(seconds).any()):
        raise UserError(
            "A sample has no repetition time, which this model needs. Give the batch its repetition_time in "
            "seconds, or shard with source.repetition_time."
        )


@dataclass(frozen=True)
class Batch:
    """Samples of one set of units, padded to the longest.

    Attributes
    ----------
    signal : Tensor of shape (batch, windows, units, time)
    neighbours : Tensor of shape (batch, windows, units, k)
        Each unit's most correlated units, and -1 where there is none.
    present : Tensor of shape (batch, units)
        False for a missing unit.
    lengths : Tensor of shape (batch,)
        The time points before the padding.
    seeds : tuple of int, optional
        One for each sample, which decides its random draws. Unset, they come from torch's generator.
    repetition_time : ndarray of shape (batch,), optional
        Seconds per time point, NaN where unknown. It stays on the host, so a size may depend on it. A
        model needs it, unless it was trained without.
    units : UnitSet, optional
        The units' names, positions and systems. Unset, they are the model's own.
    context : optional
        The windows around the samples, for a head with `context`. See `in_sequence`.

    Examples
    --------
    >>> store = brainscale.open_store("stores/haxby")
    >>> brainscale.Batch.of([store[0], store[1]]).present.shape[0]
    2
    """

    signal: Tensor
    neighbours: Tensor
    present: Tensor
    lengths: Tensor
    seeds: tuple[int, ...] | None = None
    repetition_time: np.ndarray | None = None
    units: UnitSet | None = None
    context: Context | None = None

    @classmethod
    def of(
        cls,
        samples: Sequence[Any],
        seeds: tuple[int, ...] | None = None,
        repetition_time: np.ndarray | Sequence[float] | float | None = None,
        units: UnitSet | None = None,
    ) -> Self:
        """Stacks a store's samples. One `repetition_time` may stand for all, and unset it is their own."""
        if repetition_time is None:
            repetition_time = [sample.repetition_time for sample in samples]
        lengths = [sample.signal.shape[-1] for sample in samples]
        signal = np.zeros((len(samples), *samples[0].signal.shape[:-1], max(lengths)), np.float32)
        for row, sample, length in zip(signal, samples, lengths, strict=True):
            row[..., :length] = sample.signal
        return cls(
            torch.from_numpy(signal),
            torch.from_numpy(np.stack([sample.neighbours for sample in samples])),
            torch.from_numpy(np.stack([sample.present for sample in samples])),
            torch.tensor(lengths),
            seeds,
            np.full(len(samples), repetition_time, float),
            units,
        )

    def in_sequence(self) -> Self:
        """Declares the samples to be consecutive windows of one recording, for a head with `context`."""
        return replace(self, context=Context(None, None))

    def followed_by(self, other: "Batch") -> "Batch":
        """Joins two batches of the same units, without their context."""
        time, both = max(self.signal.shape[-1], other.signal.shape[-1]), (self, other)
        seconds = [each.repetition_time for each in both if each.repetition_time is not None]
        return Batch(
            torch.cat(
                [torch.nn.functional.pad(each.signal, (0, time - each.signal.shape[-1])) for each in both]
            ),
            torch.cat([self.neighbours, other.neighbours]),
            torch.cat([self.present, other.present]),
            torch.cat([self.lengths, other.lengths]),
            seeds=self.seeds and other.seeds and self.seeds + other.seeds,
            repetition_time=np.concatenate(seconds) if seconds else None,
            units=self.units,
        )

    def to(self, device: torch.device | str) -> Self:
        context = self.context
        if context and context.rows is not None:
            context = Context(context.others and context.others.to(device), sent(context.rows, device))
        return replace(
            self,
            signal=sent(self.signal, device),
            neighbours=sent(self.neighbours, device),
            present=sent(self.present, device),
            lengths=sent(self.lengths, device),
            context=context,
        )

    def require_shape(self, spec: InputSpec) -> None:
        """Checks the windows and the units, for a model that is tied to those of `spec`."""
        if self.signal.shape[1:3] != (spec.shape.windows, len(spec.units)):
            raise ValueError(
                f"This model takes {spec.shape.windows} window(s) of {len(spec.units)} units per sample, "
                f"not {self.signal.shape[1]} of {self.signal.shape[2]}."
            )

    def between(self, start: int, stop: int) -> Self:
        """These time points of each window. A sample that ends before them keeps one point of padding."""
        lengths = (self.lengths - start).clamp(1, stop - start)
        return replace(self, signal=self.signal[..., start:stop], lengths=lengths)

    def cropped(self, time: int) -> Self:
        """A random stretch of this many time points of each sample. A shorter sample is padded."""
        missing = time - self.signal.shape[-1]
        if missing >= 0:
            return (
                replace(self, signal=torch.nn.functional.pad(self.signal, (0, missing))) if missing else self
            )
        lengths = self.lengths.clamp(max=time)
        starts = (self.uniform("crop").double() * (self.lengths - lengths + 1)).long()
        rows = torch.arange(len(starts), device=starts.device)
        return replace(self, signal=self.signal.unfold(-1, time, 1)[rows, :, :, starts], lengths=lengths)

    @property
    def in_time(self) -> Tensor:
        """Batch × time; False in the padding."""
        return torch.arange(self.signal.shape[-1], device=self.signal.device) < self.lengths[:, None]

    def masked_signal(self) -> Tensor:
        """The signal with zeros for missing units and padding, whatever they held."""
        return torch.where(self.present[:, None, :, None] & self.in_time[:, None, None], self.signal, 0)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Batch × shape random numbers that depend on each sample's seed, and not on its company."""
        if self.seeds is None:
            return torch.rand(len(self.lengths), *shape, device=self.signal.device)
        numbers = random_numbers.uniform(self.seeds, purpose, math.prod(shape), self.signal.device)
        return numbers.view(len(self.seeds), *shape)


@dataclass(frozen=True)
class Average:
    """Called with a function, it gives the float64 mean over training samples of its value on a batch of one.

    Each call reads the samples again: at most `most` of them, or unset as many as is cheap, up to 256.
    """

    mean: Callable[[Callable[[Batch], Tensor], int | None], Tensor]
    count: int  # of the samples that it can read

    def __call__(self, function: Callable[[Batch], Tensor], most: int | None = None) -> Tensor:
        return self.mean(function, most)


def affordable_samples(values: float) -> int:
    """Chooses how many samples of this many values each an `Average` reads, unless it is told a number."""
    return int(np.clip(2**30 // values, 32, 256))


def average_over(batches: Iterable[Batch]) -> Average:
    """An `Average` of batches of one that are at hand, for use outside a job."""
    held = list(batches)

    @torch.no_grad()
    def average(function: Callable[[Batch], Tensor], most: int | None = None) -> Tensor:
        first, *others = held[:most]
        return sum((function(batch).double() for batch in others), function(first).double()) / (
            1 + len(others)
        )

    return Average(average, len(held))

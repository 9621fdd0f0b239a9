"""What the models are given: a batch of samples, with its random numbers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.models.architecture import InputSpec

# Moving values to a device.


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """From pinned memory, a copy to a GPU does not make the host wait."""
    if torch.device(device).type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _stacked(signals: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Gives float32, padded with zeros. The host copies each value once, for a GPU into pinned memory."""
    stays_half = device.type != "cpu" and all(each.dtype == np.float16 for each in signals)
    shape = len(signals), *signals[0].shape[:-1], max(each.shape[-1] for each in signals)
    # NumPy asks for huge pages, which saves most page faults. torch uses its pinned memory again.
    whole = torch.from_numpy(np.empty(shape, np.float16 if stays_half else np.float32))
    if device.type == "cuda":
        whole = torch.empty_like(whole, pin_memory=True)
    for row, signal in zip(whole, signals, strict=True):
        if (length := signal.shape[-1]) < shape[-1]:
            row[..., length:] = 0
            row = row[..., :length]
        # torch widens float16 several times as fast as NumPy, and DLPack lets it see a read-only array.
        row.copy_(torch.from_dlpack(np.ascontiguousarray(signal)))
    return sent(whole, device).float()


# Random numbers that depend on a seed and their own place alone, and are the same on every device.
#
# They are NumPy's PCG64. Its state after n steps has a closed form, so a GPU computes each number from its
# counter n, side by side: `state + (1 + a + ... + a ** (n - 1)) * (next state - state)`, modulo 2 ** 128.

_MULTIPLIER, _MODULUS = 0x2360ED051FC65DA44385DF649FCCF645, 2**128
# The host finds the state at the start of each stretch of this many steps. A step gives two numbers.
_STRETCH = 2**16
# This bounds the temporary values to about a gigabyte.
_STRETCHES_AT_ONCE = 512
# The host draws this many numbers in less time than it takes to launch the device's kernels.
_FEW = 2**16
_LOW_HALF = 2**32 - 1


def _words(numbers: Iterable[int], device: torch.device) -> Tensor:
    """4 × numbers. Of each: the low 64 bits, their low half, their high half, and the high 64 bits."""
    parts = [(each % 2**64, each & _LOW_HALF, each >> 32 & _LOW_HALF, each >> 64) for each in numbers]
    return sent(torch.from_numpy(np.array(parts, np.uint64).T.copy().view(np.int64)), device)


@cache
def _geometric_sums() -> list[int]:
    """For 1 to `_STRETCH` steps."""
    return list(accumulate(range(_STRETCH - 1), lambda sum, _: (sum * _MULTIPLIER + 1) % _MODULUS, initial=1))


@cache
def _sums_on(device: torch.device) -> Tensor:
    return _words(_geometric_sums(), device)


def _high_half(words: Tensor) -> Tensor:
    return (words >> 32).bitwise_and_(_LOW_HALF)


def _multiply_add(first: Tensor, second: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high 64 bits, from arguments as `_words` gives them. int64 wraps round."""
    lowest = added[1].addcmul(first[1], second[1])
    middle = _high_half(lowest).add_(added[2]).addcmul_(first[2], second[1])
    high = _high_half((middle & _LOW_HALF).addcmul_(first[1], second[2])).add_(_high_half(middle))
    high.add_(added[3]).addcmul_(first[2], second[2]).addcmul_(first[0], second[3])
    return added[0].addcmul(first[0], second[0]), high.addcmul_(first[3], second[0])


def _output(low: Tensor, high: Tensor) -> Tensor:
    """PCG's XSL RR: the halves' exclusive or, rotated right by the top six bits."""
    mixed, turn = low.bitwise_xor_(high), (high >> 58).bitwise_and_(63)
    # A shift to the right copies the sign. So those bits are cleared, and take what was shifted out.
    left = 63 - turn
    return (mixed >> turn).bitwise_and_(~(-2 << left)).bitwise_or_(mixed << left << 1)


def by_counter(generators: Sequence[np.random.PCG64], count: int, device: torch.device) -> Tensor:
    """Generators × count: the numbers that each would give as float32, computed on the device."""
    steps = -(-count // 2)
    states, strides = [], []
    for generator in generators:
        start = generator.state["state"]
        state = start["state"]
        for _ in range(0, steps, _STRETCH):
            states.append(state)
            strides.append(((_MULTIPLIER - 1) * state + start["inc"]) % _MODULUS)
            state = (state + _geometric_sums()[-1] * strides[-1]) % _MODULUS
    sums = _sums_on(device)[:, :steps]
    words = _words(states + strides, device).view(4, 2, -1, 1)
    numbers = torch.empty(len(states), 2 * sums.shape[1], dtype=torch.float32, device=device)
    for rows, part in zip(numbers.split(_STRETCHES_AT_ONCE), words.split(_STRETCHES_AT_ONCE, 2), strict=True):
        halves = _output(*_multiply_add(sums, part[:, 1], part[:, 0])).view(torch.int32)
        torch.mul((halves >> 8).bitwise_and_(2**24 - 1), 2.0**-24, out=rows)
    return numbers.view(len(generators), -1)[:, :count]


def uniform(seeds: Sequence[int], purpose: str, count: int, device: torch.device) -> Tensor:
    """Seeds × count, from 0 up to 1."""
    generators = [np.random.PCG64([seed, *purpose.encode()]) for seed in seeds]
    if device.type != "cpu" and len(seeds) * count > _FEW:
        return by_counter(generators, count, device)
    numbers = np.stack([np.random.Generator(each).random(count, np.float32) for each in generators])
    return sent(torch.from_numpy(numbers), device)


# What the models are given: a batch of samples.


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
        The cleaned signal.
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
    traced_time : Tensor of shape (batch,), optional
        Only `export` sets it, to make the repetition times an input. `repetition_time` then has their bounds.
    step_seed : int, optional
        In training, it decides the random draws that all samples of a step share, on every worker.
    part : ndarray, optional
        Only `of_part` sets it, to the rows of `units` that are left, as patches × units.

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
    traced_time: Tensor | None = None
    step_seed: int | None = None
    part: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        samples: Sequence[Any],
        seeds: tuple[int, ...] | None = None,
        repetition_time: np.ndarray | Sequence[float] | float | None = None,
        units: UnitSet | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Stacks a store's samples into a batch.

        Parameters
        ----------
        samples : sequence
            Items of a store or of a `Dataset`, which have the same units.
        seeds : tuple of int, optional
            One for each sample, which decides its random draws.
        repetition_time : float or sequence of float, optional
            Seconds per time point, for all samples or for each. Unset, it is their own.
        units : UnitSet, optional
            The samples' units. Unset, they are the model's own.
        device : str or torch.device
            Where the batch goes. Signals in float16 travel as they are, and become float32 there.
        """
        if repetition_time is None:
            repetition_time = [sample.repetition_time for sample in samples]
        signals = [sample.signal for sample in samples]
        return cls(
            _stacked(signals, torch.device(device)),
            sent(torch.from_numpy(np.stack([sample.neighbours for sample in samples])), device),
            sent(torch.from_numpy(np.stack([sample.present for sample in samples])), device),
            sent(torch.tensor([each.shape[-1] for each in signals]), device),
            seeds,
            np.full(len(samples), repetition_time, float),
            units,
        )

    def in_sequence(self) -> Self:
        """Declares the samples to be consecutive windows of one recording, for a head with `context`."""
        return replace(self, context=Context(None, None))

    def followed_by(self, other: "Batch") -> "Batch":
        """Joins this batch and `other`, which has the same units, without their context."""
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
        """Gives the same batch on `device`."""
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
        """Gives the time points from `start` to before `stop`. A shorter sample keeps a point of padding."""
        lengths = (self.lengths - start).clamp(1, stop - start)
        return replace(self, signal=self.signal[..., start:stop], lengths=lengths)

    def of_part(self, patches: np.ndarray) -> Self:
        """Gives only the units whose indices are in `patches`, one patch after another, without graphs."""
        index = sent(torch.from_numpy(patches.flatten()), self.signal.device)
        signal, present = self.signal.index_select(2, index), self.present.index_select(1, index)
        no_edges = self.neighbours.new_empty(*signal.shape[:3], 0)
        return replace(self, signal=signal, neighbours=no_edges, present=present, part=patches)

    def cropped(self, time: int) -> Self:
        """Gives a random stretch of `time` time points of each sample. A shorter sample is padded."""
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
        """A mask of batch × time, which is False in the padding."""
        return torch.arange(self.signal.shape[-1], device=self.signal.device) < self.lengths[:, None]

    def masked_signal(self) -> Tensor:
        """The signal with zeros for missing units and padding, whatever they held."""
        return torch.where(self.present[:, None, :, None] & self.in_time[:, None, None], self.signal, 0)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Draws random numbers that depend on each sample's seed, and not on the rest of the batch.

        Parameters
        ----------
        purpose : str
            Any name. Draws for different purposes are independent.
        *shape : int
            The shape of one sample's numbers.

        Returns
        -------
        Tensor of shape (batch, *shape)
            Uniform between 0 and 1.
        """
        if self.seeds is None:
            return torch.rand(len(self.lengths), *shape, device=self.signal.device)
        numbers = uniform(self.seeds, purpose, math.prod(shape), self.signal.device)
        return numbers.view(len(self.seeds), *shape)


class Product(NamedTuple):
    """`left @ right`, for an `Average` to add up without making that large matrix for each sample."""

    left: Tensor
    right: Tensor


OfSample = Callable[[Batch], Tensor | Product]
_THIN_PRODUCT = 60


def _joined(terms: Iterable[Tensor | Product]) -> Iterator[Tensor | Product]:
    """Makes one product of several thin ones, each of which would cost a pass over the whole sum."""
    terms = iter(terms)
    for term in terms:
        if isinstance(term, Product):
            lefts, rights = zip(term, *islice(terms, _THIN_PRODUCT // len(term.right)), strict=True)
            term = Product(torch.cat(lefts, 1), torch.cat(rights))
        yield term


@torch.no_grad()
def total_of(terms: Iterable[Tensor | Product]) -> Tensor:
    """The float64 sum of one term or more."""
    total = None
    for term in _joined(terms):
        if isinstance(term, Product):
            left, right = term.left.double(), term.right.double()
            total = left @ right if total is None else total.addmm_(left, right)
        else:
            total = term.double() + (0 if total is None else total)
    assert total is not None
    return total


@dataclass(frozen=True)
class Average:
    """Called with a function, it gives the float64 mean over training samples of its value on a batch of one.

    Each call reads the samples again: at most `most` of them, or unset as many as is cheap, up to 256.
    """

    mean: Callable[[OfSample, int | None], Tensor]
    count: int  # of the samples that it can read

    def __call__(self, function: OfSample, most: int | None = None) -> Tensor:
        return self.mean(function, most)


def affordable_samples(values: float) -> int:
    """Chooses how many samples of this many values each an `Average` reads, unless it is told a number."""
    return int(np.clip(2**30 // values, 32, 256))


def average_over(batches: Iterable[Batch]) -> Average:
    """An `Average` of batches of one that are at hand, for use outside a job."""
    held = list(batches)
    return Average(lambda function, most: total_of(map(function, held[:most])) / len(held[:most]), len(held))

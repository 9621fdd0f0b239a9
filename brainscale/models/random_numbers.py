"""Random numbers that depend on a seed and their own place alone, and are the same on every device.

They are NumPy's PCG64. Its state after n steps has a closed form, so a GPU computes each number from its
counter n, side by side: `state + (1 + a + ... + a ** (n - 1)) * (next state - state)`, modulo 2 ** 128.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from brainscale.models.devices import sent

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

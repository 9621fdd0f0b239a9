"""Counts the floating-point operations inside the kernels, which torch's profiler cannot see."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

# Of the whole process, since a GPU's backward pass runs in another thread.
_counting: list[list[int]] = []


@contextmanager
def counted() -> Iterator[list[int]]:
    """Gives a list, which gains the operations of each pass through a kernel."""
    _counting.append([])
    try:
        yield _counting[-1]
    finally:
        _counting.pop()


def noted(out: Tensor, per_token: int) -> Tensor:
    """Notes the pass that gave `out`, which is batch × length × width. Its backward pass counts twice."""
    if _counting:
        counts, forward = _counting[-1], per_token * out.shape[0] * out.shape[1]
        counts.append(forward)
        if out.requires_grad:
            out.register_hook(lambda _: counts.append(2 * forward))
    return out

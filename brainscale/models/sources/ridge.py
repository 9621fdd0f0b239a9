"""The sources that best explain the visible values, by ridge regression."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale.models.blocks import summed_over_units, takes_blocks
from brainscale.models.sources.series import Series, row_products

# Gradient steps with momentum, which are stable for any mask and fastest with half of the units hidden.
_ITERATIONS, _STEP, _MOMENTUM = 4, 1.6, 0.35


class Loadings(Protocol):
    @property
    def loadings(self) -> Tensor: ...

    @property
    def precision(self) -> Tensor: ...


def _normal_equations(values: Tensor, loadings: Tensor, weighted: Tensor) -> tuple[Tensor, Tensor]:
    return weighted.T @ loadings, row_products(weighted.T, values)


def _projected_error(
    values: Tensor, visible: Tensor, negated: Tensor, weighted: Tensor, sources: Tensor
) -> Tensor:
    return weighted.mT @ values.addcmul(negated @ sources, visible)


def _mask_numbers(visible: Tensor) -> Tensor:
    """From units × time, a number that is the same for units that are visible at the same moments."""
    bits = np.packbits(visible.numpy() > 0, axis=1)
    words = pd.DataFrame(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 8))).view(np.int64))
    return torch.tensor(words.groupby(list(words), sort=False).ngroup().to_numpy())


def _error_by_masks(
    series: Series, weights: Loadings, projected: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """`_projected_error` with no pass over the units. None where too few of them share each mask.

    Voxels are hidden in a few patterns, and those with one pattern act through one sources × sources matrix.
    """
    units, count = weights.loadings.shape
    numbers = [_mask_numbers(row) for row in series.visible]
    if max(int(each.max()) for each in numbers) * count > units:
        return None
    scaled = weights.loadings * weights.precision.sqrt()
    masks, grams = [], []
    for visible, number in zip(series.visible, numbers, strict=True):
        order, sizes = number.argsort(stable=True), number.bincount()
        masks.append(visible[order[sizes.cumsum(0) - 1], None])
        grams.append(
            torch.stack([part.T @ part for part in scaled.index_select(0, order).split(sizes.tolist())])
        )

    def error(sources: Tensor) -> Tensor:
        rows = zip(grams, masks, sources, strict=True)
        return projected - torch.stack([(gram @ row * mask).sum(0) for gram, mask, row in rows])

    return error


def estimate_sources(series: Series, weights: Loadings, refine: bool) -> Tensor:
    """Rows × sources × time.

    One set of filters solves it for all rows when every unit is visible. Otherwise that is a first guess,
    and `refine` corrects it by the error on the visible values. Both take time linear in the units.
    """
    values, loadings = series.values, weights.loadings
    with torch.autocast(values.device.type, enabled=False):
        weighted = loadings * weights.precision
        gram, projected = summed_over_units(_normal_equations, (values, loadings, weighted))
        covariance = torch.linalg.inv_ex(gram + torch.eye(len(gram), device=gram.device)).inverse
        sources = row_products(covariance, projected)
        if not refine:
            return sources
        is_large = takes_blocks(len(loadings), values[:, 0].numel(), values.device.type)
        error = _error_by_masks(series, weights, projected) if is_large else None
        if error is None:
            for_rows = [each.expand(len(values), -1, -1) for each in (-loadings, weighted)]
            error = partial(summed_over_units, _projected_error, (values, series.visible, *for_rows))
        step = (_STEP * covariance).expand(len(values), -1, -1)
        velocity = step @ (error(sources) - sources)
        for _ in range(_ITERATIONS - 1):
            sources = sources + velocity
            velocity = velocity.baddbmm(step, error(sources) - sources, beta=_MOMENTUM)
        return sources + velocity

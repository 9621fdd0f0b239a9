"""Long context: a head that reads each window together with those around it in its recording.

Each window is encoded once, by itself. A scan over the encodings of a window's neighbours then corrects its
output, so the cost is linear in the length of a recording.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from brainscale.errors import UserError
from brainscale.models.architecture import Architecture
from brainscale.models.inputs import Batch, Context, sent
from brainscale.models.sequences import NormedMamba


def _offsets(architecture: Architecture) -> np.ndarray:
    """Gives the places of the windows that are read, relative to the one that is answered for."""
    size = architecture.context
    return np.arange(size) - (size - 1 if architecture.causal else size // 2)


class Neighbours:
    """Says which samples are read with each sample. The first and last of a recording stand in beyond its
    ends.

    Parameters
    ----------
    architecture : Architecture
        The head's, with its `context` and `causal`.
    recordings : ndarray
        A number for each sample. Samples of one number follow one another in time, and no others are joined.
    """

    def __init__(self, architecture: Architecture, recordings: np.ndarray) -> None:
        self._offsets = _offsets(architecture)
        stretch = np.cumsum(np.r_[0, recordings[1:] != recordings[:-1]])
        places = pd.Series(np.arange(len(recordings))).groupby(stretch)
        self._first, self._last = (places.transform(end).to_numpy() for end in ("min", "max"))

    @classmethod
    def of(cls, architecture: Architecture, samples: pd.DataFrame) -> "Neighbours | None":
        """Finds them in a table of samples. A head without context has none."""
        return cls(architecture, samples.recording.to_numpy()) if architecture.context > 1 else None

    def _table(self, indices: np.ndarray) -> np.ndarray:
        return (indices[:, None] + self._offsets).clip(self._first[indices, None], self._last[indices, None])

    def needed(self, indices: np.ndarray) -> np.ndarray:
        """Lists these samples and all that are read with them, in rising order."""
        return np.unique(self._table(indices))

    def batch(self, indices: np.ndarray, batch_of: Callable[[np.ndarray], Batch]) -> Batch:
        """Makes the batch of these samples, with its context. `batch_of` stacks any of the `needed`
        samples."""
        others = np.setdiff1d(self.needed(indices), indices)
        together = np.r_[indices, others]
        order = together.argsort(kind="stable")
        rows = order[np.searchsorted(together[order], self._table(indices))]
        context = Context(batch_of(others) if len(others) else None, torch.from_numpy(rows))
        return replace(batch_of(indices), context=context)


class ContextScan(nn.Module):
    """Scans the windows before each one and, unless it is causal, those after it."""

    def __init__(self, architecture: Architecture, features: int) -> None:
        super().__init__()
        config, self.offsets = architecture.config, _offsets(architecture)
        self.embed = nn.Linear(features + architecture.outputs, config.width)
        self.earlier = NormedMamba(config)
        self.later = NormedMamba(config) if self.offsets[-1] > 0 else None
        self.output = nn.Linear(config.width, architecture.outputs, bias=False)
        nn.init.zeros_(self.output.weight)  # so that training starts from the head without context

    def windows(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Gives all the windows to encode, with the batch's own first, and each sample's rows among them."""
        if batch.context is None:
            raise UserError(
                f"This head reads {len(self.offsets)} windows together. Use `predict`, or give it "
                "consecutive windows of one recording as `batch.in_sequence()`."
            )
        others, rows = batch.context
        if rows is None:
            places = np.arange(len(batch.lengths))
            rows = sent(
                torch.from_numpy((places[:, None] + self.offsets).clip(0, places[-1])), batch.signal.device
            )
        return batch if others is None else batch.followed_by(others), rows

    def forward(self, features: Tensor, outputs: Tensor, rows: Tensor) -> Tensor:
        """Corrects the outputs for the first `len(rows)` windows, from each window's features and outputs."""
        tokens = self.embed(torch.cat([features, outputs.to(features.dtype)], 1))
        around, own = tokens.index_select(0, rows.flatten()).unflatten(0, rows.shape), int(-self.offsets[0])
        summary = self.earlier(around[:, : own + 1])[:, -1]
        if self.later:
            summary = summary + self.later(around[:, own:].flip(1))[:, -1]
        return outputs[: len(rows)] + self.output(summary)

"""One class for each sample."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.models.architecture import Architecture
from brainscale.models.devices import sent
from brainscale.tasks.column import ColumnTask

# The odds on the right class that the squared loss aims for.
_ODDS = 19


class Classification(ColumnTask):
    """Cross-entropy, or the squared distance from logits in which the right class leads by a margin.

    With far more features than samples, cross-entropy heeds only the samples nearest the boundary.
    """

    def fit(self, architecture: Architecture, train: np.ndarray) -> Architecture:
        assert self.target.classes is not None
        counts = np.bincount(self.target.values[train].astype(int), minlength=len(self.target.classes))
        balanced = len(train) / (counts > 0).sum() / np.maximum(counts, 1)
        self.class_weights = torch.tensor(np.where(self.head.balance & (counts > 0), balanced, 1.0))
        self.margin = math.log(_ODDS * (len(counts) - 1)) if self.head.loss == "squared" else None
        return replace(architecture, outputs=len(counts), scale=self.margin or 1.0)

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        truth = truth.long()
        classes = outputs.shape[1]
        if self.margin is None:
            losses = F.cross_entropy(outputs, truth, reduction="none")
        else:
            is_right = truth[:, None] == torch.arange(classes, device=truth.device)
            wanted = is_right.to(outputs.dtype) - 1 / classes
            losses = (outputs / self.margin - wanted).square().sum(1)
        return losses * sent(self.class_weights.to(outputs.dtype), outputs.device)[truth]

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

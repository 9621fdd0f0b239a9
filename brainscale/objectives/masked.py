"""Predicting hidden values: some units for a while, some units throughout, or all units for a while."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from brainscale import plugins
from brainscale.errors import UserError
from brainscale.features.components import spatial_clusters
from brainscale.models.architecture import InputSpec
from brainscale.models.blocks import summed_over_units, takes_blocks
from brainscale.models.devices import sent
from brainscale.models.encoder import Encoder
from brainscale.models.gaussian import GaussianPredictor
from brainscale.models.inputs import Average, Batch
from brainscale.models.memory import SampleMemory
from brainscale.models.sources.decoder import Decoder, predict, span_of
from brainscale.models.sources.encoder import SourceEncoder
from brainscale.models.sources.geometry import placed
from brainscale.models.steps import Terms
from brainscale.objectives.base import Objective

# More units than this are hidden in that many clusters, since a voxel's neighbours would give it away.
_MOST_CLUSTERS = 400
# A crop has this many blocks of at least this many time points, and this many stretches that may be gaps.
_BLOCKS, _SHORTEST_BLOCK, _STRETCHES = 4, 16, 8
# The shares of the training samples that lose stretches of all units, and that lose whole units.
_WITH_GAPS, _WITH_WHOLE_UNITS = 0.2, 0.15
# Added to a sample's mean square, so that a quiet sample does not dominate the loss.
_QUIET = 0.1
_PREDICTED_VALUES = 2**22
# The decoder's bytes for each value and for each unit's edges: with all units at once, and in blocks.
_WHOLE_BYTES, _BLOCKED_BYTES = (50, 2000), (0, 500)


def _squared_error(predicted: Tensor, signal: Tensor, scored: Tensor) -> Tensor:
    return (predicted - signal).where(scored, 0).square().sum((1, 2))


def _squares_and_count(signal: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    return signal.where(scored, 0).square().sum((1, 2)), scored.sum((1, 2), dtype=signal.dtype)


class Masked(Objective):
    """The loss is the share of the hidden values' variance that the prediction leaves unexplained.

    Validation hides blocks alone, and logs the share that is explained, or skill, against two linear
    predictors: `gaussian_skill` across units, and `linear_skill`, the better of that and one across time too.
    """

    class Options(plugins.Options):
        hidden: float = Field(default=0.5, gt=0, le=0.8)
        """The share of the blocks that validation hides. Training hides from a fifth to 1.4 times as many."""

    encoder: SourceEncoder

    @classmethod
    def check(cls, encoder: type[Encoder]) -> None:
        if not issubclass(encoder, SourceEncoder):
            raise UserError(
                "pretrain.objective: masked needs an encoder from which values can be hidden. Use "
                "model.encoder: sources, or another objective."
            )

    def __init__(self, encoder: Encoder, options: Any = None) -> None:
        super().__init__(encoder, options or self.Options())
        self.decoder = Decoder(self.encoder)
        specs = self.encoder.specs
        self.crops = [min(spec.shape.longest, span_of(spec.units.modality)) for spec in specs]
        self.linear = nn.ModuleList(
            GaussianPredictor(len(spec.units), crop) for spec, crop in zip(specs, self.crops, strict=True)
        )
        self._clusters: dict[tuple[int, torch.device], Tensor] = {}
        # A validation sample always has the same mask, so the linear predictors need see it only once.
        self._linear_errors: dict[tuple[int, ...], Tensor] = {}

    def prepare(self, spec: InputSpec, average: Average) -> None:
        number = self.encoder.specs.index(spec)
        if number == self.encoder.number_of(spec.units):
            self._predictor(number).fit(average, self.encoder.scales[number], spec.shape.longest)

    def _predictor(self, number: int) -> GaussianPredictor:
        predictor = self.linear[number]
        assert isinstance(predictor, GaussianPredictor)
        return predictor

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The signal as the model predicts it. `hidden` broadcasts to it, and marks what is not read."""
        return predict(self.encoder, self.decoder, batch, hidden, _PREDICTED_VALUES)

    def _crop(self, batch: Batch, time: int) -> Batch:
        """A stretch of one window. A second window might overlap it, and show what is hidden."""
        size, windows = batch.signal.shape[:2]
        if windows > 1:
            chosen = (batch.uniform("window").double() * windows).long()
            batch = replace(
                batch, signal=batch.signal[torch.arange(size, device=chosen.device), chosen, None]
            )
        return batch.cropped(time)

    def _cluster_of_unit(self, number: int, device: torch.device) -> Tensor:
        if (number, device) not in self._clusters:
            clusters = spatial_clusters(placed(self.encoder.specs[number].units), _MOST_CLUSTERS)
            self._clusters[number, device] = sent(torch.from_numpy(clusters), device)
        return self._clusters[number, device]

    def _hidden(self, batch: Batch, number: int) -> Tensor:
        """Batch × units × time."""
        units, time = batch.signal.shape[2:]
        moments = torch.arange(time, device=batch.signal.device)
        block = moments // max(_SHORTEST_BLOCK, -(-time // _BLOCKS))
        draws = batch.uniform("blocks", min(units, _MOST_CLUSTERS), _BLOCKS)
        cluster = self._cluster_of_unit(number, moments.device)
        if not self.training:
            return (draws < self.options.hidden)[..., block].index_select(1, cluster)
        plan = batch.uniform("plan", 2 + _STRETCHES)[:, None]
        kind, amount, stretches = plan.split([1, 1, _STRETCHES], 2)
        draws = torch.where(kind > 1 - _WITH_WHOLE_UNITS, draws[..., :1], draws)
        share = self.options.hidden * (0.2 + 1.2 * amount.sqrt())
        gaps = (stretches < 0.4)[..., moments * _STRETCHES // time]
        return torch.where(kind < _WITH_GAPS, gaps, (draws < share)[..., block]).index_select(1, cluster)

    def losses(self, batch: Batch) -> Terms:
        number = self.encoder.number_of(batch.units)
        batch = self._crop(batch, self.crops[number])
        hidden = self._hidden(batch, number)
        exists = batch.present[..., None] & batch.in_time[:, None]
        given = batch.signal[:, 0], hidden & exists
        scale = self.encoder.scales[number]
        variance = scale.square()

        def squared_error(predicted: Tensor) -> Tensor:
            return summed_over_units(_squared_error, (predicted, *given)) / variance

        error = squared_error(self.predict(batch, hidden[:, None]).squeeze(1))
        squares, count = summed_over_units(_squares_and_count, given)
        total, count = squares / variance, count.clamp(min=1)
        terms = {"loss": error / total.add(count, alpha=_QUIET)}
        if self.training:
            return terms
        terms |= {"error": error / count, "total": total / count}
        predictor = self._predictor(number)
        if predictor.patterns.numel():  # a loaded model has none
            key = number, *(batch.seeds or ())
            linear = self._linear_errors.get(key)
            if linear is None:
                truth = batch.masked_signal()[:, 0] / scale
                predictions = predictor.predict(truth, (exists & ~hidden).to(truth.dtype))
                linear = torch.stack([squared_error(each * scale) / count for each in predictions])
            if batch.seeds:
                self._linear_errors[key] = linear
            terms |= {"across_units": linear[0], "across_time": linear[1]}
        return terms

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        total = means["total"] or 1.0
        return {
            "skill": 1 - means["error"] / total,
            "gaussian_skill": 1 - means["across_units"] / total,
            "linear_skill": 1 - min(means["across_units"], means["across_time"]) / total,
        }

    def memory(self, spec: InputSpec, device: str) -> SampleMemory:
        crop = self.crops[self.encoder.number_of(spec.units)]
        cropped = replace(spec, shape=replace(spec.shape, windows=1, longest=crop))
        memory = self.encoder.memory(cropped, device, trains=True)
        units = len(spec.units)
        per_value, per_unit = _BLOCKED_BYTES if takes_blocks(units, crop, device) else _WHOLE_BYTES
        return memory.plus(per_value * crop * (units + crop), shared=per_unit * units)

"""A user's encoder and objective, as small as can be, that take any units."""

import torch
from torch import nn

from brainscale.config.plugins import Options
from brainscale.models.encoder import Encoder, Encoding
from brainscale.models.objective import Objective


def power(batch):
    return batch.masked_signal().abs().sum((1, 3)) / batch.lengths[:, None]


class Positional(Encoder):
    takes_any_units = True

    class Options(Options):
        width: int = 4

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.unit_width = self.brain_width = self.options.width
        self.embed = nn.Sequential(nn.Linear(5, self.unit_width), nn.Dropout(0.1))
        self.register_buffer("levels", torch.zeros(len(specs)))

    def fit(self, spec, average):
        self.levels[self.specs.index(spec)] = average(lambda batch: power(batch).mean())

    def forward(self, batch):
        units = batch.units or self.specs[0].units
        seconds = torch.tensor(1.0 if batch.repetition_time is None else batch.repetition_time).nan_to_num(1)
        places = torch.tensor(units.positions / 100).expand(len(batch.lengths), -1, -1)
        own = torch.stack([power(batch), seconds.reshape(-1, 1).expand_as(batch.present)], 2)
        encodings = self.embed(torch.cat([places, own], 2).float()) * batch.present[..., None]
        return Encoding(encodings, encodings.mean(1))


class Power(Objective):
    def __init__(self, encoder, options):
        super().__init__(encoder, options)
        self.decoder = nn.Linear(encoder.unit_width, 1)

    def losses(self, batch):
        errors = self.decoder(self.encoder(batch).units)[..., 0] - power(batch)
        return {"loss": errors.square().mean(1), "units": torch.full_like(errors[:, 0], errors.shape[1])}


class Normalised(Positional):
    """Training changes its buffers: BatchNorm's statistics, and a frozen moving average that it reads."""

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.norm = nn.BatchNorm1d(self.unit_width)
        self.average = nn.Parameter(torch.zeros(self.unit_width), requires_grad=False)

    def forward(self, batch):
        units = super().forward(batch).units
        if self.training:
            self.average.data.lerp_(units.detach().mean((0, 1)), 0.5)
        units = self.norm(units.mT).mT + self.average.clone()
        if not self.training:  # so that each epoch validates worse than the one before
            units = units + self.norm.num_batches_tracked**2
        return Encoding(units, units.mean(1))


class Plain(Encoder):
    """The least that an encoder is: it is tied to its units, and has no vector for the brain."""

    unit_width = 4

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.embed = nn.Linear(1, 4)

    def forward(self, batch):
        return Encoding(self.embed(power(batch)[..., None]).tanh() * batch.present[..., None])


class Branching(Positional):
    def forward(self, batch):
        assert batch.present.any()
        return super().forward(batch)

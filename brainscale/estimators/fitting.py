"""Runs the jobs' fine-tuning routine on arrays in the calling process, without DeepSpeed or checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from brainscale.config.compute import Compute
from brainscale.estimators.arrays import Arrays
from brainscale.inference.batches import batch_size
from brainscale.jobs.metrics import Line
from brainscale.jobs.stages import StagePlan
from brainscale.models.inputs import Features
from brainscale.shards.cohorts import Cohorts, Kind
from brainscale.shards.sample import Sample
from brainscale.shards.stream import Stream
from brainscale.training.criteria import Criterion
from brainscale.training.loader import Layout, Loader
from brainscale.training.loop import train
from brainscale.training.optimizer import parameter_groups
from brainscale.training.passes import Passes
from brainscale.training.ranks import Ranks


class ArrayCohort(Cohorts):
    """Samples in memory, in place of a store. `spec` says how they are taken to have been made."""

    def __init__(self, arrays: Arrays, spec: dict[str, Any]) -> None:
        self._arrays, keys = arrays, [sample.key for sample in arrays.samples]
        self.spec, self.modality, self.units = spec, arrays.units.modality, arrays.units.table
        self.kinds = [Kind("X", spec, arrays.units, arrays.spec.shape.rate, [0])]
        self.kind_numbers = np.zeros(len(arrays), int)
        self.samples = pd.DataFrame({"subject": keys, "key": keys, "length": arrays.lengths})
        self._seconds = np.full(len(arrays), arrays.repetition_time, float)

    def __getitem__(self, index: int) -> Sample:
        return self._arrays.samples[index]

    def bundles(self, indices: Iterable[int]) -> list[list[int]]:
        return [list(indices)]

    def read_bundle(self, bundle: list[int]) -> list[Sample]:
        return [self[index] for index in bundle]


class _OneRank(Ranks):
    def sum(self, values: Tensor) -> Tensor:
        return values.detach().to(self.device)

    def concatenate(self, values: Tensor) -> Tensor:
        return values.detach()

    def exchange(self, value: Any, background: bool = False) -> list[Any]:
        return [value]


class _PlainEngine:
    """Does with torch's own AdamW what DeepSpeed does for a job."""

    def __init__(self, model: nn.Module, plan: StagePlan, layout: Layout, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self._clip, self._accumulation, self._passes = plan.config.clip, layout.accumulation, 0
        self._optimizer = torch.optim.AdamW(parameter_groups(model, plan.config), fused=True)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._passes += 1
        if self._passes % self._accumulation == 0:
            self._norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def gradient_norm(self) -> float:
        return float(self._norm)


@dataclass
class LocalTrainer:
    """A `HeadTrainer`, and the loop's monitor too, which keeps each step's loss."""

    device: torch.device
    seed: int
    encodings_bytes: int = Compute().encodings_mb * 2**20
    losses: list[float] = field(default_factory=list)

    def building(self) -> AbstractContextManager[None]:
        return nullcontext()

    def passes(self, data: Cohorts) -> Passes:
        return Passes(
            data, Stream(data, 0, 0), _OneRank(0, 1, self.device, None, None), self.seed, bf16=False
        )

    def loader(
        self, plan: StagePlan, model: Any, criterion: Any, features: dict[int, Features] | None
    ) -> Loader:
        size, passes = plan.config.samples_per_step, self.passes(plan.data)
        layout = Layout.of(size, 1, batch_size(plan.specs[0], size))
        return Loader(plan.data, passes.stream, layout, passes.ranks, self.seed, plan.task, features)

    @contextmanager
    def trained(
        self, plan: StagePlan, model: Any, criterion: Criterion, loader: Loader
    ) -> Iterator[_PlainEngine]:
        engine = _PlainEngine(model, plan, loader.layout, loader.ranks)
        # The loop seeds torch's generator, which here is the user's.
        with torch.enable_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            train(plan, criterion, loader, engine, None, self, plan.name, range(1, plan.steps + 1))
        model.eval()
        yield engine

    def report(self, stage: str, steps: int, line: Line) -> None:
        self.losses.append(line["loss"])

    def stop_requested(self) -> bool:
        return False

"""What the built-in tasks share: one true value for each row, and the metrics of `evaluation/`."""

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune
from brainscale.evaluation.predictions import outputs_of, prediction_table
from brainscale.evaluation.scores import Metrics, Resamples, score
from brainscale.evaluation.targets import Target, read_target
from brainscale.tasks.base import Method, Task


class ColumnTask(Task):
    @classmethod
    def read_target(
        cls, name: str, head: Finetune, samples: pd.DataFrame, participant_columns: list[str]
    ) -> Target:
        return read_target(name, head, samples, participant_columns)

    @property
    def suits_linear_models(self) -> bool:
        return self.head.mode != "probe" and self.target.level != "unit"

    def score(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float | None]:
        return score(self.target, truth, outputs)

    def resampled(self, resamples: Resamples, truth: np.ndarray, outputs: np.ndarray) -> Metrics:
        return resamples.scores(self.target, truth, outputs)

    def table(self, rows: pd.DataFrame, outputs: np.ndarray, truth: np.ndarray | None = None) -> pd.DataFrame:
        return prediction_table(rows, self.target.classes, outputs, truth)

    def read_table(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        classes = self.target.classes
        truth = table.target.map({name: k for k, name in enumerate(classes)}) if classes else table.target
        return truth.to_numpy(float), outputs_of(table, classes)

    def _outputs_of(self, method: Method) -> tuple[str, np.ndarray]:
        return method(self.target)

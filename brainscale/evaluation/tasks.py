"""The tasks of heads: their interface, classification and regression."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.config import plugins
from brainscale.config.job import Finetune, Job
from brainscale.config.model import ModelConfig
from brainscale.data.cohorts import Cohorts
from brainscale.data.store import Sample
from brainscale.evaluation.scores import Metrics, Resamples, at_level, outputs_of, prediction_table, score
from brainscale.evaluation.targets import Target, read_target
from brainscale.models.architecture import Architecture
from brainscale.models.inputs import Batch, sent

# The interface of a kind of head.

# The indices of the train, validation and test samples.
Parts = dict[str, np.ndarray]
# A classical method: from one column's target to the method's name and its outputs for the test samples.
Method = Callable[[Target], tuple[str, np.ndarray]]


class Task(plugins.Configurable):
    """A head's targets, loss, metrics, baseline and output columns. Name a subclass in a head's `task`.

    A subclass writes `read_target`, `losses` and `score`. By default the head has one output for each of the
    target's columns, its table has `target_NAME` and `prediction_NAME` for each, and the baseline is the
    classical method, fitted to each column by itself.

    Parameters
    ----------
    name : str
        The head's name in the job.
    head : Finetune
        Its settings. Its `options` are checked against the class's `Options`, and become `self.options`.
    target : Target
        What `read_target` gave. In a model that is only applied, it has the names but no samples.

    Attributes
    ----------
    changes_samples : bool
        Set it if `example` changes the samples, so that a frozen encoder's outputs are not kept.

    Examples
    --------
    >>> class Median(brainscale.Task):
    ...     @classmethod
    ...     def read_target(cls, name, head, samples, participant_columns):
    ...         return brainscale.Target.of_columns(samples[[head.target]], "sample")
    ...     def losses(self, outputs, truth):
    ...         return (outputs - truth).abs().mean(1)
    ...     def score(self, truth, outputs):
    ...         return {"mae": float(abs(outputs - truth).mean())}
    """

    changes_samples: ClassVar[bool] = False

    @classmethod
    def read_target(
        cls, name: str, head: Finetune, samples: pd.DataFrame, participant_columns: list[str]
    ) -> Target:
        """Reads the labels, and raises UserError for a mistake in the job or the table.

        Parameters
        ----------
        name : str
            The head's name in the job.
        head : Finetune
            Its settings.
        samples : DataFrame
            A row for each sample, with all its columns.
        participant_columns : list of str
            The columns that describe a person, which are usually scored per subject.

        Returns
        -------
        Target
            Each sample's truth, usually from `Target.of_columns`.
        """
        raise NotImplementedError

    def __init__(self, name: str, head: Finetune, target: Target) -> None:
        self.name = name
        self.head = head
        self.target = target
        # The options that a task does not declare are for the head's model, if that is a class.
        keys = self.Options.model_fields if head.is_external else head.options
        own = {key: value for key, value in head.options.items() if key in keys}
        self.options = self.read_options(own, f"finetune.{name}.options")

    def check(self, data: Cohorts, model: ModelConfig) -> None:
        """Raises UserError for `data` or a `model` that it cannot use, before the job does any work."""

    @property
    def suits_linear_models(self) -> bool:
        """Whether a head can have linear members, which need one class or number for each sample."""
        return False

    def fit(self, architecture: Architecture, train: np.ndarray) -> Architecture:
        """Learns what it needs from the training labels.

        Parameters
        ----------
        architecture : Architecture
            What builds the head.
        train : ndarray
            The indices of the training samples.

        Returns
        -------
        Architecture
            The same, with the number of outputs and their scale.
        """
        return replace(architecture, outputs=len(self.target.names))

    def adapt(self, architecture: Architecture) -> None:
        """Takes what `as_input` needs from the `architecture` of a head that has been trained already."""

    def example(self, sample: Sample, index: int, seed: int) -> tuple[Sample, np.ndarray]:
        """Gives the head's input for a `sample`, and its truth.

        `index` is the sample's row in the target. `seed` is for random changes, and is fixed outside
        training. The sample's arrays are read-only.
        """
        return sample, self.target.truth[index]

    def as_input(self, sample: Sample) -> Sample:
        """Gives a trained head's input for a `sample`."""
        return sample

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Gives a loss for each sample, from the `outputs` (batch × outputs) and the `truth`."""
        raise NotImplementedError

    def batch_losses(self, outputs: Tensor, truth: Tensor, batch: Batch) -> Tensor:
        """Gives the `losses` of `outputs` and `truth`, for a task that needs the `batch` too."""
        return self.losses(outputs, truth)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Turns `outputs`, such as logits, into what is written and scored, such as probabilities."""
        return outputs

    def score(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float | None]:
        """Gives a dict of metrics for rows of `truth` and predicted `outputs`. An undefined one is None."""
        raise NotImplementedError

    def resampled(self, resamples: Resamples, truth: np.ndarray, outputs: np.ndarray) -> Metrics:
        """Gives each metric of `truth` and `outputs` in each of the jackknife's `resamples`."""
        drawn = (np.repeat(np.arange(len(truth)), counts[resamples.group]) for counts in resamples.counts)
        table = pd.DataFrame([self.score(truth[rows], outputs[rows]) for rows in drawn], dtype=float)
        return {name: table[name].to_numpy() for name in table}

    def tested(self, indices: np.ndarray, data: Cohorts) -> np.ndarray:
        """Chooses which of the test or validation samples, at `indices` in `data`, are scored."""
        return indices

    def rows(
        self,
        samples: pd.DataFrame,
        units: pd.DataFrame,
        present: np.ndarray | None,
        truth: np.ndarray,
        outputs: np.ndarray,
    ) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """Gives the rows that are scored: a table that names them, their truth, and their predictions.

        `samples`, `truth` and `outputs` have a row for each sample. A task that scores units also needs the
        table `units`, and the mask `present` of samples × units.
        """
        rows, truth_means = at_level(self.target.level, samples, truth.reshape(len(truth), -1))
        _, output_means = at_level(self.target.level, samples, outputs)
        return rows, truth_means.reshape(-1, *truth.shape[1:]), output_means

    def table(self, rows: pd.DataFrame, outputs: np.ndarray, truth: np.ndarray | None = None) -> pd.DataFrame:
        """Gives `rows` with the columns of `outputs` and `truth`, as in `predictions.tsv`.

        `predict` has no truth.
        """
        columns = {"target": truth, "prediction": outputs}
        tables = [
            pd.DataFrame(values, columns=[f"{kind}_{name}" for name in self.target.names])
            for kind, values in columns.items()
            if values is not None
        ]
        return pd.concat([rows, *tables], axis=1)

    def read_table(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the predictions that `table` wrote."""
        count = len(self.target.names)
        values = table.iloc[:, -2 * count :].to_numpy(float)
        return values[:, :count], values[:, count:]

    def predicted_by(self, method: Method, data: Cohorts, test: np.ndarray) -> tuple[str, pd.DataFrame]:
        """Gives the name of a classical `method`, and its table for the samples `test` of `data`."""
        name, outputs = self._outputs_of(method)
        rows, truth, outputs = self.rows(
            data.samples.iloc[test], data.units, None, self.target.truth[test], outputs
        )
        return name, self.table(rows, outputs, truth)

    def _outputs_of(self, method: Method) -> tuple[str, np.ndarray]:
        """A column of zeros and ones is two classes, and any other is regressed."""
        names, outputs = [], []
        for values in self.target.truth.T:
            if np.isin(values[~np.isnan(values)], (0, 1)).all():
                name, found = method(Target(values, ["0", "1"], self.target.level, 1))
            else:
                name, found = method(Target(values, None, self.target.level))
            names.append(name)
            outputs.append(found[:, -1])
        return "; ".join(dict.fromkeys(names)), np.stack(outputs, 1)

    def baseline(self, job: Job, data: Cohorts, parts: Parts) -> tuple[str, pd.DataFrame] | None:
        """Gives the name and the table of the task's own baseline, or None for the best classical method.

        `job` has the settings, `data` the samples, and `parts` their indices for training, validation and the
        test.
        """
        return None


# What the built-in tasks share: one true value for each row, and the metrics of `evaluation/`.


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


# One class for each sample.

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


# One number for each sample.


class Regression(ColumnTask):
    """The squared error of the target, standardised on the training samples."""

    def fit(self, architecture: Architecture, train: np.ndarray) -> Architecture:
        values = self.target.values[train]
        self.scale = float(values.std())
        return replace(architecture, outputs=1, centre=float(values.mean()), scale=self.scale)

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return ((outputs[:, 0] - truth) / self.scale).square()


# The kinds of head, one in each file. To add one, write its class and give it a name here.

TASKS = {
    "classification": "brainscale.evaluation.tasks:Classification",
    "regression": "brainscale.evaluation.tasks:Regression",
    "unit-anomaly": "brainscale.evaluation.unit_anomaly:UnitAnomaly",
}


def task_class(name: str, key: str = "task") -> type[Task]:
    return plugins.find_class(name, TASKS, Task, key)


def read_task(name: str, head: Finetune, samples: pd.DataFrame, participant_columns: list[str]) -> Task:
    """A head's task, with its target for each of `samples`."""
    kind = task_class(head.task, f"finetune.{name}.task")
    return kind(name, head, kind.read_target(name, head, samples, participant_columns))

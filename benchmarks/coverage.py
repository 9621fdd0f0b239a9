"""How often the 95% intervals hold the true value: python -m benchmarks.coverage [STUDIES]

Each simulated study trains two ridge models on different features of the same people, and scores them as a
job would. The true value is those models' score on many new people.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune
from brainscale.evaluation.intervals import Tested, Trials
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import ColumnTask

FOLDS, FEATURES = 5, 40
# The features that each of the two models reads.
READ = np.array([np.arange(FEATURES) < 30, np.arange(FEATURES) >= 15])


@dataclass(frozen=True)
class Study:
    people: int
    cases: int | None = None  # unset, a number is regressed
    windows: int = 1  # with more, each person has both classes
    folds: int = 1  # that are tested, of five; with 0, all people test a model that was trained on others
    effect: float = 0.0  # with none, the labels are random

    def draw(self, rng, people):
        """Gives the features and labels of these people's rows. The cases come first."""
        if self.cases is None:
            truth = rng.standard_normal(people * self.windows)
        elif self.windows > 1:
            truth = np.arange(people * self.windows) * 2 // self.windows % 2.0
        else:
            truth = (np.arange(people) < people * self.cases / self.people) * 1.0
        features = rng.standard_normal((len(truth), FEATURES))
        if self.windows > 1:  # a person's recording of each class has its own offset
            features += rng.standard_normal((2 * people, FEATURES)).repeat(self.windows // 2, 0)
        return features + self.effect * truth[:, None], truth


STUDIES = {
    "100 people, 5 cases, all tested": Study(100, 5, folds=0),
    "100 people, 5 cases, one fold": Study(100, 5),
    "100 people, 5 cases, all folds": Study(100, 5, folds=5),
    "100 people, 10 cases, all tested": Study(100, 10, folds=0),
    "100 people, 10 cases, one fold": Study(100, 10),
    "100 people, 10 cases, all folds": Study(100, 10, folds=5),
    "6 people, 3 cases, all folds": Study(6, 3, folds=5),
    "10 people, 5 cases, all folds": Study(10, 5, folds=5),
    "20 people, 10 cases, all folds": Study(20, 10, folds=5),
    "3 people with windows, all tested": Study(3, 0, windows=10, folds=0),
    "6 people with windows, all folds": Study(6, 0, windows=10, folds=5),
    "10 people with windows, all folds": Study(10, 0, windows=10, folds=5),
    "20 people with windows, all folds": Study(20, 0, windows=10, folds=5),
    "200 people, 100 cases, one fold": Study(200, 100),
    "200 people, 100 cases, all folds": Study(200, 100, folds=5),
    "6 people, regression, all folds": Study(6, folds=5),
    "10 people, regression, all folds": Study(10, folds=5),
    "20 people, regression, all folds": Study(20, folds=5),
    "200 people, regression, one fold": Study(200),
    "200 people, regression, all folds": Study(200, folds=5),
}
# In standard deviations of each feature. With 200 people it gives an AUROC of about 0.8.
EFFECT = 0.25


def trained(study, features, truth):
    """Gives a function from features to both models' outputs. Classes count equally."""
    centre = (
        features.mean(0)
        if study.cases is None
        else np.mean([features[truth == k].mean(0) for k in (0, 1)], 0)
    )
    x, y = (features - features.mean(0)) * READ[:, None], truth - truth.mean()
    weights = np.linalg.solve(x.mT @ x + len(y) * np.eye(FEATURES), (y @ x)[..., None])

    def predict(new):
        values = (new - centre) @ weights
        if study.cases is None:
            return values + truth.mean()
        return 1 / (1 + np.exp(np.concatenate([values, -values], 2)))

    return predict


class WithOwnMetric(ColumnTask):
    """Repeats a metric under a user's name, so that its interval knows nothing of it."""

    def with_own(self, metrics):
        return metrics | {"own": metrics["auroc"] if self.target.classes else metrics["mse"] ** 0.5}

    def score(self, truth, outputs):
        return self.with_own(super().score(truth, outputs))

    def resampled(self, resamples, truth, outputs):
        return self.with_own(super().resampled(resamples, truth, outputs))


def one_study(study, task, rng):
    """Yields each metric's intervals and true values: of the first model, and of its lead."""
    features, truth = study.draw(rng, study.people)
    person = np.arange(study.people).repeat(study.windows)
    fold = person % FOLDS * (study.folds > 0)
    new = study.draw(rng, 40 * study.people)
    methods, true = (Trials(), Trials()), []
    for number in range(max(study.folds, 1)):
        test = fold == number
        others = (features[~test], truth[~test]) if study.folds else study.draw(rng, study.people)
        predict = trained(study, *others)
        for trials, outputs in zip(methods, predict(features[test]), strict=True):
            trials.add(0, str(number), Tested(task, person[test], truth[test], outputs, 0))
        true.append([task.score(new[1], outputs) for outputs in predict(new[0])])
    leads = methods[0].minus(methods[1])
    for metric, estimate in methods[0].estimates.items():
        first, second = np.mean([[each[metric] for each in pair] for pair in true], 0)
        yield metric, "score", estimate and estimate.interval(), first
        yield metric, "difference", leads[metric], first - second


def coverage(study, count, seed=0):
    """Gives the share of studies that get an interval, how many of those hold, and their mean width."""
    rng = np.random.default_rng(seed)
    classes = None if study.cases is None else ["control", "case"]
    task = WithOwnMetric("head", Finetune(target="y"), Target(np.empty(0), classes, "sample", classes and 1))
    rows = []
    for _ in range(count):
        for metric, what, ends, true in one_study(study, task, rng):
            holds, width = (ends[0] <= true <= ends[1], ends[1] - ends[0]) if ends else (np.nan, np.nan)
            rows.append((what, metric, bool(ends), float(holds), width))
    return (
        pd.DataFrame(rows, columns=["of", "metric", "given", "holds", "width"])
        .groupby(["of", "metric"])
        .mean()
    )


def main(count=500):
    for number, (name, study) in enumerate(STUDIES.items()):
        for effect in (0, EFFECT):
            found = coverage(replace(study, effect=effect), int(count), [bool(effect), number])
            print(f"{name}, effect {effect}\n{found.unstack('of').round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Scores every classical method on all folds of a recipe, with no training. Its store must exist.

Usage: python -m benchmarks.baselines RECIPE [KEY=VALUE]...
"""

import sys
import time

import numpy as np
import pandas as pd

import brainscale
from benchmarks.results import METRICS
from brainscale.config.job import load_job
from brainscale.data.cohorts import Cohorts
from brainscale.evaluation.scores import score
from brainscale.evaluation.targets import read_target
from brainscale.report.results import baselines_of


def metric_of(name, target):
    usual = "mae" if not target.classes else "auroc" if len(target.classes) == 2 else "accuracy"
    return METRICS.get(name, usual)


def main(recipe, *overrides):
    job = load_job(f"jobs/{recipe}.yaml", list(overrides))
    data = Cohorts([brainscale.open_store(job.sources[0].store)])
    folds, groups = data.samples[job.split.folds], data.samples[job.split.group].to_numpy(str)
    heads = {job.head(name).target: name for name in reversed(job.finetune)}.values()
    scores, start = [], time.process_time()
    for fold in sorted(folds.unique()):
        train, held_out = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        baselines = baselines_of(data, train)
        for name in heads:
            target = read_target(name, job.head(name), data.samples, data.participant_columns)
            test, metric = target.labelled(held_out), metric_of(name, target)
            found = baselines.predict(target, target.labelled(train), test, groups)
            print(f"{name}, fold {fold}: chose {found[0].name}")
            for method, each in [("the baseline", found[0]), *((each.features, each) for each in found)]:
                value = score(target, target.values[test], each.outputs)[metric]
                scores.append((f"{name}, {metric}", method, fold, value))
    table = pd.DataFrame(scores, columns=["head", "method", "fold", "score"])
    print(table.pivot_table("score", ["head", "method"], "fold", margins=True).round(3).to_string())
    print(f"{(time.process_time() - start) / folds.nunique():.0f} CPU seconds a fold")


if __name__ == "__main__":
    main(*sys.argv[1:])

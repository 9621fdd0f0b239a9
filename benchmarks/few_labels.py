"""What pretraining is worth to the network when few samples have labels.

Usage: python -m benchmarks.few_labels RECIPE [OTHER_RECIPE]

It starts from the encoders that `benchmarks.results` pretrained: each fold's own, or the first of
OTHER_RECIPE, which has seen other units and other people. The control differs only in having random weights.
"""

import sys
from collections import defaultdict

import numpy as np
import torch

import brainscale
from benchmarks.cohorts import cohort
from brainscale.config.job import Finetune
from brainscale.evaluation.intervals import Tested, Trials
from brainscale.evaluation.tasks import ColumnTask

# How many groups or samples have labels, and the metric.
RECIPES = {
    "abide": (60, "groups", "auroc"),
    "anaesthesia": (60, "samples", "mae"),
    "eeg-arithmetic": (2, "groups", "auroc"),
    "eeg-motor": (2, "groups", "accuracy"),
    "haxby": (2, "groups", "accuracy"),
    "movie": (2, "groups", "accuracy"),
    "ssvep": (1, "groups", "accuracy"),
}
SEEDS = (0, 1, 2)


def answers(data, start, pretrained, train, test, seed):
    sizes = brainscale.load_model(start).config.model_dump(include={"time_step", "patch"})
    network = (brainscale.Classifier if data.target.classes else brainscale.Regressor)(
        start if pretrained else None,
        units=data.units,
        repetition_time=data.repetition_time,
        model={"linear_path": False} | ({} if pretrained else sizes),
        random_state=seed,
    ).fit(data.rows(train), data.labels[train], data.groups[train])
    tested = data.rows(test)
    return network.predict_proba(tested) if data.target.classes else network.predict(tested)[:, None]


def main(recipe, other=None):
    torch.set_num_threads(1)
    data, (count, kind, metric) = cohort(recipe), RECIPES[recipe]
    owners = data.groups if kind == "groups" else data.indices
    head = Finetune(target="y", task="classification" if data.target.classes else "regression")
    task, networks = ColumnTask("head", head, data.target), defaultdict(Trials)
    for fold in np.unique(data.folds):
        test = np.flatnonzero(data.folds == fold)
        start = f"runs/results/{other or recipe}/fold-{0 if other else fold}/pretrain/model"
        for seed in SEEDS:  # each draws its own labels
            chosen = np.random.default_rng([seed, fold]).permutation(np.unique(owners[data.folds != fold]))
            train = np.flatnonzero(np.isin(owners, chosen[:count]))
            for pretrained in (True, False):
                outputs = answers(data, start, pretrained, train, test, seed)
                tested = Tested(task, data.groups[test], data.labels[test], outputs, 0)
                networks[pretrained].add(seed, str(fold), tested)
    ours, theirs = (networks[each].scores()["test"][metric] for each in (True, False))
    low, high = networks[True].minus(networks[False])[metric]
    print(f"{recipe}, pretrained on {other or recipe}, with the labels of {count} {kind}: {metric}")
    print(f"pretrained {ours:.3f}, random {theirs:.3f}: {ours - theirs:+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What pretraining is worth to the network, with few labels or with all, over all folds and three seeds.

Usage: python -m benchmarks.pretraining RECIPE {few,all} [DEVICE]

It starts from the encoder that `benchmarks.results` pretrained for each fold. The control differs only in
having random weights. No group is held out for validation, since the network is the only member.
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

# How many groups or samples have labels when they are few, and the metric.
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


def networks_test(data, train, test, sizes=None, **parameters):
    """Trains the network alone. `sizes` are for a model from scratch, and the rest for the estimator."""
    network = (brainscale.Classifier if data.target.classes else brainscale.Regressor)(
        units=data.units,
        repetition_time=data.repetition_time,
        model={"linear_path": False} | (sizes or {}),
        **parameters,
    ).fit(data.rows(train), data.labels[train], data.groups[train])
    rows, classes = data.rows(test), data.target.classes
    outputs = network.predict_proba(rows) if classes else network.predict(rows)[:, None]
    head = Finetune(target="y", task="classification" if classes else "regression")
    return Tested(ColumnTask("head", head, data.target), data.groups[test], data.labels[test], outputs, 0)


def main(recipe, labels, device="cpu"):
    torch.set_num_threads(1)
    data, (count, kind, metric) = cohort(recipe), RECIPES[recipe]
    count = {"few": count, "all": None}[labels]
    owners = data.groups if kind == "groups" else data.indices
    networks = defaultdict(Trials)
    for fold in np.unique(data.folds):
        test = np.flatnonzero(data.folds == fold)
        start = f"runs/results/{recipe}/fold-{fold}/pretrain/model"
        sizes = brainscale.load_model(start).config.model_dump(include={"time_step", "patch"})
        for seed in SEEDS:  # each draws its own labels
            chosen = np.random.default_rng([seed, fold]).permutation(np.unique(owners[data.folds != fold]))
            train = np.flatnonzero(np.isin(owners, chosen[:count]))
            for pretrained, origin in {True: {"init": start}, False: {"sizes": sizes}}.items():
                tested = networks_test(data, train, test, random_state=seed, device=device, **origin)
                networks[pretrained].add(seed, str(fold), tested)
    ours, theirs = (networks[each].scores()["test"][metric] for each in (True, False))
    low, high = networks[True].minus(networks[False])[metric]
    print(f"{recipe}, with the labels of {count or 'all'} {kind}: {metric}")
    print(f"pretrained {ours:.3f}, random {theirs:.3f}: {ours - theirs:+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

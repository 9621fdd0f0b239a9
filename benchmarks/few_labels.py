"""What pretraining is worth when few groups have labels.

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
from brainscale.report.results import baselines_of

# The groups with labels, and the metric.
RECIPES = {
    "abide": (60, "auroc"),
    "eeg-arithmetic": (2, "auroc"),
    "eeg-motor": (2, "accuracy"),
    "haxby": (2, "accuracy"),
    "movie": (2, "accuracy"),
}
SEEDS = (0, 1, 2)
PAIRS = [("network", "random network"), ("head", "random head"), ("head", "baseline")]


def head_and_network(data, start, pretrained, train, test, seed):
    """The probabilities of the whole head, and of its network alone."""
    sizes = brainscale.load_model(start).config.model_dump(include={"time_step", "patch"})
    classifier = brainscale.Classifier(
        start if pretrained else None,
        units=data.units,
        repetition_time=data.repetition_time,
        model={} if pretrained else sizes,
        random_state=seed,
    ).fit(data.rows(train), data.labels[train], data.groups[train])
    whole = classifier.predict_proba(data.rows(test))
    classifier.model_.unstack()
    return whole, classifier.predict_proba(data.rows(test))


def trials(data, count, start_of):
    """Each seed draws its own labelled groups."""
    for fold in np.unique(data.folds):
        test, others = np.flatnonzero(data.folds == fold), data.groups[data.folds != fold]
        baselines = baselines_of(data.store, data.indices[data.folds != fold])
        for seed in SEEDS:
            chosen = np.random.default_rng([seed, fold]).permutation(np.unique(others))[:count]
            train, start = np.flatnonzero(np.isin(data.groups, chosen)), start_of(fold)
            found = {}
            for name, pretrained in (("", True), ("random ", False)):
                both = head_and_network(data, start, pretrained, train, test, seed)
                found[f"{name}head"], found[f"{name}network"] = both
            fit, tested = data.indices[train], data.indices[test]
            best, *_ = baselines.predict(data.target, fit, tested, data.all_groups)
            yield seed, fold, test, found | {"baseline": best.outputs}


def main(recipe, other=None):
    torch.set_num_threads(1)
    data, (count, metric) = cohort(recipe), RECIPES[recipe]

    def start_of(fold):
        return f"runs/results/{other or recipe}/fold-{0 if other else fold}/pretrain/model"

    task, methods = ColumnTask("head", Finetune(target="y"), data.target), defaultdict(Trials)
    for seed, fold, test, found in trials(data, count, start_of):
        for name, outputs in found.items():
            methods[name].add(seed, str(fold), Tested(task, data.groups[test], data.labels[test], outputs, 0))
    print(f"{recipe}, pretrained on {other or recipe}, with the labels of {count} groups: {metric}")
    for first, second in PAIRS:
        ours, theirs = (methods[name].scores()["test"][metric] for name in (first, second))
        low, high = methods[first].minus(methods[second])[metric]
        print(f"{first} {ours:.3f}, {second} {theirs:.3f}: {ours - theirs:+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

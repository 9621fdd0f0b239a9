"""A head's network, and each of its two parts alone: the probe of the encoder, and the fine-tuned layers.

Usage: python -m benchmarks.parts RECIPE

It scores the recipe's classifiers that `benchmarks.results` trained, on their test folds.
"""

import sys

import numpy as np
import torch

import brainscale
from benchmarks.cohorts import cohort
from benchmarks.few_labels import RECIPES
from brainscale.config.job import load_job
from brainscale.evaluation.scores import score
from brainscale.training.loader import batch_of


@torch.no_grad()
def scored(model, data, test, metric):
    pieces = np.array_split(data.indices[test], 1 + len(test) // 32)
    batches = (batch_of(data.store, each, [data.store[i] for i in each], each.tolist()) for each in pieces)
    outputs = torch.cat([model(batch) for batch in batches]).softmax(1).numpy()
    return score(data.target, data.labels[test], outputs)[metric]


def main(recipe):
    torch.set_num_threads(1)
    data, metric, heads = cohort(recipe), RECIPES[recipe][1], load_job(f"jobs/{recipe}.yaml").finetune
    target = next(iter(heads.values())).target
    for name in (name for name, head in heads.items() if head.target == target):
        found = []
        for fold in np.unique(data.folds):
            model = brainscale.load_model(f"runs/results/{recipe}/fold-{fold}/finetune/{name}/model")
            test = np.flatnonzero(data.folds == fold)
            model.network_only()
            found.append([])
            for shares in (model.probe.shares.tolist(), (1, 0), (0, 1)):
                model.probe.set_shares(*shares)
                found[-1].append(scored(model, data, test, metric))
        print(recipe, name, metric, *(f"{each:.3f}" for each in np.mean(found, 0)), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])

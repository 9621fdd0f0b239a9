"""Runs a recipe on all its folds, and then the heads that show what its pretraining is worth.

Usage: BRAINSCALE_DATA=... python -m benchmarks.results {abide,haxby,eeg-arithmetic} [KEY=VALUE]...
"""

import json
import subprocess
import sys
import time

import numpy as np
import scipy

from benchmarks.commands import COMMAND
from brainscale import storage
from brainscale.config.job import load_job

# The metric of each head. The first head is the one that the comparisons repeat.
RECIPES = {
    "abide": {"autism": "auroc", "sex": "auroc", "age": "mae", "autism-fst": "auroc"},
    "haxby": {"category": "accuracy"},
    "eeg-arithmetic": {"task": "auroc"},
}
VARIANTS = {
    "probe": {"mode": "probe"},
    "probe-random": {"mode": "probe", "init": "scratch"},
    "quarter": {"labels": 0.25},
    "quarter-scratch": {"labels": 0.25, "init": "scratch"},
}
PAIRS = {
    "Linear probe: pretrained, random weights": ("probe", "probe-random"),
    "A quarter of the labels: pretrained, from scratch": ("quarter", "quarter-scratch"),
    "FST-Mamba: with the encoder, alone": ("autism-fst", "fst-alone"),
}


def row(name, metric, first, second):
    """The interval is Student's, on the folds' paired differences."""
    ours, theirs = (np.array([fold[metric] for fold in each["folds"].values()]) for each in (first, second))
    low, high = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    folds = " ".join(f"{each:+.2f}" for each in ours - theirs)
    interval = "{:.3f} to {:.3f}".format(*first["interval"][metric])
    print(
        f"| {name} | {metric} | {ours.mean():.3f} ({interval}) | {theirs.mean():.3f} | "
        f"{(ours - theirs).mean():+.3f} ({low:+.3f} to {high:+.3f}) | {folds} |"
    )


def main(recipe, *overrides):
    path, metrics = f"jobs/{recipe}.yaml", RECIPES[recipe]
    overrides = ["split.test=all", f"output=runs/results/{recipe}", *overrides]
    job, began = load_job(path, overrides), time.monotonic()
    subprocess.run([*COMMAND, "run", path, *overrides], check=True, stdout=sys.stderr)
    minutes = (time.monotonic() - began) / 60

    def varied(name, changes):
        return job.finetune[name].model_dump(mode="json", exclude={"covariates"}) | changes

    heads = {name: varied(next(iter(metrics)), changes) for name, changes in VARIANTS.items()}
    if "autism-fst" in metrics:
        heads["fst-alone"] = varied("autism-fst", {"init": "scratch"})
    more = [f"finetune.{name}={json.dumps(head)}" for name, head in heads.items()]
    subprocess.run([*COMMAND, "run", path, *overrides, *more], check=True, stdout=sys.stderr)

    scores = {
        name: storage.read_json(f"{job.output}/finetune/{name}/scores.json") for name in [*metrics, *heads]
    }
    print(f"`{path}`: what was left of its folds took {minutes:.1f} minutes\n")
    print(
        "| | metric | score (95% interval) | beside | difference (95% interval) | by fold |\n"
        + "|---" * 6
        + "|"
    )
    for name, metric in metrics.items():
        row(f"`{name}`, baseline", metric, scores[name], scores[name]["baseline"])
        if "covariates" in scores[name]:
            row(f"`{name}`, covariates alone", metric, scores[name], scores[name]["covariates"])
    for name, (first, second) in PAIRS.items():
        if first in scores:
            row(name, next(iter(metrics.values())), scores[first], scores[second])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs a recipe on all its folds, and prints each head against its baseline, its members and its controls.

Usage: BRAINSCALE_DATA=... python -m benchmarks.results RECIPE [KEY=VALUE]...
"""

import subprocess
import sys

from benchmarks.commands import COMMAND
from brainscale.config.job import load_job
from brainscale.runtime import storage

MEMBERS, CONTROLS = ["network", "probe", "linear"], ["random_encoder", "no_scans"]
# Where the literature uses another metric than the summary does.
METRICS = {"hand": "accuracy"}


def interval(ends, sign=""):
    return f"({ends[0]:{sign}.3f} to {ends[1]:{sign}.3f})" if ends else "(no interval)"


def against(other, metric):
    """The other's score, and the interval of the head's minus it."""
    if other is None:
        return ""
    return f"{other['test'][metric]:.3f} {interval(other['difference'][metric], '+')}"


def table(output, heads):
    print(f"| head | metric | score | baseline | {' | '.join(MEMBERS + CONTROLS)} |\n" + "|---" * 9 + "|")
    for name in heads:
        scores = storage.read_json(f"{output}/finetune/{name}/scores.json")
        metric = METRICS.get(name, scores["metric"])
        own = f"{scores['test'][metric]:.3f} {interval(scores['interval'][metric])}"
        others = [
            scores["baseline"],
            *map(scores["members"].get, MEMBERS),
            *map(scores.get("controls", {}).get, CONTROLS),
        ]
        print(f"| `{name}` | {metric} | {own} | {' | '.join(against(each, metric) for each in others)} |")


def main(recipe, *overrides):
    path = f"jobs/{recipe}.yaml"
    overrides = ["split.test=all", f"output=runs/results/{recipe}", *overrides]
    subprocess.run([*COMMAND, "run", path, *overrides], check=True, stdout=sys.stderr)
    job = load_job(path, overrides)
    table(job.output, job.finetune)


if __name__ == "__main__":
    main(*sys.argv[1:])

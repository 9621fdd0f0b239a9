"""Whether larger models gain from pretraining on all the EEG sets together. It draws docs/scale.png.

Usage: python -m benchmarks.scale [DEVICE]

Every preset takes the same steps, without the people of any fold 0. Its network alone then gets each of
`HEADS`, and is tested on those people. `benchmarks.results` must have built the stores. The command resumes.
"""

import subprocess
import sys

import numpy as np
from matplotlib.figure import Figure

from benchmarks.cohorts import cohort
from benchmarks.commands import COMMAND
from benchmarks.pretraining import RECIPES, networks_test
from brainscale.evaluation.intervals import Trials
from brainscale.runtime import storage
from brainscale.training.run_folder import read_metrics

PRESETS, STEPS = ["small", "medium", "base"], 1000
# The first sets the model's rate.
SETS = ["anaesthesia", "eeg-motor", "eeg-arithmetic", "ssvep"]
# A frozen encoder shows what pretraining alone has learnt.
HEADS = [("eeg-motor", "frozen"), ("eeg-arithmetic", "frozen"), ("ssvep", "frozen"), ("eeg-motor", "full")]


def pretrained(preset, device):
    """Gives the last line of the pretraining's metrics."""
    output = f"runs/scale/{preset}"
    if not storage.exists(f"{output}/pretrain/model/config.json"):
        settings = {
            "data": [f"stores/{each}" for each in SETS],
            "output": output,
            "model.preset": preset,
            "pretrain.steps": STEPS,
            "pretrain.validate_every": STEPS // 4,
            "compute.launcher": "direct",
            "compute.device": device,
        }
        overrides = (f"{key}={value}" for key, value in settings.items())
        subprocess.run([*COMMAND, "pretrain", "jobs/mixed-eeg.yaml", *overrides], check=True)
    return read_metrics(f"{output}/pretrain")[-1]


def score(preset, recipe, mode, device):
    if not storage.exists(url := f"runs/scale/{preset}/{recipe}-{mode}.json"):
        data, start, trials = cohort(recipe), f"runs/scale/{preset}/pretrain/model", Trials()
        train, test = np.flatnonzero(data.folds != 0), np.flatnonzero(data.folds == 0)
        trials.add(0, "0", networks_test(data, train, test, init=start, mode=mode, device=device))
        storage.write_json(url, trials.scores()["test"])
    return storage.read_json(url)[RECIPES[recipe][-1]]


def main(device="cpu"):
    lines = [pretrained(preset, device) for preset in PRESETS]
    found = {f"held-out {key}": [line[f"validation_{key}"] for line in lines] for key in ("loss", "skill")}
    for recipe, mode in HEADS:
        scores = [score(preset, recipe, mode, device) for preset in PRESETS]
        found[f"{recipe}, {mode}\n{RECIPES[recipe][-1]}"] = scores
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    print(f"| | {' | '.join(PRESETS)} |\n" + "|---" * 4 + "|")
    for axes, (name, values) in zip(figure.subplots(1, len(found)), found.items(), strict=True):
        print(f"| {', '.join(name.splitlines())} | {' | '.join(f'{value:.3f}' for value in values)} |")
        axes.plot(PRESETS, values, "o-")
        axes.set_title(name, fontsize="medium")
    figure.savefig("docs/scale.png", dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Small jobs of each encoder, objective and task, whose losses and predictions are kept in `values.json`.

After a change that is meant to alter some, record those again: python -m tests.golden.jobs NAME...
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.cohorts import TINY_FST, build, merged, series_cohort
from tests.support.commands import history, run

VALUES = Path(__file__).with_name("values.json")
_HEAD = {"target": "group", "epochs": 2, "batch_size": 9}
_SIZES = {"width": 6, "state": 2}
_DEFAULT = _SIZES | {"preset": "tiny", "sources": 4, "graph_width": 4}
_HEADS = {
    "classes": _HEAD,
    "numbers": _HEAD | {"task": "regression", "target": "age", "mode": "frozen"},
    "encodings": _HEAD | {"mode": "probe"},
    "fst": _HEAD | {"model": "fst-mamba", "fst": TINY_FST},
    "anomalies": {"task": "unit-anomaly", "corrupt": 0.2, "epochs": 1},
}
JOBS = {
    "default": {"model": _DEFAULT, "finetune": _HEADS},
    "trials": {
        "model": _DEFAULT,
        "finetune": {"classes": _HEAD | {"target": "trial_type", "batch_size": 64}},
    },
    "paper": {"model": _SIZES | {"preset": "paper", "bottleneck": 3}, "finetune": _HEADS},
    "per-unit": {"model": _SIZES | {"encoder": "per-unit", "bottleneck": 3}},
    "plug-ins": {
        "model": _SIZES | {"encoder": "tests.support.encoders:Positional"},
        "pretrain": {"objective": "tests.support.encoders:Power"},
    },
}


def trial_store(root):
    """Twenty windows of three time points from each of 16 people, in two classes that differ in a pattern."""
    spec = series_cohort(root, subjects=16)
    rng, classes = np.random.default_rng(1), np.resize([-1, 1, 1, -1], 20)
    for file in sorted((root / "raw").glob("*.npy")):
        np.save(
            file, rng.standard_normal((60, 13)) + 0.3 * np.outer(classes.repeat(3), np.arange(13) % 3 - 1)
        )
    events = pd.DataFrame({"onset": 3.0 * np.arange(20), "duration": 3, "trial_type": classes.astype(str)})
    events.to_csv(root / "raw/events.tsv", sep="\t", index=False)
    source = {"events": "events.tsv", "repetition_time": 1}
    return build(spec, source=source, windows={"at": "events", "length": 3})


def values_of(name, root):
    """Runs a job, and gives each stage's losses and each head's first test predictions."""
    store = trial_store(root) if name == "trials" else build(series_cohort(root))
    job = {
        "data": store.url,
        "output": str(root / "run"),
        "split": {"folds": 4},
        "compute": {"launcher": "direct", "threads": 1, "device": "cpu", "zero_stage": 0},
        "pretrain": {"steps": 4, "batch_size": 7},
    }
    run(merged(job, **JOBS[name]))
    found = {"pretrain": [line["loss"] for line in history(root / "run", "pretrain")]}
    for head in JOBS[name].get("finetune", ()):
        found[head] = [line["loss"] for line in history(root / "run", f"finetune/{head}")]
        table = pd.read_csv(root / f"run/finetune/{head}/predictions.tsv", sep="\t")
        found[f"{head} predictions"] = table.iloc[:6, -1].tolist()
    return {key: [float(f"{each:.7g}") for each in values] for key, values in found.items()}


if __name__ == "__main__":
    recorded = json.loads(VALUES.read_text()) if VALUES.exists() else {}
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            recorded[name] = values_of(name, Path(folder))
    VALUES.write_text(json.dumps(recorded, indent=1) + "\n")

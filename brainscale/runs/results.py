"""Each head's scores.json: its test scores beside the baseline's."""

from typing import Any

import numpy as np

from brainscale import storage
from brainscale.evaluation.baselines import baseline
from brainscale.evaluation.scores import at_level, score
from brainscale.evaluation.splits import partition
from brainscale.evaluation.targets import read_target
from brainscale.inference.model_config import read_config
from brainscale.runs.run import Run
from brainscale.shards.store import Store

Scores = dict[str, Any]


def head_scores(run: Run, store: Store, name: str) -> Scores | None:
    """None for a head that is unfinished, or has no test split."""
    url, config = run.url("finetune", name, "scores.json"), read_config(run.url("finetune", name, "model"))
    if config is None or config["scores"] is None:
        return None
    if storage.exists(url) and config["scores"].items() <= (scores := storage.read_json(url)).items():
        return scores
    target = read_target(name, run.job.finetune[name], store.samples, store.participant_columns)
    parts = {
        part: target.labelled(rows)
        for part, rows in partition(run.job.split, run.split, store.samples).items()
    }
    method, outputs = baseline(
        store, target, np.concatenate([parts["train"], parts["validation"]]), parts["test"]
    )
    _, truth, outputs = at_level(target, store.samples, parts["test"], outputs)
    scores = config["scores"] | {"baseline": {"name": method, "test": score(target, truth, outputs)}}
    run.lease.check()
    storage.write_json(url, scores)
    return scores


def mean_scores(folds: list[Scores]) -> Scores:
    def means(tests: list[Scores]) -> Scores:
        defined = {
            metric: [test[metric] for test in tests if test[metric] is not None] for metric in tests[0]
        }
        return {metric: float(np.mean(values)) if values else None for metric, values in defined.items()}

    return {
        "level": folds[0]["level"],
        "n": sum(fold["n"] for fold in folds),
        "test": means([fold["test"] for fold in folds]),
        "baseline": folds[0]["baseline"] | {"test": means([fold["baseline"]["test"] for fold in folds])},
    }

"""Whether the patch size matters, or only seems to on 40 test subjects.

Usage: python -m benchmarks.patch_size

ABIDE is cut into cohorts of 80 people. Half of each trains a head from scratch, and half tests it.
"""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import brainscale
from benchmarks.cohorts import cohort

COHORTS, PEOPLE, PATCHES, SEEDS, POINTS = 4, 40, (10, 13), (0, 1), 150


def auroc(data, people, encoder, patch, seed):
    signals = np.stack([signal[:, :POINTS] for signal in data.rows(people)])
    classifier = brainscale.Classifier(
        units=data.units,
        repetition_time=data.repetition_time,
        model={"encoder": encoder, "patch": patch},
        random_state=seed,
    ).fit(signals[:PEOPLE], data.labels[people[:PEOPLE]])
    return roc_auc_score(data.labels[people[PEOPLE:]], classifier.predict_proba(signals[PEOPLE:])[:, 1])


def main():
    torch.set_num_threads(1)
    data = cohort("abide")
    long_enough = np.flatnonzero([signal.shape[1] >= POINTS for signal in data.signals])
    cohorts = np.random.default_rng(0).permutation(long_enough)[: 2 * PEOPLE * COHORTS].reshape(COHORTS, -1)
    for encoder in ("per-unit", "sources"):
        print(f"{encoder}: the AUROC at {PATCHES[1]} minus that at {PATCHES[0]}, for each seed")
        for people in cohorts:
            found = [[auroc(data, people, encoder, patch, seed) for seed in SEEDS] for patch in PATCHES]
            print(*(f"{each:+.3f}" for each in np.diff(found, axis=0)[0]), f"around {np.mean(found):.3f}")


if __name__ == "__main__":
    main()

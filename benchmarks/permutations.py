"""How often the permutation test rejects at 0.05, on simulated cohorts with and without an effect.

python -m benchmarks.permutations [COHORTS]

The shuffles and the p-value are brainscale's. A nearest-mean classifier stands in for the head, and is fitted
anew on every fold of every permutation. "By sample" shuffles single samples, which ignores the groups.
"""

import sys

import numpy as np
import pandas as pd

from brainscale.evaluation.permutations import Shuffle, p_value

PEOPLE, RECORDINGS, WINDOWS, FEATURES, FOLDS, SITES = 32, 4, 3, 10, 4, 2
DESIGNS = ("label per person", "label per recording", "label follows the site")


def cohort(design, effect, rng):
    """Gives the samples' features and labels, the nested levels, and the strata."""
    recording = np.arange(PEOPLE * RECORDINGS).repeat(WINDOWS)
    person = recording // RECORDINGS
    fold, site = person % FOLDS, person // FOLDS % SITES
    # People, and each one's recordings, differ far more than windows do.
    x = rng.standard_normal((PEOPLE, FEATURES))[person]
    x += rng.standard_normal((PEOPLE * RECORDINGS, FEATURES))[recording] + 0.3 * rng.standard_normal(x.shape)
    y, strata = (recording % 2 if design == DESIGNS[1] else person * 2 // PEOPLE), {"fold": fold}
    if design == DESIGNS[2]:
        y, strata["site"] = np.where(person < PEOPLE // 4, 1 - site, site), site
        x += site[:, None]
    x[:, 0] += effect * y
    return x, y.astype(float), pd.DataFrame({"groups": person, "recordings": recording}), pd.DataFrame(strata)


def accuracy(x, y, fold):
    scores = []
    for test in (fold == k for k in range(FOLDS)):
        low, high = (x[~test & (y == label)].mean(0) for label in (0, 1))
        scores.append((((x[test] - (low + high) / 2) @ (high - low) > 0) == y[test]).mean())
    return np.mean(scores)


def rejections(design, effect, cohorts, permutations, by_sample=False):
    rng, found = np.random.default_rng(0), []
    for _ in range(cohorts):
        x, y, levels, strata = cohort(design, effect, rng)
        shuffle = Shuffle.of(y, *((levels[[]], strata[["fold"]]) if by_sample else (levels, strata)))
        fold = strata.fold.to_numpy()
        null = [accuracy(x, shuffle.drawn(seed), fold) for seed in rng.integers(2**32, size=permutations)]
        found.append(p_value(accuracy(x, y, fold), null, False) <= 0.05)
    return np.mean(found)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print("| design | no effect | no effect, by sample | an effect |\n|---|---|---|---|")
    for name in DESIGNS:
        cases = (0, False), (0, True), (1.5, False)
        shares = [rejections(name, effect, count, 19, by_sample) for effect, by_sample in cases]
        print(f"| {name} | {' | '.join(f'{share:.3f}' for share in shares)} |")

"""Whether the network alone finds a pattern that changes from voxel to voxel, under smooth noise.

Usage: python -m benchmarks.voxel_pattern

Two classes differ by random signs in a cube of 512 of 27,000 voxels, in trials of six time points.
"""

import time

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import RidgeClassifier

import brainscale

SIDE, CUBE, POINTS, TRAIN, TEST = 30, 8, 6, 160, 200
# In units of the noise's spread. The smooth noise is as strong as the white.
EFFECT, SMOOTHNESS = 0.25, 2.0


def trials(rng, labels, pattern):
    def noise():
        smooth = gaussian_filter(rng.standard_normal((SIDE,) * 3 + (POINTS,)), (SMOOTHNESS,) * 3 + (0,))
        return (smooth / smooth.std() + rng.standard_normal(smooth.shape)).reshape(-1, POINTS) / np.sqrt(2)

    return np.stack([noise() + (2 * label - 1) * EFFECT * pattern[:, None] for label in labels], dtype="f")


def main():
    torch.set_num_threads(1)
    rng, places = np.random.default_rng(0), np.indices((SIDE,) * 3).reshape(3, -1).T
    pattern = rng.choice([-1, 1], len(places)) * (places < CUBE).all(1)
    labels = np.arange(TRAIN + TEST) % 2
    signals = trials(rng, labels, pattern)
    units = pd.DataFrame(3.0 * (places - SIDE / 2), columns=["x", "y", "z"]).assign(name=range(len(places)))
    means = signals.mean(2)
    ridge = RidgeClassifier().fit(means[:TRAIN], labels[:TRAIN])
    print(f"Ridge regression on each voxel's mean: {ridge.score(means[TRAIN:], labels[TRAIN:]):.3f}")
    network = brainscale.Classifier(units=units, repetition_time=2.0, model={"linear_path": False})
    began = time.process_time()
    network.fit(signals[:TRAIN], labels[:TRAIN], np.arange(TRAIN))
    seconds = time.process_time() - began
    print(f"The network: {network.score(signals[TRAIN:], labels[TRAIN:]):.3f}, in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()

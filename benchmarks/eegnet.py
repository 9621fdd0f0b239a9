"""The default network from scratch and with no linear path, against braindecode's EEGNet, on `eeg-motor`.

Usage: python -m benchmarks.eegnet

It needs `pip install braindecode`. Both train on all the other folds' people, on one thread.
"""

import time

import numpy as np
import torch
from braindecode.models import EEGNet

import brainscale
from benchmarks.cohorts import cohort

STEPS, BATCH_SIZE = 800, 32


def ours(data, train, test):
    classifier = brainscale.Classifier(
        units=data.units, repetition_time=data.repetition_time, model={"linear_path": False}
    )
    began = time.process_time()
    classifier.fit(data.rows(train), data.labels[train], data.groups[train])
    seconds = time.process_time() - began
    return classifier.score(data.rows(test), data.labels[test]), seconds


def eegnet(data, train, test):
    torch.manual_seed(0)
    signals, labels = torch.from_numpy(np.stack(data.signals)), torch.from_numpy(data.labels)
    model = EEGNet(n_chans=signals.shape[1], n_outputs=2, n_times=signals.shape[2])
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=STEPS)
    rng, began = np.random.default_rng(0), time.process_time()
    for _ in range(STEPS):
        chosen = rng.choice(train, BATCH_SIZE, replace=False)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(signals[chosen]), labels[chosen]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        right = model.eval()(signals[test]).argmax(1) == labels[test]
    return float(right.float().mean()), seconds


def main():
    torch.set_num_threads(1)
    data = cohort("eeg-motor")
    splits = [(np.flatnonzero(data.folds != fold), np.flatnonzero(data.folds == fold)) for fold in range(3)]
    print("| model | accuracy | by fold | CPU seconds for a fold |\n" + "|---" * 4 + "|")
    for method in (ours, eegnet):
        accuracies, seconds = np.transpose([method(data, *split) for split in splits])
        folds = " ".join(f"{each:.3f}" for each in accuracies)
        print(f"| {method.__name__} | {accuracies.mean():.3f} | {folds} | {seconds.mean():.0f} |", flush=True)


if __name__ == "__main__":
    main()

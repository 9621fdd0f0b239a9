"""The default network, from scratch and alone, against four of braindecode's models.

Usage: python -m benchmarks.peers RECIPE [FOLD]...

RECIPE is `eeg-motor`, `ssvep` or `anaesthesia`, whose store must exist. Every model trains on all the other
folds' people, on one thread. Without FOLD, each fold is tested in turn.
"""

import sys
import time
from functools import partial

import braindecode.models
import numpy as np
import torch
import torch.nn.functional as F

import brainscale
from benchmarks.cohorts import cohort

PEERS = ["EEGNet", "ShallowFBCSPNet", "EEGConformer", "EEGTCNet"]
STEPS, BATCH_SIZE, RATE = 800, 32, 0.003


def ours(data, train, test):
    kind = brainscale.Classifier if data.target.classes else brainscale.Regressor
    estimator = kind(units=data.units, repetition_time=data.repetition_time, model={"linear_path": False})
    began = time.process_time()
    estimator.fit(data.rows(train), data.labels[train], data.groups[train])
    seconds = time.process_time() - began
    return estimator.predict(data.rows(test)), seconds


def peer(name, data, train, test):
    torch.manual_seed(0)
    signals, labels = torch.from_numpy(np.stack(data.signals)), torch.from_numpy(data.labels)
    classes, mean, spread = data.target.classes, data.labels[train].mean(), data.labels[train].std()
    truth = labels if classes else ((labels - mean) / spread).float()[:, None]
    loss = F.cross_entropy if classes else F.mse_loss
    if name == "ShallowFBCSPNet" and signals.shape[1] == 1:  # it fails on one channel
        signals = signals.repeat(1, 2, 1)
    sizes = {"n_chans": signals.shape[1], "n_outputs": len(classes or [0]), "n_times": signals.shape[2]}
    if name == "EEGConformer":  # whose attention would take hours on long windows. Its default is 15.
        sizes["pool_time_stride"] = max(15, signals.shape[2] // 52)
    model = getattr(braindecode.models, name)(**sizes)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=STEPS)
    rng, began = np.random.default_rng(0), time.process_time()
    for _ in range(STEPS):
        chosen = rng.choice(train, BATCH_SIZE, replace=False)
        optimizer.zero_grad()
        loss(model(signals[chosen]), truth[chosen]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        outputs = torch.cat([model.eval()(part) for part in signals[test].split(BATCH_SIZE)]).numpy()
    return outputs.argmax(1) if classes else outputs[:, 0] * spread + mean, seconds


def main(recipe, *folds):
    torch.set_num_threads(1)
    data = cohort(recipe)
    metric = "accuracy" if data.target.classes else "MAE"
    print(f"| model | {metric} | by fold | CPU seconds for a fold |\n" + "|---" * 4 + "|")
    for name, method in ({"BrainMamba": ours} | {name: partial(peer, name) for name in PEERS}).items():
        found = []
        for fold in map(int, folds or np.unique(data.folds)):
            train, test = np.flatnonzero(data.folds != fold), np.flatnonzero(data.folds == fold)
            answers, seconds = method(data, train, test)
            truth = data.labels[test]
            found.append(
                [np.mean(answers == truth if data.target.classes else abs(answers - truth)), seconds]
            )
        scores, seconds = np.transpose(found)
        by_fold = " ".join(f"{each:.3f}" for each in scores)
        print(f"| {name} | {scores.mean():.3f} | {by_fold} | {seconds.mean():.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

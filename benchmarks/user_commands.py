"""Times each command and estimator, beside a plain estimate of its necessary work.

Usage: python -m benchmarks.user_commands {small,whole-brain} [FOLDER]

The input is simulated trials in the MNI mask. Every figure is CPU time on one thread, with all child
processes. A command's estimate is its imports, plus the work that the bare model would do. FOLDER keeps the
files.
"""

import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
import yaml
from sklearn.linear_model import RidgeClassifierCV

import brainscale
from benchmarks.bare import Bare, cpu_seconds, step_seconds
from benchmarks.brains import Brain
from benchmarks.meter import Meter
from brainscale.training.run_folder import read_metrics

MILLIMETRES = {"small": 12, "whole-brain": 3}
PEOPLE, TRIALS, FRAMES, SECONDS = {"study": 8, "other": 4}, 12, 6, 2.0
BATCH, STEPS, EPOCHS, EXPLAINED, PATH_POINTS, PICTURES = 16, 20, 3, 4, 32, 4
# What any program for that work would import.
IMPORTS = {
    "shard": "import nibabel, pandas",
    "train": "import pandas, sklearn.linear_model, deepspeed",
    "apply": "import pandas, torch",
    "draw": "import pandas, torch, matplotlib.figure",
}


def write_cohorts(folder, brain):
    pattern = 0.5 * brain.maps[0] / brain.maps[0].std()
    seeds = iter(range(sum(PEOPLE.values())))
    for name, people in PEOPLE.items():
        (root := folder / name).mkdir()
        nib.save(brain.mask, root / "mask.nii.gz")
        for _ in range(people):
            seed, labels = next(seeds), np.arange(TRIALS) % 2
            values = np.zeros((*brain.inside.shape, TRIALS * FRAMES), np.float32)
            signal = brain.run(seed, TRIALS * FRAMES) + np.outer(labels.repeat(FRAMES), pattern)
            values[brain.inside] = 1000 + 10 * signal.T
            image = nib.Nifti1Image(values, brain.mask.affine)
            image.header.set_xyzt_units("mm", "sec")
            image.header["pixdim"][4] = SECONDS
            (place := root / f"sub-{seed}/func").mkdir(parents=True)
            nib.save(image, place / f"sub-{seed}_task-a_bold.nii.gz")
            onsets = SECONDS * FRAMES * np.arange(TRIALS)
            events = pd.DataFrame({"onset": onsets, "duration": SECONDS * FRAMES, "trial_type": labels})
            events.to_csv(place / f"sub-{seed}_task-a_events.tsv", sep="\t", index=False)
        spec = {
            "store": f"{folder}/stores/{name}",
            "source": {"root": str(root), "recordings": "sub-*/func/*_bold.nii.gz", "dataset": name},
            "units": {"mask": "mask.nii.gz"},
            "windows": {"length": FRAMES, "at": "events"},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(spec))


def plain_sharding(folder):
    inside = nib.load(folder / "study/mask.nii.gz").get_fdata() > 0
    for path in folder.glob("study/*/func/*.nii.gz"):
        values = np.asarray(nib.load(path).dataobj)[inside]
        values = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)
        np.save(folder / "plain.npy", values.astype(np.float16))


def plain_picture(folder, values):
    from matplotlib.figure import Figure

    figure = Figure((10, 3))
    figure.subplots().imshow(values[:200], aspect="auto")
    figure.savefig(folder / "plain.png")


def plain_work(folder, X, y):
    """The CPU seconds of each piece of necessary work. Those of one sample are from a batch of them."""
    voxels = X.shape[1]
    model, signal = Bare(voxels).requires_grad_(False), torch.randn(BATCH, FRAMES, voxels)
    np.save(folder / "plain.npy", X[:BATCH])
    one, encodings = signal[:1].clone().requires_grad_(), np.ones((voxels, 16), np.float32)
    return {
        "read": cpu_seconds(lambda: torch.from_numpy(np.load(folder / "plain.npy")).float()) / BATCH,
        "forward": cpu_seconds(lambda: model(signal)) / BATCH,
        "decode": cpu_seconds(lambda: model.masked_loss(signal)) / BATCH,
        "gradient": cpu_seconds(lambda: torch.autograd.grad(model(one).sum(), one)),
        "write": cpu_seconds(lambda: np.save(folder / "plain.npy", encodings)),
        "pretrain": step_seconds(BATCH, voxels, FRAMES),
        "finetune": step_seconds(BATCH, voxels, FRAMES, pretraining=False),
        "ridge": cpu_seconds(lambda: RidgeClassifierCV().fit(X.mean(2, dtype=np.float32), y), 1),
        "picture": cpu_seconds(lambda: plain_picture(folder, X[0]), 1),
    }


def row(name, seconds, imports, work):
    ratio = seconds / (imports + work)
    print(f"| {name} | {seconds:.2f} | {imports:.2f} | {work:.2f} | {ratio:.1f} |", flush=True)


def cpu_of(*arguments):
    (meter := Meter()).run("", *map(str, arguments))
    return meter.costs[""].cpu


def measure(folder):
    imports = {name: cpu_of("-c", code) for name, code in IMPORTS.items()}

    def command(*arguments):
        return cpu_of("-m", "brainscale", *arguments)

    def estimator(name, call, work):
        began = time.process_time()
        call()
        row(name, time.process_time() - began, 0, work)

    print("| command | CPU seconds | imports | plain work | ratio |\n" + "|---" * 5 + "|")
    sharding = cpu_seconds(lambda: plain_sharding(folder), 1)
    row("`shard`", command("shard", folder / "study.yaml"), imports["shard"], sharding)
    command("shard", folder / "other.yaml")
    store, run = brainscale.open_store(folder / "stores/study"), folder / "run"
    X, y = np.stack([store[index].signal[0] for index in range(len(store))]), store.samples.trial_type
    plain, tested = plain_work(folder, X, y), PEOPLE["other"] * TRIALS
    answer = plain["read"] + plain["forward"]

    settings = {
        "data": store.url,
        "output": str(run),
        "split": {"folds": 4},
        "compute": {"threads": 1, "device": "cpu"},
        "pretrain": {"steps": STEPS, "batch_size": BATCH},
        "finetune": {"kind": {"target": "trial_type", "epochs": EPOCHS, "batch_size": BATCH}},
    }
    (job := folder / "job.yaml").write_text(yaml.safe_dump(settings))
    work = STEPS * plain["pretrain"] + len(X) * plain["read"]
    row("`pretrain`", command("pretrain", job), imports["train"], work)
    seconds, steps = command("finetune", job), len(read_metrics(f"{run}/finetune/kind"))
    # The two linear members and the baseline are each a ridge regression.
    work = steps * plain["finetune"] + len(X) * answer + 3 * plain["ridge"]
    row("`finetune`", seconds, imports["train"], work)

    given, out = (run / "finetune/kind/model", folder / "stores/other"), folder / "out"
    row("`predict`", command("predict", *given, "--out", out / "a.tsv"), imports["apply"], tested * answer)
    row("`evaluate`", command("evaluate", *given), imports["apply"], tested * answer)
    work = tested * (answer + plain["write"])
    row("`embed`", command("embed", *given, "--out", out / "embeddings"), imports["apply"], work)
    # The ensemble's three members each get a map.
    work = 3 * EXPLAINED * PATH_POINTS * plain["gradient"] + PICTURES * plain["picture"]
    seconds = command("explain", *given, "--out", out / "map", "--samples", EXPLAINED)
    row("`explain`", seconds, imports["draw"], work)
    # A report draws a map too, of up to 16 samples at 12 points.
    work = 16 * 12 * plain["gradient"] + 2 * PICTURES * plain["picture"]
    row("`report`", command("report", run), imports["draw"], work)

    head = brainscale.Classifier(epochs=EPOCHS, batch_size=BATCH, units=store.units, repetition_time=SECONDS)
    began = time.process_time()
    head.fit(X, y, store.samples.subject)
    work = len(head.loss_curve_) * plain["finetune"] + len(X) * answer + 2 * plain["ridge"]
    row("`Classifier.fit`", time.process_time() - began, 0, work)
    estimator("`Classifier.predict`", lambda: head.predict(X), len(X) * answer)
    embedder = brainscale.Embedder(run / "pretrain/model").fit(X[:1])
    estimator("`Embedder.transform`", lambda: embedder.transform(X), len(X) * answer)
    gaps = X[:BATCH].copy()
    gaps[:, ::10] = np.nan
    imputer = brainscale.Imputer(run / "pretrain/model").fit(gaps)
    estimator(
        "`Imputer.transform`", lambda: imputer.transform(gaps), BATCH * (plain["read"] + plain["decode"])
    )
    block = "import torch, brainscale; block = brainscale.Mamba(8)"
    loading = cpu_of("-c", f"{block}; block(torch.ones(1, 2, 8))") - cpu_of("-c", block)
    print(f"\nLoading the compiled kernels takes {loading:.2f} s.")
    print(f"The input has {len(X)} trials of {X.shape[1]:,} voxels.")


def main(size, kept=None):
    torch.set_num_threads(1)
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as name:
        (folder := Path(name).absolute()).mkdir(exist_ok=True)
        if not (folder / "other.yaml").exists():
            write_cohorts(folder, Brain(MILLIMETRES[size]))
        for each in ("stores", "run", "out"):
            shutil.rmtree(folder / each, ignore_errors=True)
        measure(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

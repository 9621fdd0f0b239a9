"""Small data sets, specs and jobs."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import yaml

from brainscale.config.loading import validate
from brainscale.config.spec import Spec
from brainscale.data.planning import plan_store
from brainscale.data.writer import write_store

AFFINE = np.array([[3.0, 0, 0, -6], [0, 3, 0, -9], [0, 0, 3, -3], [0, 0, 0, 1]])
RAW = {"detrend": False, "standardize": False}


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def save_image(path, values, affine=AFFINE, seconds=2.0, unit="sec", kind=nib.Nifti1Image):
    image = kind(values, affine)
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = seconds
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return image


def bold(seed=0, volumes=40, shape=(5, 6, 4)):
    noise = np.random.default_rng(seed).standard_normal((*shape, volumes))
    return (10_000 + 50 * noise + np.arange(volumes)).astype(np.float32)


def voxel_cohort(root, subjects=2):
    """A BIDS folder, and the values of a spec for it."""
    for number in range(1, subjects + 1):
        save_image(root / f"raw/sub-0{number}/func/sub-0{number}_task-a_bold.nii.gz", bold(number))
    mask = np.zeros((5, 6, 4), np.uint8)
    mask[1:4, 1:5, 1:] = 1
    save_image(root / "raw/mask.nii.gz", mask)
    source = {"root": str(root / "raw"), "recordings": "sub-*/func/*_bold.nii*"}
    return {"store": str(root / "store"), "source": source, "units": {"mask": "mask.nii.gz"}}


def series_cohort(root, subjects=24, units=13):
    """Time series in which group b's first four units share a signal, and the values of a spec for them."""
    rng, raw = np.random.default_rng(0), root / "raw"
    raw.mkdir(parents=True)
    groups = np.resize(["a", "b"], subjects)
    for number, group in enumerate(groups):
        series = rng.standard_normal((20 + number % 5, units))
        series[:, :4] += 2 * (group == "b") * rng.standard_normal((len(series), 1))
        if number == 3:
            series[:, 5] = 7
        np.save(raw / f"sub-{number:02d}.npy", series)
    names = [f"sub-{number:02d}" for number in range(subjects)]
    ages = 30 + 20 * (groups == "b") + rng.integers(0, 5, subjects)
    people = pd.DataFrame({"participant_id": names, "group": groups, "age": ages})
    people.to_csv(raw / "participants.tsv", sep="\t", index=False)
    table = pd.DataFrame(rng.uniform(-60, 60, (units, 3)).round(1), columns=["x", "y", "z"])
    table = table.assign(name=[f"u{i}" for i in range(units)], system=[f"s{i // 5}" for i in range(units)])
    table.to_csv(raw / "units.tsv", sep="\t", index=False)
    return {
        "store": str(root / "store"),
        "source": {"root": str(raw), "recordings": "sub-*.npy"},
        "units": {"table": "units.tsv"},
        "graph": {"neighbours": 3},
    }


def merged(values, **changes):
    """A copy with `changes` merged in, section by section."""
    result = dict(values)
    for key, change in changes.items():
        nested = isinstance(change, dict) and isinstance(values.get(key), dict)
        result[key] = merged(values[key], **change) if nested else change
    return result


def plan(values, **changes):
    return plan_store(validate(Spec, merged(values, **changes), "spec"))


def build(values, **changes):
    """Shards in this process."""
    return write_store(plan(values, **changes), None)


def small_store(root):
    return build(series_cohort(root))


TINY_FST = {"depths": [2, 1], "widths": [8, 12], "steps": [2, 1], "state": 4}
# In place of the small job's whole `model`, for tests that are about the paper's encoder.
TINY_PAPER = {"preset": "paper", "width": 10, "state": 4, "sampled_units": 6}


def small_job(data, output, **changes):
    """Quick, with batches that divide among no number of workers."""
    head = {"target": "group", "epochs": 3, "batch_size": 5, "lr": 0.003, "checkpoint_every": 2}
    compute = {"launcher": "direct", "threads": 1, "device": "cpu", "persistence_threshold": 0}
    compute["micro_batch_size"] = 64  # which saves each stage the trial step of `auto`
    job = {
        "data": data,
        "output": str(output),
        "split": {"folds": 4},
        "model": {"preset": "tiny", "width": 10, "sources": 5, "state": 4},
        "compute": compute,
        "pretrain": {"steps": 10, "batch_size": 7, "lr": 0.003, "checkpoint_every": 2, "validate_every": 5},
        "finetune": {"plain": head, "fst": head | {"model": "fst-mamba", "fst": TINY_FST}},
    }
    return merged(job, **changes)


def save_yaml(path, values):
    return write(path, yaml.safe_dump(values, sort_keys=False))

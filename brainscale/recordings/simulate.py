"""A simulated BIDS cohort of voxel-level resting fMRI, with a planted difference between two groups."""

import gzip

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from brainscale import storage
from brainscale.recordings.tables import to_tsv

_VOXEL_MM, _REPETITION_TIME = 12.0, 2.0
# The correlation between the two posterior networks in patients. In controls there is none.
_COUPLING = 0.8


def _networks(shape: tuple[int, int, int]) -> np.ndarray:
    """An ellipsoid cut into four networks, numbered from 1: posterior left and right, then anterior."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    return ((x**2 + y**2 + z**2 <= 1.15) * (1 + (x > 0) + 2 * (y > 0))).astype(np.uint8)


def _bold(networks: np.ndarray, volumes: int, patient: bool, rng: np.random.Generator) -> np.ndarray:
    sources = gaussian_filter1d(rng.standard_normal((5, volumes)), 0.7)
    sources /= sources.std(1, keepdims=True)
    if patient:
        sources[2] = _COUPLING * sources[1] + np.sqrt(1 - _COUPLING**2) * sources[2]
    drift = rng.standard_normal((*networks.shape, 1)) * np.linspace(-1, 1, volumes)
    signal = sources[networks] + rng.standard_normal((*networks.shape, volumes)) + drift
    return np.where(networks[..., None], 10_000 + 100 * signal, 0).astype(np.int16)


def _write_image(url: str, values: np.ndarray) -> None:
    affine = np.diag([_VOXEL_MM] * 3 + [1])
    affine[:3, 3] = -_VOXEL_MM * (np.array(values.shape[:3]) - 1) / 2
    storage.write(url, gzip.compress(nib.Nifti1Image(values, affine).to_bytes(), 1, mtime=0))


def simulate_cohort(
    root: str, subjects: int = 80, volumes: int = 64, shape: tuple[int, int, int] = (8, 10, 6), seed: int = 0
) -> None:
    """Writes dataset_description.json last."""
    rng, networks = np.random.default_rng(seed), _networks(shape)
    names = [f"sub-{number:02d}" for number in range(1, subjects + 1)]
    groups = rng.permutation(np.resize(["control", "patient"], subjects))
    for name, group in zip(names, groups, strict=True):
        bold = _bold(networks, volumes, group == "patient", rng)
        _write_image(storage.join(root, f"{name}/func/{name}_task-rest_bold.nii.gz"), bold)
    _write_image(storage.join(root, "derivatives/mask.nii.gz"), networks.clip(max=1))
    _write_image(storage.join(root, "derivatives/networks.nii.gz"), networks)
    table = pd.DataFrame({"participant_id": names, "group": groups, "age": rng.integers(18, 70, subjects)})
    storage.write(storage.join(root, "participants.tsv"), to_tsv(table))
    sidecar = {"TaskName": "rest", "RepetitionTime": _REPETITION_TIME}
    storage.write_json(storage.join(root, "task-rest_bold.json"), sidecar)
    description = {"Name": "Simulated by brainscale: no real person's data", "BIDSVersion": "1.9.0"}
    storage.write_json(storage.join(root, "dataset_description.json"), description)

"""A simulated BIDS cohort of voxel-level resting fMRI, with a planted difference between two groups.

In patients, the visual and the frontal network fluctuate faster, and are slightly more correlated with each
other. Static connectivity shows only the second difference.
"""

import gzip
from collections.abc import Callable

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d

from brainscale.recordings.tables import to_tsv
from brainscale.runtime import storage

_VOXEL_MM, _REPETITION_TIME = 15, 2.0
# Each network's centre in the right hemisphere, in MNI mm. A voxel belongs to the nearest, on either side.
_CENTRES = {
    "visual": (15, -90, 5),
    "frontal": (20, 50, 10),
    "motor": (30, -5, 50),
    "parietal": (30, -55, 45),
    "temporal": (52, -20, -8),
    "subcortical": (12, -8, 0),
    "cerebellar": (22, -60, -35),
}
# The name of the data set, by which a report knows that it is simulated.
SIMULATED = "simulated"
AFFECTED = ("visual", "frontal")
# For controls and for patients: the affected networks' time scale in volumes, and their correlation.
_TIME_SCALE, _CORRELATION = (1.5, 0.5), (0.0, 0.22)
# People differ in both, so the groups overlap. The first is the spread of a logarithm.
_TIME_SCALE_SPREAD, _CORRELATION_SPREAD = 0.2, 0.1

# Gives one person's voxels × time on the networks' grid, from whether they are a patient.
Signal = Callable[[bool, np.random.Generator], np.ndarray]


def _networks() -> nib.Nifti1Image:
    """The MNI brain, cut into networks that are numbered from 1."""
    from nilearn.datasets import load_mni152_brain_mask

    mask = load_mni152_brain_mask(resolution=1).slicer[8::_VOXEL_MM, ::_VOXEL_MM, ::_VOXEL_MM]
    inside = np.asarray(mask.dataobj) > 0
    positions = nib.affines.apply_affine(mask.affine, np.argwhere(inside))
    positions[:, 0] = np.abs(positions[:, 0])
    distances = np.linalg.norm(positions[:, None] - np.array([*_CENTRES.values()]), axis=2)
    labels = np.zeros(inside.shape, np.uint8)
    labels[inside] = 1 + distances.argmin(1)
    return nib.Nifti1Image(labels, mask.affine)


def _courses(volumes: int, patient: bool, rng: np.random.Generator) -> np.ndarray:
    """Networks × time, each with a variance of one."""
    first, second = (list(_CENTRES).index(name) for name in AFFECTED)
    correlation = np.tanh(rng.normal(_CORRELATION[patient], _CORRELATION_SPREAD))
    noise = rng.standard_normal((len(_CENTRES), volumes))
    noise[second] = correlation * noise[first] + np.sqrt(1 - correlation**2) * noise[second]
    scales = np.full(len(_CENTRES), _TIME_SCALE[0])
    scales[[first, second]] = _TIME_SCALE[patient]
    scales *= rng.lognormal(0, _TIME_SCALE_SPREAD, len(scales))
    courses = np.stack(
        [gaussian_filter1d(each, scale, mode="wrap") for each, scale in zip(noise, scales, strict=True)]
    )
    return courses / courses.std(1, keepdims=True)


def _write_image(url: str, values: np.ndarray, affine: np.ndarray) -> None:
    storage.write(url, gzip.compress(nib.Nifti1Image(values, affine).to_bytes(), 1, mtime=0))


def write_cohort(root: str, networks: nib.Nifti1Image, signal: Signal, subjects: int, seed: int = 0) -> None:
    """Half of the subjects are patients. Writes dataset_description.json last."""
    rng, labels = np.random.default_rng(seed), np.asarray(networks.dataobj)
    names = [f"sub-{number:02d}" for number in range(1, subjects + 1)]
    groups = rng.permutation(np.resize(["control", "patient"], subjects))
    images = {"derivatives/mask.nii.gz": labels.clip(max=1), "derivatives/networks.nii.gz": labels}
    for path, values in images.items():
        _write_image(storage.join(root, path), values, networks.affine)
    for name, group in zip(names, groups.tolist(), strict=True):
        bold = np.where(labels[..., None], 10_000 + 100 * signal(group == "patient", rng), 0)
        url = storage.join(root, f"{name}/func/{name}_task-rest_bold.nii.gz")
        _write_image(url, bold.astype(np.int16), networks.affine)
    table = pd.DataFrame({"participant_id": names, "group": groups, "age": rng.integers(18, 70, subjects)})
    storage.write(storage.join(root, "participants.tsv"), to_tsv(table))
    sidecar = {"TaskName": "rest", "RepetitionTime": _REPETITION_TIME}
    storage.write_json(storage.join(root, "task-rest_bold.json"), sidecar)
    description = {"Name": "Simulated by brainscale: no real person's data", "BIDSVersion": "1.9.0"}
    storage.write_json(storage.join(root, "dataset_description.json"), description)


def simulate_cohort(root: str, subjects: int = 200, volumes: int = 64, seed: int = 0) -> None:
    """Each voxel is its network's time course plus as much noise."""
    networks = _networks()
    labels = np.asarray(networks.dataobj, int)

    def signal(patient: bool, rng: np.random.Generator) -> np.ndarray:
        return _courses(volumes, patient, rng)[labels - 1] + rng.standard_normal((*labels.shape, volumes))

    names = pd.DataFrame({"index": range(1, len(_CENTRES) + 1), "name": list(_CENTRES)})
    storage.write(storage.join(root, "derivatives/networks.tsv"), to_tsv(names))
    write_cohort(root, networks, signal, subjects, seed)

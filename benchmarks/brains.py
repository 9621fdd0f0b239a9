"""Simulated fMRI in the voxels of the MNI mask."""

import numpy as np
import pandas as pd
from nilearn.datasets import load_mni152_brain_mask
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from brainscale.data.units import UnitSet

NETWORKS, NETWORK_MM, NOISE_MM = 30, 8, 2.5


class Brain:
    """Broad networks with slow courses make half of the variance, and smooth and white noise a quarter each.

    A network's map is rough from voxel to voxel, so a voxel's position does not tell its weights.
    """

    def __init__(self, millimetres):
        self.mask, self.millimetres = load_mni152_brain_mask(resolution=millimetres), millimetres
        self.inside = self.mask.get_fdata() > 0
        rng = np.random.default_rng(0)
        maps = self._fields(rng, NETWORKS, NETWORK_MM)
        self.maps = (maps + 0.5 * rng.standard_normal(maps.shape, np.float32)) / np.sqrt(1.25 * NETWORKS)

    def _fields(self, rng, count, width):
        noise = rng.standard_normal((count, *self.inside.shape), np.float32)
        fields = gaussian_filter(noise, width / self.millimetres, axes=(1, 2, 3))[:, self.inside]
        return fields / fields.std()

    def units(self):
        places = np.argwhere(self.inside) @ self.mask.affine[:3, :3].T + self.mask.affine[:3, 3]
        table = pd.DataFrame(places, columns=["x", "y", "z"])
        return UnitSet(table.assign(name=table.index.astype(str), system=""))

    def run(self, seed, frames):
        """Frames × voxels."""
        rng = np.random.default_rng([1, seed])
        courses = gaussian_filter1d(rng.standard_normal((frames, NETWORKS), np.float32), 1, axis=0)
        smooth = self._fields(rng, frames, NOISE_MM)
        noise = smooth + rng.standard_normal(smooth.shape, np.float32)
        return (0.5**0.5 * courses / courses.std() @ self.maps + 0.5 * noise).astype(np.float32)

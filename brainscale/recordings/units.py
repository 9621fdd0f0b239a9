"""The units that a spec defines: their names, positions and functional systems."""

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from brainscale import storage
from brainscale.config.spec import UnitsSpec
from brainscale.errors import UserError
from brainscale.recordings import nifti
from brainscale.recordings.tables import find_column, labels, numbers, read_table, require_column

AXES = ["x", "y", "z"]
TEMPLATE = "mni152"


def read_units(root: str, spec: UnitsSpec) -> pd.DataFrame:
    """Name, x, y, z and system, which is blank where the user gave none."""
    units = _voxels(root, spec.mask) if spec.mask else _listed(storage.join(root, str(spec.table)))
    if spec.systems:
        url = storage.join(root, spec.systems)
        systems = nifti.labels_at(url, units[AXES].to_numpy())
        if not systems.any():
            raise UserError(f"units.systems: {url} labels none of the units. Use an image in their space.")
        if np.abs(systems - systems.round()).max() > 1e-3:
            raise UserError(f"units.systems: {url} holds fractions. Use an image of whole-number labels.")
        whole = systems.round().astype(int)
        units["system"] = pd.Series(whole, dtype="str").where(whole != 0)
    return units


def _voxels(root: str, mask: str) -> pd.DataFrame:
    if mask.lower() == TEMPLATE:
        from nilearn.datasets import load_mni152_brain_mask

        image = load_mni152_brain_mask(resolution=2)
        volume, affine = image.get_fdata(), image.affine
    else:
        mask = storage.join(root, mask)
        volume, grid = nifti.read_volume(mask)
        affine = grid.affine
    if not volume.any():
        raise UserError(f"units.mask: {mask} is empty. Use a mask with voxels above 0.")
    if len(np.unique(volume)) > 2 and (volume != volume.round()).any():
        raise UserError(f"units.mask: {mask} holds fractions. Threshold it into a mask of 0 and 1.")
    # The order of nilearn's maskers, so that their `inverse_transform` puts values back into the image.
    voxels = np.argwhere(volume != 0)
    units = pd.DataFrame(apply_affine(affine, voxels), columns=AXES)
    units.insert(0, "name", [f"voxel_{i}_{j}_{k}" for i, j, k in voxels.tolist()])
    return units.assign(system=pd.Series(index=units.index, dtype="str"))


def _listed(url: str) -> pd.DataFrame:
    table = read_table(url, ["name"])
    units = table[["name"]].copy()
    for axis in AXES:
        units[axis] = numbers(require_column(table, axis, url), f"{url}, line")
    if units.empty:
        raise UserError(f"{url} lists no units. Add one row for each column of the time series.")
    if len(blank := units.index[units.isna().any(axis=1)]):
        raise UserError(f"{url}, line {blank[0]}: a unit needs a name, x, y and z. Fill in the blank.")
    if len(repeated := units.name[units.name.duplicated()]):
        raise UserError(f"{url}, line {repeated.index[0]}: {repeated.iloc[0]} is listed twice. Rename one.")
    system = find_column(table, "system")
    units["system"] = labels(table[system]) if system else pd.Series(index=units.index, dtype="str")
    return units.reset_index(drop=True)

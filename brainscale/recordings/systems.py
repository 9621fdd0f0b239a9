"""Each unit's functional system."""

import numpy as np
import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.atlases import label_names, network
from brainscale.recordings.formats import blamed_on
from brainscale.recordings.formats.common import Units, locate
from brainscale.recordings.tables import labels, read_table, require_column


def given_systems(spec: Spec, units: Units) -> pd.Series:
    """From `units.systems`, else the unit table, else the units' names. Blank where none of them says."""
    if not spec.units.systems:
        names = units.table.name
        return units.table.system.fillna(names[names.str.contains("Networks_")].map(network).astype("str"))
    url = locate(spec, spec.units.systems)
    with blamed_on(url):
        names = (
            _from_image(url, units) if url.lower().endswith((".nii", ".nii.gz")) else _from_table(url, units)
        )
    if names.isna().all():
        raise UserError(f"units.systems: {url} labels none of the units. Use one that is made for them.")
    return names.map({name: network(name) or name for name in names.dropna().unique()}).astype("str")


def _from_table(url: str, units: Units) -> pd.Series:
    table = read_table(url, ["name"]).dropna(subset="name")
    if len(repeated := table.name[table.name.str.casefold().duplicated()]):
        raise UserError(f"{url}, line {repeated.index[0]}: {repeated.iloc[0]} is listed twice. Keep one.")
    return units.table.name.str.casefold().map(
        labels(require_column(table, "system", url)).set_axis(table.name.str.casefold())
    )


def _from_image(url: str, units: Units) -> pd.Series:
    from brainscale.recordings.formats import surfaces, volumes

    if url.lower().endswith(".dlabel.nii"):
        found, names = surfaces.labels_of_units(url, units)
    else:
        found = volumes.labels_of_units(url, units)
        used = np.unique(found[found != 0])
        names = dict(zip(used.tolist(), label_names(url, used), strict=True)) if len(used) else {}
    return pd.Series(found).where(found != 0).map(names)

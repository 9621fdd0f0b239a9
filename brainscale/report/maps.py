"""Writing what `explain` finds."""

import gzip
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from brainscale.inference.explain import Attribution, Connections
from brainscale.recordings.formats import AXES, Units
from brainscale.recordings.tables import to_tsv
from brainscale.report.pictures import connection_map, fits_the_outline, has_position, png, unit_map
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs

# Values on the units or their connections: as a table, a picture, and an image in the data's own format.

_ENDINGS = (".tsv", ".png", ".nii.gz", ".dscalar.nii", ".pscalar.nii", ".nii")
_SUFFIXES = ("", "-network", "-probe", "-linear", "-connections", "-agreement", "-time")
_MOST_CONNECTIONS = 100
_MNI_SHAPE, _MNI_CORNER, _BALL_MM = (91, 109, 91), (-90, -126, -72), 6


def component_table(table: pd.DataFrame, component: np.ndarray) -> pd.DataFrame:
    """Each component's name and main system. One of a single unit has that unit's name."""
    members = table.groupby(component)
    system = members.system.agg(lambda systems: systems.mode().iloc[0])
    numbered = system + "-" + (system.groupby(system).cumcount() + 1).astype("str")
    return pd.DataFrame(
        {"component": members.name.first().where(members.size() == 1, numbered), "system": system}
    )


def image_file(values: np.ndarray, units: Units, ending: str = "") -> dict[str, bytes]:
    """Gives a value for each unit as an image, by its ending. Units without a grid or a surface have none."""
    if "affine" in units.lookup:
        from brainscale.recordings.formats.volumes import image_of

        data = image_of(values, units).to_bytes()
        return {".nii": data} if ending == ".nii" else {".nii.gz": gzip.compress(data, mtime=0)}
    if "header" in units.lookup:
        from brainscale.recordings.formats import surfaces

        return {
            ".dscalar.nii" if "sites" in units.lookup else ".pscalar.nii": surfaces.image_of(
                values, units
            ).to_bytes()
        }
    return {}


def _in_balls(values: np.ndarray, table: pd.DataFrame) -> bytes:
    """Draws regions that came without an atlas as balls around their positions, on MNI's 2 mm grid."""
    affine = nib.affines.from_matvec(2 * np.eye(3), _MNI_CORNER)
    voxels = nib.affines.apply_affine(affine, np.moveaxis(np.indices(_MNI_SHAPE), 0, -1))
    placed = has_position(table)
    _, nearest = KDTree(table[AXES].to_numpy(float)[placed]).query(voxels, distance_upper_bound=_BALL_MM)
    image = nib.Nifti1Image(np.r_[values[placed], 0].astype(np.float32)[nearest], affine)
    return gzip.compress(image.to_bytes(), mtime=0)


def _located(table: pd.DataFrame, groups: np.ndarray) -> pd.DataFrame:
    """Each group's name, system and centre."""
    named = component_table(table, groups).rename(columns={"component": "name"})
    return named.join(table[AXES].groupby(groups).mean())


def _summary(values: np.ndarray) -> dict[str, np.ndarray]:
    """Gives the mean over the models, which are the first axis, and for several how well they agree."""
    found = {"attribution": values.mean(0)}
    if len(values) > 1:
        agreeing = values * found["attribution"] > 0
        found |= {"sd": values.std(0, ddof=1), "same_sign": agreeing.mean(0)}
    return found


def map_files(
    maps: np.ndarray, units: Units, component: np.ndarray | None, answer: str, ending: str = ""
) -> dict[str, bytes]:
    """Makes the table, the picture and the image of a map, by their endings.

    Parameters
    ----------
    maps : ndarray
        Models × units or, with `component`, models × components × components. Their mean is shown.
    units : Units
    component : ndarray, optional
        Each unit's component.
    answer : str
        Whose map it is.
    ending : str
        That of the name which the user gave.
    """
    values = maps.mean(0)
    if component is None:
        table, figure = units.table.assign(**_summary(maps)), unit_map(units, values, "attribution")
    else:
        components = component_table(units.table, component)
        table = pd.concat([components, pd.DataFrame(values, columns=components.component.to_numpy())], axis=1)
        centres = _located(units.table, component).assign(**units.table.filter(["type"]).iloc[0])
        figure = connection_map(replace(units, table=centres), values)
        values = (values.sum(1) / np.bincount(component))[component]  # each unit's share of its row
    image = image_file(values, units, ending)
    if not image and fits_the_outline(units):
        image = {".nii.gz": _in_balls(values, units.table)}
    return {".tsv": to_tsv(table), ".png": png(figure, f"Of {answer}")} | image


# The strongest connections, and the agreement between the models of a run.

# Each model's attribution, by its seed and fold in the run.
Models = dict[tuple[str, str], Attribution]


def _connections(models: Models, member: str) -> Connections | None:
    """Gives a member's models × connections, in the order of `np.triu_indices`, if they have the same."""
    found = [each.connections[member] for each in models.values() if member in each.connections]
    if not found or not all(np.array_equal(each.groups, found[0].groups) for each in found):
        return None
    rows, columns = np.triu_indices(len(found[0].values), 1)
    # A fold's linear member may have chosen features without connections.
    unread = Connections(np.zeros_like(found[0].values), found[0].groups)
    values = np.stack([each.connections.get(member, unread).values for each in models.values()])
    return Connections(values[:, rows, columns] + values[:, columns, rows], unread.groups)


def _strongest_connections(member: str, connections: Connections, units: pd.DataFrame) -> pd.DataFrame:
    regions, summary = _located(units, connections.groups), pd.DataFrame(_summary(connections.values))
    order = np.argsort(-summary.attribution.abs().to_numpy(), kind="stable")[:_MOST_CONNECTIONS]
    first, second = (
        regions.iloc[rows[order]].add_prefix(f"{end}_").set_axis(order)
        for end, rows in zip(("first", "second"), np.triu_indices(len(regions), 1), strict=True)
    )
    named = pd.DataFrame(
        {"member": member, "first": first.pop("first_name"), "second": second.pop("second_name")}
    )
    return pd.concat([named, summary.iloc[order], first, second], axis=1)


def agreement(values: np.ndarray, places: list[tuple[str, str]]) -> Iterator[dict[str, Any]]:
    """Correlates the maps of each two folds of one seed, and of each two seeds of one fold."""
    correlations = pd.DataFrame(values.reshape(len(values), -1).T).corr().to_numpy()
    for across, same in (("folds", 0), ("seeds", 1)):
        pairs = combinations(range(len(places)), 2)
        if found := [correlations[a, b] for a, b in pairs if places[a][same] == places[b][same]]:
            yield {"across": across, "pairs": len(found), "mean_r": np.mean(found), "lowest_r": np.min(found)}


# Attribution over the time of a trial.


def time_figure(table: pd.DataFrame) -> Figure:
    figure = Figure((6.4, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.stairs(table.attribution, [*table.start, table.end.iloc[-1]], fill=True, color="#1f5fa8")
    axes.axhline(0, color="0.3", linewidth=0.8)
    axes.set(xlabel="seconds from the start of the window", ylabel="evidence lost")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


# All the files of an explanation.


def _parts(out: str) -> tuple[str, str]:
    """Splits `--out` into the files' common name and any ending."""
    ending = next((each for each in _ENDINGS if out.lower().endswith(each)), "")
    return out[: len(out) - len(ending)], ending


def check_replaceable(out: str) -> None:
    """Only earlier maps are replaced, and never a recording of the same name."""
    for suffix, ending in product(_SUFFIXES, _ENDINGS):
        outputs.check_replaceable(_parts(out)[0] + suffix + ending, "explain")


def write_maps(
    out: str, models: Models, units: Units, component: np.ndarray | None, answer: str
) -> list[str]:
    """Writes the mean of the models' attributions, and returns the files' URLs. See `map_files`."""
    (name, ending), found = _parts(out), list(models.values())
    maps = np.stack([each.values for each in found])
    files = map_files(maps, units, component, answer, ending)
    compared = {("answer", "map"): maps}
    members = [member for member in found[0].members if all(member in each.members for each in found)]
    for member in members if len(members) > 1 else ():
        compared[member, "map"] = own = np.stack([each.members[member] for each in found])
        made = map_files(own, units, component, f"the {member} member", ending)
        files |= {f"-{member}{key}": data for key, data in made.items()}
    tables = []
    for member in members:
        if (connections := _connections(models, member)) and connections.values.size:
            compared[member, "connections"] = connections.values
            tables.append(_strongest_connections(member, connections, units.table))
    if tables:
        files["-connections.tsv"] = to_tsv(pd.concat(tables))
    if len(found) > 1:
        rows = [
            {"member": member, "of": kind} | row
            for (member, kind), values in compared.items()
            for row in agreement(values, list(models))
        ]
        files["-agreement.tsv"] = to_tsv(pd.DataFrame(rows))
    if courses := [each.over_time for each in found if each.over_time is not None]:
        course = pd.concat(courses).groupby(["start", "end"], as_index=False).mean()
        files |= {"-time.tsv": to_tsv(course), "-time.png": png(time_figure(course), f"Of {answer}")}
    for key, data in files.items():
        storage.write(name + key, data)
        outputs.claim(name + key, "explain")
    return [name + key for key in files]

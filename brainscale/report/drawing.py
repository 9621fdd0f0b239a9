"""Draws values on a brain or a scalp, through nilearn and MNE where the units' places allow."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage

from brainscale.features.components import positions_of
from brainscale.recordings.formats.common import AXES, Units

_VIEWS = {"from behind": (0, 2), "from the side": (1, 2), "from above": (0, 1)}
_MOST_NAMES, _LONGEST_LABEL = 32, 24
# The corners of a box around the MNI152 brain, in mm.
_MNI_BOX = np.array([[-80, -112, -75], [80, 80, 90]])

# `cmap`, `vmin` and `vmax`.
Colours = dict[str, Any]


def plain(text: object) -> str:
    """Short enough to leave room for the plot, and with no dollar signs for Matplotlib to read as TeX."""
    whole = str(text)
    return (whole if len(whole) <= _LONGEST_LABEL else f"{whole[: _LONGEST_LABEL - 1]}…").replace("$", r"\$")


def has_position(table: pd.DataFrame) -> np.ndarray:
    return table[AXES].notna().all(axis=1).to_numpy()


def fits_the_outline(units: Units) -> bool:
    """Whether the MNI brain's outline may be drawn. With no declared space, the units have to fill it."""
    positions = units.table[AXES].dropna().to_numpy(float)
    if "type" in units.table or not len(positions):
        return False
    if units.space:
        return units.space.casefold().startswith("mni")
    inside = ((_MNI_BOX[0] <= positions) & (positions <= _MNI_BOX[1])).all()
    return bool(inside and (np.ptp(positions, axis=0) > 0.55 * np.ptp(_MNI_BOX, axis=0)).all())


def scalp_positions(table: pd.DataFrame) -> np.ndarray:
    """The azimuthal equidistant projection, in which the head's equator has radius 1."""
    positions = table[AXES].to_numpy(float)
    centre = np.linalg.lstsq(np.c_[2 * positions, np.ones(len(table))], (positions**2).sum(1))[0][:3]
    x, y, z = (positions - (centre if len(table) > 4 else 0)).T
    radius = np.arctan2(np.hypot(x, y), z) / (np.pi / 2)
    return radius[:, None] * np.c_[np.cos(np.arctan2(y, x)), np.sin(np.arctan2(y, x))]


def _dot_size(count: int) -> float:
    return float(np.clip(7000 / count, 1, 120))


def _view(axes: Axes, place: int, count: int, name: str) -> Axes:
    view = axes.inset_axes((place / count, 0, 0.96 / count, 0.92), xticks=[], yticks=[])
    view.set_title(name, fontsize=9)
    return view


def _mark_sides(view: Axes, across: int) -> None:
    left, right = "LR" if across == 0 else "PA"
    view.set_title(left, loc="left", fontsize=10)
    view.set_title(right, loc="right", fontsize=10)


def _dots(axes: Axes, table: pd.DataFrame, values: np.ndarray, colours: Colours) -> None:
    """Three views with no outline, or a row where the units have no place."""
    placed = has_position(table)
    if not placed.any():
        views = {"by position in the table": np.c_[positions_of(table)[:, 1], values]}
    else:
        values = values[placed]
        views = {name: table[AXES].to_numpy(float)[placed][:, pair] for name, pair in _VIEWS.items()}
        # One slice has only one view.
        views = {name: points for name, points in views.items() if np.ptp(points, axis=0).all()} or views
    order = np.argsort(np.abs(values), kind="stable")
    for place, (name, points) in enumerate(views.items()):
        view = _view(axes, place, len(views), name)
        across, up = points[order].T
        view.scatter(across, up, _dot_size(len(values)), values[order], linewidths=0, **colours)
        view.margins(0.1)
        view.spines[:].set_color("0.85")
        if placed.any():
            view.set_aspect("equal", "datalim")
            _mark_sides(view, _VIEWS[name][0])


def _scalp(axes: Axes, table: pd.DataFrame, values: np.ndarray, colours: Colours, smooth: bool) -> None:
    from mne.viz import plot_topomap

    placed = has_position(table)
    # MEG has several sensors in one place.
    points, place = np.unique(scalp_positions(table[placed]).round(3), axis=0, return_inverse=True)
    means = pd.Series(values[placed]).groupby(place).agg("mean" if smooth else "first").to_numpy()
    if smooth and np.linalg.matrix_rank(points - points[0], tol=1e-2) == 2:
        limits = colours["vmin"], colours["vmax"]
        plot_topomap(means, points, cmap=colours["cmap"], vlim=limits, sphere=1.0, axes=axes, show=False)
    else:
        angles = np.linspace(0, 2 * np.pi, 100)
        axes.plot(np.cos(angles), np.sin(angles), [-0.1, 0, 0.1], [1, 1.12, 1], color="0.3", zorder=0)
        axes.scatter(points[:, 0], points[:, 1], _dot_size(len(points)), means, linewidths=0, **colours)
        axes.set_aspect("equal")
    for x, side in ((-1.3, "L"), (1.2, "R")):
        axes.text(x, -1.15, side)
    if len(table) <= _MOST_NAMES:
        for name, point in zip(table.name[placed], points[place], strict=True):
            axes.annotate(plain(name), point, (0, -12), textcoords="offset points", fontsize=7, ha="center")


def _markers(axes: Axes, table: pd.DataFrame, values: np.ndarray, colours: Colours, graded: bool) -> None:
    from nilearn.plotting import plot_markers

    order = np.argsort(np.abs(values), kind="stable")
    order = order[has_position(table)[order]]
    strength = np.abs(values[order]) / (np.abs(values).max() or 1) if graded else np.full(len(order), 0.2)
    plot_markers(
        values[order],
        table[AXES].to_numpy(float)[order],
        _dot_size(len(order)) * (0.2 + 1.8 * strength),
        axes=axes,
        figure=axes.figure,
        colorbar=False,
        alpha=0.9,
        **{f"node_{key}": value for key, value in colours.items()},
    )


def _projections(axes: Axes, units: Units, values: np.ndarray, colours: Colours, graded: bool) -> None:
    """Voxels outside MNI space: the strongest value along each line of sight, within the mask's outline."""
    from nibabel import as_closest_canonical

    from brainscale.recordings.formats.volumes import image_of

    image = as_closest_canonical(image_of(np.arange(1, len(values) + 1), units))
    rows, sizes = np.asarray(image.dataobj, int), image.header.get_zooms()
    rows = rows[ndimage.find_objects((rows > 0).astype(int))[0]]
    # One slice has only one view.
    views = {name: pair for name, pair in _VIEWS.items() if min(np.take(rows.shape, pair)) > 1} or _VIEWS
    strength = np.r_[-1, np.abs(values) if graded else np.ones(len(values))][rows]
    for place, (name, (across, up)) in enumerate(views.items()):
        depth = 3 - across - up
        seen = np.take_along_axis(rows, strength.argmax(depth, keepdims=True), depth).squeeze(depth)
        seen = np.pad(seen.T, 1)
        view = _view(axes, place, len(views), name)
        view.imshow(np.r_[np.nan, values][seen], origin="lower", aspect=sizes[up] / sizes[across], **colours)
        inside = np.kron(seen > 0, np.ones((4, 4)))
        extent = (-0.5, seen.shape[1] - 0.5, -0.5, seen.shape[0] - 0.5)
        view.contour(inside, [0.5], colors="0.3", linewidths=0.8, extent=extent, origin="lower")
        view.spines[:].set_visible(False)
        _mark_sides(view, across)


def draw(axes: Axes, units: Units, values: np.ndarray, colours: Colours, graded: bool) -> None:
    """Values that are not `graded` are the numbers of categories."""
    axes.set_axis_off()
    if "type" in units.table and has_position(units.table).any():
        _scalp(axes, units.table, values, colours, graded)
    elif fits_the_outline(units):
        _markers(axes, units.table, values, colours, graded)
    elif "affine" in units.lookup:
        _projections(axes, units, values, colours, graded)
    else:
        _dots(axes, units.table, values, colours)


def draw_volume(top: Axes, bottom: Axes, units: Units, values: np.ndarray, colours: Colours) -> None:
    """A glass brain, and axial slices through the template."""
    from nilearn.plotting import plot_glass_brain, plot_stat_map

    from brainscale.recordings.formats.volumes import image_of

    image = image_of(values, units)
    shared = {"figure": top.figure, "colorbar": False, "resampling_interpolation": "nearest", **colours}
    plot_glass_brain(image, axes=top, plot_abs=False, threshold=0, **shared)
    heights = np.unique(units.table.z.quantile(np.linspace(0.08, 0.92, 5)).round())
    plot_stat_map(image, axes=bottom, display_mode="z", cut_coords=heights, threshold=0, **shared)

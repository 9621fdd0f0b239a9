"""Pictures of values on a brain or a scalp."""

import io
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import ndimage

from brainscale.data.store import Store
from brainscale.data.units import positions_of
from brainscale.recordings.formats import AXES, Units

# Draws values on a brain or a scalp, through nilearn and MNE where the units' places allow.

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


def _scale(colours: Colours) -> ScalarMappable:
    return ScalarMappable(Normalize(colours["vmin"], colours["vmax"]), colours["cmap"])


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
    from nilearn.plotting import plot_glass_brain

    order = np.argsort(np.abs(values), kind="stable")
    order = order[has_position(table)[order]]
    strength = np.abs(values[order]) / (np.abs(values).max() or 1) if graded else np.full(len(order), 0.2)
    # `plot_markers` would find each dot's colour alone, which takes seconds for a whole brain.
    plot_glass_brain(None, axes=axes, figure=axes.figure).add_markers(
        table[AXES].to_numpy(float)[order],
        _scale(colours).to_rgba(values[order]),
        _dot_size(len(order)) * (0.2 + 1.8 * strength),
        alpha=0.9,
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


# Whole figures of values on the units or their connections, with colour bars and names.

_STRONGEST, _MOST_LEGEND, _EDGES = 10, 20, 40
# More units than this are voxels or vertices, whose names say nothing.
_MOST_REGIONS = 1000
# Peaks that are listed lie at least this far apart.
_PEAK_MM = 8


def png(figure: Figure, caption: str = "") -> bytes:
    if caption:
        figure.supxlabel(caption, x=0.005, ha="left", fontsize=8)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def units_of(store: Store) -> Units:
    """With their grid or surface."""
    lookup = dict(np.load(io.BytesIO(store.table_bytes("lookup")), allow_pickle=False))
    return Units(store.units, store.modality, lookup, store.manifest["space"])


def _symmetric(values: np.ndarray) -> Colours:
    limit = np.abs(values).max() or 1
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def _strongest(axes: Axes, values: pd.Series, title: str) -> None:
    shown = values.iloc[np.argsort(-values.abs().to_numpy(), kind="stable")[:_STRONGEST]]
    axes.barh(range(len(shown)), shown, color=np.where(shown > 0, "#b3362b", "#1f5fa8").tolist())
    axes.set_yticks(range(len(shown)), shown.index)
    axes.set_ylim(_STRONGEST - 0.4, -0.6)
    axes.set_title(title, fontsize=9)
    axes.tick_params(labelsize=7)
    axes.locator_params("x", nbins=3)
    axes.spines[["top", "right"]].set_visible(False)


def _colour_bar(axes: Axes, colours: Colours, label: str) -> None:
    bar = axes.figure.colorbar(_scale(colours), cax=axes, orientation="horizontal")
    bar.set_label(label, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.locator_params("x", nbins=5)


def _peaks(table: pd.DataFrame, values: np.ndarray) -> pd.Series:
    """The strongest values by their coordinates, without the neighbours of stronger ones."""
    positions, strength = table[AXES].to_numpy(float), np.abs(values).astype(float)
    peaks: dict[str, float] = {}
    while len(peaks) < _STRONGEST and strength.max() > 0:
        row = strength.argmax()
        peaks[", ".join(str(round(each)) for each in positions[row])] = values[row]
        strength[np.linalg.norm(positions - positions[row], axis=1) < _PEAK_MM] = 0
    return pd.Series(peaks, dtype=float)


def _named(units: Units, values: np.ndarray) -> tuple[pd.Series, str]:
    """The values under names that a reader knows, and a title for them."""
    table = units.table
    # Systems that were clustered from positions have only numbers.
    has_systems = not table.system.str.fullmatch(r"cluster-\d+").all()
    if len(table) <= _MOST_REGIONS and ("positions" not in units.lookup or "parcels" in units.lookup):
        names = table.name.map(plain)
        if has_systems:
            names += "\n" + table.system.map(plain)
        return pd.Series(values, names), "strongest units"
    if not has_systems and has_position(table).all():
        return _peaks(table, values), "peaks (x, y, z in mm)"
    return pd.Series(values).groupby(table.system.to_numpy()).mean().rename(plain), "mean of each system"


def unit_map(units: Units, values: np.ndarray, label: str, signed: bool = True) -> Figure:
    """A value for each unit, with a colour bar and the names of the strongest units or systems."""
    colours = _symmetric(values)
    if not signed:
        colours |= {"cmap": "Reds", "vmin": 0}
    is_volume = "affine" in units.lookup and fits_the_outline(units)
    figure = Figure((10, 5.4 if is_volume else 3.8))
    if is_volume:
        with warnings.catch_warnings(action="ignore"):  # of an empty image, or of its data type
            top, bottom = (figure.add_axes(box) for box in ((0, 0.5, 0.66, 0.5), (0, 0.14, 0.66, 0.36)))
            draw_volume(top, bottom, units, values, colours)
    else:
        draw(figure.add_axes((0.01, 0.19, 0.65, 0.8)), units, values, colours, graded=True)
    _colour_bar(figure.add_axes((0.18, 0.1 if is_volume else 0.13, 0.3, 0.025)), colours, label)
    bars = figure.add_axes((0.83, 0.13, 0.15, 0.78))
    _strongest(bars, *_named(units, values))
    return figure


def systems(units: Units) -> Figure:
    names, index = np.unique(units.table.system.to_numpy(str), return_inverse=True)
    shades = colormaps["tab10" if len(names) <= 10 else "tab20"](np.arange(len(names)) % _MOST_LEGEND)
    colours = {"cmap": ListedColormap(shades), "vmin": -0.5, "vmax": len(names) - 0.5}
    figure = Figure((9, 3.2))
    draw(figure.add_axes((0.01, 0.02, 0.76, 0.96)), units, index.astype(float), colours, graded=False)
    if len(names) <= _MOST_LEGEND:
        dots = [Line2D([], [], marker="o", linestyle="", color=shade) for shade in shades]
        figure.legend(dots, list(map(plain, names)), loc="center right", fontsize=7, frameon=False)
    return figure


def _matrix(axes: Axes, system: np.ndarray, values: np.ndarray, colours: Colours) -> None:
    """FST-Mamba's Figure 4: the matrix, with the borders between systems."""
    order = np.argsort(system, kind="stable")
    names, starts, sizes = np.unique(system[order], return_index=True, return_counts=True)
    axes.imshow(values[np.ix_(order, order)], **colours)
    for border in starts[1:] - 0.5:
        axes.axhline(border, color="0.2", linewidth=0.6)
        axes.axvline(border, color="0.2", linewidth=0.6)
    middles, labels = starts + (sizes - 1) / 2, list(map(plain, names))
    axes.set_xticks(middles, labels, rotation=90, fontsize=7)
    axes.set_yticks(middles, labels, fontsize=7)


def connection_map(components: Units, values: np.ndarray) -> Figure:
    """A value for each pair of components: the matrix, and the strongest connections by name and place."""
    both_ways, table = np.triu(values + values.T, 1) / 2, components.table
    # The diagonal is often far stronger than any connection, and would leave them all pale.
    colours = _symmetric(both_ways if both_ways.any() else values)
    first, second = np.unravel_index(np.argsort(-np.abs(both_ways), axis=None)[:_EDGES], values.shape)
    first, second = first[first < second], second[first < second]
    has_outline = fits_the_outline(components) and has_position(table).all() and both_ways.any()
    figure = Figure((10, 7.6 if has_outline else 4.8))
    upper = figure.add_subfigure(figure.add_gridspec(2, height_ratios=[4.8, 2.8 * has_outline])[0])
    _matrix(upper.add_axes((0.14, 0.26, 0.36, 0.7)), table.system.to_numpy(str), values, colours)
    _colour_bar(upper.add_axes((0.68, 0.12, 0.28, 0.025)), colours, "attribution")
    names = table.name.map(plain).to_numpy()
    pairs = pd.Series(
        2 * both_ways[first, second], [f"{a}\n{b}" for a, b in zip(names[first], names[second], strict=True)]
    )
    _strongest(upper.add_axes((0.76, 0.26, 0.2, 0.66)), pairs, "strongest connections")
    if has_outline:
        from nilearn.plotting import plot_connectome

        edges = np.zeros_like(both_ways)
        edges[first, second] = edges[second, first] = both_ways[first, second]
        plot_connectome(
            edges,
            table[AXES].to_numpy(float),
            node_color="0.4",
            node_size=8,
            figure=figure,
            axes=figure.add_axes((0.08, 0, 0.84, 0.36)),
            colorbar=False,
            **{f"edge_{key}": value for key, value in colours.items()},
        )
    return figure

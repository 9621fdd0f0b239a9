"""Whole figures of values on the units or their connections, with colour bars and names."""

import io
import warnings

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from brainscale.recordings.formats.common import AXES, Units
from brainscale.report.drawing import Colours, draw, draw_volume, fits_the_outline, has_position, plain
from brainscale.shards.store import Store

_STRONGEST, _MOST_LEGEND, _EDGES = 10, 20, 40
# More units than this are voxels or vertices, whose names say nothing.
_MOST_REGIONS = 1000
# Peaks that are listed lie at least this far apart.
_PEAK_MM = 8


def png(figure: Figure, caption: str = "") -> bytes:
    figure.text(0.005, 0.005, caption, fontsize=8, va="bottom")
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
    scale = ScalarMappable(Normalize(colours["vmin"], colours["vmax"]), colours["cmap"])
    bar = axes.figure.colorbar(scale, cax=axes, orientation="horizontal")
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
        both_ways[first, second], [f"{a}\n{b}" for a, b in zip(names[first], names[second], strict=True)]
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

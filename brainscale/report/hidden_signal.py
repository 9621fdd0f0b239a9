"""An example of pretraining's task: a held-out sample with part of it hidden, and the model's prediction."""

import numpy as np
import torch
from matplotlib.figure import Figure

from brainscale.data.units import spatial_clusters
from brainscale.inference.data_source import DataSource
from brainscale.inference.model_folder import Trained
from brainscale.models.geometry import placed
from brainscale.models.inputs import Batch
from brainscale.models.masked import Masked, span_of
from brainscale.report.pictures import plain

# Units are hidden in clusters, as in training, since a voxel's neighbours would give it away.
_CLUSTERS = 400
_MOST_VALUES, _MOST_ROWS, _TRACES = 2**22, 200, 4


def hidden_values(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """Units × time: the second half of the sample, in a random half of the clusters."""
    assert batch.units is not None
    clusters = spatial_clusters(placed(batch.units), _CLUSTERS)
    is_chosen = rng.permutation(clusters.max() + 1) % 2 == 0
    time = batch.signal.shape[-1]
    return np.outer(is_chosen[clusters] & batch.present[0].numpy(), np.arange(time) >= time // 2)


def _carpets(figure: Figure, images: dict[str, np.ndarray], end: float, unit: str) -> None:
    limit = np.quantile(np.abs(images["recorded"]), 0.98) or 1
    for place, (title, values) in enumerate(images.items()):
        axes = figure.add_axes((0.03 + 0.18 * place, 0.15, 0.165, 0.76), facecolor="0.6")
        axes.imshow(
            values,
            cmap="RdBu_r",
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            interpolation="nearest",
            extent=(0, end, 0, 1),
        )
        axes.set(yticks=[], xlabel=unit, ylabel="" if place else "units, by system")
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=8)


def _traces(
    figure: Figure, recorded: np.ndarray, predicted: np.ndarray, names: list[str], step: float, unit: str
) -> None:
    times = step * np.arange(recorded.shape[1])
    panels = figure.add_gridspec(len(names), left=0.69, right=0.99, bottom=0.15, top=0.91).subplots(
        sharex=True, squeeze=False
    )[:, 0]
    for axes, name, truth, guess in zip(panels, names, recorded, predicted, strict=True):
        axes.plot(times, truth, color="0.5", linewidth=1, label="recorded")
        axes.plot(times, guess, color="#1f5fa8", linewidth=1.4, label="predicted while hidden")
        axes.set_ylabel(name, fontsize=7, rotation=0, ha="right", va="center")
        axes.set_yticks([])
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlabel(unit)
    panels[0].legend(fontsize=8, frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.95))


@torch.no_grad()
def hidden_signal(model: Trained, source: DataSource, index: int) -> Figure | None:
    """Draws the start of one sample. None where that is too large, or has nothing to hide."""
    assert isinstance(model.module, Masked)
    table, rng = source.units.table, np.random.default_rng(0)
    time = min(span_of(source.units.modality), _MOST_VALUES // len(table))
    if time < 2:
        return None
    batch = next(source.singly(np.array([index]))).between(0, time)
    hidden = hidden_values(batch, rng)
    if not hidden.any():
        return None
    recorded = batch.signal[0, 0].numpy()
    predicted = model.module.predict(batch, torch.from_numpy(hidden))[0, 0].numpy()

    seconds = source.seconds[index]
    step, unit = (1.0, "time points") if np.isnan(seconds) else (seconds, "seconds")
    rows = np.argsort(table.system.to_numpy(str), kind="stable")[:: -(-len(table) // _MOST_ROWS)]
    images = {
        "recorded": recorded[rows],
        "given to the model": np.where(hidden, np.nan, recorded)[rows],
        "filled in by the model": np.where(hidden, predicted, recorded)[rows],
    }
    shown = rng.permutation(np.flatnonzero(hidden.any(1)))[:_TRACES]
    names = [f"{plain(table.name.iloc[row])}\n{plain(table.system.iloc[row])}" for row in shown]
    figure = Figure((10, 3.2))
    _carpets(figure, images, step * recorded.shape[1], unit)
    _traces(figure, recorded[shown], np.where(hidden, predicted, np.nan)[shown], names, step, unit)
    return figure

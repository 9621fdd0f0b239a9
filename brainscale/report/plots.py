"""The report's plots of training and of test predictions."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from brainscale.evaluation.scores import outputs_of
from brainscale.report.pictures import plain
from brainscale.training.run_folder import Line

_COLOURS = {"model": "#1f5fa8", "baseline": "#8a8a8a", "covariates": "#d08a2e"}
_MOST_POINTS, _MOST_NUMBERS = 1000, 12


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((count * width, height), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, panels


def _skill(axes: Axes, tables: list[pd.DataFrame]) -> None:
    curves = {"validation_skill": ("model", "model"), "validation_linear_skill": ("linear", "baseline")}
    for table in tables:
        for column in table.columns.intersection(list(curves)):
            rows = table.dropna(subset=column)
            label, colour = curves[column]
            axes.plot(rows.step, rows[column], ".-", color=_COLOURS[colour], linewidth=1, label=label)
    axes.set(xlabel="step", ylabel="held-out skill")
    _legend(axes)


def _legend(axes: Axes) -> None:
    """With each label once."""
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    axes.legend(entries.values(), entries.keys(), fontsize=8, frameon=False)


def training(folds: list[tuple[list[Line], list[int]]]) -> Figure:
    """From each fold's lines and resumes."""
    has_skill = any("validation_skill" in line for lines, _ in folds for line in lines)
    figure, (loss, speed, *rest) = _panels(3, 3.2, 2.5) if has_skill else _panels(2, 4.6, 2.5)
    if has_skill:
        _skill(rest[0], [pd.DataFrame(lines) for lines, _ in folds])
    for lines, resumes in folds:
        table = pd.DataFrame(lines)
        means = table.groupby(np.arange(len(table)) * _MOST_POINTS // max(len(table), _MOST_POINTS)).mean()
        style = {
            "color": _COLOURS["model"],
            "linewidth": 1,
            "alpha": len(folds) ** -0.5,
            "marker": "." * (len(table) == 1),
        }
        loss.plot(means.step, means.loss, label="training", **style)
        speed.plot(means.step, means.samples_per_second, **style)
        if "validation_loss" in table:
            rows = table.dropna(subset="validation_loss")
            loss.plot(
                rows.step,
                rows.validation_loss,
                ".-",
                color=_COLOURS["covariates"],
                linewidth=1,
                label="validation",
            )
        for step in resumes:
            for axes in (loss, speed):
                axes.axvline(step + 0.5, color="#b3362b", linestyle=":", linewidth=1.2, label="resumed")
    # One spike would flatten the curves.
    top = np.quantile([line["loss"] for lines, _ in folds for line in lines], 0.99)
    top = max([top, *(line.get("validation_loss", top) for lines, _ in folds for line in lines)])
    if loss.get_ylim()[1] > 2 * top > 0:
        loss.set_ylim(min(0, loss.dataLim.ymin), 1.2 * top)
    _legend(loss)
    loss.set(xlabel="step", ylabel="loss")
    speed.set(xlabel="step", ylabel="samples per second", ylim=(0, None))
    return figure


def _scatter(tables: dict[str, pd.DataFrame]) -> Figure:
    figure, panels = _panels(len(tables), 3.1, 3.1)
    values = pd.concat(table[["target", "prediction"]].astype(float) for table in tables.values())
    for axes, (method, table) in zip(panels, tables.items(), strict=True):
        axes.plot(*[[values.min(axis=None), values.max(axis=None)]] * 2, color="0.75", linewidth=1)
        axes.scatter(
            table.target.astype(float),
            table.prediction.astype(float),
            10,
            _COLOURS[method],
            alpha=0.6,
            linewidths=0,
        )
        axes.set(xlabel="true", ylabel="predicted", title=method)
    return figure


def _confusion(axes: Axes, table: pd.DataFrame, classes: list[str], title: str) -> None:
    counts = (
        pd.crosstab(table.target, table.prediction)
        .reindex(index=classes, columns=classes, fill_value=0)
        .to_numpy()
    )
    axes.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max())
    axes.set(xlabel="predicted", ylabel="true", title=title)
    if len(classes) <= _MOST_NUMBERS:
        names = list(map(plain, classes))
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        for (row, column), count in np.ndenumerate(counts):
            axes.text(column, row, str(count), ha="center", va="center", fontsize=8)


def predictions(tables: dict[str, pd.DataFrame], classes: list[str] | None, positive: int | None) -> Figure:
    """From each method's table."""
    if classes is None:
        return _scatter(tables)
    if positive is None:
        figure, panels = _panels(2, 4.2, 4)
        for axes, method in zip(panels, tables, strict=False):
            _confusion(axes, tables[method], classes, method)
        return figure
    figure, (roc, precision, confusion) = _panels(3, 3.1, 3.1)
    roc.plot([0, 1], [0, 1], color="0.85", linewidth=1)
    for method, table in tables.items():
        truth, chances = table.target == classes[positive], outputs_of(table, classes)[:, positive]
        if 0 < truth.sum() < len(truth):
            style: dict = {"color": _COLOURS[method], "label": method, "zorder": 2 + (method == "model")}
            roc.plot(*roc_curve(truth, chances)[:2], **style)
            precision.plot(*precision_recall_curve(truth, chances)[1::-1], drawstyle="steps-post", **style)
    roc.set(
        xlabel="false positive rate", ylabel="true positive rate", title=f"ROC for {plain(classes[positive])}"
    )
    precision.set(xlabel="recall", ylabel="precision", ylim=(0, 1.04))
    roc.legend(fontsize=8, frameon=False, loc="lower right")
    _confusion(confusion, tables["model"], classes, "model")
    return figure


def histograms(measures: pd.DataFrame, flagged: pd.DataFrame) -> Figure:
    """A panel for each column that varies, with a mark at each flagged value."""
    varies = measures.nunique() > 1
    measures = measures.loc[:, varies] if varies.any() else measures
    figure, panels = _panels(len(measures.columns), 9.6 / max(len(measures.columns), 3), 2.4)
    for axes, (name, values) in zip(panels, measures.items(), strict=True):
        axes.hist(values.dropna().round(6), 30, color=_COLOURS["model"])
        marked = values[flagged[name]]
        axes.plot(marked, np.zeros(len(marked)), "^", color="#b3362b", clip_on=False, in_layout=False)
        axes.set_xlabel(plain(name), fontsize=9)
    panels[0].set_ylabel("recordings")
    return figure

"""Attribution over the time of a trial, as a table and a picture."""

import pandas as pd
from matplotlib.figure import Figure

from brainscale.recordings.tables import to_tsv
from brainscale.report.pictures import png
from brainscale.storage import outputs


def time_figure(table: pd.DataFrame) -> Figure:
    figure = Figure((6.4, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.stairs(table.attribution, [*table.start, table.end.iloc[-1]], fill=True, color="#1f5fa8")
    axes.axhline(0, color="0.3", linewidth=0.8)
    axes.set(xlabel="seconds from the start of the window", ylabel="evidence lost")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def write_time_course(name: str, table: pd.DataFrame, answer: str) -> list[str]:
    """`name` is that of the maps, without an ending. Returns the files' URLs."""
    files = {f"{name}-time.tsv": to_tsv(table), f"{name}-time.png": png(time_figure(table), f"Of {answer}")}
    for url, data in files.items():
        outputs.write(url, data, "explain")
    return list(files)

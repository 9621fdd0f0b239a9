"""Writing what `explain` finds."""

import gzip
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brainscale.recordings.formats import AXES, Units
from brainscale.recordings.tables import to_tsv
from brainscale.report.pictures import connection_map, png, unit_map
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs

# Values on the units or their connections: as a table, a picture, and an image in the data's own format.

_ENDINGS = (".tsv", ".png", ".nii.gz", ".dscalar.nii", ".pscalar.nii", ".nii")


def component_table(table: pd.DataFrame, component: np.ndarray) -> pd.DataFrame:
    """Each component's name and main system. One of a single unit has that unit's name."""
    members = table.groupby(component)
    system = members.system.agg(lambda systems: systems.mode().iloc[0])
    numbered = system + "-" + (system.groupby(system).cumcount() + 1).astype("str")
    return pd.DataFrame(
        {"component": members.name.first().where(members.size() == 1, numbered), "system": system}
    )


def _image(values: np.ndarray, units: Units, ending: str) -> dict[str, bytes]:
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


def _ending(out: str) -> str:
    return next((each for each in _ENDINGS if out.lower().endswith(each)), "")


def check_replaceable(out: str) -> None:
    """Only earlier maps are replaced, and never a recording of the same name."""
    name = out[: len(out) - len(_ending(out))]
    for ending in _ENDINGS:
        outputs.check_replaceable(name + ending, "explain")


def write_maps(
    out: str, values: np.ndarray, units: Units, component: np.ndarray | None, answer: str
) -> list[str]:
    """Writes a map of units or, with each unit's `component`, of connections. Returns the files' URLs.

    `out` gives the files their common name, and may have the ending of one. `answer` says whose map it is.
    """
    ending = _ending(out)
    if component is not None:
        components = component_table(units.table, component)
        centres = components.join(units.table[AXES].groupby(component).mean())
        centres = centres.assign(name=centres.component, **units.table.filter(["type"]).iloc[0])
        cells = pd.DataFrame(values, columns=components.component.to_numpy())
        files = {
            ".tsv": to_tsv(pd.concat([components, cells], axis=1)),
            ".png": png(connection_map(replace(units, table=centres), values), f"Of {answer}"),
        }
    else:
        files = {
            ".tsv": to_tsv(units.table.assign(attribution=values)),
            ".png": png(unit_map(units, values, "attribution"), f"Of {answer}"),
        }
        files |= _image(values, units, ending)
    urls = [out[: len(out) - len(ending)] + each for each in files]
    for url, data in zip(urls, files.values(), strict=True):
        storage.write(url, data)
    return urls


# Attribution over the time of a trial, as a table and a picture.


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

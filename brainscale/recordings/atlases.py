"""Atlases and functional systems."""

import logging
import re

import numpy as np
import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.formats import Units, blamed_on, locate
from brainscale.recordings.tables import (
    as_text,
    canonical,
    find_column,
    is_workbook,
    label_key,
    labels,
    numbers,
    read_bytes,
    read_table,
    require_column,
    sheets,
)
from brainscale.runtime import storage

log = logging.getLogger(__name__)


# The names of an atlas's labels, and the functional systems that Schaefer's and Yeo's names stand for.

# In the order of the labels in Yeo's seven-network image.
_YEO = {
    "Vis": "visual",
    "SomMot": "somatomotor",
    "DorsAttn": "dorsal_attention",
    "SalVentAttn": "ventral_attention",
    "Limbic": "limbic",
    "Cont": "frontoparietal",
    "Default": "default",
}
_LOOKUP_LINE = re.compile(r"\s*(\d+)[ \t]+(\S.*)")
INDEX_COLUMNS = ("index", "id", "roi_label", "label_id", "roi_id", "roi_number", "number", "label", "roi")
NAME_COLUMNS = ("name", "roi_name", "region_name", "label_name", "region", "parcel", "label", "roi")


def network(name: str) -> str | None:
    """The system in a name such as 7Networks_LH_Vis_1, 17Networks_RH_ContA_IPS_2 or 7Networks_3."""
    if schaefer := re.match(r"(1?7)Networks_[LR]H_([A-Za-z]+)", name):
        return _YEO.get(schaefer[2], schaefer[2]) if schaefer[1] == "7" else schaefer[2]
    yeo = re.fullmatch(r"7Networks_([1-7])", name)
    return list(_YEO.values())[int(yeo[1]) - 1] if yeo else None


def _table_beside(url: str) -> str | None:
    """The table with the image's name, or with the start of it, as Schaefer's atlases are shipped."""
    folder, image = url.rsplit("/", 1)
    tables = [name for name in storage.names(folder) if name.endswith((".tsv", ".txt"))]
    fitting = [name for name in tables if image.startswith((f"{name[:-4]}.", f"{name[:-4]}_"))]
    return storage.join(folder, max(fitting, key=len)) if fitting else None


def _lookup_name(row: re.Match[str]) -> str:
    """A name may hold single spaces. Unless tabs set it apart, the numbers after it are its colour."""
    name = re.split(r"\t| {2,}", row[2])[0].strip()
    return re.sub(r"( \d+){3,}$" if "\t" in row[0] else r"( \d+)+$", "", name)


def _lines(url: str) -> list[str]:
    data = read_bytes(url)
    if is_workbook(data):
        return ["\t".join(cells) for rows in sheets(data, url)[:1] for _, cells in rows]
    return as_text(data, url).splitlines()


def bare_list(url: str) -> list[str] | None:
    """The entries of a file that lists only names or only numbers, with no header."""
    lines = [line.strip(' \t,;"') for line in _lines(url) if line.strip(" \t,;") and line[0] != "#"]
    if len(lines) == 1:
        lines = re.split(r'"?\s*[,;\t]\s*"?|(?<=\d) +(?=\d)', lines[0])
    if not lines or any(re.search(r"[,;\t|]", line) or _LOOKUP_LINE.match(line) for line in lines):
        return None
    are_numbers = [bool(re.fullmatch(r"\d+(\.0*)?|\d\.\d+e\+\d+", line)) for line in lines]
    if len(lines) > 1 and all(are_numbers[1:]):  # perhaps under a heading
        return [
            str(round(float(line))) for line, is_number in zip(lines, are_numbers, strict=True) if is_number
        ]
    has_header = any({canonical(word) for word in line.split()} & set(NAME_COLUMNS[:4]) for line in lines[:3])
    return None if has_header or canonical(lines[0]) in NAME_COLUMNS else lines


def _in_order(url: str, names: list[str], labels: np.ndarray) -> dict[int, str]:
    if len(names) == len(labels) + 1 and canonical(names[0]) in ("background", "unknown", "???"):
        names = names[1:]
    if len(names) != len(labels):
        raise UserError(
            f"units.table: {url} lists {len(names)} names, and the atlas has {len(labels)} labels. "
            "Use a table of `index` and `name`."
        )
    return dict(zip(labels.tolist(), names, strict=True))


def _read_names(url: str, in_image: np.ndarray) -> dict[int, str]:
    """In the table's order. Names with no numbers go to the image's labels in theirs."""
    if bare := bare_list(url):
        return {int(name): name for name in bare} if bare[0].isdecimal() else _in_order(url, bare, in_image)
    lines = enumerate(_lines(url), 1)
    rows = {number: _LOOKUP_LINE.match(line) for number, line in lines if line.strip() and line[0] != "#"}
    # A FreeSurfer lookup table has comments, but no header.
    if next(iter(rows.values()), None):
        found = {number: (row[1], _lookup_name(row)) for number, row in rows.items() if row}
        table = pd.DataFrame.from_dict(found, orient="index", columns=["index", "name"])
    else:
        table = read_table(url, NAME_COLUMNS)
        if not (index := next(filter(None, (find_column(table, name) for name in INDEX_COLUMNS)), None)):
            return _in_order(url, table.name.dropna().tolist(), in_image)
        table = table[[index, "name"]].set_axis(["index", "name"], axis=1).dropna(subset="index")
    labels = numbers(table["index"], f"{url}, line")
    if len(bad := table["index"][labels.duplicated() | (labels % 1 != 0)]):
        raise UserError(
            f"{url}, line {bad.index[0]}: label {bad.iloc[0]} is repeated or is not whole. "
            "Give each label of the image one row."
        )
    return dict(zip(labels.astype(int), table.name.fillna(table["index"]), strict=True))


def listed_labels(table_url: str, in_image: np.ndarray, image_url: str) -> np.ndarray:
    """The labels of ready-made time series: the table's, unless it is a lookup table for many atlases."""
    listed = np.array([label for label in _read_names(table_url, in_image) if label])
    if 2 * np.isin(listed, in_image).sum() <= len(listed) and not np.isin(in_image, listed).all():
        raise UserError(f"units.table: most labels in {table_url} are not in {image_url}. Use its own table.")
    # A small parcel can vanish when an atlas is resampled.
    return listed if np.isin(listed, in_image).mean() > 0.9 or bare_list(table_url) else in_image


def label_names(image_url: str, labels: np.ndarray, table_url: str | None = None) -> list[str]:
    names = _read_names(table_url, labels) if table_url else {}
    # A bare list of numbers names nothing.
    if all(name == str(label) for label, name in names.items()) and (beside := _table_beside(image_url)):
        table_url, names = beside, _read_names(beside, labels)
    if any(name != str(label) for label, name in names.items()):
        if unnamed := [label for label in labels.tolist() if label not in names]:
            raise UserError(
                f"{table_url} has no name for label {unnamed[0]} of {image_url}. "
                "Name a table that has them all in units.table."
            )
        return [names[label] for label in labels.tolist()]
    # Yeo's 17-network images have further labels, and "17" in their names.
    is_yeo7 = re.search(r"(?i)yeo(2011)?[_-]?7(?!\d)", image_url.rsplit("/")[-1]) and labels.max() <= len(
        _YEO
    )
    return [f"7Networks_{label}" if is_yeo7 else str(label) for label in labels.tolist()]


# Each unit's functional system.


def given_systems(spec: Spec, units: Units) -> pd.Series:
    """From `units.systems`, else the unit table, else the units' names. Blank where none of them says."""
    if not spec.units.systems:
        names = units.table.name
        return units.table.system.fillna(names[names.str.contains("Networks_")].map(network).astype("str"))
    url = locate(spec, spec.units.systems)
    with blamed_on(url):
        names = (
            _from_image(url, units)
            if url.lower().endswith((".nii", ".nii.gz", ".head"))
            else _from_table(url, units)
        )
    if names.isna().all():
        raise UserError(f"units.systems: {url} labels none of the units. Use one that is made for them.")
    return names.map({name: network(name) or name for name in names.dropna().unique()}).astype("str")


def _from_table(url: str, units: Units) -> pd.Series:
    table = read_table(url, ["name"]).dropna(subset="name")
    listed, wanted = table.name.map(label_key), units.table.name.map(label_key)
    if len(repeated := table.name[listed.duplicated()]):
        raise UserError(f"{url}, line {repeated.index[0]}: {repeated.iloc[0]} is listed twice. Keep one.")
    unused, unlisted = table.name[~listed.isin(wanted)], units.table.name[~wanted.isin(listed)]
    # Either alone is usual. Both together suggest a misspelt name.
    if len(unused) and 0 < len(unlisted) < len(wanted):
        log.warning(
            f"{url}, line {unused.index[0]}: no unit is named {unused.iloc[0]!r}, and {len(unlisted)} "
            f"unit(s), such as {unlisted.iloc[0]!r}, have no row. Their systems will come from positions."
        )
    return wanted.map(labels(require_column(table, "system", url)).set_axis(listed))


def _from_image(url: str, units: Units) -> pd.Series:
    from brainscale.recordings.formats import surfaces, volumes

    if url.lower().endswith(".dlabel.nii"):
        found, names = surfaces.labels_of_units(url, units)
    else:
        found = volumes.labels_of_units(url, units)
        used = np.unique(found[found != 0])
        names = dict(zip(used.tolist(), label_names(url, used), strict=True)) if len(used) else {}
    return pd.Series(found).where(found != 0).map(names)

"""Recognising recordings by content, and telling two versions of a store apart."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from brainscale.data.fingerprints import fingerprints, first_copies
from brainscale.data.store import Store
from brainscale.data.versions import changes
from tests.support.cohorts import build, series_cohort, write


@pytest.fixture
def spec(tmp_path):
    return series_cohort(tmp_path, subjects=4)


def copies(*stores):
    return first_copies(fingerprints(stores)).tolist()


def as_released(store):
    tables = {name: entry for name, entry in store.manifest["tables"].items() if name != "fingerprints"}
    return Store(store.url, store.manifest | {"tables": tables})


def test_a_file_is_recognised_under_another_id_name_cleaning_and_windows(tmp_path, spec):
    shutil.copy(tmp_path / "raw/sub-01.npy", tmp_path / "raw/sub-77.npy")
    other = build(
        spec,
        store=str(tmp_path / "other"),
        source={"dataset": "two"},
        clean={"detrend": False},
        windows={"length": 5},
        zarr=False,
    )
    assert copies(build(spec), other) == [0, 1, 2, 3, 1] * 2


def test_values_are_recognised_in_another_format_and_order_of_units(tmp_path, spec):
    for path in sorted(tmp_path.glob("raw/*.npy")):
        np.savetxt(path.with_suffix(".csv"), np.load(path)[:, ::-1], delimiter=",")
    other = build(
        spec, store=str(tmp_path / "other"), source={"recordings": "*.csv"}, clean={"detrend": False}
    )
    assert copies(build(spec), other) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("zarr", [True, False])
def test_a_store_without_fingerprints_is_recognised_by_its_cleaned_signals(spec, zarr):
    store = build(spec, zarr=zarr)
    assert copies(as_released(store), store) == [0, 1, 2, 3] * 2


def test_changes_are_counted_by_kind(spec):
    first, raw = build(spec), Path(spec["source"]["root"])
    assert not changes(first, build(spec))
    people = (raw / "participants.tsv").read_text()
    write(raw / "participants.tsv", people.replace("\ta\t", "\tc\t").replace("\nsub-01", ".5\nsub-01"))
    found = changes(first, build(spec))
    assert found.only_labels and found.relabelled == {"group": 2, "age": 1}

    np.save(raw / "sub-00.npy", np.load(raw / "sub-00.npy")[::-1])
    (raw / "sub-01.npy").rename(raw / "sub-09.npy")
    found = changes(first, build(spec))
    assert (found.replaced, found.removed, found.added) == (["sub-00.npy"], ["sub-01.npy"], ["sub-09.npy"])
    assert not found.only_labels and found.relabelled == {"group": 1}

"""The tables that name an atlas's labels, the units' systems, and a file's channels."""

import logging

import numpy as np
import pytest

from brainscale.errors import UserError
from brainscale.recordings.atlases import label_names
from tests.support.cohorts import build, plan, series_cohort, write
from tests.support.formats import digital, save_edf, spec_for


def names(tmp_path, text):
    return label_names("atlas.nii", np.array([1, 2]), write(tmp_path / "names.txt", text))


@pytest.mark.parametrize(
    "text",
    [
        "1\tdefault A\t120\t18\t131\t0\n2\tdefault B\t120\t18\t132\t0\n",
        "# colours\r1 default A 120 18 131 0\r2   default B     120  18 132 0\r",
        "1 default A 2001\n\n2 default B 2002\n",
        "index;name\n1.0;default A\n2.0;default B\n",
    ],
)
def test_a_label_keeps_its_whole_name(tmp_path, text):
    assert names(tmp_path, text) == ["default A", "default B"]


def test_tabs_keep_a_number_in_the_name(tmp_path):
    assert names(tmp_path, "1\tnetwork 1\n2\tnetwork 2\t0\t0\t0\n") == ["network 1", "network 2"]


@pytest.mark.parametrize("text", ["index,name\n1,a\n1,b\n2,c", "index,name\n1,a\n2.5,b", "1 a\n2 b\n2 c"])
def test_a_label_that_could_take_the_wrong_name_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"names\.txt, line 3: label"):
        names(tmp_path, text)


def test_systems_match_other_forms_of_a_name_and_a_misspelling_is_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("brainscale"), "propagate", True)
    spec = series_cohort(tmp_path, subjects=2, units=3)
    write(tmp_path / "raw/units.tsv", "name\tsystem\nleft cuneus\t\nprécuneus\t\ninsula\t\n")
    write(tmp_path / "raw/systems.tsv", "name\tsystem\nLeft\xa0cuneus\ta\npre\u0301cuneus\tb\ninsla\tc\n")
    assert plan(spec, units={"systems": "systems.tsv"}).units.table.system[:2].tolist() == ["a", "b"]
    assert "line 4: no unit is named 'insla'" in caplog.text


def test_a_channels_table_applies_however_it_spells_the_names(tmp_path):
    signals = [(f"EEG {name}-REF", digital(i, 200)) for i, name in enumerate(["FP1", "T3", "CZ", "O1"])]
    save_edf(tmp_path / "sub-1_eeg.edf", signals, 2)
    write(tmp_path / "sub-1_channels.tsv", "Name,Type,Status\nT7,EEG,BAD\nCz,EOG,n/a\n")
    store = build(spec := spec_for(tmp_path, "*.edf"))
    assert dict(zip(store.units.name, store[0].present, strict=True)) == {
        "Fp1": True,
        "T7": False,
        "O1": True,
    }
    write(tmp_path / "sub-1_channels.tsv", "name\tstatus\nE1\tbad\n")
    with pytest.raises(UserError, match="names no channel"):
        plan(spec)

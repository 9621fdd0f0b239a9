import shutil

import numpy as np
import pytest

from brainscale.report.quality import measures_of, outlying
from tests.support.cohorts import build, series_cohort, voxel_cohort
from tests.support.commands import invoke
from tests.support.formats import confounds, save_confounds


def test_the_quality_page_finds_a_spike_missing_units_and_a_copy(tmp_path, monkeypatch):
    spec = series_cohort(tmp_path)
    rng = np.random.default_rng(0)
    for number in range(24):
        series = np.sin(np.arange(200) / 5)[:, None] * np.linspace(-2, 2, 13) + rng.normal(0, 0.5, (200, 13))
        series[100] += 10 * (number == 7)
        series[:, :3] *= number != 9
        np.save(tmp_path / f"raw/sub-{number:02d}.npy", series)
    shutil.copy(tmp_path / "raw/sub-00.npy", tmp_path / "raw/sub-23.npy")
    store = build(spec)
    measures, lacking = measures_of(store)
    flagged = outlying(measures)
    assert flagged.index[flagged["DVARS, largest"]].tolist() == [7]
    assert flagged.index[flagged["missing units"]].tolist() == [9]
    assert lacking == pytest.approx([1 / 24] * 3 + [0] * 10)

    monkeypatch.chdir(tmp_path)
    invoke("report", store.url)
    page = (tmp_path / "store-quality.html").read_text()
    assert "<td>sub-07.npy</td>" in page and "<th>sub-23.npy</th><td>sub-00.npy</td>" in page


def test_motion_comes_from_the_confounds_while_they_can_be_read(tmp_path):
    spec = voxel_cohort(tmp_path)
    for number in (1, 2):
        path = tmp_path / f"raw/sub-0{number}/func/sub-0{number}_task-a_desc-confounds_timeseries.tsv"
        save_confounds(path, confounds()[:40].assign(framewise_displacement=number / 10))
    store = build(spec, clean={"confounds": ["trans_x"]})
    assert measures_of(store)[0].mean_fd.tolist() == pytest.approx([0.1, 0.2])
    shutil.rmtree(tmp_path / "raw")
    assert "mean_fd" not in measures_of(store)[0]

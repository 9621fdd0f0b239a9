"""Which side is which, and what a reader is told."""

import numpy as np
import pandas as pd
import pytest

from brainscale.report import pictures, plots
from tests.support.cohorts import AFFINE, bold, build, save_image, voxel_cohort


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_voxel_on_the_right_is_drawn_there_and_named_by_its_place(tmp_path, mirrored):
    spec = voxel_cohort(tmp_path, subjects=1)
    affine = np.diag([-1, 1, 1, 1]) @ AFFINE if mirrored else AFFINE
    save_image(next(tmp_path.glob("raw/*/func/*")), bold(), affine)
    save_image(tmp_path / "raw/mask.nii.gz", np.ones((5, 6, 4), np.uint8), affine)
    units = pictures.units_of(build(spec))
    values = (units.table[["x", "y", "z"]] == [6, -9, 0]).all(axis=1).to_numpy(float)
    brain, _, bars = pictures.unit_map(units, values, "attribution").axes
    from_above = brain.child_axes[2]
    assert (from_above.get_title(), from_above.get_title("right")) == ("from above", "R")
    # One empty cell lies around the mask, and rows run from the back to the front.
    assert np.argwhere(from_above.images[0].get_array() == 1).tolist() == [[1, 5]]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["6, -9, 0"]


def test_each_measure_that_varies_has_its_name_inside_the_picture():
    measures = pd.DataFrame({"missing units": [0, 0, 0], "DVARS": [1, 1, 9.0], "likeness": [0.7, 0.8, 0.9]})
    figure = plots.histograms(measures, measures > 5)
    figure.draw_without_rendering()
    labels = [axes.xaxis.label for axes in figure.axes]
    assert [label.get_text() for label in labels] == ["DVARS", "likeness"]
    assert all(label.get_window_extent().y0 >= 0 for label in labels)

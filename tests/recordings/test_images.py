import json

import nibabel as nib
import numpy as np
import pytest
from nilearn.maskers import NiftiMasker

from brainscale.errors import UserError
from tests.support.cohorts import AFFINE, RAW, bold, build, plan, save_image, voxel_cohort, write

RUN = "raw/sub-01/func/sub-01_task-a_bold.nii.gz"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def spec(tmp_path):
    return voxel_cohort(tmp_path, subjects=1) | {"float16": False}


def by_nilearn(image, mask, **settings):
    settings = {"detrend": True, "standardize": "zscore_sample"} | settings
    image = nib.load(image)
    exact = nib.Nifti1Image(image.get_fdata(), image.affine)
    return NiftiMasker(str(mask), t_r=2.0, **settings).fit_transform(exact).T


@pytest.mark.parametrize(
    "clean",
    [{}, {"detrend": False}, {"high_pass": 0.02, "low_pass": 0.1}, {"detrend": False, "standardize": False}],
)
def test_cleaned_values_equal_nilearns(tmp_path, spec, clean):
    settings = clean | ({"standardize": None} if "standardize" in clean else {})
    expected = by_nilearn(tmp_path / RUN, tmp_path / "raw/mask.nii.gz", **settings)
    np.testing.assert_allclose(build(spec, clean=clean).recording(0), expected, atol=1e-5, rtol=1e-6)


def test_haxby_equals_nilearn(tmp_path, shared_data):
    root = shared_data / "haxby"
    source = {"root": str(root), "recordings": "sub-*/func/*_bold.nii.gz"}
    spec = {"store": str(tmp_path), "source": source, "units": {"mask": "derivatives/mask.nii.gz"}}
    store = build(spec, windows={"length": 9, "at": "events"})
    expected = by_nilearn(root / store.recordings.path[4], root / "derivatives/mask.nii.gz")
    np.testing.assert_allclose(store.recording(4), expected, rtol=2**-11, atol=1e-6)  # float16's rounding
    assert store.samples.trial_type.value_counts().tolist() == [12] * 8
    assert store.recordings.fold.tolist() == [0, 1, 2, 3] * 3
    assert store.samples.start[:3].tolist() == [6, 21, 35]


def test_one_scale_per_recording_keeps_the_units_relative_sizes(spec):
    raw, scaled = (build(spec, clean={"standardize": how}).recording(0) for how in (False, "recording"))
    np.testing.assert_allclose(scaled * np.sqrt(raw.var(1, ddof=1).mean()), raw, atol=1e-3)


@pytest.mark.parametrize("orientation", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [1, -1], [0, 1]]])
def test_the_images_orientation_changes_neither_values_nor_order(tmp_path, spec, orientation):
    expected = build(spec).recording(0)
    turned = nib.load(tmp_path / RUN).as_reoriented(np.array(orientation))
    save_image(tmp_path / RUN, turned.get_fdata(), turned.affine)
    np.testing.assert_array_equal(build(spec).recording(0), expected)


def test_a_mask_on_another_grid_is_sampled_as_nilearn_does(tmp_path, spec):
    finer = AFFINE @ np.array([[-0.7, 0, 0, 3.2], [0, 0.7, 0, 0.9], [0, 0, 0.7, 0.6], [0, 0, 0, 1]])
    save_image(tmp_path / "raw/mask.nii.gz", np.ones((4, 5, 3), np.uint8), finer)
    expected = by_nilearn(tmp_path / RUN, tmp_path / "raw/mask.nii.gz")
    np.testing.assert_allclose(build(spec).recording(0), expected, atol=1e-3)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_scaled_big_endian_integers_give_nibabels_values(tmp_path, spec, kind, name):
    image = kind(bold(), AFFINE, kind.header_class(endianness=">"))
    image.set_data_dtype(">i2")
    nib.save(image, path := tmp_path / f"raw/sub-02_{name}")
    saved, mask = nib.load(path), nib.load(tmp_path / "raw/mask.nii.gz").get_fdata() > 0
    assert saved.dataobj.slope != 1 and saved.header.endianness == ">"
    store = build(spec, source={"recordings": path.name}, clean=RAW)
    np.testing.assert_allclose(store.recording(0), saved.get_fdata()[mask], rtol=1e-7)


def test_units_without_a_signal_of_their_own_are_missing(tmp_path, spec):
    values, brain = bold(), np.ones((5, 6, 4), np.uint8)
    values[1, 1, 1], values[1, 1, 2, 7], values[1, 1, 3], brain[1, 2, 1] = 5, np.nan, np.arange(40), 0
    save_image(tmp_path / RUN, values)
    save_image(tmp_path / RUN.replace("bold", "desc-brain_mask"), brain)
    store = build(spec)
    sample = store[0]
    assert np.flatnonzero(~sample.present).tolist() == [0, 1, 2, 3] and store.recordings.missing_units[0] == 4
    assert not sample.signal[0, :4].any() and np.isfinite(sample.signal).all()
    assert (sample.neighbours[0, :4] == -1).all() and not np.isin(sample.neighbours, range(4)).any()


def test_a_tiny_signal_is_scaled_like_any_other(tmp_path, spec):
    expected = build(spec).recording(0)
    save_image(tmp_path / RUN, bold(1).astype(float) * 1e-20)
    np.testing.assert_allclose(build(spec).recording(0), expected, atol=1e-5)


def test_the_repetition_time_comes_from_spec_then_sidecar_then_header(tmp_path, spec):
    def seconds(**source):
        return plan(spec, source=source).recordings.repetition_time[0]

    save_image(tmp_path / RUN, bold(), seconds=800, unit="msec")
    assert seconds() == 0.8
    for unusable in ({"seconds": 0}, {"seconds": 2000}, {"seconds": 1, "unit": "unknown"}):
        save_image(tmp_path / RUN, bold(), **unusable)
        with pytest.raises(UserError, match="no usable repetition time"):
            plan(spec, windows={"length": "10s"})
    write(tmp_path / "raw/task-a_bold.json", json.dumps({"RepetitionTime": 1.5}))
    write(tmp_path / "raw/task-b_bold.json", json.dumps({"RepetitionTime": 9}))
    assert seconds() == 1.5
    write(tmp_path / RUN.replace("nii.gz", "json"), json.dumps({"RepetitionTime": 1.25}))
    assert (seconds(), seconds(repetition_time="3")) == (1.25, 3)
    with pytest.raises(UserError, match="in seconds"):
        seconds(repetition_time=2000)


def test_systems_come_from_a_label_image_on_any_grid(tmp_path, spec):
    flipped = (
        np.diag([-9.0, 30, 30, 1])
        + np.outer([4.5, 0, 0, 0], [0, 0, 0, 1])
        + np.outer([-2, 0, 0, 0], [0, 0, 0, 1])
    )
    save_image(tmp_path / "raw/systems.nii", np.array([[[7]], [[0]]], np.int16), flipped)
    units = plan(spec, units={"systems": "systems.nii"}).units.table
    assert (units.system == np.where(units.x >= 0, "7", units.system[0])).all() and units.system[0] != "7"


@pytest.mark.parametrize(
    ("mask", "values", "shift", "source", "message"),
    [
        ("mask.nii.gz", 1.0, 300, {}, "only 0% of mask.nii.gz lies inside"),
        ("mask.nii.gz", 0.0, 0, {}, "is empty"),
        ("mask.nii.gz", np.linspace(0, 1, 4), 0, {}, "holds fractions"),
        (
            "space-MNI152NLin6Asym_mask.nii",
            1.0,
            0,
            {"space": "T1w"},
            "MNI152NLin6Asym and T1w.*never registers",
        ),
        ("space-MNI152NLin6Asym_mask.nii", 1.0, 0, {}, "declares no space"),
        ("mni152", None, 0, {"space": "MNIInfant"}, "different spaces"),
        ("mni152", None, 0, {}, "declares no space"),
        ("mni152", None, 0, {"space": "T1w"}, "different spaces"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(tmp_path, spec, mask, values, shift, source, message):
    if values is not None:
        save_image(tmp_path / "raw" / mask, np.ones((5, 6, 4)) * values, AFFINE + shift * np.eye(4, k=3))
    with pytest.raises(UserError, match=message):
        plan(spec, units={"mask": mask}, source=source)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-6] + b"\0" * 6, lambda _: b"text"]
)
def test_a_damaged_image_is_named(tmp_path, spec, damage):
    write(tmp_path / RUN, damage((tmp_path / RUN).read_bytes()))
    with pytest.raises(UserError, match=r"sub-01_task-a_bold\.nii\.gz is not a readable NIfTI"):
        build(spec)

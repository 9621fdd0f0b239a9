"""Parcels, confounds, smoothing and resampling, against nilearn."""

import json

import nibabel as nib
import numpy as np
import pytest
from nilearn.interfaces.fmriprep import load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker, NiftiMasker

from brainscale.errors import UserError
from brainscale.recordings.formats import nifti
from tests.support.cohorts import AFFINE, RAW, bold, build, plan, save_image, write
from tests.support.formats import confounds, save_confounds, spec_for

RUN = "sub-1_task-a_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz"
CONFOUNDS = "sub-1_task-a_desc-confounds_timeseries.tsv"
CLEANING = {"detrend": True, "standardize": "zscore_sample", "t_r": 2.0}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def spec(tmp_path):
    save_image(tmp_path / RUN, bold(volumes=90).astype(float))
    save_image(tmp_path / "mask.nii", np.ones((5, 6, 4), np.uint8))
    save_confounds(tmp_path / CONFOUNDS, confounds(jolt=40))
    component = {"Mask": "combined", "Method": "aCompCor", "Retained": True}
    write(
        tmp_path / CONFOUNDS.replace(".tsv", ".json"),
        json.dumps({f"a_comp_cor_0{n}": component for n in range(2)}),
    )
    return spec_for(tmp_path, "*_bold.nii.gz", units={"mask": "mask.nii"})


@pytest.mark.parametrize("strategy", ["simple", "scrubbing", "compcor"])
@pytest.mark.parametrize("filters", [{}, {"low_pass": 0.1}])
def test_a_strategy_gives_nilearns_result(tmp_path, spec, strategy, filters):
    regressors, kept = load_confounds_strategy(str(tmp_path / RUN), strategy)
    masker = NiftiMasker(str(tmp_path / "mask.nii"), **CLEANING, **filters)
    expected = masker.fit_transform(tmp_path / RUN, confounds=regressors, sample_mask=kept)
    assert len(expected) == (87 if strategy == "scrubbing" else 88)
    np.testing.assert_allclose(
        build(spec, clean={"confounds": strategy, **filters})[0].signal[0], expected.T, atol=1e-4
    )


def test_columns_give_nilearns_result(tmp_path, spec):
    regressors = confounds()[
        ["csf", "trans_x_derivative1", "trans_y_derivative1", "trans_z_derivative1"]
    ].bfill()
    masker = NiftiMasker(str(tmp_path / "mask.nii"), **CLEANING)
    expected = masker.fit_transform(tmp_path / RUN, confounds=regressors, sample_mask=np.arange(2, 90))
    np.testing.assert_allclose(
        build(spec, clean={"confounds": ["CSF", "trans_*_derivative1", "motion_outlier*"]}).recording(0),
        expected.T,
        atol=1e-4,
    )


def test_dropped_volumes_keep_events_aligned(tmp_path, spec):
    write(
        tmp_path / "sub-1_task-a_events.tsv", "onset\ttrial_type\n0\tunsteady\n20\ta\n76\tscrubbed\n100\tb\n"
    )
    samples = plan(spec, clean={"confounds": "scrubbing"}, windows={"at": "events", "length": 5}).samples
    assert samples[["trial_type", "start"]].to_numpy().tolist() == [["a", 10 - 2], ["b", 50 - 3]]
    assert plan(spec, clean={"confounds": "scrubbing"}, windows={"length": 20}).samples.start.tolist() == [
        0,
        38,
        58,
    ]


def test_confounds_of_another_length_are_refused(tmp_path, spec):
    save_confounds(tmp_path / CONFOUNDS, confounds(89))
    with pytest.raises(UserError, match="89 rows, and its recording 90 volumes"):
        plan(spec, clean={"confounds": "simple"})


def test_where_selects_by_mean_head_motion(tmp_path, spec):
    save_image(tmp_path / RUN.replace("sub-1", "sub-2"), bold(volumes=90))
    save_confounds(tmp_path / CONFOUNDS.replace("sub-1", "sub-2"), confounds())
    save_image(tmp_path / RUN.replace("sub-1", "sub-3"), bold(volumes=90))
    planned = plan(spec, source={"where": {"mean_fd": ["< 0.15", ">=0"], "task": "!= b"}})
    assert planned.recordings.subject.tolist() == ["2"] and planned.recordings.mean_fd[0] == pytest.approx(
        0.1
    )
    assert "has no desc-confounds" in planned.failures[RUN.replace("sub-1", "sub-3")]
    assert planned.unselected[RUN].startswith("source.where: mean_fd is 0.")


def test_smoothing_equals_nilearns(tmp_path, spec):
    expected = NiftiMasker(str(tmp_path / "mask.nii"), smoothing_fwhm=5, **CLEANING).fit_transform(
        tmp_path / RUN
    )
    np.testing.assert_allclose(build(spec, clean={"smooth": 5}).recording(0), expected.T, atol=1e-4)


def test_coarser_voxels_are_means(spec):
    store = build(spec, units={"voxel_size": 6}, clean=RAW)
    assert len(store.units) == 3 * 3 * 2 and store.units.iloc[0].tolist()[1:4] == [-4.5, -7.5, -1.5]
    np.testing.assert_allclose(store.recording(0)[0], bold(volumes=90)[:2, :2, :2].mean((0, 1, 2)), rtol=1e-6)


def test_resampling_keeps_signals_and_events_in_time(tmp_path, spec):
    save_image(tmp_path / RUN, np.ones((5, 6, 4, 1)) * np.sin(0.1 * 2.0 * np.arange(90)) + 1000)
    write(tmp_path / "sub-1_task-a_events.tsv", "onset\tduration\n60\t30\n")
    store = build(spec, clean=RAW | {"resample": "3s"}, windows={"at": "events"})
    np.testing.assert_allclose(store[0].signal[0, 0] - 1000, np.sin(0.1 * np.arange(60, 90, 3)), atol=0.01)
    with pytest.raises(UserError, match="For a repetition time, write 2s"):
        plan(spec, clean={"resample": 2})


def test_parcel_means_equal_nilearns_and_an_empty_parcel_keeps_its_column(tmp_path, spec):
    labels = np.random.default_rng(0).choice([0, 3, 5, 9], (5, 6, 4)).astype(np.int16)
    labels[0, 0, 0] = 4
    atlas = nib.Nifti1Image(labels.repeat(3, 0), AFFINE @ np.diag([1 / 3, 1, 1, 1]) - np.eye(4, k=3))
    nib.save(atlas.as_reoriented(np.array([[0, -1], [1, 1], [2, 1]])), tmp_path / "atlas_2mm.nii")
    names = {
        3: "7Networks_LH_Vis_1",
        4: "7Networks_LH_Limbic_1",
        5: "17Networks_RH_ContA_IPS_1",
        9: "thalamus",
    }
    write(tmp_path / "atlas.txt", "".join(f"{label}\t{name}\t1\t2\t3\t0\n" for label, name in names.items()))
    expected = NiftiLabelsMasker(nib.Nifti1Image(labels, AFFINE), **CLEANING).fit_transform(tmp_path / RUN).T
    expected[1] = 0
    save_image(tmp_path / RUN.replace("preproc_bold", "brain_mask"), (labels != 4).astype(np.uint8))
    store = build(spec, units={"mask": None, "atlas": "atlas_2mm.nii"})
    np.testing.assert_allclose(store.recording(0), expected, atol=1e-5)
    assert store.units.name.tolist() == list(names.values())
    assert store.units.system.tolist() == ["visual", "limbic", "ContA", "cluster-1"]
    write(tmp_path / "systems.csv", "Name;System\nThalamus;deep\n")
    assert (
        plan(
            spec, units={"mask": None, "atlas": "atlas_2mm.nii", "systems": "systems.csv"}
        ).units.table.system[3]
        == "deep"
    )


def test_schaefers_names_agree_with_yeos_image(tmp_path, shared_data):
    atlas = str(shared_data / "atlases/Schaefer2018_100Parcels_7Networks_order_FSLMNI152_2mm.nii.gz")
    yeo = str(shared_data / "atlases/yeo7_liberal_2mm.nii.gz")
    save_image(tmp_path / RUN, bold(shape=(10, 12, 10)), np.c_[np.eye(4, 3) * 20, [-90, -126, -72, 1]])
    spec = spec_for(tmp_path, RUN)
    by_name, by_image = (
        plan(spec, units={"atlas": atlas, "systems": systems}).units.table for systems in (None, yeo)
    )
    assert by_name.system.nunique() == 7 and (by_name.system == by_image.system).mean() > 0.9
    assert ((by_name.x < 0) == by_name.name.str.contains("_LH_")).all()
    voxels = plan(spec, units={"mask": "mni152", "systems": yeo}).units.table
    assert len(voxels) > 235_000 and voxels.system.str.startswith("cluster").mean() == pytest.approx(
        0.44, abs=0.01
    )


@pytest.mark.parametrize("name", ["example4d.nii.gz", "example_nifti2.nii.gz", "functional.nii"])
def test_the_public_series_give_nibabels_values(tmp_path, shared_data, name):
    image = nib.load(shared_data / "formats/nifti" / name)
    mask = np.ptp(image.get_fdata(), axis=3) > 0
    mask &= np.cumsum(mask).reshape(mask.shape) % 7 == 0
    save_image(tmp_path / "mask.nii", mask.astype(np.uint8), image.affine)
    (tmp_path / f"sub-1_{name}").symlink_to(image.get_filename())
    store = build(spec_for(tmp_path, "sub-*", units={"mask": "mask.nii"}, clean=RAW))
    np.testing.assert_allclose(store.recording(0), image.get_fdata()[mask], rtol=1e-6)


def test_the_public_volumes_read_alike_in_every_orientation(shared_data):
    folder = shared_data / "formats/nifti"
    for reference, names in {"RAS.nii.gz": ["LAS.nii.gz", "SPR.nii.gz"], "anatomical.nii": []}.items():
        expected = nib.load(folder / reference)
        positions = nifti.Grid(expected.shape, expected.affine).positions()
        for name in [reference, *names]:
            values = nifti.sample(*nifti.read_volume(str(folder / name)), positions)
            np.testing.assert_allclose(values, expected.get_fdata().ravel("F"), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((9000, 9000, 9000, 3), "voxels per volume"), ((200, 200, 200, 30_000), "values, and the limit")],
)
def test_a_file_past_the_limits_is_refused_from_its_header(tmp_path, spec, shape, message):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    write(tmp_path / "sub-2_bold.nii", header.binaryblock + bytes(400))
    with pytest.raises(UserError, match=message):
        plan(spec, source={"recordings": "sub-2_bold.nii"})


def test_subjects_in_their_own_spaces_and_keys_for_other_formats_are_refused(tmp_path, spec):
    with pytest.raises(UserError, match=r"clean\.notch does not apply"):
        plan(spec, clean={"notch": 0.1})
    for subject in "12":
        save_image(tmp_path / f"sub-{subject}_space-T1w_bold.nii", bold())
    with pytest.raises(UserError, match="own space"):
        plan(spec, source={"recordings": "*T1w_bold.nii"})

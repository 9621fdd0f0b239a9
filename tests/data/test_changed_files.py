"""A store follows its sources, however they change."""

import json
import logging
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from brainscale import open_store
from brainscale.data import sharding, versions
from brainscale.data.versions import changes
from tests.formats.make import SPEC
from tests.support.cohorts import AFFINE, bold, build, merged, save_image, series_cohort, write
from tests.support.coupled import coupled_cohort


def swap(first, second):
    first.rename(spare := first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def overwrite(first, second):
    """As `cp -p` does, which keeps the inodes."""
    contents = first.read_bytes(), second.read_bytes()
    for path, content in zip((second, first), contents, strict=True):
        path.write_bytes(content)
        os.utime(path, (0, 0))


@pytest.fixture
def spec(tmp_path):
    """Two subjects whose files pair up in size and time, as if unpacked from an archive."""
    for number in (1, 2):
        folder, mask = tmp_path / f"raw/{number}", np.ones((5, 6, 4), np.uint8)
        save_image(folder / "bold.nii", bold(number))
        mask[number] = 0
        nib.save(nib.Nifti1Image(mask, AFFINE), folder / "mask.nii")
        motion = np.random.default_rng(number).uniform(1, 9, 40)
        write(folder / "confounds.tsv", "trans_x\n" + "".join(f"{value:.3f}\n" for value in motion))
        write(folder / "events.tsv", f"onset\tduration\ttrial_type\n{10 * number}\t10\tkind{number}\n")
        write(folder / "bold.json", json.dumps({"RepetitionTime": number}))
        for path in folder.iterdir():
            os.utime(path, (0, 0))
    nib.save(nib.Nifti1Image(np.ones((5, 6, 4), np.uint8), AFFINE), tmp_path / "raw/mask.nii")
    companions = {"mask": "mask.nii", "confounds": "confounds.tsv", "events": "events.tsv"}
    source = {key: f"{{subject}}/{name}" for key, name in companions.items()}
    return {
        "store": str(tmp_path / "store"),
        "source": source | {"root": str(tmp_path / "raw"), "recordings": "{subject}/bold.nii"},
        "units": {"mask": "mask.nii"},
        "clean": {"confounds": ["trans_x"]},
        "windows": {"at": "events"},
        "graph": {"neighbours": 2},
    }


@pytest.mark.parametrize(
    ("exchange", "name"),
    [
        *((swap, name) for name in ("", "bold.nii", "mask.nii", "confounds.tsv", "events.tsv", "bold.json")),
        (overwrite, "bold.nii"),
    ],
)
def test_swapped_files_of_equal_size_and_time_give_what_a_new_store_has(tmp_path, spec, exchange, name):
    before = build(spec)
    exchange(tmp_path / "raw/1" / name, tmp_path / "raw/2" / name)
    after, fresh = build(spec), build(spec, store=str(tmp_path / "fresh"))
    assert after.fingerprint == fresh.fingerprint and len(changes(before, after).replaced) == 2


def test_swapped_objects_are_found_in_a_bucket(tmp_path, bucket, minio_server):
    spec, client = series_cohort(tmp_path, subjects=6), minio_server.client()
    client.put(spec["source"]["root"], f"{bucket}/raw", recursive=True)
    remote = merged(spec, store=str(tmp_path / "remote"), source={"root": f"{bucket}/raw"})
    build(remote)
    for source, target in (("sub-00", "spare"), ("sub-05", "sub-00"), ("spare", "sub-05")):
        client.mv(f"{bucket}/raw/{source}.npy", f"{bucket}/raw/{target}.npy")
    swap(tmp_path / "raw/sub-00.npy", tmp_path / "raw/sub-05.npy")
    assert build(remote).fingerprint == build(spec).fingerprint


def test_files_that_were_only_copied_are_read_but_not_cut_again(tmp_path, spec, monkeypatch, caplog):
    before = build(spec)
    receipts = Path(before.url, "receipts/tars.json").stat().st_size
    copy = shutil.copytree(tmp_path / "raw", tmp_path / "copy")
    monkeypatch.delattr(sharding, "cut_samples")
    with caplog.at_level(logging.INFO, "brainscale"):
        assert build(spec, source={"root": str(copy)}).fingerprint == before.fingerprint
    assert "(0 sharded now)" in caplog.text
    assert Path(before.url, "receipts/tars.json").stat().st_size == receipts


def test_a_released_store_takes_a_new_version_and_keeps_its_own(tmp_path):
    url = shutil.copytree(Path(__file__).parents[1] / "formats/version-1/store", tmp_path / "store")
    released = open_store(url)
    grown = build(series_cohort(tmp_path, subjects=2))
    result = versions.prune(str(url))
    assert not result.deleted and "earlier release" in result.kept[released.fingerprint]
    assert not versions.damage(open_store(url, released.fingerprint)) and not versions.damage(grown)


def test_a_released_store_is_added_to_without_a_second_copy_of_its_arrays(tmp_path, monkeypatch):
    url = shutil.copytree(Path(__file__).parents[1] / "formats/version-1/store", tmp_path / "store")
    monkeypatch.chdir(tmp_path)
    released = open_store(url)
    coupled_cohort(Path("simulated"), subjects=4, volumes=16, shape=(4, 4, 3))
    assert build(SPEC).fingerprint == released.fingerprint and not (url / "recordings").exists()
    image = nib.load(next(Path("simulated/sub-01/func").glob("*.nii.gz")))
    save_image("simulated/sub-05/func/sub-05_task-rest_bold.nii.gz", image.get_fdata()[..., 1:], image.affine)
    grown = build(SPEC)
    assert len(grown) == 5 and len(list(url.glob("recordings/*"))) == 1 and not versions.damage(grown)

    newest = build(SPEC, clean={"detrend": False})
    versions.prune(str(url), drop=[released.fingerprint])
    assert not list(url.glob("recordings.zarr/*/")) and not versions.damage(newest)

"""ABIDE I as the Preprocessed Connectomes Project publishes it: C-PAC's filtered series of 200 parcels."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from brainscale import storage
from brainscale.fetch.download import Server
from brainscale.fetch.tables import with_folds, write_table

_PHENOTYPES = "Phenotypic_V1_0b_preprocessed1.csv"
_SERIES = "Outputs/cpac/filt_noglobal/rois_cc200/{}_rois_cc200.1D"
_ATLAS = "Resources/cc200_roi_atlas.nii.gz"
# In seconds. The download does not hold them, so these are the values that other studies use for each site.
# CMU scanned in two ways, which only the files' names tell apart.
_REPETITION_TIMES = {
    1.5: ("CMU_b", "OLIN", "PITT"),
    1.667: ("LEUVEN_1", "LEUVEN_2"),
    2.0: ("CALTECH", "CMU", "NYU", "SDSU", "STANFORD", "TRINITY", "UM_1", "UM_2", "USM", "YALE"),
    2.2: ("SBL",),
    2.5: ("KKI", "OHSU"),
    3.0: ("MAX_MUN", "UCLA_1", "UCLA_2"),
}
_FOLDS = 5


def lay_out(server: Server, folder: Path, subjects: int | None) -> None:
    people = pd.read_csv(server.file(_PHENOTYPES))
    people = people[people.FILE_ID != "no_filename"]
    if subjects and subjects < len(people):
        # The table is in order of site and diagnosis, so its first rows would all be alike.
        people = people.iloc[np.linspace(0, len(people) - 1, subjects).round().astype(int)]
    ids = people.SUB_ID.map("sub-{:07d}".format)
    (folder / "timeseries").mkdir()
    contents = []
    for name, path in zip(ids, server.files([_SERIES.format(each) for each in people.FILE_ID]), strict=True):
        series = np.loadtxt(path, np.float32)
        np.save(folder / "timeseries" / f"{name}.npy", series)
        contents.append(storage.checksum(series.tobytes()))
    seconds = {site: value for value, sites in _REPETITION_TIMES.items() for site in sites}
    columns = {
        "participant_id": ids,
        "diagnosis": people.DX_GROUP.map({1: "autism", 2: "control"}),
        "sex": people.SEX.map({1: "M", 2: "F"}),
        "age": people.AGE_AT_SCAN,
        "site": people.SITE_ID,
        "repetition_time": people.FILE_ID.str.rpartition("_")[0]
        .map(seconds)
        .fillna(people.SITE_ID.map(seconds)),
    }
    table = with_folds(pd.DataFrame(columns), _FOLDS, balanced=["diagnosis", "site"])
    # A run refuses folds that part two copies of one recording.
    table["fold"] = table.fold.groupby(pd.Series(contents, ids.index)).transform("first")
    write_table(folder / "participants.tsv", table)
    write_table(folder / "units.tsv", _parcel_centres(server.file(_ATLAS)))


def _parcel_centres(path: Path) -> pd.DataFrame:
    image = nib.Nifti1Image.from_filename(path)
    atlas = image.get_fdata().squeeze().round().astype(int)
    labels = np.unique(atlas[atlas > 0])
    centres = nib.affines.apply_affine(image.affine, ndimage.center_of_mass(atlas > 0, atlas, labels))
    table = pd.DataFrame(centres.round(1), columns=["x", "y", "z"])
    table.insert(0, "name", [f"cc200_{label:03d}" for label in labels])
    return table

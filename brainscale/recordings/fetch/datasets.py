"""Downloading the public data sets, and laying them out for the shipped specs."""

import itertools
import logging
import shutil
import tarfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path, PurePosixPath

import mne
import nibabel as nib
import numpy as np
import pandas as pd
import pooch
from scipy import ndimage

from brainscale.errors import StorageError, UserError
from brainscale.recordings.fetch import NAMES
from brainscale.recordings.tables import to_tsv
from brainscale.runtime import storage
from brainscale.runtime.progress import ProgressBar, console

log = logging.getLogger(__name__)


# Downloads files through pooch. A file that has arrived is not asked for again.

_THREADS, _RETRIES = 4, 2


class Server:
    """A data set's published folder, and the local folder that its files go to."""

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url.rstrip("/") + "/", folder
        self._checksums: dict[str, str] = {}

    def expect(self, checksums: dict[str, str], algorithm: str) -> None:
        """Each of these files is checked, and downloaded again if it differs."""
        self._checksums |= {name: f"{algorithm}:{checksum}" for name, checksum in checksums.items()}

    def read_checksums(self, name: str, algorithm: str) -> None:
        """Expects what a published file such as MD5SUMS lists."""
        rows = (line.split() for line in self.file(name).read_text().splitlines())
        checksums = {row[1].removeprefix("*").removeprefix("./"): row[0] for row in rows if len(row) == 2}
        self.expect(checksums, algorithm)

    def file(self, name: str, *, show_bytes: bool = False) -> Path:
        # Some names come from the server's own tables.
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise StorageError(f"{self._url} lists {name}, which lies outside the data set.")
        # pooch's own way of making the folder fails when two threads do it at once.
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        registry = {name: self._checksums.get(name)}
        source = pooch.Pooch(self._folder, self._url, registry, retry_if_failed=_RETRIES)
        downloader = pooch.HTTPDownloader(progressbar=show_bytes and console.is_terminal)
        try:
            return Path(source.fetch(name, downloader=downloader))
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            raise StorageError(
                f"Cannot download {self._url}{name}: {str(error).rstrip('.')}. The same command continues "
                "from here, and --mirror names another server."
            ) from error

    def files(self, names: Sequence[str]) -> list[Path]:
        paths = []
        with ProgressBar("download", len(names)) as bar, ThreadPoolExecutor(_THREADS) as pool:
            for path in pool.map(self.file, names):
                paths.append(path)
                bar.show(len(paths))
        return paths


# The tables that a fetched data set gets.


def write_table(path: Path, table: pd.DataFrame) -> None:
    storage.write(str(path), to_tsv(table))


def with_folds(people: pd.DataFrame, folds: int, balanced: Sequence[str] = ()) -> pd.DataFrame:
    """People go to the folds in turn, so each fold gets its share of each value of the `balanced` columns."""
    people = people.sort_values([*balanced, "participant_id"]).assign(fold=np.arange(len(people)) % folds)
    return people.sort_values("participant_id")


# ABIDE I as the Preprocessed Connectomes Project publishes it: C-PAC's filtered series of 200 parcels.

_PHENOTYPES = "Phenotypic_V1_0b_preprocessed1.csv"
_SERIES = "Outputs/cpac/filt_noglobal/rois_cc200/{}_rois_cc200.1D"
_ATLAS = "Resources/cc200_roi_atlas.nii.gz"
# In seconds. The download does not hold them, so these are the values that other studies use for each site.
# CMU scanned in two ways, which only the files' names tell apart.
_ABIDE_REPETITION_TIMES = {
    1.5: ("CMU_b", "OLIN", "PITT"),
    1.667: ("LEUVEN_1", "LEUVEN_2"),
    2.0: ("CALTECH", "CMU", "NYU", "SDSU", "STANFORD", "TRINITY", "UM_1", "UM_2", "USM", "YALE"),
    2.2: ("SBL",),
    2.5: ("KKI", "OHSU"),
    3.0: ("MAX_MUN", "UCLA_1", "UCLA_2"),
}
_ABIDE_FOLDS = 5


def lay_out_abide(server: Server, folder: Path, subjects: int | None) -> None:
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
    seconds = {site: value for value, sites in _ABIDE_REPETITION_TIMES.items() for site in sites}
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
    table = with_folds(pd.DataFrame(columns), _ABIDE_FOLDS, balanced=["diagnosis", "site"])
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


# Haxby's first subject as PyMVPA publishes it, cut into runs and laid out as BIDS.

_ARCHIVE = "subj1-2010.01.14.tar.gz"
_MEMBERS = ("bold.nii.gz", "labels.txt", "mask4_vt.nii.gz")
_HAXBY_REPETITION_TIME, _HAXBY_FOLDS = 2.5, 4


def lay_out_haxby(server: Server, folder: Path, subjects: int | None) -> None:
    """There is one subject, because each lies in a space of their own."""
    server.read_checksums("MD5SUMS", "md5")
    archive = server.file(_ARCHIVE, show_bytes=True)
    published = archive.parent
    with tarfile.open(archive) as tar:
        for member in tar:
            name = Path(member.name).name
            if name in _MEMBERS and (file := tar.extractfile(member)):
                (published / name).write_bytes(file.read())
    storage.write(str(folder / "derivatives/mask.nii.gz"), (published / "mask4_vt.nii.gz").read_bytes())
    image = nib.Nifti1Image.from_filename(published / "bold.nii.gz")
    volumes = np.asanyarray(image.dataobj)
    conditions = pd.read_csv(published / "labels.txt", sep=r"\s+")
    scans = []
    for chunk, rows in conditions.groupby("chunks"):
        stem = f"func/sub-1_task-objects_run-{chunk + 1:02d}"
        write_table(folder / f"sub-1/{stem}_events.tsv", _blocks(rows.labels))
        run = nib.Nifti1Image(volumes[..., rows.index], image.affine, image.header)
        run.to_filename(folder / f"sub-1/{stem}_bold.nii.gz")
        scans.append({"filename": f"{stem}_bold.nii.gz", "fold": chunk % _HAXBY_FOLDS})
    write_table(folder / "sub-1/sub-1_scans.tsv", pd.DataFrame(scans))
    write_table(folder / "participants.tsv", pd.DataFrame({"participant_id": ["sub-1"]}))
    sidecar = {"TaskName": "objects", "RepetitionTime": _HAXBY_REPETITION_TIME}
    storage.write_json(str(folder / "task-objects_bold.json"), sidecar)
    description = {"Name": "Haxby 2001, subject 1", "BIDSVersion": "1.9.0"}
    storage.write_json(str(folder / "dataset_description.json"), description)


def _blocks(labels: pd.Series) -> pd.DataFrame:
    """From a label for each volume to an event for each block."""
    events, onset = [], 0.0
    for label, volumes in itertools.groupby(labels):
        duration = len(list(volumes)) * _HAXBY_REPETITION_TIME
        if label != "rest":
            events.append({"onset": onset, "duration": duration, "trial_type": label})
        onset += duration
    return pd.DataFrame(events)


# PhysioNet's motor and arithmetic EEG. The recordings stay as they are published.

# The runs in which the left or the right fist moves, or is imagined to.
_FIST_RUNS = (3, 4, 7, 8, 11, 12)
_MOTOR_SUBJECTS, _USUAL_MOTOR_SUBJECTS, _MOTOR_RATE, _MOTOR_FOLDS = 109, 18, 160, 3
_ARITHMETIC_TASKS, _ARITHMETIC_FOLDS = {1: "rest", 2: "arithmetic"}, 4


def motor_checksums() -> dict[str, str]:
    """MNE ships them for its own fetcher."""
    lines = files("mne").joinpath("data", "eegbci_checksums.txt").read_text().splitlines()
    return dict(line.split() for line in lines if line.strip())


def lay_out_motor(server: Server, folder: Path, subjects: int | None) -> None:
    server.expect(motor_checksums(), "sha256")
    count = min(subjects or _USUAL_MOTOR_SUBJECTS, _MOTOR_SUBJECTS)
    names = [f"S{n:03d}/S{n:03d}R{run:02d}.edf" for n in range(1, count + 1) for run in _FIST_RUNS]
    kept = set()
    for name, path in zip(names, server.files(names), strict=True):
        if (rate := mne.io.read_raw_edf(path, verbose="error").info["sfreq"]) != _MOTOR_RATE:
            log.warning(f"Left out: {name} has {rate:g} Hz, and the others have {_MOTOR_RATE}.")
            continue
        _place(path, folder / name)
        kept.add(path.parent.name)
    people = pd.DataFrame({"participant_id": sorted(kept)})
    write_table(folder / "participants.tsv", with_folds(people, _MOTOR_FOLDS))


def lay_out_arithmetic(server: Server, folder: Path, subjects: int | None) -> None:
    server.read_checksums("SHA256SUMS.txt", "sha256")
    published = pd.read_csv(server.file("subject-info.csv"))[:subjects]
    ids = published.Subject.str.extract(r"(\d+)", expand=False).map("sub-{}".format)
    targets = {
        f"{name}_{number}.edf": folder / f"{subject}/eeg/{subject}_task-{task}_eeg.edf"
        for name, subject in zip(published.Subject, ids, strict=True)
        for number, task in _ARITHMETIC_TASKS.items()
    }
    for path, target in zip(server.files(list(targets)), targets.values(), strict=True):
        _place(path, target)
    people = pd.DataFrame({"participant_id": ids, "age": published.Age, "sex": published.Gender})
    write_table(folder / "participants.tsv", with_folds(people, _ARITHMETIC_FOLDS))
    description = {"Name": "EEG during mental arithmetic", "BIDSVersion": "1.9.0"}
    storage.write_json(str(folder / "dataset_description.json"), description)


def _place(path: Path, target: Path) -> None:
    """Copies, so that the download is still there if the command is stopped and run again."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, target)


# Where each public data set is published, its terms, and how it is put in place.

# Written last, into a folder that then takes the data set's name.
TERMS_FILE = "SOURCE.txt"
_PHYSIONET = (
    "Goldberger et al. (2000). PhysioBank, PhysioToolkit, and PhysioNet: components of a new research "
    "resource for complex physiologic signals. Circulation 101(23), e215-e220. "
    "doi:10.1161/01.CIR.101.23.e215",
    "Pollard et al. (2026). PhysioNet as a global platform for biomedical research. Nature Health 1, "
    "792-795. doi:10.1038/s44360-026-00096-z",
)


@dataclass(frozen=True)
class PublicDataset:
    url: str
    licence: str
    citations: tuple[str, ...]
    # Takes the server, an empty folder, and the most subjects to get.
    lay_out: Callable[[Server, Path, int | None], None]

    def terms(self) -> list[str]:
        return [
            f"Source: {self.url}",
            f"Licence: {self.licence}",
            *(f"Cite: {each}" for each in self.citations),
        ]


DATASETS = {
    "abide": PublicDataset(
        "https://s3.amazonaws.com/fcp-indi/data/Projects/ABIDE_Initiative/",
        "CC BY-NC-SA 3.0, for non-commercial research",
        (
            "Di Martino et al. (2014). The autism brain imaging data exchange: towards a large-scale "
            "evaluation of the intrinsic brain architecture in autism. Molecular Psychiatry 19(6), 659-667. "
            "doi:10.1038/mp.2013.78",
            "Craddock et al. (2013). The Neuro Bureau Preprocessing Initiative: open sharing of preprocessed "
            "neuroimaging data and derivatives. Neuroinformatics 2013, Stockholm. "
            "doi:10.3389/conf.fninf.2013.09.00041",
            "Craddock et al. (2012). A whole brain fMRI atlas generated via spatially constrained spectral "
            "clustering. Human Brain Mapping 33(8), 1914-1928. doi:10.1002/hbm.21333",
        ),
        lay_out_abide,
    ),
    "eeg-arithmetic": PublicDataset(
        "https://physionet.org/files/eegmat/1.0.0/",
        "ODC-By 1.0",
        (
            "Zyma et al. (2019). Electroencephalograms during mental arithmetic task performance. "
            "Data 4(1), 14. doi:10.3390/data4010014",
            *_PHYSIONET,
        ),
        lay_out_arithmetic,
    ),
    "eeg-motor": PublicDataset(
        "https://physionet.org/files/eegmmidb/1.0.0/",
        "ODC-By 1.0",
        (
            "Schalk et al. (2004). BCI2000: a general-purpose brain-computer interface (BCI) system. IEEE "
            "Transactions on Biomedical Engineering 51(6), 1034-1043. doi:10.1109/TBME.2004.827072",
            *_PHYSIONET,
        ),
        lay_out_motor,
    ),
    "haxby": PublicDataset(
        "http://data.pymvpa.org/datasets/haxby2001/",
        "CC BY-SA 3.0",
        (
            "Haxby et al. (2001). Distributed and overlapping representations of faces and objects in "
            "ventral temporal cortex. Science 293(5539), 2425-2430. doi:10.1126/science.1063736",
        ),
        lay_out_haxby,
    ),
}


def fetch_dataset(
    name: str, data_folder: str, subjects: int | None = None, mirror: str | None = None
) -> Path:
    """Returns the data set's folder, which appears whole or not at all."""
    if name not in DATASETS:
        raise UserError(f"There is no public data set named {name}. The names are {', '.join(NAMES)}.")
    if "://" in data_folder:
        raise UserError(f"{data_folder} is a URL. Name a local folder with --out, and upload it afterwards.")
    if mirror and not mirror.startswith(("http://", "https://")):
        raise UserError(f"--mirror is {mirror}. Give a URL that starts with http:// or https://.")
    dataset, target = DATASETS[name], Path(storage.absolute(data_folder), name)
    if target.is_symlink() or (target.exists() and (target.is_file() or any(target.iterdir()))):
        if not (target / TERMS_FILE).is_file():
            raise UserError(f"{target} exists, and is left as it is. Name another folder with --out.")
        log.info(f"{target} was fetched before, and is left as it is. To fetch it again, remove it.")
        return target
    storage.check_writable(str(target.parent))
    work = target.with_name(f".fetching-{name}")
    arranged = work / "arranged"
    shutil.rmtree(arranged, ignore_errors=True)
    arranged.mkdir(parents=True)
    pooch.get_logger().setLevel(logging.WARNING)  # it would print a line for each file
    dataset.lay_out(Server(mirror or dataset.url, work / "downloads"), arranged, subjects)
    (arranged / TERMS_FILE).write_text("\n".join(dataset.terms()) + "\n")
    arranged.rename(target)
    shutil.rmtree(work)
    return target

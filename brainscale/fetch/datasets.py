"""Where each public data set is published, its terms, and how it is put in place."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pooch

from brainscale import storage
from brainscale.errors import UserError
from brainscale.fetch import NAMES, abide, haxby, physionet
from brainscale.fetch.download import Server

log = logging.getLogger(__name__)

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
        abide.lay_out,
    ),
    "eeg-arithmetic": PublicDataset(
        "https://physionet.org/files/eegmat/1.0.0/",
        "ODC-By 1.0",
        (
            "Zyma et al. (2019). Electroencephalograms during mental arithmetic task performance. "
            "Data 4(1), 14. doi:10.3390/data4010014",
            *_PHYSIONET,
        ),
        physionet.lay_out_arithmetic,
    ),
    "eeg-motor": PublicDataset(
        "https://physionet.org/files/eegmmidb/1.0.0/",
        "ODC-By 1.0",
        (
            "Schalk et al. (2004). BCI2000: a general-purpose brain-computer interface (BCI) system. IEEE "
            "Transactions on Biomedical Engineering 51(6), 1034-1043. doi:10.1109/TBME.2004.827072",
            *_PHYSIONET,
        ),
        physionet.lay_out_motor,
    ),
    "haxby": PublicDataset(
        "http://data.pymvpa.org/datasets/haxby2001/",
        "CC BY-SA 3.0",
        (
            "Haxby et al. (2001). Distributed and overlapping representations of faces and objects in "
            "ventral temporal cortex. Science 293(5539), 2425-2430. doi:10.1126/science.1063736",
        ),
        haxby.lay_out,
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

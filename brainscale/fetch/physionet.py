"""PhysioNet's motor and arithmetic EEG. The recordings stay as they are published."""

import logging
import shutil
from importlib.resources import files
from pathlib import Path

import mne
import pandas as pd

from brainscale import storage
from brainscale.fetch.download import Server
from brainscale.fetch.tables import with_folds, write_table

log = logging.getLogger(__name__)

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

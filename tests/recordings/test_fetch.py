"""`brainscale fetch` against a loopback server that has each data set's published layout."""

import hashlib
import shutil
import socket
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from brainscale.config.job import load_job
from brainscale.config.spec import load_spec
from brainscale.data.planning import plan_store
from brainscale.errors import StorageError, UserError
from brainscale.launch.pipeline import check_job
from brainscale.recordings.fetch import NAMES, datasets
from brainscale.recordings.fetch.datasets import DATASETS
from tests.support.cohorts import bold, save_image, write
from tests.support.commands import ROOT, invoke
from tests.support.formats import digital, save_edf

CHANNELS = ["Fp1", "Fp2", "F3", "F4", "C3", "C4", "O1", "O2"]


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Stands in as the mirror. No other host can be looked up."""
    folder, requests, look_up = tmp_path / "published", [], socket.getaddrinfo
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(datasets, "_RETRIES", 0)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("BRAINSCALE_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(ROOT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{running.server_port}"
        yield SimpleNamespace(
            folder=folder,
            data=tmp_path / "data",
            requests=requests,
            url=url,
            fetch=lambda *arguments: invoke("fetch", "--mirror", url, *arguments),
        )
        running.shutdown()


def checksums(folder, algorithm):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): hashlib.new(algorithm, path.read_bytes()).hexdigest() for path in files
    }


def publish_checksums(folder, name, algorithm, gap):
    write(
        folder / name,
        "".join(f"{value}{gap}{file}\n" for file, value in checksums(folder, algorithm).items()),
    )


def publish_arithmetic(folder, people=8):
    rows = ["Subject,Age,Gender,Recording year,Number of subtractions,Count quality"]
    for person in range(people):
        rows.append(f"Subject{person:02d},{20 + person},{'FM'[person % 2]},2011,9.7,0")
        for part, seconds in ((1, 8), (2, 4)):
            signals = [
                (f"EEG {name}", digital([person, part, i], 500 * seconds)) for i, name in enumerate(CHANNELS)
            ]
            save_edf(folder / f"Subject{person:02d}_{part}.edf", signals, seconds)
    write(folder / "subject-info.csv", "\n".join(rows))
    publish_checksums(folder, "SHA256SUMS.txt", "sha256", " ")


def shipped_plan(name, tmp_path):
    """The plan of the shipped spec. The shipped job passes its checks too."""
    check_job(load_job(f"jobs/{name}.yaml", [f"output={tmp_path}/run", f"data.store={tmp_path}/store"]))
    return plan_store(load_spec(f"data_shards/{name}.yaml", [f"store={tmp_path}/store"]))


def test_abide_gets_its_labels_series_and_parcel_centres(server, tmp_path, capsys):
    rows = [",Unnamed: 0,SUB_ID,X,subject,SITE_ID,FILE_ID,DX_GROUP,AGE_AT_SCAN,SEX,qc_notes_rater_1"]
    rows.append('0,1,50002,1,50002,PITT,no_filename,1,16.7,1,"motion, and more"')
    for person in range(20):
        site, prefix = [("PITT", "Pitt"), ("MAX_MUN", "MaxMun_a")][person % 2]
        site, prefix = {4: ("CMU", "CMU_a"), 5: ("CMU", "CMU_b")}.get(person, (site, prefix))
        name = f"{prefix}_{50003 + person:07d}"
        rows.append(
            f"1,2,{50003 + person},2,0,{site},{name},{1 + person // 10},{10 + person},{1 + person % 3 % 2},"
        )
        path = Path(write(server.folder / f"Outputs/cpac/filt_noglobal/rois_cc200/{name}_rois_cc200.1D", ""))
        header = "\t".join(f"#{label}" for label in range(1, 41))
        np.savetxt(path, bold(person, 40, (60,)), delimiter="\t", header=header, comments="")
    write(server.folder / "Phenotypic_V1_0b_preprocessed1.csv", "\n".join(rows))
    atlas = np.arange(1, 41, dtype=np.int16).reshape(1, 5, 8).repeat(2, axis=0)
    save_image(server.folder / "Resources/cc200_roi_atlas.nii.gz", atlas)
    server.fetch("abide")
    plan = shipped_plan("abide", tmp_path)
    columns = ["subject", "diagnosis", "sex", "age", "site", "repetition_time"]
    assert plan.recordings[columns].iloc[[0, -1]].to_numpy().tolist() == [
        ["0050003", "autism", "M", 10, "PITT", 1.5],
        ["0050022", "control", "F", 29, "MAX_MUN", 3.0],
    ]
    assert plan.recordings.repetition_time[4:6].tolist() == [2, 1.5]
    assert (pd.crosstab(plan.recordings.fold, plan.recordings.diagnosis) == 2).all(axis=None)
    assert plan.units.table[["name", "x", "y", "z"]].iloc[9].tolist() == ["cc200_010", -4.5, -6, 0]
    assert np.array_equal(np.load(server.data / "abide/timeseries/sub-0050003.npy"), bold(0, 40, (60,)))
    printed = capsys.readouterr().out
    assert "CC BY-NC-SA" in printed and "Di Martino" in printed and "run jobs/abide.yaml" in printed

    series = sorted(server.folder.rglob("Pitt_*.1D"))
    series[1].write_bytes(series[0].read_bytes())
    shutil.rmtree(server.data / "abide")
    server.fetch("abide")
    folds = pd.read_csv(server.data / "abide/participants.tsv", sep="\t", index_col=0).fold
    assert folds["sub-0050003"] == folds["sub-0050005"] and folds.nunique() == 5


def test_haxby_is_cut_into_runs_with_their_blocks(server, tmp_path):
    labels = ["rest"] * 2 + ["face"] * 9 + ["rest"] + ["house"] * 9 + ["rest"]
    volumes = bold(0, 4 * len(labels)).astype(np.int16)
    save_image(tmp_path / "subj1/bold.nii.gz", volumes)
    save_image(tmp_path / "subj1/mask4_vt.nii.gz", np.ones(volumes.shape[:3], np.float32))
    rows = "".join(f"{label} {chunk}\n" for chunk in range(4) for label in labels)
    write(tmp_path / "subj1/labels.txt", f"labels chunks\n{rows}")
    with tarfile.open(server.folder / "subj1-2010.01.14.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "subj1", "subj1")
    publish_checksums(server.folder, "MD5SUMS", "md5", "  ")
    server.fetch("haxby")
    samples = shipped_plan("haxby", tmp_path).samples
    assert samples[["run", "fold", "start", "trial_type"]].iloc[2:4].to_numpy().tolist() == [
        ["02", 1, 2, "face"],
        ["02", 1, 12, "house"],
    ]
    run = nib.load(server.data / "haxby/sub-1/func/sub-1_task-objects_run-02_bold.nii.gz")
    assert np.array_equal(run.get_fdata(), volumes[..., len(labels) : 2 * len(labels)])


def test_motor_eeg_leaves_out_recordings_at_another_rate(server, tmp_path, monkeypatch):
    notes = [(0, 4.2, "T0"), (4.2, 4.1, "T1"), (8.3, 4.1, "T2")]
    for person, rate in enumerate([160, 160, 128, 160], 1):
        for run in (3, 4, 7, 8, 11, 12):
            signals = [
                (f"{name:.<4}", digital([person, run, i], 13 * rate)) for i, name in enumerate(CHANNELS)
            ]
            save_edf(server.folder / f"S{person:03d}/S{person:03d}R{run:02d}.edf", signals, 13, notes=notes)
    monkeypatch.setattr(datasets, "motor_checksums", lambda: checksums(server.folder, "sha256"))
    server.fetch("eeg-motor", "--subjects", 4)
    samples = shipped_plan("eeg-motor", tmp_path).samples
    assert samples.groupby(["subject", "fold"]).size().to_dict() == {
        ("S001", 0): 18,
        ("S002", 1): 18,
        ("S004", 2): 18,
    }


def test_of_motor_eeg_only_physionets_own_file_passes_mnes_checksums(server, shared_data):
    published = (shared_data / "formats/eeg/S001R04.edf").read_bytes()
    for run in (3, 4, 7, 8, 11, 12):
        write(server.folder / f"S001/S001R{run:02d}.edf", published)
    with pytest.raises(StorageError, match=r"S001R03\.edf: SHA256 hash"):
        server.fetch("eeg-motor", "--subjects", 1)
    source = datasets.Server(server.url, server.data)
    source.expect(datasets.motor_checksums(), "sha256")
    assert source.file("S001/S001R04.edf").read_bytes() == published


@pytest.mark.parametrize(("damage", "cause"), [(Path.unlink, "404"), (partial(write, text="cut"), "SHA256")])
def test_arithmetic_eeg_appears_only_when_whole_and_a_second_try_continues(server, tmp_path, damage, cause):
    publish_arithmetic(server.folder)
    last = server.folder / "Subject07_2.edf"
    sound = last.read_bytes()
    damage(last)
    with pytest.raises(StorageError, match=rf"Subject07_2\.edf.*{cause}"):
        server.fetch("eeg-arithmetic")
    assert not (server.data / "eeg-arithmetic").exists()
    write(last, sound)
    server.requests.clear()
    server.fetch("eeg-arithmetic")
    server.fetch("eeg-arithmetic")
    assert server.requests == ["/Subject07_2.edf"]
    assert [path.name for path in server.data.iterdir()] == ["eeg-arithmetic"]
    samples = shipped_plan("eeg-arithmetic", tmp_path).samples
    assert samples.task.value_counts().to_dict() == {"rest": 16, "arithmetic": 8}
    assert "Zyma" in (server.data / "eeg-arithmetic/SOURCE.txt").read_text()


def test_a_folder_of_the_users_is_left_alone(server):
    own = Path(write(server.data / "haxby/notes.txt", "mine"))
    with pytest.raises(UserError, match=r"haxby exists.*--out"):
        server.fetch("haxby")
    assert list(own.parent.iterdir()) == [own] and not server.requests


def test_a_name_from_the_server_cannot_leave_the_folder(server):
    write(server.folder / "SHA256SUMS.txt", "")
    write(server.folder / "subject-info.csv", "Subject,Age,Gender\n../../Subject00,20,F\n")
    with pytest.raises(StorageError, match="outside the data set"):
        server.fetch("eeg-arithmetic")


def test_mistakes_name_their_remedy(server, monkeypatch):
    assert tuple(DATASETS) == NAMES
    with pytest.raises(UserError, match="abide, eeg-arithmetic"):
        server.fetch("abode")
    monkeypatch.delenv("BRAINSCALE_DATA")
    with pytest.raises(UserError, match="export BRAINSCALE_DATA"):
        server.fetch("abide")


def test_a_job_whose_data_is_missing_names_the_command(tmp_path, monkeypatch):
    elsewhere = [f"output={tmp_path}/run", f"data.store={tmp_path}/store"]
    with pytest.raises(UserError, match="`brainscale fetch haxby`"):
        invoke("run", "jobs/haxby.yaml", *elsewhere)
    monkeypatch.delenv("BRAINSCALE_DATA")
    with pytest.raises(UserError, match="`brainscale fetch "):
        invoke("run", "jobs/haxby.yaml", *elsewhere)

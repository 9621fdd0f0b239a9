"""Small files that claim to be huge are refused, in a process whose memory and CPU time are capped."""

import gzip
import json
import re
import struct
import subprocess
import sys
import zipfile

import h5py
import nibabel as nib
import numpy as np
from scipy.io import savemat

from tests.support import formats
from tests.support.cohorts import save_image, save_yaml, write

PLAN_EACH = """
import json, resource, sys
import h5py, mne.io.edf, mne.io.brainvision, openpyxl, psutil, scipy.io
from brainscale.config.spec import load_spec
from brainscale.errors import UserError
from brainscale.data.planning import plan_store

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        plan_store(load_spec(path))
    except UserError as error:
        print(json.dumps([path, str(error)]))
"""
SIGNALS = [("Fz", formats.digital(0, 100)), ("Cz", formats.digital(1, 100))]
CLAIMS = "cut short|limit|claims|describes"


def patched(path, old, new):
    assert old in path.read_bytes()
    write(path, path.read_bytes().replace(old, new))


def overwritten(path, offset, new):
    data = path.read_bytes()
    write(path, data[:offset] + new + data[offset + len(new) :])


def write_arrays(folder):
    for name, shape in {"a": (10**9, 16), "b": (10**8, 16)}.items():
        with (folder / f"sub-{name}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
    savemat(folder / "sub-a.mat", {"tc": np.ones((7, 3))})
    patched(folder / "sub-a.mat", struct.pack("<ii", 7, 3), struct.pack("<ii", 10**8, 16))
    formats.save_matlab_73(folder / "sub-b.mat", {"tr": 2})
    with h5py.File(folder / "sub-b.mat", "r+") as file:
        file.create_dataset("tc", (16, 10**8), "f8", chunks=(16, 100))
    with zipfile.ZipFile(folder / "sub-a.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<a/>")
        book.filelist[0].file_size = 2**31 - 1
    write(folder / "sub-a.csv.gz", gzip.compress(b"0" * 2**24) * 65)


def write_images(folder):
    header = nib.Nifti1Header()
    header.set_data_shape((600, 600, 600, 100))
    write(folder / "sub-a.nii", header.binaryblock + bytes(400))
    write(folder / "sub-b.nii.gz", gzip.compress(header.binaryblock + bytes(400)))
    formats.save_afni(folder / "sub-a", np.ones((5, 6, 4, 2)))
    patched(folder / "sub-a.HEAD", b"5 6 4", b"600 600 600")
    for name in "ab":
        formats.save_cifti(folder / f"sub-{name}.dtseries.nii", np.ones((1000, 4)), formats.cortex([0, 1]))
    overwritten(folder / "sub-a.dtseries.nii", 56, struct.pack("<q", 10**8))
    patched(folder / "sub-b.dtseries.nii", b'Points="1000"', b'Points="9999"')
    for side in "LR":
        formats.save_gifti(path := folder / f"sub-a_hemi-{side}.func.gii", [np.ones(7, np.float32)])
        patched(path, b'Dim0="7"', b'Dim0="1000000000"')


def write_sensors(folder):
    for name, offset, claim in (
        ("a", 236, b"99999999"),
        ("b", 252, b"9999"),
        ("c", 256 + 216 * 3, b"99999999"),
    ):
        formats.save_edf(folder / f"sub-{name}.edf", SIGNALS, 1)
        overwritten(folder / f"sub-{name}.edf", offset, claim)
    for name, version, offset in (("a", b"GDF 2.11", 236), ("b", b"GDF 1.25", 252)):
        formats.save_gdf(path := folder / f"sub-{name}.gdf", SIGNALS, [(1, 1, 1)])
        overwritten(path, 0, version)
        overwritten(path, offset, struct.pack("<I", 10**9))
    formats.save_brainvision(folder / "sub-a.vhdr", ["Fz", "Cz"], np.ones((2, 9)))
    patched(folder / "sub-a.vhdr", b"Channels=2", b"Channels=1000000000")
    for name, channels, count in (("a", 10**9, 2), ("b", 16, 10**8)):
        savemat(folder / f"sub-{name}.set", {"nbchan": channels, "pnts": count, "srate": 1, "data": "a.fdt"})
    write(folder / "a.fdt", bytes(64))


def nested(first, form, levels=12):
    lines = [f"k{n + 1}: " + form.replace("N", str(n)).replace("M", str(n + 1)) for n in range(levels)]
    return "\n".join([f"k0: {first}", *lines])


BOMBS = {
    "aliases": nested("&a0 [x]", "&aM [" + "*aN, " * 9 + "]"),
    "merges": nested("&a0 {x: y}", "&aM {<<: [" + "*aN, " * 9 + "]}"),
    "lists": nested("[x]", "[" + "'${kN}', " * 9 + "]"),
    "text": nested("x", "'" + "${.kN}" * 9 + "'"),
    "computed": nested("x", "'" + "${oc.select:kN}" * 9 + "'"),
    "itself": "a: &a [*a]",
    "deep": "a: " + "[" * 5000,
    "long": "#" * 2**22,
}


def test_lying_headers_and_yaml_bombs_are_refused_under_a_cap(tmp_path):
    for writer in (write_arrays, write_images, write_sensors):
        writer(tmp_path)
    save_image(tmp_path / "mask.nii", np.ones((5, 6, 4), np.uint8))
    specs = [write(tmp_path / f"{name}.yaml", text) for name, text in BOMBS.items()]
    for path in sorted(tmp_path.glob("sub-*")):
        if path.suffix not in (".BRIK", ".eeg", ".vmrk") and "hemi-R" not in path.name:
            is_volume = path.name[5:] in (".nii", ".nii.gz", ".HEAD")
            spec = formats.spec_for(tmp_path, path.name, units={"mask": "mask.nii"} if is_volume else {})
            specs.append(save_yaml(tmp_path / f"spec-{path.name}.yaml", spec))
    done = subprocess.run([sys.executable, "-c", PLAN_EACH, *specs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    messages = dict(map(json.loads, done.stdout.splitlines()))
    assert list(messages) == specs
    unclear = [text for text in messages.values() if not re.search(f"{CLAIMS}|refers to itself", text)]
    assert not unclear and not [text for text in messages.values() if "more memory" in text]

"""Writers of small files in each format, and of fMRIPrep's confounds."""

import gzip
import struct
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import openpyxl
import pandas as pd
from nibabel import cifti2, gifti

from tests.support.cohorts import AFFINE, write

LEFT, RIGHT = "CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT"


def digital(seed, count):
    return np.random.default_rng(seed).integers(-2000, 2000, count)


def save_edf(path, signals, seconds, units=None, onsets=None, notes=(), encoding="utf-8", clock="00.00.00"):
    """signals: pairs of a label and whole numbers, each worth one of the unit. A record lasts a second."""
    kind = "EDF+D" if onsets else "EDF+C"
    onsets, labels = onsets or range(seconds), [label for label, _ in signals] + ["EDF Annotations"]
    count, sizes = len(labels), [len(values) // seconds for _, values in signals] + [60]

    def fields(values, width):
        return "".join(str(value).ljust(width) for value in values)

    header = fields([0], 8) + fields(["X X X X", "Startdate X X X X"], 80) + f"01.01.20{clock}"
    header += (
        fields([256 * (count + 1)], 8) + fields([kind], 44) + fields([seconds, 1], 8) + fields([count], 4)
    )
    header += fields(labels, 16) + " " * 80 * count + fields([*(units or ["uV"] * len(signals)), ""], 8)
    header += fields([limit for limit in (-32768, 32767) * 2 for _ in labels], 8)
    data = (header + " " * 80 * count + fields(sizes, 8) + " " * 32 * count).encode("latin-1")
    for record, onset in enumerate(onsets):
        data += b"".join(
            np.reshape(values, (seconds, -1))[record].astype("<i2").tobytes() for _, values in signals
        )
        note = "+{}\x15{}\x14{}\x14\0".format(*notes[record]) if record < len(notes) else ""
        data += f"+{onset}\x14\x14\0{note}".encode(encoding).ljust(120, b"\0")
    return write(path, data)


def cortex(vertices, mesh=8):
    left, right = (
        cifti2.BrainModelAxis.from_surface(np.array(vertices), mesh, name) for name in (LEFT, RIGHT)
    )
    return left + right


def save_cifti(path, values, axis, labels=None):
    rows = cifti2.SeriesAxis(0, 0.72, len(values))
    if labels:
        rows = cifti2.LabelAxis(["map"], {key: (name, (0, 0, 0, 1)) for key, name in labels.items()})
    write(path, cifti2.Cifti2Image(np.asarray(values, np.float32), (rows, axis)).to_bytes())


def save_gifti(path, arrays, intent="NIFTI_INTENT_TIME_SERIES", labels=None):
    image = nib.GiftiImage(darrays=[gifti.GiftiDataArray(array, intent) for array in arrays])
    for key, name in (labels or {}).items():
        image.labeltable.labels.append(label := gifti.GiftiLabel(key))
        label.label = name
    write(path, image.to_bytes())


def confounds(volumes=90, jolt=None):
    rng, columns = np.random.default_rng(0), {}
    for name in ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "csf", "white_matter"]:
        series = pd.Series(rng.standard_normal(volumes))
        change = series.diff()
        columns |= {name: series, f"{name}_power2": series**2}
        columns |= {f"{name}_derivative1": change, f"{name}_derivative1_power2": change**2}
    columns |= {f"a_comp_cor_0{n}": rng.standard_normal(volumes) for n in range(2)}
    columns |= {f"non_steady_state_outlier0{n}": np.eye(volumes, dtype=int)[n] for n in range(2)}
    movement = np.r_[np.nan, np.where(np.arange(1, volumes) == jolt, 9.0, 0.1)]
    cosine = np.cos(np.pi * np.arange(volumes) / volumes)
    return pd.DataFrame(columns).assign(framewise_displacement=movement, std_dvars=movement, cosine00=cosine)


def save_confounds(path, table):
    write(path, table.to_csv(sep="\t", index=False, na_rep="n/a"))


def spec_for(root, pattern, **sections):
    """Keeps float32, so that values can be compared closely."""
    source = {"root": str(root), "recordings": pattern} | sections.pop("source", {})
    return {"store": str(root / "store"), "source": source, "float16": False} | sections


def save_brainvision(path, names, microvolts, markers=(), named=None, encoding="utf-8"):
    """At 100 Hz. markers: type, text, first sample and length. `named` is the stem that the header gives."""
    named = named or path.stem
    settings = {"DataFile": f"{named}.eeg", "MarkerFile": f"{named}.vmrk", "DataFormat": "BINARY"}
    settings |= {"DataOrientation": "MULTIPLEXED", "NumberOfChannels": len(names), "SamplingInterval": 10_000}
    lines = ["Brain Vision Data Exchange Header File Version 1.0", "[Common Infos]"]
    lines += [f"{key}={value}" for key, value in settings.items()]
    lines += ["[Binary Infos]", "BinaryFormat=IEEE_FLOAT_32", "[Channel Infos]"]
    write(path, "\r\n".join(lines + [f"Ch{n}={name},,1,uV" for n, name in enumerate(names, 1)]))
    lines = ["Brain Vision Data Exchange Marker File, Version 1.0", "[Marker Infos]"]
    lines += [
        f"Mk{n}={kind},{text},{at + 1},{count},0" for n, (kind, text, at, count) in enumerate(markers, 1)
    ]
    write(path.with_suffix(".vmrk"), "\r\n".join(lines).encode(encoding))
    write(path.with_suffix(".eeg"), np.asarray(microvolts, "<f4").tobytes("F"))


def save_gdf(path, signals, events, unit=4275):
    """Version 2, in one record of ten seconds. events: first sample, code and length."""
    count, fixed = len(signals), bytearray(b"GDF 2.11".ljust(256, b"\0"))
    struct.pack_into("<H", fixed, 184, count + 1)
    struct.pack_into("<qIIH", fixed, 236, 1, 10, 1, count)

    def each(value, dtype):
        return np.full(count, value, dtype).tobytes()

    header = b"".join(name.encode().ljust(16) for name, _ in signals) + bytes(86 * count) + each(unit, "<u2")
    header += (each(-32768, "<f8") + each(32767, "<f8")) * 2 + bytes(80 * count)
    header += each(len(signals[0][1]), "<u4") + each(3, "<u4") + bytes(32 * count)
    starts, codes, lengths = np.array(events).T
    table = b"\3" + len(events).to_bytes(3, "little") + struct.pack("<f", len(signals[0][1]) / 10)
    columns = ((starts + 1, "<u4"), (codes, "<u2"), (0 * codes, "<u2"), (lengths, "<u4"))
    table += b"".join(column.astype(dtype).tobytes() for column, dtype in columns)
    write(path, bytes(fixed) + header + np.array([values for _, values in signals], "<i2").tobytes() + table)


def save_matlab_73(path, variables):
    """Arrays, text, lists of text and structs. A list of dicts is a struct array."""
    path.parent.mkdir(parents=True, exist_ok=True)

    def add(group, name, value, kind="cell"):
        if isinstance(value, list) and isinstance(value[0], dict):
            item = group.create_group(name)
            for key in value[0]:
                add(item, key, [row[key] for row in value], None)
            kind = "struct"
        elif isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for key, field in value.items():
                add(item, key, field)
        elif isinstance(value, list):
            pool = file.require_group("#refs#")
            links = [[add(pool, str(len(pool)), each).ref] for each in value]
            item = group.create_dataset(name, data=np.array(links, h5py.ref_dtype))
        elif isinstance(value, str):
            item, kind = group.create_dataset(name, data=np.array([[ord(c)] for c in value], "u2")), "char"
        else:
            item, kind = group.create_dataset(name, data=np.atleast_2d(value).astype(float).T), "double"
        if kind:
            item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3".ljust(124) + b"\0\2IM")


def save_afni(stem, values, factors=None, packed=False):
    """On the tests' usual grid, with volumes 1,500 ms apart."""
    attributes = {
        ("integer", "DATASET_RANK"): [3, values.shape[3]],
        ("integer", "DATASET_DIMENSIONS"): values.shape[:3],
        ("integer", "BRICK_TYPES"): [1] * values.shape[3],
        ("integer", "TAXIS_NUMS"): [values.shape[3], 0, 77001],
        ("float", "TAXIS_FLOATS"): [0, 1500, 0],
        ("float", "BRICK_FLOAT_FACS"): [0] * values.shape[3] if factors is None else factors,
        ("float", "DELTA"): [-3, -3, 3],
        ("float", "IJK_TO_DICOM_REAL"): (AFFINE[:3] * [[-1], [-1], [1]]).ravel(),
        ("string", "BYTEORDER_STRING"): ["'MSB_FIRST~"],
    }
    blocks = (
        f"\ntype = {kind}-attribute\nname = {name}\ncount = {len(items)}\n{' '.join(map(str, items))}\n"
        for (kind, name), items in attributes.items()
    )
    write(f"{stem}.HEAD", "".join(blocks))
    data = values.astype(">i2").tobytes("F")
    write(f"{stem}.BRIK.gz" if packed else f"{stem}.BRIK", gzip.compress(data) if packed else data)


def save_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet() if index else book.active
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def cells(*items):
    """A MATLAB cell array of one row, for `savemat`."""
    row = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        row[0, index] = item
    return row


def save_ctf(folder, counts, grade=0, trials=1, before_trigger=0, named=None):
    """A .ds folder at 100 Hz. Grade 3 takes a tenth of the last channel, a reference, from the others."""
    stem, channels = Path(folder, named or Path(folder).stem), len(counts)
    names = [f"MLC1{n}-2900" for n in range(1, channels)] + ["BG1-2900"]
    length = counts.shape[1] // trials
    head = b"MEG42RS".ljust(778, b"\0") + b"10:00:00".ljust(255, b"\0") + b"01/01/2020".ljust(255, b"\0")
    head += struct.pack(">ih2xddh2xi", length, channels, 100, length / 100, trials, before_trigger)
    head = head.ljust(1846, b"\0") + b"".join(name.encode().ljust(32, b"\0") for name in names)
    for index in range(channels):
        is_sensor = index < channels - 1
        coils = struct.pack(">8dh6xd", index, 0, 10, 0, 0, 0, 1, 0, 1, 1) * 16
        head += struct.pack(">hhi4dhh4x", 5 * is_sensor, 0, 0, 1e9, 1e6, 1, 0, 1, grade * is_sensor) + coils
    head += struct.pack(">h", channels - 1)
    for name in names[:-1]:
        head += struct.pack(">32s4s4xh1550s50d", name.encode(), b"G3BR", 1, b"BG1-2900", 0.1, *[0] * 49)
    write(f"{stem}.res4", head)
    by_trial = np.asarray(counts, ">i4").reshape(channels, trials, length).swapaxes(0, 1)
    write(f"{stem}.meg4", b"MEG41CP\0" + by_trial.tobytes())
    places = {"nasion": (7, 7, -27), "left ear": (-7, 7, -27), "right ear": (7, -7, -27)}
    lines = (
        f"{kind} {name} coil position relative to {frame} (cm):\n\tx = {x}\n\ty = {y}\n\tz = {z}\n"
        for kind, frame in (("standard", "dewar"), ("measured", "dewar"), ("measured", "head"))
        for name, (x, y, z) in places.items()
    )
    write(f"{stem}.hc", "".join(lines))

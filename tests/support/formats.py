"""Writers of small EDF, CIFTI and GIFTI files, and of fMRIPrep's confounds."""

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2, gifti

from tests.support.cohorts import write

LEFT, RIGHT = "CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT"


def digital(seed, count):
    return np.random.default_rng(seed).integers(-2000, 2000, count)


def save_edf(path, signals, seconds, units=None, onsets=None, notes=()):
    """signals: pairs of a label and whole numbers, each worth one of the unit. A record lasts a second."""
    kind = "EDF+D" if onsets else "EDF+C"
    onsets, labels = onsets or range(seconds), [label for label, _ in signals] + ["EDF Annotations"]
    count, sizes = len(labels), [len(values) // seconds for _, values in signals] + [60]

    def fields(values, width):
        return "".join(str(value).ljust(width) for value in values)

    header = fields([0], 8) + fields(["X X X X", "Startdate X X X X"], 80) + "01.01.2000.00.00"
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
        data += f"+{onset}\x14\x14\0{note}".encode().ljust(120, b"\0")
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

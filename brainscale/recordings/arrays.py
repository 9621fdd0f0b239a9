"""Ready-made time series, one row per time point and one column per unit."""

import io
import re

import numpy as np

from brainscale import storage
from brainscale.errors import UserError
from brainscale.recordings.tables import read_text

EXTENSIONS = (".npy", ".1d")


def time_points(url: str, units: int) -> int:
    if not url.lower().endswith(".npy"):
        return len(read_series(url, units))
    with storage.open_stream(url, 2**12) as file:
        try:
            version = np.lib.format.read_magic(file)
            old, new = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
            shape, _, dtype = (old if version == (1, 0) else new)(file)
        except ValueError as error:
            raise _unreadable(url, error) from error
    _check(url, shape, dtype, units)
    return shape[0]


def read_series(url: str, units: int) -> np.ndarray:
    try:
        if url.lower().endswith(".npy"):
            series = np.load(io.BytesIO(storage.read_input(url)), allow_pickle=False)
        else:
            series = np.loadtxt(re.split(r"\r\n?|\n", read_text(url)), ndmin=2)
    except (ValueError, EOFError) as error:
        raise _unreadable(url, error) from error
    _check(url, series.shape, series.dtype, units)
    return series.astype(float)


def _unreadable(url: str, error: Exception) -> UserError:
    return UserError(f"{url} is not a readable array of numbers: {str(error).rstrip('.')}. Replace the file.")


def _check(url: str, shape: tuple[int, ...], dtype: np.dtype, units: int) -> None:
    if dtype.kind not in "iuf":
        raise UserError(f"{url} holds {dtype} values. Save it as an array of real numbers.")
    if len(shape) != 2 or shape[1] != units:
        remedy = "Transpose it" if shape[:1] == (units,) else "Check that the table belongs to these files"
        raise UserError(
            f"{url} has shape {shape}, but must be time × the {units} units of units.table. {remedy}."
        )

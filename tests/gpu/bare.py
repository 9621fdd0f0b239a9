"""Runs Python as on a GPU machine that has none of the packages for reading, sharding or clusters."""

import subprocess
import sys
from pathlib import Path

ABSENT = ["ray", "zarr", "webdataset", "s3fs", "obstore", "nibabel", "nilearn", "mne", "mambapy"]


def run_bare(code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", blocked], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

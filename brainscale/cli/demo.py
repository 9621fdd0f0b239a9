"""The demo's cohort, spec and job. The two files are left for the user to read and change."""

import logging

import yaml

from brainscale.config.loading import escaped
from brainscale.recordings.simulate import AFFECTED, SIMULATED, simulate_cohort
from brainscale.runtime import storage

log = logging.getLogger(__name__)


def prepare_demo(folder: str) -> str:
    """Returns the job file. Files that are there already are kept."""
    folder = storage.absolute(folder)
    cohort, spec, job = (
        storage.join(folder, name) for name in ("simulated", "demo-spec.yaml", "demo-job.yaml")
    )
    log.info(f"The demo runs on simulated fMRI, in {cohort}")
    if not storage.exists(storage.join(cohort, "dataset_description.json")):
        simulate_cohort(cohort)
        log.info(f"Its patients' {' and '.join(AFFECTED)} networks fluctuate faster than its controls'")
    head = {"target": "group", "positive": "patient"}
    files = {
        spec: {
            "store": storage.join(folder, "store"),
            "source": {"root": cohort, "recordings": "sub-*/func/*_bold.nii.gz", "dataset": SIMULATED},
            "units": {"mask": "derivatives/mask.nii.gz", "systems": "derivatives/networks.nii.gz"},
            "graph": {"neighbours": 10},
        },
        job: {
            "data": spec,
            "output": storage.join(folder, "run"),
            "split": {"folds": 4, "test": 0},
            "model": {"preset": "tiny", "regions": 32},
            "compute": {"workers": 2, "zero_stage": 2, "device": "cpu"},
            "pretrain": {"steps": 60, "validate_every": 10},
            "finetune": {"group": head | {"controls": True}, "group-fst": head | {"model": "fst-mamba"}},
        },
    }
    for url, content in files.items():
        if not storage.exists(url):
            text = yaml.safe_dump(escaped(content), sort_keys=False, allow_unicode=True)
            storage.write(url, f"# Made by `brainscale demo`, for simulated data.\n{text}".encode())
    return job

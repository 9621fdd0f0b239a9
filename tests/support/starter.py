"""Runs `brainscale init`. What it writes must pass a run's checks and the schemas."""

import json
from pathlib import Path

import jsonschema
import yaml

from brainscale.config.job import load_job
from brainscale.launch.pipeline import check_job
from tests.support.commands import invoke


def init(path, *arguments):
    invoke("init", path, "--name", "x", *arguments)
    for kind in ("spec", "job"):
        text = Path(f"x-{kind}.yaml").read_text()
        schema = Path(text.splitlines()[0].removeprefix("# yaml-language-server: $schema="))
        jsonschema.validate(yaml.safe_load(text), json.loads(schema.read_text()))
    check_job(job := load_job("x-job.yaml"))
    return job, job.data


def targets(job):
    return [(head.target, head.positive) for head in job.finetune.values() if head.model == "brainmamba"]

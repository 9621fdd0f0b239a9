"""Writes the spec and the job, with the cluster profiles and the JSON Schemas beside them."""

import itertools
import logging
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from brainscale.cli.starter.draft import Draft
from brainscale.cli.starter.folder import Folder, dataset_name
from brainscale.cli.starter.job import guess_job, with_likely_labels
from brainscale.cli.starter.spec import guess_spec
from brainscale.config.job import Job
from brainscale.config.loading import Section, resolve, validate
from brainscale.config.reference import MARK, json_schemas
from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.runtime import storage

log = logging.getLogger(__name__)

# In a checkout this is a link to cluster/, and a wheel holds copies.
_PROFILES = Path(__file__).with_name("profiles")
_LEAST_SPEC = {"store": "-", "source": {"root": "-", "recordings": "-"}}
_LEAST_JOB = {"data": "-", "output": "-", "pretrain": {}}


def write_starter(path: str, out: str, name: str | None, overrides: Sequence[str]) -> tuple[str, str]:
    """Returns the spec's file and the job's. Nothing is written unless both pass a run's checks."""
    root = storage.absolute(path)
    name = _slug(name or posixpath.basename(root))

    def place(file: str) -> str:
        return file if out == "." else storage.join(storage.absolute(out), file)

    spec_file, job_file = place(f"{name}-spec.yaml"), place(f"{name}-job.yaml")
    if taken := [file for file in (spec_file, job_file) if storage.exists(file)]:
        raise UserError(f"{taken[0]} exists, and is left as it is. Use another --name or --out.")
    spec = (
        Draft()
        .set("store", _unused(place(f"stores/{name}")), "Where the shards go: a folder or a URL.")
        .set("source.root", root)
        .set("source.dataset", _slug(dataset_name(root)), "Every spec for these people must have this name.")
    )
    job = Draft().set("data", spec_file, "The spec.").set("output", _unused(place(f"runs/{name}")))
    for_split = [each for each in overrides if each.startswith("split.")]
    given = _given(Spec, _LEAST_SPEC, [each for each in overrides if each not in for_split])
    split = _given(Job, _LEAST_JOB, for_split)
    try:
        spec, plan = guess_spec(Folder(root), spec, given)
        plan = with_likely_labels(plan, split)
        job = guess_job(job, plan, split)
    except UserError as error:
        hint = " Keys go after the path, as KEY=VALUE." * bool(
            re.search(r"(source|units|clean|windows|split)\.\w", str(error))
        )
        raise UserError(f"{path}: {error}{hint}") from error
    summary = (
        f"{len(plan.entries)} recording(s) of {plan.recordings.subject.nunique()} subject(s) give "
        f"{len(plan.samples)} sample(s) of {len(plan.units.table)} units."
    )
    log.info(summary)
    for note in plan.notes:
        log.warning(note)
    for failure in plan.failures.values():
        log.warning(f"Left out: {failure}")
    title = "Written by `brainscale init`. Check what it guessed."
    _create(spec_file, "schemas/spec", spec.text(f"{title} {summary}", list(Spec.model_fields)))
    _create(job_file, "schemas/job", job.text(title, list(Job.model_fields)))
    for profile in sorted(_PROFILES.glob("*.yaml")):
        with suppress(FileExistsError):
            _create(place(f"cluster/{profile.name}"), "../schemas/profile", profile.read_text("utf-8"))
    for kind, schema in json_schemas().items():
        file = place(f"schemas/{kind}.schema.json")
        if not storage.exists(file) or MARK.encode() in storage.read(file):
            storage.write_json(file, schema)
    return spec_file, job_file


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "data"


def _unused(folder: str) -> str:
    """Another spec's store, or another job's run, is not ours to change."""
    numbered = itertools.chain([folder], (f"{folder}-{number}" for number in itertools.count(2)))
    return next(each for each in numbered if not storage.exists(storage.absolute(each)))


def _given(schema: type[Section], least: dict[str, Any], overrides: Sequence[str]) -> Draft:
    given, why = Draft(), "Set on the command line."
    origin = "The command line"
    # A misspelt key would otherwise be reported as something that cannot be guessed.
    validate(schema, resolve(least, overrides, origin), origin)
    for section, value in resolve({}, overrides, origin).items():
        for key, each in value.items() if isinstance(value, dict) else [("", value)]:
            given = given.set(f"{section}.{key}".rstrip("."), each, why)
    return given


def _create(file: str, schema: str, text: str) -> None:
    storage.write(
        file, f"# yaml-language-server: $schema={schema}.schema.json\n{text}".encode(), exclusive=True
    )

"""The JSON Schemas and the reference page, which both come from the models."""

import jsonschema
import pytest
import yaml

from brainscale.config.reference import SECTIONS, json_schemas, reference
from tests.support.commands import ROOT

SCHEMAS = json_schemas()
SPEC, JOB = "store: s\nsource: {root: r, recordings: x}\n", "data: spec.yaml\noutput: run\n"


def problems(kind, text):
    return [
        error.message for error in jsonschema.Draft7Validator(SCHEMAS[kind]).iter_errors(yaml.safe_load(text))
    ]


@pytest.mark.parametrize(
    ("kind", "folder"), [("spec", "data_shards"), ("job", "jobs"), ("profile", "cluster")]
)
def test_every_shipped_file_fits_its_schema(kind, folder):
    jsonschema.Draft7Validator.check_schema(SCHEMAS[kind])
    found = {path.name: problems(kind, path.read_text()) for path in (ROOT / folder).rglob("*.yaml")}
    assert found and not any(found.values()), found


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("spec", "store: s\nsource: {root: r, recordings: x, where: {run: [1, 2], ok: true, age: '> 3'}}"),
        ("spec", SPEC + "clean: {resample: 250 Hz, notch: 50, standardize: 'off'}\nwindows: {length: 4s}"),
        ("job", JOB + "split: null\nseed: ${oc.env:SEED}\nfinetune: {a: null, b: {positive: 1, lr: 1e-3}}"),
        (
            "job",
            "output: o\ncompute: {workers: [2, 8]}\ndata: [a, {store: s, source: {root: r, recordings: x}}]",
        ),
        ("profile", "scheduler: slurm\ntime: 1-12:00:00\nmemory: 64G\nsetup: ls\nenv: {A: 1, B: true}\nqos:"),
    ],
)
def test_schemas_accept_the_short_forms(kind, text):
    assert problems(kind, text) == []


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("spec", "store: s"),
        ("spec", SPEC + "clean: {detrnd: true}"),
        ("spec", SPEC + "windows: {at: onsets}"),
        ("job", JOB + "compute: {zero_stage: 4}"),
        ("job", JOB + "finetune: {a: {epochs: many}}"),
        ("profile", "scheduler: pbs"),
        ("profile", "scheduler: ray"),
        ("profile", "scheduler: slurm\nnamespace: research"),
    ],
)
def test_schemas_catch_mistakes(kind, text):
    assert problems(kind, text)


def test_every_section_is_in_the_reference_and_every_key_is_described():
    used = {name for schema in SCHEMAS.values() for name in schema["$defs"]}
    assert used <= {model.__name__ for model in SECTIONS}
    fields = {f"{model.__name__}.{name}": f for model in SECTIONS for name, f in model.model_fields.items()}
    assert [key for key, field in fields.items() if not field.description] == []


def test_the_reference_page_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference(), "run `make reference`"

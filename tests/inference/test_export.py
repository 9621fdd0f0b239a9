import json
import re
import sys
from dataclasses import replace

import nibabel as nib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import brainscale
from brainscale.errors import UserError
from brainscale.inference.export import exported_files
from brainscale.inference.model_folder import Trained
from brainscale.kernels import reference
from brainscale.models.architecture import Confound
from brainscale.models.inputs import Batch
from brainscale.recordings.formats import Units
from tests.support.commands import ROOT, invoke
from tests.support.models import built, sample, unit_set

FIXTURES = ROOT / "tests/formats/version-2"


def arrays_of(batch):
    return {name: getattr(batch, name).numpy() for name in ("signal", "present", "lengths")}


def test_an_exported_ensemble_agrees_with_predict(first_study, tmp_path, monkeypatch):
    spec, run = first_study
    model, out = brainscale.load_model(run / "finetune/group/model"), tmp_path / "out"
    model.weights = dict.fromkeys(model.weights, 1 / 3)  # so that every member counts
    model.description.config["repetition_time"] = [1.5, 3.0]
    model.slopes = {name: [[0.3, -0.2]] for name in model.weights}
    model.network.architecture = replace(model.architecture, confounds=(Confound("age", 40, 10),))
    brainscale.save_model(model, tmp_path / "model")
    invoke("export", tmp_path / "model", "--out", out)

    store = brainscale.open_store(spec["store"])
    arrays = arrays_of(Batch.of([store[index] for index in range(len(store))]))
    seconds = np.resize([2, 1.5, 2.7], len(store))
    arrays["repetition_time"] = seconds
    arrays["confounds"] = (store.samples[["age"]].to_numpy(np.float32) - 40) / 10
    expected = np.zeros((len(store), 2))
    for each in np.unique(seconds):
        table = brainscale.predict(
            tmp_path / "model", spec["source"]["root"], f"source.repetition_time={each}"
        )
        expected[seconds == each] = table[["p_a", "p_b"]][seconds == each]
    assert np.ptp(expected[:, 0]) > 0.1

    monkeypatch.chdir(out)
    examples = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.S)
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    assert len(examples) == 2
    for example in examples:
        exec(example, names := {"arrays": arrays, "tensors": tensors})
        np.testing.assert_allclose(names["predictions"], expected, atol=1e-4)
    session = onnxruntime.InferenceSession("model.onnx")
    (alone,) = session.run(["predictions"], {name: values[:1] for name, values in arrays.items()})
    np.testing.assert_allclose(alone, expected[:1], atol=1e-4)
    # Only torch's own operators are left, so it runs without brainscale.
    operators = re.findall(rb'"target": "([^"]+)"', (out / "model.pt2").read_bytes())
    assert operators and all(each.startswith((b"torch.", b"_operator.")) for each in operators)

    described = json.loads((out / "preprocessing.json").read_text())
    assert described["columns"] == ["a", "b"] and described["clean"]["standardize"] == "unit"
    assert {name: each["shape"] for name, each in described["inputs"].items()} == {
        each.name: each.shape for each in session.get_inputs()
    }
    assert pd.read_csv(out / "units.tsv", sep="\t").name.equals(store.units.name)
    for path in out.iterdir():
        data = path.read_bytes()
        assert not any(str(each).encode() in data for each in (run.parent, ROOT, sys.prefix, "sub-0"))


def as_trained(head, seconds):
    model = Trained.load(str(FIXTURES / "brainmamba"))
    config = model.config | {"repetition_time": [seconds] * 2, "classes": ["a", "b", "c"]}
    architecture = replace(head.architecture, task="classification")
    head.network.architecture = architecture
    return replace(
        model, config=config, architecture=architecture, units=Units(unit_set().table), module=head
    )


def test_the_classical_features_of_eeg_reach_onnx():
    """They have the Fourier transforms, Cholesky's factor and the inverses."""
    head = built("brainmamba", "sources", rate=8, members=("network", "linear")).float().unstack("linear")
    assert {"tangent", "spectrum", "sinusoids"} <= head.linear.features.sizes.keys()
    head.linear.weight.normal_(std=0.1)
    session = onnxruntime.InferenceSession(exported_files(as_trained(head, 1 / 8))["model.onnx"])
    batch = Batch.of([sample(0, 20), sample(1, 13, missing=[2])] * 2, None, 1 / 8)
    np.testing.assert_allclose(session.run(["outputs"], arrays_of(batch))[0], head(batch), atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 8, 37])
def test_the_scan_of_an_export_is_the_reference(length):
    torch.manual_seed(length)
    weights, x = brainscale.Mamba(6, 3).double().weights(), torch.randn(2, length, 6).double()
    found = reference.block(x, weights, scan=reference.parallel_scan)
    torch.testing.assert_close(found, reference.block(x, weights))


class Shortcut(torch.nn.Linear):
    """A member that is quick to trace."""

    def __init__(self, function):
        super().__init__(1, 1)
        self.function = function

    def forward(self, batch):
        return self.function(batch.signal[:, 0, 0, :3])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda values: values if values.sum() > 0 else -values, "data-dependent"),
        (lambda values: values + torch.compiler.is_exporting(), "differ from the model's by 1"),
    ],
)
def test_a_model_that_does_not_trace_faithfully_is_refused(function, reason):
    head = built("brainmamba", "sources", members=("network", "linear")).float().unstack("linear")
    head.linear = Shortcut(function)
    with pytest.raises(UserError, match=f"cannot be exported as model.pt2: .*{reason}"):
        exported_files(as_trained(head, 2.0))


def test_an_export_replaces_only_its_own_files(first_study, tmp_path):
    model = FIXTURES / "brainmamba"
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(UserError, match=r"README\.md exists"):
        brainscale.export(model, tmp_path)
    out = tmp_path / "out"
    for arguments, message in [
        ({"model": first_study[1] / "pretrain/model"}, "is a pretrained encoder"),
        ({"model": model, "length": 500}, "--length 500 is too far"),
        ({"model": model, "member": "other"}, "has no member other"),
    ]:
        with pytest.raises(UserError, match=message):
            brainscale.export(out=out, **arguments)
    brainscale.export(model, out, member="linear", length=20, onnx=False)
    described = json.loads((out / "preprocessing.json").read_text())
    assert described["members"]["linear"] == 1 and described["inputs"]["signal"]["shape"][-1] == 20
    numbers = nib.load(out / "units.nii.gz").get_fdata()
    assert sorted(numbers[numbers > 0]) == list(range(1, 13)) and not (out / "model.onnx").exists()

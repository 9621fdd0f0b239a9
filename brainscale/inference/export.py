"""`export`: a head as a `torch.export` program and an ONNX file, which run without brainscale."""

import builtins
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from brainscale.data.cohorts import RATE_TOLERANCE
from brainscale.data.graphs import nearest_neighbours
from brainscale.errors import UserError
from brainscale.evaluation.tasks import TASKS, Task
from brainscale.inference.card import model_card
from brainscale.inference.data_source import check_lengths
from brainscale.inference.model_folder import Trained
from brainscale.models.inputs import Batch, Context
from brainscale.recordings.tables import to_tsv

log = logging.getLogger(__name__)

Inputs = dict[str, Tensor]
FILES = ("model.pt2", "model.onnx", "units.tsv", "preprocessing.json", "README.md")
_OUTPUTS = ["predictions", "outputs"]
# As a share of the largest output. A wrong graph is off by far more, and rounding by far less.
_TOLERANCE = 1e-3


class _TensorHead(nn.Module):
    """A head that takes tensors in place of a `Batch`, and gives `_OUTPUTS`."""

    effects: Tensor

    def __init__(self, model: Trained) -> None:
        super().__init__()
        self.head, self.task = model.require_head(), model.task()
        shortest, longest = model.config["repetition_time"] or [np.nan] * 2
        # Where it saw several rates, each sample's is an input, within the bounds that `predict` allows.
        self.seconds = np.array(
            [shortest / RATE_TOLERANCE, longest * RATE_TOLERANCE] if shortest < longest else [shortest]
        )
        # What each column of the confounds' design matrix adds to the outputs.
        columns = sum(len(each.shares) or 1 for each in model.architecture.confounds)
        effects = self.head.deconfounded(torch.zeros(columns, model.architecture.outputs), np.eye(columns))
        self.register_buffer("effects", effects)

    def forward(
        self,
        signal: Tensor,
        present: Tensor,
        lengths: Tensor,
        repetition_time: Tensor | None = None,
        neighbours: Tensor | None = None,
        confounds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        size, context = len(signal), None
        if scan := getattr(self.head.network, "context", None):  # the samples follow one another
            rows = torch.arange(size)[:, None] + torch.tensor(scan.offsets.tolist())
            context = Context(None, rows.clamp(0, size - 1))
        if torch.compiler.is_exporting():
            seconds, traced = self.seconds, repetition_time
        else:
            seconds = self.seconds.repeat(size) if repetition_time is None else repetition_time.numpy()
            traced = None
        if neighbours is None:
            neighbours = lengths.new_zeros(*signal.shape[:3], 0)
        outputs = self.head(
            Batch(signal, neighbours, present, lengths, None, seconds, context=context, traced_time=traced)
        )
        if confounds is not None:
            outputs = outputs + confounds @ self.effects
        return self.task.predictions(outputs).clone(), outputs


def _example(model: Trained, head: _TensorHead, length: int, size: int) -> Inputs:
    """Makes up samples of unequal length and rate, of which the last lacks a unit. They are nobody's."""
    shape, units, encoder = model.architecture.shape, len(model.units.table), model.module.encoder
    amplitude = model.config.get("amplitude") or (encoder and encoder.amplitude(model.unit_set)) or 1.0
    noise = torch.randn(size, shape.windows, units, length, generator=torch.Generator().manual_seed(size))
    lengths = torch.linspace(length, min(shape.shortest, length), size).long()
    present = torch.ones(size, units, dtype=torch.bool)
    present[-1, -1] = units == 1
    signal = (
        amplitude * noise * present[:, None, :, None] * (torch.arange(length) < lengths.view(-1, 1, 1, 1))
    )
    inputs = {"signal": signal, "present": present, "lengths": lengths}
    if len(seconds := head.seconds) > 1:
        inputs["repetition_time"] = torch.from_numpy(np.linspace(seconds[0], seconds[1], size))
    if model.architecture.reads_graphs:
        count = model.config["spec"]["graph"]["neighbours"]
        graphs = [nearest_neighbours(window.numpy(), count) for window in signal.flatten(0, 1)]
        inputs["neighbours"] = torch.from_numpy(np.stack(graphs)).unflatten(0, signal.shape[:2]).long()
    if len(head.effects):
        inputs["confounds"] = torch.linspace(-1, 1, size * len(head.effects)).view(size, -1)
    return inputs


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` must give an int, which would fix the batch size. torch swaps `min` and `max` alike."""
    plain = builtins.len

    def length(sized: Any) -> int:
        return sized.shape[0] if isinstance(sized, Tensor) else plain(sized)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain


def _traced(head: _TensorHead, inputs: Inputs) -> ExportedProgram:
    sizes = {name: {0: Dim.DYNAMIC} for name in inputs}
    with _symbolic_len():
        program = torch.export.export(head, (), inputs, dynamic_shapes=sizes)
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            node.meta.pop("stack_trace", None)  # which has the paths of this machine
    return program


def _as_onnx(program: ExportedProgram) -> bytes:
    from onnxscript import ir

    from brainscale.inference.onnx_ops import OPSET, TRANSLATIONS

    # They warn of torchvision's absence, and of each constant that they leave unfolded.
    for name in ("torch.onnx._internal.exporter._registration", "onnxscript.optimizer"):
        logging.getLogger(name).setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program,
        custom_translation_table=TRANSLATIONS,
        opset_version=OPSET,
        output_names=_OUTPUTS,
        verbose=False,
    )
    assert converted is not None
    graph = converted.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    return converted.model_proto.SerializeToString()


def _check(name: str, run: Callable[[Inputs], Sequence[Any]], cases: list[tuple[Inputs, Tensor]]) -> None:
    """Compares a file's outputs with the model's own."""
    error = max(
        np.nan_to_num(np.abs(np.asarray(run(inputs)[1]) - own.numpy()).max(), nan=np.inf)
        for inputs, own in cases
    )
    share = error / max(1, *(float(own.abs().max()) for _, own in cases))
    if share > _TOLERANCE:
        raise ValueError(f"its outputs differ from the model's by {error:.2g}")
    log.info(f"On made-up samples, {name} agrees with the model to a relative error of {share:.1e}")


@contextmanager
def _refusing(url: str, name: str, remedy: str) -> Iterator[None]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # each stage of the exporters raises its own
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        raise UserError(f"{url} cannot be exported as {name}: {reason}. {remedy}") from error


def _programs(model: Trained, head: _TensorHead, length: int, onnx: bool) -> dict[str, bytes]:
    """Each file is loaded again and tried at other batch sizes than the one that was traced."""
    traced, *others = (_example(model, head, length, size) for size in (2, 1, 3))
    with torch.no_grad():
        cases = [(inputs, head(**inputs)[1]) for inputs in others]
    log.info("Tracing the model, which can take a few minutes")
    with _refusing(model.url, "model.pt2", "Share the model's folder, or export another --member."):
        program = _traced(head, traced)
        torch.export.save(program, file := io.BytesIO())
        files = {"model.pt2": file.getvalue()}
        loaded = torch.export.load(io.BytesIO(files["model.pt2"])).module()
        _check("model.pt2", lambda inputs: loaded(**inputs), cases)
    if onnx:
        import onnxruntime

        with _refusing(model.url, "model.onnx", "Use --no-onnx, or export another --member."):
            files["model.onnx"] = _as_onnx(program)
            session = onnxruntime.InferenceSession(files["model.onnx"], providers=["CPUExecutionProvider"])
            _check(
                "model.onnx",
                lambda inputs: session.run(None, {name: each.numpy() for name, each in inputs.items()}),
                cases,
            )
    return files


# What a user of the files has to know.

_INPUTS = {
    "signal": "Batch, windows, units in the order of units.tsv, and time. Shorter samples end in zeros.",
    "present": "False for a unit that is missing, constant or not finite. Its signal is zero.",
    "lengths": "Each sample's time points before the padding.",
    "repetition_time": "Each sample's seconds per time point, within the range of repetition_time.",
    "neighbours": "Each unit's most correlated others, by falling correlation. -1 stands for none.",
    "confounds": "For each of `confounds` in turn: (value - mean) / spread or, where it has shares, a "
    "column for each category, with 1 or 0 minus its share. Zeros stand for an unknown value.",
}
_STEPS = [
    "Read the units of units.tsv from each recording. A parcel is the mean of its voxels or vertices.",
    "Clean the whole recording as `clean` says: fMRI as nilearn.signal.clean does, EEG and MEG as MNE does. "
    "Frequencies are in Hz. Standardise last.",
    "standardize `unit` centres each unit and divides it by its standard deviation (ddof 1). `recording` "
    "centres each unit, and divides all of one type by the root mean square of their standard deviations.",
    "Where `float16` is true, round to float16.",
    "Cut samples as `windows` says. A plain number counts time points, and a null length is the whole "
    "recording or event.",
    "Where `context` is above 1, a batch must be consecutive samples of one recording.",
    "Where `level` is subject, average the predictions of a subject's samples.",
]
_USAGE = """\
`model.onnx` and `model.pt2` run without brainscale, on any batch size. `preprocessing.json` says how to
prepare a recording, and describes each input and output.

```python
import onnxruntime

predictions, outputs = onnxruntime.InferenceSession("model.onnx").run(None, arrays)  # a dict of the inputs
```

```python
import torch

predictions, outputs = torch.export.load("model.pt2").module()(**tensors)
```
"""


def _preprocessing(model: Trained, inputs: Inputs) -> dict[str, Any]:
    config, spec = model.config, model.config["spec"]
    clean = dict(spec["clean"])
    if clean["standardize"] is True:
        clean["standardize"] = "unit" if spec["modality"] == "fmri" else "recording"
    # An estimator was fitted on arrays, which show no more of their cleaning than their scale.
    cleaning = {"clean": None, "root_mean_square": config["amplitude"]} if "amplitude" in config else {}
    return {
        "format": "brainscale-export",
        "format_version": 1,
        "members": model.require_head().weights,
        "inputs": {
            name: {"type": str(each.numpy().dtype), "shape": ["batch", *each.shape[1:]], "is": _INPUTS[name]}
            for name, each in inputs.items()
        },
        "outputs": {
            "predictions": "What `predict` writes: each class's probability, a value, or each unit's score.",
            "outputs": "The same before the softmax or sigmoid.",
        },
        "columns": config["classes"] if config["level"] != "unit" and config["classes"] else config["names"],
        "level": config["level"],
        "context": model.architecture.context,
        "steps": _STEPS,
        **{key: spec[key] for key in ("modality", "space", "float16")},
        "repetition_time": config["repetition_time"],
        "clean": clean,
        "windows": {key: spec["windows"][key] for key in ("at", "length", "stride", "delay", "per_sample")},
        **({"graph": spec["graph"]} if "neighbours" in inputs else {}),
        "confounds": list(map(asdict, model.architecture.confounds)),
        **cleaning,
    }


def exported_files(model: Trained, length: int | None = None, onnx: bool = True) -> dict[str, bytes]:
    """Makes the `FILES` of an export. Samples are padded to `length`, or to the longest in training."""
    if onnx and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX needs its libraries. Run `pip install 'brainscale[onnx]'`, or use --no-onnx.")
    head = _TensorHead(model).eval().requires_grad_(False)
    if model.architecture.task not in TASKS and type(head.task).as_input is not Task.as_input:
        raise UserError(
            f"{model.url} cannot be exported, because its task changes each sample outside the model. "
            "Share the model's folder."
        )
    longest = model.architecture.shape.longest
    length = longest if length is None else length
    try:
        check_lengths(model, [""], np.array([length]), embeds=False)
    except UserError:
        raise UserError(
            f"--length {length} is too far from the {longest} time points of training. Leave it out."
        ) from None
    described = _preprocessing(model, _example(model, head, length, 1))
    # The scores are the ensemble's.
    config = model.config | {"scores": None} if model.member else model.config
    return _programs(model, head, length, onnx) | {
        "units.tsv": to_tsv(model.units.table),
        "preprocessing.json": json.dumps(described, indent=1, ensure_ascii=False).encode() + b"\n",
        "README.md": model_card(config, model.units.table, _USAGE),
    }

"""Takes saved steps on fake CUDA tensors, and prints as JSON what came of each.

Usage: python -m tests.fake_cuda.steps FOLDER
"""

import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from brainscale.models import masked
from brainscale.models.building import build_model
from brainscale.models.heads import Head
from brainscale.models.inputs import Batch, Features, sent
from brainscale.models.objective import MicroBatch
from brainscale.training import loader, paging
from tests.fake_cuda.device import CUDA, OneRank, fake_gpu

MISTAKES = {
    "a tensor on the CPU": lambda values: values + torch.ones(3),
    "an index on the CPU": lambda values: values[torch.tensor([0, 1])],
    "a copy that waits": lambda values: values.new_tensor([1.0, 2.0]),
    "a copy to the host": lambda values: values.cpu(),
    "reading a value": lambda values: bool(values.sum() > 0),
    "a mask as an index": lambda values: values[values > 0],
    "a checked inverse": lambda values: torch.linalg.inv(values.diag()),
}


def _on_device(micro):
    return replace(
        micro,
        batch=micro.batch.to(CUDA),
        weights=sent(micro.weights, CUDA),
        truth=None if micro.truth is None else sent(micro.truth, CUDA),
        features=micro.features and micro.features.to(CUDA),
    )


def _step(path, precision):
    model, criterion, micro_batches = torch.load(path, weights_only=False)
    with fake_gpu() as gpu:
        gpu.moved(model).train()
        micro_batches = [_on_device(micro) for micro in micro_batches]
        gpu.reset()
        terms = criterion.step(OneRank(precision), micro_batches)
        assert all(term.device == CUDA for term in terms.values())
    missed = [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]
    assert not missed, f"no gradient for {missed}"


@torch.no_grad()
def _evaluation(path):
    """As a finished head is tested: with each of its members."""
    model, criterion, micro_batches = torch.load(path, weights_only=False)
    others = []
    if isinstance(model, Head):
        whole = build_model(model.architecture, [model.spec.units])
        others = [member for name, member in whole.members.items() if name != "network"]
    with fake_gpu() as gpu:
        gpu.moved(model).eval()
        micro_batches = [_on_device(replace(each, features=None)) for each in micro_batches]
        criterion.step(OneRank("bf16"), micro_batches)
        for member in others:
            gpu.moved(member)(micro_batches[0].batch)


def _paged(path):
    """With every matrix paged: a trial step, and then a pass in which each module fetches its own."""
    model, criterion, micro_batches = torch.load(path, weights_only=False)
    with paging.paged_weights(), patch.object(paging, "LEAST_PAGED_BYTES", 1):
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.ndim > 1:
                    module.register_parameter(name, weight)
    with fake_gpu():
        paging.placed(model, CUDA)
        micro_batches = [_on_device(replace(each, features=None)) for each in micro_batches]
        with paging.standing_in(model.train(), CUDA):
            criterion.step(OneRank("bf16"), micro_batches)
        with torch.no_grad():
            model.eval()
            criterion.step(OneRank("fp32"), micro_batches)
    assert all(paging.is_paged(each) for each in model.parameters() if each.ndim > 1)


def _mistake(function):
    with fake_gpu():
        function(torch.empty(3, device=CUDA))


def _large_draw():
    from tests.support.models import batch, sample

    with fake_gpu() as gpu:
        given = batch([sample(0)] * 2, (1, 2)).to(CUDA)
        given.uniform("first", 10**6)
        gpu.reset()
        assert given.uniform("views", 235_000, 64).shape == (2, 235_000, 64)
    assert gpu.sent < 10**5 and gpu.launches.total() < 50, (gpu.sent, gpu.launches)


def _half_batch():
    from tests.support.models import sample

    half = replace(sample(0), signal=sample(0).signal.astype("float16"))
    with fake_gpu() as gpu:
        given = Batch.of([half, half], device=CUDA)
    assert given.signal.device == CUDA and given.signal.dtype == torch.float32
    assert gpu.sent == 2 * half.nbytes + given.lengths.nbytes, gpu.sent
    # Each must be marked as in use by the step's stream.
    micro = MicroBatch(given, torch.ones(2), features=Features(*torch.ones(3, 2)))
    tensors = [given.signal, given.neighbours, given.present, given.lengths, micro.weights, *micro.features]
    assert set(map(id, loader._tensors((None, [micro])))) == set(map(id, tensors))


def _failure(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        return traceback.format_exc()
    return None


def main(folder):
    masked._ROUNDS = 1  # the others would repeat the first
    failures = {name: _failure(_mistake, function) for name, function in MISTAKES.items()}
    found = {"mistakes": failures, "a large draw": _failure(_large_draw)}
    found["float16"] = _failure(_half_batch)
    for path in Path(folder).glob("*.pt"):
        for precision in ("fp32", "bf16"):
            found[f"{path.stem} {precision}"] = _failure(_step, path, precision)
        found[f"{path.stem} evaluation"] = _failure(_evaluation, path)
        found[f"{path.stem} paged"] = _failure(_paged, path)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`compute.offload` takes DeepSpeed's offloading path on a CPU too, with its separate copy of the weights."""

import pytest

from brainscale.errors import UserError
from tests.support.cohorts import small_job
from tests.support.commands import history, on_ranks, run

LAYOUTS = {2: {"micro_batch_size": 2}, 3: {"micro_batch_size": 2}}
STEPS = 4


def curves(output):
    return [line[name] for line in history(output, "pretrain")[:STEPS] for name in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def offloaded(small_store, tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("offload"), []

    def call(name, stage, steps, offload=True):
        compute = {"zero_stage": stage, "offload": offload, **LAYOUTS[stage]}
        return [small_job(small_store.url, folder / name, compute=compute), "pretrain", steps]

    for stage in LAYOUTS:
        calls += [
            call(f"whole-{stage}", stage, STEPS),
            *(call(f"resumed-{stage}", stage, n) for n in (1, STEPS)),
        ]
    on_ranks(2, [*calls, call("moved", 3, 1), call("moved", 2, 2, offload=False), call("moved", 2, STEPS)])
    return folder


@pytest.mark.parametrize("name", [*(f"whole-{stage}" for stage in LAYOUTS), "moved"])
def test_offloading_leaves_the_updates_as_they_are(offloaded, reference, name):
    assert curves(offloaded / name) == pytest.approx(curves(reference), rel=1e-4)


@pytest.mark.parametrize("stage", LAYOUTS)
def test_an_offloaded_run_resumes_bitwise(offloaded, stage):
    whole, resumed = (
        [
            file.read_bytes()
            for file in sorted(offloaded.glob(f"{name}-{stage}/**/step-*{STEPS}/*.safetensors"))
        ]
        for name in ("whole", "resumed")
    )
    assert len(whole) == 2 and whole == resumed


def test_offload_without_zero_is_refused(small_store, tmp_path):
    with pytest.raises(UserError, match="offload needs ZeRO"):
        run(small_job(small_store.url, tmp_path, compute={"zero_stage": 0, "offload": True}))

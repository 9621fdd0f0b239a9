"""Two real ranks: they exchange no pickles, agree on a back end, and name the one that hangs."""

import json
import os
import subprocess
import sys

from torch.distributed import distributed_c10d

from tests.support.cohorts import small_job
from tests.support.commands import ROOT, run

_RANK = """
import json, sys, time, torch, torch.distributed as dist
from brainscale import kernels
from brainscale.launch.display import Display
from tests.support.commands import run
store, rank, job = json.loads(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
dist.distributed_c10d._object_to_tensor = dist.distributed_c10d._tensor_to_object = None
if rank == 1:  # as on a node whose compiler is broken
    kernels.fault = lambda name, device: None if name == "reference" else "no compiler"
run(job, "finetune")
print("back end", kernels.backend_name(torch.device("cpu")), flush=True)
if rank == 0:
    Display.show = lambda *_: time.sleep(600)
run(job | {"output": job["output"] + "-hung", "compute": job["compute"] | {"collective_seconds": 5}})
"""


def test_two_ranks_agree_and_name_the_one_that_does_not_arrive(small_store, tmp_path):
    head = {"target": "group", "epochs": 1, "batch_size": 5, "mode": "frozen"}
    job = small_job(small_store.url, tmp_path / "run", pretrain=None) | {"finetune": {"head": head}}
    environment = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("BRAINSCALE_SCAN", None)
    options = {
        "env": environment,
        "cwd": ROOT,
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _RANK, json.dumps([str(tmp_path / "store"), rank, job])], **options
        )
        for rank in (0, 1)
    ]
    try:
        waiting, _ = ranks[1].communicate(timeout=500)
    finally:
        for rank in ranks:
            rank.kill()
    hung, _ = ranks[0].communicate()
    assert "back end reference" in hung and "back end reference" in waiting, hung + waiting
    assert ranks[1].returncode == 1 and "Rank 1 has waited" in waiting and "and rank 0 on " in waiting, (
        waiting
    )
    assert "has waited" not in hung


def test_further_jobs_in_a_process_make_no_more_groups_whose_threads_would_poll(small_store, tmp_path):
    def groups_after(name, stage):
        run(small_job(small_store.url, tmp_path / name, compute={"zero_stage": stage}), "pretrain", 1)
        return len(distributed_c10d._world.pg_map)

    first = [groups_after(f"first-{stage}", stage) for stage in (2, 3)]
    assert [groups_after(f"second-{stage}", stage) for stage in (2, 3)] == first[1:] * 2

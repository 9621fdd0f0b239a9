"""A seeded campaign of faults on real processes. Every run must end as the uninterrupted one does.

Usage: python -m benchmarks.faults FOLDER        (Linux; needs `minio`, `unshare` and `ip` on the PATH)

FOLDER keeps the runs, and the faults that each has had in run-N.json. The same command goes on after a stop.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.fault_trials import (
    DURING_RESTART,
    EVERY,
    RESTARTED,
    STAGES,
    ClusterTrial,
    NoTargetError,
    Trial,
)
from brainscale.data.store import open_store
from brainscale.runtime import storage
from brainscale.training.run_folder import is_finished
from tests.support.cohorts import build, series_cohort, small_job
from tests.support.commands import assert_same_run, history
from tests.support.minio import Minio
from tests.support.proxy import Proxy
from tests.support.schedulers import LOGIN, RayCluster

ON_CLUSTER = {
    # The workers must start again, which is most of the campaign's cost.
    "lose_node": 10,
    "long_partition": 4,
    "long_split": 1,
    "drain_node": 1,
    "kill_worker": 2,
    # The job must be submitted again.
    "kill_driver": 1,
    "kill_in_upload": 1,
    "long_outage": 1,
    # DURING_RESTART
    "lose_node_in_restart": 2,
    "flip_checkpoint": 4,
    "truncate_checkpoint": 3,
    "delete_rank_file": 3,
    # The workers should ride these out.
    "short_partition": 40,
    "short_split": 20,
    "short_head_partition": 15,
    "freeze_worker": 15,
    "short_outage": 26,
    "cut_read": 17,
    "flip_read": 17,
    "cut_upload": 17,
}
ON_S3 = {"kill_driver": 1, "kill_in_upload": 1, "flip_sample": 1, "flip_checkpoint": 1}
ON_DISK = {"kill_driver": 1, "stop_signal": 1, "full_disk": 2, "truncate_checkpoint": 1}
# After these, a fault of DURING_RESTART can strike.
END_WORKERS = ("lose_node", "long_split", "drain_node", "kill_worker", "kill_driver", "stop_signal")
# A run gets no further fault this close to its end, where it could finish before the fault has struck.
LAST_STEPS = 20
NODES = 3
ON_NODES = {
    "launcher": "ray",
    "workers": NODES - 1,
    "zero_stage": 2,
    "collective_seconds": 30,
    "lease_seconds": 20,
}
ALONE = {"launcher": "direct", "workers": 1, "zero_stage": 2}
BUCKET = "s3://faults"


def largest_difference(output, expected):
    pairs = (
        pair
        for stage in STAGES
        for pair in zip(history(output, stage), history(expected, stage), strict=True)
    )
    return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)


class Campaign:
    def __init__(self, folder, seed, server, proxy):
        self.folder, self.server, self.proxy = folder, server, proxy
        self.rng = random.Random(f"{seed} {len(self.runs())}")
        if not storage.exists(f"{BUCKET}/store/manifest.json"):
            server.client().mkdirs(BUCKET, exist_ok=True)
            build(series_cohort(Path(tempfile.mkdtemp(dir=folder))), store=f"{BUCKET}/store")
        self.store = open_store(f"{BUCKET}/store")

    def runs(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("run-*.json"))]

    def _save(self, record):
        storage.write_json(str(self.folder / f"{record['name']}.json"), record)

    def _to_do(self, place, wanted):
        done = Counter(fault for run in self.runs() if run["place"] == place for fault, _ in run["faults"])
        faults = list((Counter(wanted) - done).elements())
        self.rng.shuffle(faults)
        return faults

    def _unfinished(self, place, wanted):
        """Yields a run's record and the faults that are left, until none are. A begun run comes first."""
        while True:
            runs, faults = self.runs(), self._to_do(place, wanted)
            begun = [run for run in runs if run["place"] == place and "difference" not in run]
            if not begun and not faults:
                return
            new = {"name": f"run-{len(runs):03d}", "place": place, "faults": []}
            yield (begun[0] if begun else new), faults

    def _arguments(self, output, steps):
        """Those of a `Trial`. Fine-tuning takes three steps an epoch, and half as many as pretraining."""
        schedule = {"checkpoint_every": EVERY, "lr": 0.001}
        heads = {"plain": schedule | {"epochs": steps // 6}, "fst": None}
        pretrain = schedule | {"steps": steps}
        uncached = {"cache_mb": 0, "disk_cache_mb": 0}
        job = small_job(self.store.url, output, pretrain=pretrain, finetune=heads, compute=uncached)
        return job, self.folder, self.proxy, self.store, self.rng

    def _inject(self, run, faults, compute, record):
        """Takes faults from the list until the run nears its end. Each is followed by a new checkpoint."""

        def go_on():
            if run.running is None:
                run.start(compute)
            run.advance()

        go_on()
        while faults and run.progress() < run.last_step - LAST_STEPS:
            first = [fault for fault in faults if fault not in DURING_RESTART]
            second = [fault for fault in faults if fault in DURING_RESTART]
            together = first[:1] or ["kill_worker" if compute["workers"] > 1 else "kill_driver"]
            time.sleep(self.rng.random())  # so that faults strike at any point of a step or a checkpoint
            started = time.monotonic()
            run.suffer(together[0])
            if together[0] in END_WORKERS and second:
                with suppress(NoTargetError):
                    run.suffer(second[0])
                    together.append(second[0])
            go_on()
            seconds = round(time.monotonic() - started, 1)
            for fault in together:
                record["faults"].append((fault, seconds))
                if fault in faults:
                    faults.remove(fault)
            self._save(record)
            note = " (restarted)" * (RESTARTED in run.news())
            print(f"{' and '.join(together)}: {seconds} s{note}, step {run.progress()}", file=sys.stderr)
        run.ends(0)

    def _endure(self, record, run, faults, compute, expected):
        run.last_step = sum(len(history(expected, stage)) for stage in STAGES)
        try:
            self._inject(run, faults, compute, record)
        finally:
            if run.running:
                run.running.process.kill()
        assert_same_run(run.output, expected, STAGES)
        self._save(record | {"difference": largest_difference(run.output, expected)})

    def _unbroken(self, trial, compute):
        if not is_finished(f"{trial.output}/{STAGES[-1]}"):
            trial.start(compute)
            trial.ends(0)
        return trial.output

    def on_one_machine(self):
        expected = self._unbroken(Trial(*self._arguments(self.folder / "unbroken", 60)), ALONE)
        for place, root, wanted in (("s3", BUCKET, ON_S3), ("disk", self.folder / "disk", ON_DISK)):
            for record, faults in self._unfinished(place, wanted):
                run = Trial(*self._arguments(f"{root}/{record['name']}", 60))
                self._endure(record, run, faults, ALONE, expected)

    def on_a_cluster(self, wanted, steps):
        """One cluster serves all the runs, and they are long, so that few starts are not a fault's own."""
        if not any(self._unfinished("cluster", wanted)):
            return
        # The nodes each hide this folder's parent, so it must hold nothing else.
        logs = Path(tempfile.mkdtemp(prefix="hosts-", dir=self.folder), "logs")
        logs.mkdir()
        with RayCluster(logs, self.server) as cluster, cluster.login.relay(LOGIN, self.proxy.port):
            cluster.resize(NODES)

            def trial(name):
                return ClusterTrial(cluster, *self._arguments(f"{BUCKET}/{name}", steps))

            expected = self._unbroken(trial(f"unbroken-{steps}"), ON_NODES)
            for record, faults in self._unfinished("cluster", wanted):
                self._endure(record, trial(record["name"]), faults, ON_NODES, expected)


def summarise(runs):
    """Of the runs that have ended, each bitwise as the unbroken one did."""
    print("| place | faults | largest difference in a loss |\n|---|---|---|")
    seconds = defaultdict(list)
    for run in (each for each in runs if "difference" in each):
        print(f"| {run['place']} | {len(run['faults'])} | {run['difference']:g} |")
        for fault, taken in run["faults"]:
            seconds[run["place"], fault].append(taken)
    print("\n| place | fault | times | median seconds until a new checkpoint |\n|---|---|---|---|")
    for (place, fault), taken in sorted(seconds.items()):
        print(f"| {place} | {fault} | {len(taken)} | {median(taken):.0f} |")
    print(f"\n{sum(map(len, seconds.values()))} faults")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["cluster", "machine"])
    parser.add_argument("--kinds", nargs="+", help="faults for the cluster, instead of the 200")
    parser.add_argument("--share", type=float, default=1, help="of each kind on the cluster, rounded up")
    parser.add_argument("--steps", type=int, default=180, help="of pretraining, in a run on the cluster")
    options = parser.parse_args()
    if "IN_OWN_NAMESPACES" not in os.environ:  # for a small disk to fill, and a network of loopback alone
        command = ["unshare", "--map-root-user", "--mount", "--net", sys.executable]
        arguments = [*command, "-m", "benchmarks.faults", *sys.argv[1:]]
        os.execvpe(command[0], arguments, os.environ | {"IN_OWN_NAMESPACES": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # On busy cores, gloo's collectives are quicker if a thread that wakes does not preempt its waker.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    folder = options.folder.resolve()
    (folder / "disk").mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder / "disk"], check=True)
    with Minio(folder) as server, Proxy(server.port) as proxy:
        os.environ.update(server.environment())
        campaign = Campaign(folder, options.seed, server, proxy)
        if options.only != "machine":
            shares = {kind: math.ceil(options.share * count) for kind, count in ON_CLUSTER.items()}
            campaign.on_a_cluster(Counter(options.kinds or shares), options.steps)
        if options.only != "cluster":
            campaign.on_one_machine()
        summarise(campaign.runs())


if __name__ == "__main__":
    main()

"""A seeded campaign of faults on real processes. Every run must end as the uninterrupted one does.

Usage: python -m benchmarks.faults [SEED]        (Linux; needs `minio`, `unshare` and `ip` on the PATH)
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from brainscale import storage
from tests.support.cohorts import build, merged, save_yaml, series_cohort, small_job
from tests.support.commands import Background, assert_same_run, history, newest_checkpoint
from tests.support.minio import Minio
from tests.support.proxy import Proxy

STAGES = ("pretrain", "finetune/plain")
ON_S3 = [
    "kill_worker",
    "kill_driver",
    "kill_in_upload",
    "short_outage",
    "long_outage",
    "flip_checkpoint",
    "flip_sample",
]
ON_DISK = ["kill_worker", "kill_driver", "full_disk", "full_disk", "flip_checkpoint", "stop_signal"]
ALONE = {"launcher": "direct", "workers": 1, "zero_stage": 2}
PAIR = {"launcher": "ray", "workers": 2, "zero_stage": 3}
# Where each run writes, and its layout. None draws a new one at every start.
RUNS = [
    ("s3", PAIR),
    ("disk", None),
    ("s3", None),
    ("disk", None),
    ("s3", None),
    *[("s3", ALONE), ("disk", ALONE)] * 2,
]


class Trial:
    """One run, and the faults that it suffers. Each fault's method returns once the fault is over."""

    def __init__(self, job, folder, proxy, store, rng):
        self.job, self.output, self.folder = job, job["output"], folder
        self.proxy, self.store, self.rng = proxy, store, rng
        self.running, self.expected = None, ""

    def progress(self):
        return sum(newest_checkpoint(self.output, stage) for stage in STAGES)

    def start(self, compute):
        job = save_yaml(self.folder / "job.yaml", merged(self.job, compute=compute))
        # Few attempts, so that a long outage is seconds and not minutes.
        environment = os.environ | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}",
            "AWS_MAX_ATTEMPTS": "4",
        }
        self.running = Background("run", job, env=environment)

    def advance(self, steps):
        target = self.progress() + steps
        self.running.wait_for(lambda: self.progress() >= target, pause=0.1)
        assert self.expected in self.running.output, self.running.output
        self.expected = ""

    def ends(self, code, message=""):
        assert self.running.finish() == code and message in self.running.output, self.running.output
        assert "Traceback" not in self.running.output, self.running.output
        self.running = None

    def kill_worker(self):
        self.rng.choice(self.running.workers()).kill()
        self.expected = "A worker failed"

    def kill_driver(self):
        self.running.process.kill()
        self.ends(-signal.SIGKILL)

    def stop_signal(self):
        number = self.rng.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
        os.killpg(self.running.process.pid, number)
        self.ends(128 + number, "Run the same command")

    def kill_in_upload(self):
        uploading = threading.Event()
        self.proxy.fault = lambda method, path: (
            method == "PUT" and "rank-00000" in path and (uploading.set() or "hang")
        )
        self.running.wait_for(uploading.is_set)
        for worker in self.running.workers():
            worker.kill()
        self.kill_driver()
        self.proxy.fault = lambda *_: None

    def short_outage(self):
        # For four seconds, each request is refused twice.
        tries, kind = Counter(), self.rng.choice(["drop", "throttle", "fail"])
        self.proxy.fault = lambda *request: tries.update([request]) or (tries[request] <= 2 and kind)
        time.sleep(4)
        self.proxy.fault = lambda *_: None

    def long_outage(self):
        self.proxy.fault = lambda *_: "fail"
        self.ends(1, "Cannot ")
        self.proxy.fault = lambda *_: None

    def _flip(self, url, start=0, end=None):
        sound = storage.read(url)
        at = self.rng.randrange(start, end or len(sound))
        storage.write(url, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        return sound

    def flip_checkpoint(self):
        self.kill_driver()
        stage = next(stage for stage in reversed(STAGES) if newest_checkpoint(self.output, stage))
        folder = f"{self.output}/{stage}/checkpoints/step-{newest_checkpoint(self.output, stage):08d}"
        self._flip(f"{folder}/{self.rng.choice(storage.names(folder))}")
        self.expected = "" if storage.exists(f"{self.output}/{stage}/model/config.json") else "is damaged"

    def flip_sample(self):
        split = storage.read(f"{self.output}/split.tsv").decode().splitlines()
        subject = self.rng.choice([line.split()[0] for line in split if line.endswith("train")])
        row = self.store.samples.set_index("subject").loc[subject]
        url = f"{self.store.url}/{row.shard}"
        sound = self._flip(url, row.offset, row.offset + row["size"])
        self.ends(1, row.key)
        storage.write(url, sound)

    def full_disk(self):
        ballast = Path(self.output).with_name("ballast")
        with ballast.open("wb", buffering=0) as file:
            while self.running.process.poll() is None:  # pruning frees space, so keep filling
                with suppress(OSError):
                    while True:
                        file.write(bytes(2**14))
                time.sleep(0.01)
        self.ends(1, "No space left")
        ballast.unlink()


def any_layout(rng, previous):
    workers = rng.choice([count for count in (1, 2, 3) if count != previous])
    return {
        "launcher": "ray",
        "workers": workers,
        "zero_stage": rng.randrange(4),
        "micro_batch_size": rng.choice([2, "auto"]),
    }


def largest_difference(output, expected):
    pairs = (
        pair
        for stage in STAGES
        for pair in zip(history(output, stage), history(expected, stage), strict=True)
    )
    return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)


def campaign(seed, folder, server, proxy):
    rng, bucket, counts = random.Random(seed), server.new_bucket(), Counter()
    store = build(series_cohort(folder), store=f"{bucket}/store")

    def trial(output):
        schedule = {"checkpoint_every": 3, "lr": 0.001}
        heads = {"plain": schedule | {"epochs": 40}, "fst": None}
        job = small_job(
            store.url, output, pretrain=schedule | {"steps": 45}, finetune=heads, compute={"cache_mb": 0}
        )
        return Trial(job, folder, proxy, store, rng)

    for compute in (ALONE, PAIR):
        uninterrupted = trial(folder / f"uninterrupted-{compute['workers']}")
        uninterrupted.start(compute)
        uninterrupted.ends(0)
    print("| output | workers | faults | largest difference in a loss |\n|---|---|---|---|")
    for number, (place, fixed) in enumerate(RUNS):
        run = trial(f"{bucket}/run-{number}" if place == "s3" else folder / f"disk/run-{number}")
        faults = [
            fault
            for fault in (ON_S3 if place == "s3" else ON_DISK)
            if fixed is not ALONE or fault != "kill_worker"
        ]
        workers = [None]
        try:
            for fault in [*rng.sample(faults, len(faults)), None]:
                if run.running is None:
                    run.start(compute := fixed or any_layout(rng, workers[-1]))
                    workers.append(compute["workers"])
                run.advance(rng.randrange(3, 13))
                if fault:
                    getattr(run, fault)()
                    counts[fault] += 1
            run.ends(0)
        finally:
            if run.running:
                run.running.process.kill()
        expected = folder / f"uninterrupted-{(fixed or ALONE)['workers']}"
        difference = largest_difference(run.output, expected)
        print(
            f"| {place} | {', '.join(map(str, workers[1:]))} | {len(faults)} | {difference:.1e} |", flush=True
        )
        assert difference < 1e-4
        if fixed:
            assert_same_run(run.output, expected, STAGES)
    print(f"\n{counts.total()} faults: {dict(counts)}")


def main():
    if "IN_OWN_NAMESPACES" not in os.environ:  # for a small disk to fill, and a network of loopback alone
        command = [
            "unshare",
            "--map-root-user",
            "--mount",
            "--net",
            sys.executable,
            "-m",
            "benchmarks.faults",
        ]
        os.execvpe(command[0], [*command, *sys.argv[1:]], os.environ | {"IN_OWN_NAMESPACES": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
        Minio(Path(name)) as server,
        Proxy(server.port) as proxy,
    ):
        Path(name, "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", f"{name}/disk"], check=True)
        os.environ.update(server.environment())
        campaign(int(sys.argv[1]) if sys.argv[1:] else 0, Path(name), server, proxy)


if __name__ == "__main__":
    main()

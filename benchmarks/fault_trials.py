"""The faults of `benchmarks/faults.py`, on one machine and on a cluster."""

import math
import os
import re
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from brainscale.runtime import storage
from brainscale.training.run_folder import CheckpointFolder, is_finished
from tests.support.cohorts import merged, save_yaml
from tests.support.commands import ROOT, Background, newest_checkpoint
from tests.support.hosts import frozen, until
from tests.support.schedulers import LOGIN, WORKER

EVERY = 3  # steps between checkpoints
STAGES = ("pretrain", "finetune/plain")
# Few attempts, so that a long outage is seconds and not minutes.
IMPATIENT = {"AWS_MAX_ATTEMPTS": "4"}
RESTARTED = "A worker failed"
BRIEFLY = 2  # seconds
PATIENCE = 900  # seconds, for a machine that is busy with other work
# Each of these follows a fault that has ended the workers, and strikes before the new ones resume.
DURING_RESTART = ("flip_checkpoint", "truncate_checkpoint", "delete_rank_file", "lose_node_in_restart")


class NoTargetError(Exception):
    """The run has nothing for this fault to hit just now."""


class Trial:
    """One run, and the faults that it suffers. Each fault's method returns once the fault has struck."""

    def __init__(self, job, folder, proxy, store, rng):
        self.job, self.output, self.folder = job, job["output"], folder
        self.proxy, self.store, self.rng = proxy, store, rng
        self.running = None
        self.last_step = math.inf  # of all stages together
        self.expected = ""  # what the last fault must have the command say
        self.read_up_to = 0

    def progress(self):
        return sum(newest_checkpoint(self.output, stage) for stage in STAGES)

    def start(self, compute):
        job = save_yaml(self.folder / "job.yaml", merged(self.job, compute=compute))
        environment = os.environ | IMPATIENT | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}"}
        self.running = Background("run", job, env=environment)
        self.read_up_to = 0

    def command(self):
        return self.running.process

    def workers(self):
        return self.running.workers()

    def said(self):
        return self.running.output

    def news(self):
        """What the command has said since the last fault began."""
        return self.said()[self.read_up_to :]

    def wait_for(self, condition):
        self.running.wait_for(condition, PATIENCE, pause=0.2)

    def wait_for_news(self, text):
        self.wait_for(lambda: text in self.news())

    def suffer(self, fault):
        if fault not in DURING_RESTART:
            self.read_up_to = len(self.said())
        getattr(self, fault)()

    def advance(self):
        """Waits for a checkpoint past all that there have been."""
        self.wait_for_news(self.expected)
        self.expected = ""
        target = min(self.progress() + 1, self.last_step)
        self.wait_for(lambda: self.progress() >= target)

    def ends(self, code, message=""):
        self.running.process.wait(PATIENCE)
        assert self.running.finish() == code and message in self.running.output, self.running.output
        # A failed rank's own lines are indented, and may hold one.
        assert "\nTraceback" not in self.running.output, self.running.output
        self.running = None

    @contextmanager
    def _breaking(self, choose):
        """Yields the requests that have been broken so far."""
        broken = []

        def fault(*request):
            kind = choose(*request)
            if kind:
                broken.append(request)
            return kind

        self.proxy.fault = fault
        try:
            yield broken
        finally:
            self.proxy.fault = lambda *_: None

    def kill_worker(self):
        self.rng.choice(self.workers()).kill()
        self.expected = RESTARTED

    def kill_driver(self):
        self.command().kill()
        self.ends(-signal.SIGKILL)

    def stop_signal(self):
        number = self.rng.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
        os.killpg(self.running.process.pid, number)
        self.ends(128 + number, "Run the same command")

    def kill_in_upload(self):
        with self._breaking(lambda method, path: _is_upload(method, path) and "hang") as hanging:
            self.wait_for(lambda: hanging)
            for worker in self.workers():
                worker.kill()
            self.kill_driver()

    def short_outage(self):
        """Each request is refused twice, until that has held up a checkpoint."""
        tries = Counter()
        kind = self.rng.choice(["drop", "throttle", "fail"])

        def refuse(*request):
            tries[request] += 1
            return tries[request] <= 2 and kind

        with self._breaking(refuse) as refused:
            self.wait_for(lambda: any(method == "PUT" and "/lease/" not in path for method, path in refused))

    def long_outage(self):
        with self._breaking(lambda *_: "fail"):
            self.ends(1, "Cannot ")

    def _break_one(self, kind, matches):
        struck = threading.Event()

        def choose(*request):
            if matches(*request) and not struck.is_set():
                struck.set()
                return kind
            return None

        with self._breaking(choose):
            self.wait_for(struck.is_set)

    def cut_read(self):
        self._break_one("cut", _is_sample_read)

    def flip_read(self):
        self._break_one("flip", _is_sample_read)

    def cut_upload(self):
        self._break_one("cut", lambda method, path: method == "PUT" and "/checkpoints/" in path)

    def _flip(self, url, start=0, end=None):
        sound = storage.read(url)
        at = self.rng.randrange(start, end or len(sound))
        storage.write(url, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        return sound

    def _wait_for_new_workers(self):
        """By then the old ones write no more, and the new ones have yet to import their libraries."""
        if self.running:
            self.wait_for_news("Starting ")

    def _file_to_resume_from(self, pattern):
        self._wait_for_new_workers()
        stage = next((each for each in STAGES if not is_finished(f"{self.output}/{each}")), STAGES[-1])
        folder = CheckpointFolder(f"{self.output}/{stage}")
        committed = [step for step in folder.steps() if folder.is_committed(step)]
        if len(committed) < 2:  # a run with no sound checkpoint rightly stops
            raise NoTargetError
        self.expected = "is damaged"
        names = [name for name in storage.names(folder.url(committed[0])) if re.match(pattern, name)]
        return folder.url(committed[0], self.rng.choice(names))

    def flip_checkpoint(self):
        self._flip(self._file_to_resume_from("rank|manifest"))

    def truncate_checkpoint(self):
        url = self._file_to_resume_from("rank|manifest")
        sound = storage.read(url)
        storage.write(url, sound[: self.rng.randrange(len(sound))])

    def delete_rank_file(self):
        storage.remove(self._file_to_resume_from("rank"))

    def flip_sample(self):
        split = storage.read(f"{self.output}/split.tsv").decode().splitlines()
        subject = self.rng.choice([line.split()[0] for line in split if line.endswith("train")])
        row = self.store.samples.set_index("subject").loc[subject]
        url = f"{self.store.url}/{row.shard}"
        sound = self._flip(url, row.offset, row.offset + row["size"])
        try:
            self.ends(1, row.key)
        finally:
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


def _is_upload(method, path):
    return method == "PUT" and "rank-00000" in path


def _is_sample_read(method, path):
    return method == "GET" and "/store/" in path and ".tar" in path


class ClusterTrial(Trial):
    """A submitted run. The cluster has a node to spare, so that a restart seldom waits for a new one."""

    def __init__(self, cluster, *arguments):
        super().__init__(*arguments)
        self.cluster = cluster
        self._steps = {stage: newest_checkpoint(self.output, stage) for stage in STAGES}
        self.proxy.requests.clear()
        storage.remove_folder(f"{self.output}/cluster")  # a stopped campaign's job has ended with its cluster

    def progress(self):
        """From the proxy's list of requests. Asking the server would cost as much as the training does."""
        while self.proxy.requests:
            method, path, _ = self.proxy.requests.pop(0)
            commit = re.search(rf"/({'|'.join(STAGES)})/checkpoints/step-(\d+)/manifest.json", path)
            if method == "PUT" and commit:
                self._steps[commit[1]] = max(self._steps[commit[1]], int(commit[2]))
        return sum(self._steps.values())

    def start(self, compute):
        job = save_yaml(self.folder / "job.yaml", merged(self.job, compute=compute))
        # The nodes use this checkout, whose kernels are compiled. Only the job goes through the proxy.
        variables = {"PYTHONPATH": str(ROOT), "AWS_ENDPOINT_URL": f"http://{LOGIN}:{self.proxy.port}"}
        profile = {
            "scheduler": "ray",
            "address": f"http://{self.cluster.HEAD}:8265",
            "send_code": False,
            "env": IMPATIENT | variables,
        }
        profile = save_yaml(self.folder / "ray.yaml", profile)
        self._name = self.cluster.brainscale("submit", job, "--cluster", profile).stdout.split()[-1]
        self.running = self.cluster.background("logs", "--follow", job)
        self.read_up_to = 0

    def said(self):
        """`logs --follow` lags by up to 15 s."""
        return self.cluster.job_log(self._name)

    def ends(self, code, message=""):
        super().ends(code % 256, message)  # as `logs --follow` exits with it

    def command(self):
        return self.cluster.head.find("brainscale on-cluster")

    def busy_nodes(self):
        return [node for node in self.cluster.nodes if node.find(WORKER)]

    def workers(self):
        return [node.find(WORKER) for node in self.busy_nodes()]

    def _replace(self, node):
        self.cluster.nodes.remove(node)
        node.kill()
        self.cluster.resize(len(self.cluster.nodes) + 1)

    def freeze_worker(self):
        with frozen(self.rng.choice(self.workers())):
            time.sleep(BRIEFLY)

    def lose_node(self):
        """As in a power cut, nobody is told that its connections have ended."""
        node = self.rng.choice(self.busy_nodes())
        node.unplug_for_good()
        self._replace(node)
        self.expected = RESTARTED

    def lose_node_in_restart(self):
        self._wait_for_new_workers()
        self.wait_for(lambda: len(self.busy_nodes()) > 1)
        self.read_up_to = len(self.said())
        self.lose_node()

    def drain_node(self):
        node = self.rng.choice(self.busy_nodes())
        node.find("ray start").terminate()
        self.wait_for_news("Starting ")
        assert "A node is shutting down" in self.news(), self.news()
        self._replace(node)

    def short_partition(self):
        with self.rng.choice(self.busy_nodes()).unplugged():
            time.sleep(BRIEFLY)

    def short_head_partition(self):
        with self.cluster.head.unplugged():
            time.sleep(BRIEFLY)

    def long_partition(self):
        """Its rank lives on, and comes back while the others have gone on without it."""
        node = self.rng.choice(self.busy_nodes())
        with node.unplugged():
            self.wait_for_news(RESTARTED)
            self.advance()
        until(lambda: not node.find(WORKER), PATIENCE)
        self._replace(node)

    @contextmanager
    def _ranks_split(self):
        """Two ranks lose each other, while Ray and storage still reach both."""
        one, other = self.rng.sample(self.busy_nodes(), 2)
        with one.isolated(), other.isolated():
            yield

    def short_split(self):
        with self._ranks_split():
            time.sleep(BRIEFLY)

    def long_split(self):
        with self._ranks_split():
            self.wait_for_news(RESTARTED)

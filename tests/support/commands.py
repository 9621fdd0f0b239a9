"""Running jobs: in this process, on several gloo ranks, or through the real command."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import safetensors.numpy
import torch.distributed as dist

from brainscale.cli import app, main
from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.launch.pipeline import run_job
from brainscale.runtime import storage
from brainscale.training.run_folder import CheckpointFolder, read_metrics
from tests.support.hosts import join_network

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "brainscale"]
# Ranks and commands are forked from one process, so that torch and DeepSpeed are imported only once.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "brainscale.cli",
        "brainscale.launch.pipeline",
        "brainscale.training.worker",
        # A job imports these as it goes, which would take each rank four seconds.
        "brainscale.kernels.cpu",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "sklearn.linear_model",
        "torch._dynamo",
    ]
)


def run(job, only=None, max_steps=None):
    return run_job(validate(Job, job, "job"), only, max_steps)


def _child(environment, folder, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    function(*arguments)


@contextmanager
def _forked(environment, folder, function, *arguments):
    process = _FORKS.Process(target=_child, args=(environment, folder, function, arguments))
    # DeepSpeed picks its device when it is imported.
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        process.start()
    try:
        yield process
    finally:
        process.kill()


def _rank(store, rank, size, calls):
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    for call in json.loads(calls):
        run(*call)
        dist.barrier()


def on_ranks(size, calls):
    """Makes each call of `run` on `size` ranks, which start only once."""
    environment = os.environ | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as started:
        ranks = [
            started.enter_context(
                _forked(environment, ROOT, _rank, f"{folder}/store", rank, size, json.dumps(calls))
            )
            for rank in range(size)
        ]
        for rank in ranks:
            rank.join(500)
            assert rank.exitcode == 0


def invoke(*arguments):
    """The command line, in this process. Errors are raised."""
    app(list(map(str, arguments)), standalone_mode=False)


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=580, **options
    )


def _main(network, outputs, arguments):
    join_network(network)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["brainscale", *arguments]
    main()


def command_on(host, environment, *arguments):
    """The command on a host's network, in a process that has its imports behind it."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        with _forked(environment, os.getcwd(), _main, host.network, outputs, arguments) as process:
            process.join(500)
            assert process.exitcode is not None, outputs[1].read_text()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, outputs))


class Background:
    """The command in a session of its own, as a shell or a scheduler would start it."""

    def __init__(self, *arguments, prefix=(), **options):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            **options,
        )
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def descendants(self):
        """All that have been seen, whether or not they still run."""
        if self.process.poll() is None:
            self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._seen

    def workers(self):
        return sorted(
            (p for p in self.descendants() if _alive(p) and p.name().startswith("ray::RayTrainW")),
            key=lambda p: p.pid,
        )

    def wait_for(self, condition, seconds=400, pause=0.05):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(pause)
        self.descendants()

    def finish(self):
        """The exit code, once no process is left."""
        code, deadline = self.process.wait(400), time.monotonic() + 30
        while left := [process for process in self._seen if _alive(process)]:
            assert time.monotonic() < deadline, f"left behind: {left}"
            time.sleep(0.1)
        return code


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def newest_checkpoint(output, stage="pretrain"):
    folder = CheckpointFolder(f"{output}/{stage}")
    return next((step for step in folder.steps() if storage.exists(folder.url(step, "manifest.json"))), 0)


def history(output, stage):
    """The metrics that do not depend on timing."""
    timing = (
        "seconds",
        "data_wait",
        "data_wait_share",
        "samples_per_second",
        "flops_per_second",
        "utilisation",
    )
    return [{k: v for k, v in line.items() if k not in timing} for line in read_metrics(f"{output}/{stage}")]


def weights(output, stage):
    return safetensors.numpy.load(storage.read(f"{output}/{stage}/model/model.safetensors"))


def assert_same_run(output, expected, stages=("pretrain", "finetune/plain", "finetune/fst"), tolerance=0.0):
    """A tolerance of 0 asks for the same bits."""
    for stage in stages:
        ours, theirs = history(output, stage), history(expected, stage)
        assert [line.keys() for line in ours] == [line.keys() for line in theirs] and ours
        for line, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(
                list(line.values()), list(other.values()), rtol=tolerance, err_msg=f"{stage} {line}"
            )
        reference = weights(expected, stage)
        for name, value in weights(output, stage).items():
            np.testing.assert_allclose(value, reference[name], rtol=0, atol=10 * tolerance, err_msg=name)

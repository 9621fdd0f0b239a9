"""Streams from a MinIO server on loopback beside stock WebDataset, and times the loader.

Usage: python -m benchmarks.streaming [stream] [delayed] [wait] [loader]   (all by default)

All but `loader` need `minio` and `curl` on the PATH.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
import webdataset

from brainscale import open_store
from brainscale.config.compute import Compute
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.runtime.storage.disk_cache import DiskCache
from brainscale.training.loader import GlobalBatch, Layout, Loader, training_batches
from brainscale.training.ranks import Ranks
from brainscale.training.run_folder import read_metrics
from tests.support.cohorts import build, series_cohort
from tests.support.commands import run
from tests.support.minio import Minio
from tests.support.proxy import Proxy

DELAY, ROUNDS, BATCH = 0.03, 3, 16
# Units, time points per sample, samples per recording (and so per shard), recordings.
SIZES = [(530, 74, 32, 96), (2048, 260, 32, 12), (4096, 1060, 8, 8)]
WHOLE_BRAIN, FRAMES, BRAINS = 235_000, 64, 4


def _serve(upstream, ports, stop):
    with Proxy(upstream, DELAY) as proxy:
        ports.put(proxy.port)
        stop.wait()


@contextmanager
def delayed(server):
    """The port of a proxy in another process, where it does not share our interpreter lock."""
    context = multiprocessing.get_context("spawn")
    ports, stop = context.Queue(), context.Event()
    process = context.Process(target=_serve, args=(server.port, ports, stop))
    process.start()
    try:
        yield ports.get()
    finally:
        stop.set()
        process.join()


def noise_store(folder, url, units, length, per_recording, recordings):
    spec = series_cohort(folder, recordings, units)
    for number, path in enumerate(sorted(folder.glob("raw/*.npy"))):
        np.save(
            path, np.random.default_rng(number).standard_normal((length * per_recording, units), np.float32)
        )
    return build(spec, store=url, windows={"length": length}, graph={"stored": False}, zarr=False)


def public_store(server, folder, *size):
    bucket = server.new_bucket()
    os.environ.update(server.environment())
    noise_store(folder, bucket, *size)
    # Stock WebDataset fetches with curl, which signs nothing.
    name = bucket.removeprefix("s3://")
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    server.client().call_s3("put_bucket_policy", Bucket=name, Policy=policy)
    return bucket


def ours(store, disk_mb=0, by_blocks=True):
    """One epoch, with nothing in memory at its start."""
    data = Cohorts([store]).cached_in(DiskCache(disk_mb * 2**20))
    steps, blocks = range(1, len(store) // BATCH + 1), data.blocks if by_blocks else None
    draws = training_batches([np.arange(len(store))], BATCH, 0, steps, blocks=blocks)
    stream = Stream(data, Compute().read_ahead, Compute().cache_mb * 2**20)
    return sum(map(len, stream.read(draw.indices.tolist() for draw in draws)))


def stock(store):
    endpoint = store.url.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
    urls = [f"{endpoint}/{shard}" for shard in store.samples.shard.unique()]
    return sum(1 for _ in webdataset.WebDataset(urls, shardshuffle=False).decode())


def timed(read, store, server):
    """For each sample: the wall time, the CPU time of the reader with its children, and that of MinIO."""

    def clocks():
        server_times = psutil.Process(server.process.pid).cpu_times()
        return np.array([time.perf_counter(), sum(os.times()[:4]), sum(server_times[:2])])

    start = clocks()
    assert read(store) == len(store)
    return (clocks() - start) / len(store)


def compare(server, bucket, port, delay):
    os.environ.update(server.environment(port))
    store, cached = open_store(bucket), partial(ours, disk_mb=Compute().disk_cache_mb)
    readers = {
        "stock WebDataset": stock,
        "ours, by blocks": ours,
        "ours, fully shuffled": partial(ours, by_blocks=False),
        "ours, filling the disk's cache": cached,
        "ours, from the disk's cache": cached,
    }
    rounds = []
    for _ in range(ROUNDS + 1):
        with tempfile.TemporaryDirectory() as folder, patch.object(tempfile, "tempdir", folder):
            rounds.append([timed(read, store, server) for read in readers.values()])
    times = np.median(rounds[1:], axis=0)
    for name, (wall, own, served) in zip(readers, times, strict=True):
        print(
            f"| {store.samples['size'][0] / 1e6:.2f} MB | {1000 * delay:.0f} ms | {name} | {1 / wall:.0f} "
            f"| {times[0, 0] / wall:.2f} | {1000 * own:.2f} + {1000 * served:.2f} "
            f"| {times[0, 1] / own:.2f} |",
            flush=True,
        )


def wait(bucket, folder):
    compute = {"launcher": "direct", "disk_cache_mb": 0}
    run({"data": bucket, "output": f"{folder}/run", "pretrain": {"steps": 100}, "compute": compute})
    lines = read_metrics(f"{folder}/run/pretrain")
    waited, total = (sum(line[key] for line in lines) for key in ("data_wait", "seconds"))
    print(
        f"\nWith {1000 * DELAY:.0f} ms per request, 100 steps took {total:.0f} s "
        f"and waited {waited / total:.2%}."
    )


def loader(folder):
    """From a local store that the system has cached, to a batch. A GPU's batch is in float16 on the host."""
    data = Cohorts([noise_store(folder, str(folder / "store"), WHOLE_BRAIN, FRAMES, BRAINS, 1)])
    signal = np.stack([data[index].signal for index in range(BRAINS)])

    def load(device):
        ranks = Ranks(0, 1, torch.device(device), None, None)
        batches = [GlobalBatch(np.arange(BRAINS), seed) for seed in range(5)]
        return sum(1 for _ in Loader(data, Stream(data, 2, 0), Layout(BRAINS, 1), ranks, 0)(batches))

    def milliseconds(work):
        start = time.process_time()
        count = work()
        return 1000 * (time.process_time() - start) / count

    works = {
        "One copy of its bytes": lambda: sum(1 for _ in map(np.copy, [signal] * 5)),
        "The host's part for a GPU, without pinning": partial(load, "meta"),
        "For a CPU, in float32": partial(load, "cpu"),
    }
    times = np.median([list(map(milliseconds, works.values())) for _ in range(ROUNDS + 1)][1:], axis=0)
    print(f"\n| a batch of {BRAINS} × {WHOLE_BRAIN:,} × {FRAMES} | CPU ms | copies |\n|---|---|---|")
    for name, spent in zip(works, times, strict=True):
        print(f"| {name} | {spent:.0f} | {spent / times[0]:.1f} |")


def streams(folder, chosen):
    print(
        "| sample | added per request | reader | samples/s | times stock's | CPU ms a sample, reader + MinIO "
        "| stock's CPU time over the reader's |\n" + "|---" * 7 + "|"
    )
    with Minio(folder) as server, delayed(server) as slow:
        buckets = [public_store(server, folder / str(index), *size) for index, size in enumerate(SIZES)]
        for bucket in buckets:
            for name, port, delay in (("stream", server.port, 0), ("delayed", slow, DELAY)):
                if name in chosen:
                    compare(server, bucket, port, delay)
        if "wait" in chosen:
            os.environ.update(server.environment(slow))
            wait(buckets[0], folder)


def main(chosen):
    with tempfile.TemporaryDirectory() as name:
        if chosen - {"loader"}:
            streams(Path(name), chosen)
        if "loader" in chosen:
            loader(Path(name, "brains"))


if __name__ == "__main__":
    main(set(sys.argv[1:]) or {"stream", "delayed", "wait", "loader"})

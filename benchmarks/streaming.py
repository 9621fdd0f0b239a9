"""Streams from a MinIO server on loopback: ours beside stock WebDataset, and the training loop's wait.

Usage: python -m benchmarks.streaming [small]        (needs `minio` and `curl` on the PATH)

With `small`, it measures only the smallest samples, with no delay.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import webdataset

from brainscale import open_store
from brainscale.data.cohorts import Stream
from brainscale.training.loader import training_batches
from brainscale.training.run_folder import read_metrics
from tests.support.cohorts import build, merged, series_cohort
from tests.support.commands import run
from tests.support.minio import Minio
from tests.support.proxy import Proxy

DELAY, ROUNDS, BATCH = 0.03, 5, 16
# Units, time points per sample, samples per recording (and so per shard), recordings.
SIZES = [(530, 9, 32, 24), (530, 9, 32, 240), (2048, 200, 32, 12), (4096, 1000, 8, 8)]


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


def public_store(server, folder, units, length, per_recording, recordings):
    spec, bucket = series_cohort(folder, recordings, units), server.new_bucket()
    for number, path in enumerate(sorted(folder.glob("raw/*.npy"))):
        np.save(
            path, np.random.default_rng(number).standard_normal((length * per_recording, units), np.float32)
        )
    os.environ.update(server.environment())
    build(
        merged(spec, store=bucket, windows={"length": length}, graph={"neighbours": 30, "over": "recording"})
    )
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


def ours(store):
    draws = training_batches([np.arange(len(store))], BATCH, 0, range(1, len(store) // BATCH + 1))
    return sum(map(len, Stream(store, 2, 0).read(draw.indices for draw in draws)))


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
    store = open_store(bucket)
    rounds = [[timed(read, store, server) for read in (stock, ours)] for _ in range(ROUNDS + 1)][1:]
    theirs, own = np.median(rounds, axis=0)
    cpu = " | ".join(f"{1000 * each[1]:.2f} + {1000 * each[2]:.2f}" for each in (theirs, own))
    print(
        f"| {store.samples['size'][0] / 1e6:.2f} MB | {store.samples.shard.nunique()} "
        f"| {1000 * delay:.0f} ms | {1 / theirs[0]:.0f} | {1 / own[0]:.0f} "
        f"| {theirs[0] / own[0]:.2f} | {cpu} |"
    )


def main():
    print(
        "| sample | shards | added per request | stock WebDataset, samples/s | ours, samples/s | ratio "
        "| stock's CPU ms a sample, reader + MinIO | ours |\n|---|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as server, ExitStack() as stack:
        if sys.argv[1:] == ["small"]:
            for index, size in enumerate(SIZES[:2]):
                compare(server, public_store(server, Path(name, str(index)), *size), server.port, 0)
            return
        slow = stack.enter_context(delayed(server))
        buckets = [public_store(server, Path(name, str(index)), *size) for index, size in enumerate(SIZES)]
        for bucket in buckets:
            compare(server, bucket, server.port, 0)
            compare(server, bucket, slow, DELAY)

        compute = {"launcher": "direct", "cache_mb": 0}
        job = {"data": buckets[0], "output": f"{name}/run", "pretrain": {"steps": 100}, "compute": compute}
        run(job | {"model": {"preset": "paper", "width": 32}})
        lines = read_metrics(f"{name}/run/pretrain")
        waited, total = (sum(line[key] for line in lines) for key in ("data_wait", "seconds"))
        print(
            f"\nWith {1000 * DELAY:.0f} ms per request, 100 steps took {total:.0f} s "
            f"and waited {waited / total:.2%}."
        )


if __name__ == "__main__":
    main()

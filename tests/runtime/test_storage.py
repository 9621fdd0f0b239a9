"""Object storage, on a real MinIO server."""

import functools
import http.server
import itertools
import threading
from collections import Counter

import numpy as np
import pytest
import s3fs

import brainscale
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.errors import DamagedError, StorageError, UserError
from brainscale.runtime import storage
from tests.support.cohorts import TINY_PAPER, build, merged, series_cohort, small_job, voxel_cohort
from tests.support.commands import assert_same_run, newest_checkpoint, on_ranks, run
from tests.support.minio import SECRET_KEY


def in_bucket(spec, bucket, minio_server):
    minio_server.client().put(spec["source"]["root"], f"{bucket}/raw", recursive=True)
    return merged(spec, store=f"{bucket}/store", source={"root": f"{bucket}/raw"})


@pytest.fixture
def remote_store(small_store, bucket, minio_server):
    minio_server.client().put(small_store.url, f"{bucket}/store", recursive=True)
    return f"{bucket}/store"


def test_recordings_store_run_and_model_all_live_in_a_bucket(tmp_path, bucket, minio_server, reference):
    spec = in_bucket(series_cohort(tmp_path), bucket, minio_server)
    job = small_job(spec, f"{bucket}/run", compute={"zero_stage": 0})
    run(job, "pretrain", 3)
    run(job)
    assert_same_run(f"{bucket}/run", reference)
    assert storage.read(f"{bucket}/run/pretrain/metrics.jsonl").count(b"\n") == 10
    assert brainscale.load_model(f"{bucket}/run/finetune/fst/model").classes == ["a", "b"]
    client = minio_server.client()
    assert not any(SECRET_KEY.encode() in client.cat_file(path) for path in client.find(bucket))


def test_images_in_a_bucket_give_the_local_store(tmp_path, bucket, minio_server):
    spec = voxel_cohort(tmp_path)
    remote, local = build(in_bucket(spec, bucket, minio_server)), build(spec)
    assert remote.fingerprint == local.fingerprint
    np.testing.assert_array_equal(remote.recording(1), local.recording(1))


def test_an_outage_while_sharding_is_no_fault_of_the_recording(
    tmp_path, bucket, proxy, minio_server, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    spec = in_bucket(voxel_cohort(tmp_path), bucket, minio_server)
    proxy.fault = lambda method, path: method == "GET" and path.endswith("02_task-a_bold.nii.gz") and "fail"
    with pytest.raises(StorageError, match="Cannot read"):
        build(spec, source={"allow_failures": 1})


def test_a_path_can_lead_out_of_a_folder_in_a_bucket():
    assert storage.join("s3://b/study/derivatives/fmriprep", "../../a.tsv") == "s3://b/study/a.tsv"


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not (wanted := self.headers["Range"]):
            return super().do_GET()
        start, end = wanted.removeprefix("bytes=").split("-")
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()[int(start) : int(end) + 1 if end else None]
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def test_recordings_stores_and_models_are_read_over_http_and_passwords_stay_out(tmp_path, reference):
    spec = voxel_cohort(tmp_path)
    local = build(spec)
    (tmp_path / "model").symlink_to(reference / "finetune/plain/model")
    handler = functools.partial(RangeHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://reader:hunter2@127.0.0.1:{server.server_port}"
        try:
            served = brainscale.open_store(f"{url}/store")
            np.testing.assert_array_equal(served[1].signal[0], local.recording(1))
            np.testing.assert_array_equal(served.recording(1), local.recording(1))
            assert brainscale.load_model(f"{url}/model").classes == ["a", "b"]
            again = build(spec, store=str(tmp_path / "again"), source={"root": f"{url}/raw"})
        finally:
            server.shutdown()
    assert again.fingerprint == local.fingerprint
    assert not any(
        b"hunter2" in path.read_bytes() for path in (tmp_path / "again").rglob("*") if path.is_file()
    )


def test_two_workers_fetch_each_sample_once_per_epoch_and_list_no_shards(
    remote_store, proxy, small_store, tmp_path
):
    job = small_job(remote_store, tmp_path, split=None, pretrain={"steps": 8}, compute={"cache_mb": 0})
    job["model"] = TINY_PAPER  # which makes no passes over the samples before it trains
    on_ranks(2, [[job, "pretrain"]])
    shards = [
        (path.split("/store/")[1].split("?")[0], size) for _, path, size in proxy.requests if "shards" in path
    ]
    assert Counter(shards) == dict.fromkeys(
        zip(small_store.samples.shard, small_store.samples["size"], strict=True), 2
    )


def test_read_ahead_and_cache_are_bounded(small_store, monkeypatch):
    fetched, fetch = [], type(small_store).__getitem__
    monkeypatch.setattr(
        type(small_store), "__getitem__", lambda store, i: fetched.append(i) or fetch(store, i)
    )
    stream = Stream(small_store, read_ahead=2, cache_bytes=5000)
    for index, (sample,) in enumerate(stream.read([i] for i in range(24))):
        assert sample.key == small_store.samples.key[index] and len(fetched) <= index + 3
    assert 3000 < sum(sample.nbytes for sample in stream._cache.values()) <= 5000
    list(stream.read([list(stream._cache)]))
    assert len(fetched) == 24


def test_samples_that_lie_close_in_a_shard_share_a_request(tmp_path, bucket, proxy):
    store = build(series_cohort(tmp_path, subjects=2), store=f"{bucket}/store", windows={"length": 4})
    both, group = Cohorts([store, store]), [13, 4, 0, 7, 2, 0, 11]
    expected = [both[index] for index in group]
    proxy.requests.clear()
    (samples,) = Stream(both, 1, 0).read([group])
    assert len(proxy.requests) == 3
    for sample, alone in zip(samples, expected, strict=True):
        assert sample.key == alone.key and (sample.signal == alone.signal).all()
    row = store.samples.iloc[4]
    storage.write(url := f"{store.url}/{row.shard}", storage.read(url)[: row.offset + 9])
    with pytest.raises(DamagedError, match=f"{row.key}.*is cut short"):
        list(Stream(both, 1, 0).read([group]))


@pytest.mark.parametrize("fault", ["throttle", "fail", "drop", "cut", "hang", "flip"])
def test_a_passing_fault_is_retried(remote_store, proxy, small_store, monkeypatch, fault):
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 1)
    store, faults = brainscale.open_store(remote_store), itertools.repeat(fault, 1 if fault == "flip" else 3)
    proxy.fault, proxy.requests = lambda *_: next(faults, None), []
    np.testing.assert_array_equal(store[4].signal, small_store[4].signal)
    assert len(proxy.requests) == (2 if fault == "flip" else 4)


def test_many_parallel_reads_all_outlast_an_outage(remote_store, proxy, small_store):
    store, tries = brainscale.open_store(remote_store), Counter()
    proxy.fault = lambda _, path: tries.update([path]) or (tries[path] <= 3 and "fail")
    (samples,) = Stream(store, 1, 0).read([range(24)])
    assert [sample.key for sample in samples] == small_store.samples.key.tolist()


@pytest.mark.parametrize(
    ("content", "problem"), [(None, "is missing"), (b"", "is cut short"), (bytes(9000), "fails its checksum")]
)
def test_a_damaged_sample_stops_the_run_with_its_shard_and_key(
    remote_store, small_store, tmp_path, content, problem
):
    row = small_store.samples.iloc[6]
    url = f"{remote_store}/{row.shard}"
    storage.remove(url) if content is None else storage.write(url, content)
    with pytest.raises(DamagedError, match=f"{row.key}.*{row.shard} {problem}"):
        run(small_job(remote_store, tmp_path, split=None))


def test_a_failed_upload_is_an_error(small_store, bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    proxy.fault = lambda method, path: method == "PUT" and "step-00000004/rank" in path and "fail"
    with pytest.raises(StorageError, match=r"Cannot write .*step-00000004"):
        run(small_job(small_store.url, f"{bucket}/run"))
    assert newest_checkpoint(f"{bucket}/run") == 2


@pytest.mark.parametrize("case", ["key", "secret", "no credentials", "bucket", "read-only"])
def test_access_problems_name_their_cause_before_any_work(tmp_path, bucket, proxy, monkeypatch, case):
    output, message = f"{bucket}/run", "AccessDenied"
    if case == "key":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
        message = "credentials"
    elif case == "secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
        message = "credentials"
    elif case == "no credentials":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.setenv("HOME", str(tmp_path))
        message = "locate credentials"
    elif case == "bucket":
        output, message = "s3://no-such-bucket/run", "bucket does not exist"
    else:
        proxy.fault = lambda method, path: method == "PUT" and "deny"
    with pytest.raises(UserError, match=message):
        run(small_job(series_cohort(tmp_path), output))
    assert [method for method, *_ in proxy.requests].count("PUT") <= 1 and not list(tmp_path.glob("store/*"))


@pytest.mark.parametrize("fault", [None, "fail", "cut", "flip"])
def test_of_a_bundle_of_small_samples_only_what_fails_is_read_again(remote_store, proxy, small_store, fault):
    store = brainscale.open_store(remote_store)
    assert store.bundles(range(20)) == [[*range(8)], [*range(8, 16)], [*range(16, 20)]]
    assert small_store.bundles(range(3)) == [[0], [1], [2]]
    faults = iter([None, None, fault])
    proxy.fault, proxy.requests = lambda *_: next(faults, None), []
    for index, sample in enumerate(store.read_bundle([*range(8)])):
        np.testing.assert_array_equal(sample.signal, small_store[index].signal)
    assert len(proxy.requests) == 8 + bool(fault)

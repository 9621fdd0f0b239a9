"""Object storage, on a real MinIO server."""

import functools
import http.server
import itertools
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import s3fs

import brainscale
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.errors import DamagedError, StorageError, UserError
from brainscale.runtime import storage
from brainscale.runtime.storage.disk_cache import DiskCache
from brainscale.training.loader import training_batches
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


def test_recordings_store_run_and_model_all_live_in_a_bucket(tmp_path, bucket, minio_server, reference, disk):
    spec = in_bucket(series_cohort(tmp_path), bucket, minio_server)
    job = small_job(spec, f"{bucket}/run", compute={"zero_stage": 0})
    run(job, "pretrain", 3)
    run(job)
    assert_same_run(f"{bucket}/run", reference)
    assert not any(Path(disk.folder).iterdir())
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
    compute = {"cache_mb": 0, "disk_cache_mb": 0}
    job = small_job(remote_store, tmp_path / "run", split=None, pretrain={"steps": 8}, compute=compute)
    job["model"] = TINY_PAPER  # which makes no passes over the samples before it trains
    on_ranks(2, [[job, "pretrain"]])
    shards = [
        (path.split("/store/")[1].split("?")[0], size) for _, path, size in proxy.requests if "shards" in path
    ]
    assert Counter(shards) == dict.fromkeys(
        zip(small_store.samples.shard, small_store.samples["size"], strict=True), 2
    )


def test_read_ahead_and_cache_are_bounded(small_store, monkeypatch):
    fetched, fetch, data = [], Cohorts.read_bundle, Cohorts([small_store])
    monkeypatch.setattr(Cohorts, "read_bundle", lambda data, some: fetched.extend(some) or fetch(data, some))
    stream = Stream(data, read_ahead=2, cache_bytes=10_000)
    for index, (sample,) in enumerate(stream.read([i] for i in range(24))):
        assert sample.key == small_store.samples.key[index] and len(fetched) <= index + 3
    assert 7000 < data.stored_bytes[list(stream._cache)].sum() <= 10_000
    list(stream.read([list(stream._cache)]))
    assert len(fetched) == 24


@pytest.fixture
def windows(tmp_path, bucket):
    """Sixteen shards of ten to twelve samples."""
    spec = series_cohort(tmp_path, subjects=16)
    return build(spec, store=f"{bucket}/store", windows={"length": 2}, graph={"stored": False}, zarr=False)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return DiskCache(2**24)


def assert_streams(data, groups, cache_bytes=0):
    for group, samples in zip(groups, Stream(data, 1, cache_bytes).read(groups), strict=True):
        assert [sample.key for sample in samples] == data.samples.key[group].tolist()


def test_each_worker_reads_its_places_of_large_data_in_whole_blocks(windows, proxy):
    data = Cohorts([windows])
    batches = list(training_batches([np.arange(len(data))], 2, 0, range(1, 87), blocks=data.blocks))
    proxy.requests.clear()
    for place in range(2):
        assert_streams(data, [each.indices[place:][:1].tolist() for each in batches], 2**18)
    # The blocks in which one place ends and the next begins are read by both.
    assert len(data) == 172 and 16 <= len(proxy.requests) <= 16 + 4


def test_the_disk_serves_what_it_has_and_what_is_damaged_there_is_fetched_again(windows, proxy, disk):
    data = Cohorts([windows]).cached_in(disk)

    def requests(groups):
        proxy.requests.clear()
        assert_streams(data, groups)
        return len(proxy.requests)

    everything = [list(range(len(data)))]
    assert [requests([[3]]), requests([[3]]), requests([[2]])] == [1, 0, 1]
    assert [requests(everything), requests(everything), requests([[7], [100]])] == [16, 0, 0]
    flipped, cut, *_ = Path(disk.folder).iterdir()
    flipped.write_bytes(flipped.read_bytes().replace(b"NUMPY", b"NUMPX", 1))
    cut.write_bytes(cut.read_bytes()[:5000])
    assert [requests(everything), requests(everything)] == [2, 0]


def test_the_disk_cache_is_bounded_and_keeps_the_newest(disk):
    block = bytes(range(256)) * 2**12
    for number in range(40):
        disk.write(f"s3://bucket/{number // 2}", number % 2 * 2**22, block)
        assert sum(512 * path.stat().st_blocks for path in Path(disk.folder).iterdir()) <= 2**24
    assert disk.read("s3://bucket/19", 2**22, 2**23) == block and not disk.read("s3://bucket/0", 0, 9)


def test_a_job_leaves_no_sample_on_the_disk(windows, disk, tmp_path):
    model = {"preset": "tiny", "width": 4, "sources": 3}
    job = {"data": windows.url, "output": str(tmp_path / "run"), "model": model, "pretrain": {"steps": 2}}
    run(job | {"compute": {"launcher": "direct", "device": "cpu"}})
    (folder,) = tmp_path.glob("brainscale-samples-*")  # which the job made when it first wrote a sample
    assert not list(folder.iterdir())


def test_the_disk_cache_uses_no_folder_that_others_can_read(disk, caplog):
    Path(disk.folder).chmod(0o755)
    DiskCache(2**24).write("s3://bucket/key", 0, b"12345")
    assert not list(Path(disk.folder).iterdir()) and "not a private folder" in caplog.text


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
    data = Cohorts([brainscale.open_store(remote_store)])
    faults = itertools.repeat(fault, 1 if fault == "flip" else 3)
    proxy.fault, proxy.requests = lambda *_: next(faults, None), []
    np.testing.assert_array_equal(data.read_bundle([4])[0].signal, small_store[4].signal)
    assert len(proxy.requests) == (2 if fault == "flip" else 4)


def test_many_parallel_reads_all_outlast_an_outage(remote_store, proxy, small_store):
    store, tries = brainscale.open_store(remote_store), Counter()
    proxy.fault = lambda _, path: tries.update([path]) or (tries[path] <= 3 and "fail")
    (samples,) = Stream(Cohorts([store]), 1, 0).read([range(24)])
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

"""Several accounts and servers, expiring credentials, and large buckets, on real MinIO servers."""

import itertools
import json
import multiprocessing
import subprocess
from pathlib import Path

import numpy as np
import pytest

from brainscale import open_store
from brainscale.errors import UserError
from brainscale.runtime import storage
from brainscale.runtime.storage import s3, survey
from tests.support.cohorts import build, series_cohort, write
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    for name, file in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        monkeypatch.setenv(name, write(tmp_path / "aws" / file, ""))
    return tmp_path / "aws"


def keys(profile, token=None):
    lines = f"[{profile}]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
    return lines + (f"aws_session_token={token}\n" if token else "")


def test_a_public_bucket_is_sharded_into_another_servers_over_tls(
    tmp_path, bucket, minio_server, aws_files, monkeypatch
):
    spec, name, client = series_cohort(tmp_path, subjects=3), bucket[len("s3://") :], minio_server.client()
    client.put(spec["source"]["root"], f"{bucket}/raw", recursive=True)
    public = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    public["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    client.call_s3(
        "put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
    )
    certificates = tmp_path / "lab/.minio/certs"
    certificates.mkdir(parents=True)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=lab"
    request += " -addext basicConstraints=CA:FALSE"  # obstore takes no authority for a server
    subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=certificates, check=True)
    # The default account is of no use to either.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    with Minio(tmp_path / "lab") as lab:
        write(aws_files / "credentials", keys("lab"))
        config = f"endpoint_url=https://127.0.0.1:{lab.port}\nca_bundle={certificates}/public.crt\n"
        write(aws_files / "config", f"[profile lab]\n{config}")
        url, root = (
            "s3://profile=lab@own/store",
            f"s3://anonymous+http+endpoint=127.0.0.1:{minio_server.port}@{name}/raw",
        )
        fs, headers = storage.filesystem(url)[0], set()
        fs.mkdir("own")
        fs.s3.meta.events.register(
            "before-send.s3", lambda request, **_: headers.update(map(str.lower, request.headers))
        )
        store = build(spec, store=url, source={"root": root})
        assert store.fingerprint == build(spec).fingerprint and open_store(url)[2].key == store.samples.key[2]
        assert (store.spec["store"], store.spec["source"]["root"]) == (url, root)
        assert SECRET_KEY not in json.dumps(store.manifest)
        # Neither does the environment's endpoint take the blocks of samples.
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{minio_server.port}")
        monkeypatch.setenv("AWS_SESSION_TOKEN", "another account's")
        assert s3.client(url)[0].read_block("own/store/manifest.json", 0, 1) == b"{"
        assert s3.client(root)[0].read_block(f"{name}/raw/units.tsv", 0, 1) == b"x"
        assert "authorization" in headers and "x-amz-trailer" not in headers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("key:hunter2", "Keep keys in an AWS profile"),
        ("anonymus", "only anonymous"),
        ("profile=lab+endpoint=127.0.0.1:9", "endpoint needs anonymous"),
        ("anonymous+profile=lab", "exclude each other"),
        ("profile=absent", "no AWS profile absent"),
    ],
)
def test_wrong_options_are_named(aws_files, options, message):
    with pytest.raises(UserError, match=message) as error:
        storage.read(f"s3://{options}@bucket/key")
    assert "hunter2" not in str(error.value) + storage.redact(f"s3://{options}@bucket s3://aws@hunter2@b")


def test_aws_overrules_the_environments_endpoint(bucket):
    assert ".amazonaws.com/" in s3.client("s3://anonymous+aws@public")[0].fs.sign(
        "public/key"
    )  # sends nothing


def test_a_requester_offers_to_pay_in_every_request(bucket, tmp_path):
    url, offers = bucket.replace("://", "://requester-pays@"), []
    storage.filesystem(url)[0].s3.meta.events.register(
        "before-send.s3", lambda request, **_: offers.append(request.headers.get("x-amz-request-payer"))
    )
    storage.write(f"{url}/a/b", b"12345")
    assert (storage.read(f"{url}/a/b"), storage.read(f"{url}/a/b", 1, 3)) == (b"12345", b"23")
    assert storage.glob(f"{url}/a", "*") == storage.names(f"{url}/a") == ["b"] and storage.file_checksum(
        f"{url}/a/b"
    )
    assert set(offers) == {b"requester"}


def test_a_cut_connection_is_retried_in_a_large_file(bucket, proxy, minio_server):
    data = bytes(range(256)) * (52 * 2**12)
    minio_server.client().pipe_file(f"{bucket}/large", data)
    faults = itertools.cycle(["cut", None])
    proxy.fault = lambda method, path: method == "GET" and next(faults)
    assert storage.read(f"{bucket}/large") == data
    with storage.local_copies([f"{bucket}/large"]) as (copy,):
        assert Path(copy).read_bytes() == data


@pytest.mark.parametrize("action", [storage.info, storage.read, storage.names])
def test_expired_credentials_are_named(bucket, proxy, action):
    proxy.fault = lambda *_: "expire"
    with pytest.raises(UserError, match=r"temporary credentials have expired.*ExpiredToken"):
        action(f"{bucket}/key")


def test_renewed_credentials_are_taken_from_their_file(bucket, aws_files):
    storage.write(f"{bucket}/key", b"12345")
    url = bucket.replace("://", "://profile=renewed@")
    write(aws_files / "credentials", keys("renewed", token="stale"))
    with pytest.raises(UserError, match="temporary credentials"):
        storage.info(f"{url}/key")
    write(aws_files / "credentials", keys("renewed"))
    assert storage.read(f"{url}/key", 1, 3) == b"23"


def test_any_name_is_read_listed_and_stamped(bucket, minio_server):
    folder, name = f"{bucket}/a b+c", "é [1]~%20&=?#*.npy"
    storage.write(url := f"{folder}/{name}", b"12345")
    assert (storage.read(url), storage.read(url, 1, 3), storage.read(url, 5, 9)) == (b"12345", b"23", b"")
    assert storage.file_checksum(url) == storage.checksum(b"12345")
    minio_server.client().pipe(
        {f"{folder}/{number}": b"" for number in range(1000)}
    )  # a page holds this many
    assert len(storage.names(folder)) == 1001 and storage.glob(bucket, "a*/é*") == [f"a b+c/{name}"]
    with survey.surveying():
        storage.names(folder)
        listed = storage.stamp(url)
    assert listed == storage.stamp(url) and minio_server.client().ls(folder)[-1].endswith(name)


def test_a_pattern_lists_only_the_folders_that_it_can_match(tmp_path, bucket, proxy, minio_server):
    for subject, folder in itertools.product(("100", "101", "200"), ("Results/rest", "Results/task", "T1w")):
        write(tmp_path / f"a [1]/{subject}/{folder}/run.nii", "")
    minio_server.client().pipe(
        {f"{bucket}/{path.relative_to(tmp_path)}": b"" for path in tmp_path.rglob("*.nii")}
    )
    for pattern in (
        "**/run.nii",
        "*/**/r*.nii",
        "[!2]0?/*/*",
        "100/T1w/run.nii",
        "none/*",
        "1*/Results/rest/*.nii",
    ):
        proxy.requests.clear()
        assert storage.glob(f"{bucket}/a [1]", pattern) == storage.glob(f"{tmp_path}/a [1]", pattern)
    lists = [path for _, path, _ in proxy.requests if "list-type" in path]
    assert len(lists) == 3 and all("delimiter=%2F" in path for path in lists)


def test_a_folder_that_another_machine_has_just_made_is_waited_for(tmp_path, monkeypatch):
    mkdir, calls = Path.mkdir, itertools.count()

    def as_on_nfs(folder, **options):
        if next(calls):
            mkdir(folder, **options)
        raise FileExistsError(folder)

    monkeypatch.setattr(Path, "mkdir", as_on_nfs)
    storage.write(f"{tmp_path}/step/rank", b"1")
    assert (tmp_path / "step/rank").read_bytes() == b"1"
    with pytest.raises(UserError, match="Not a directory"):
        storage.write(f"{tmp_path}/step/rank/file", b"1")


@pytest.mark.parametrize("size", [10, 3 * 2**20])
def test_a_block_needs_no_botocore_unless_it_is_cut(bucket, proxy, size):
    data = np.random.default_rng(0).bytes(size)
    storage.write(url := f"{bucket}/a b+%2F#?.tar", data)
    client, path = s3.client(url)
    assert client.read_block(path, 1, size + 5) == data[1:]
    faults = iter(["cut"])
    proxy.fault = lambda *_: next(faults, None)
    assert storage.read_block(url, 0, size) == data and client.read_block(path, 0, size) is None


def test_a_forked_process_reads_blocks_too(bucket):
    storage.write(url := f"{bucket}/key", b"12345")
    assert storage.read_block(url, 1, 3) == b"23"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(storage.read_block, (url, 1, 3)).get(60) == b"23"


@pytest.mark.parametrize("size", [0, 2**24])
def test_an_object_that_ends_with_a_block_has_its_checksum(bucket, size):
    url, data = f"{bucket}/key", b"x" * size
    storage.write(url, data)
    assert storage.file_checksum(url) == storage.checksum(data)
    assert storage.read(url, size, size + 9) == b""

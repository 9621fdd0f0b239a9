import errno
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import s3fs

from brainscale.errors import BrainscaleError, UserError
from brainscale.runtime import storage
from brainscale.runtime.storage.lease import Lease, hold, holder


@pytest.fixture(params=["folder", "bucket"])
def output(request, tmp_path):
    return str(tmp_path) if request.param == "folder" else request.getfixturevalue("bucket")


def test_a_second_live_job_is_refused_until_the_first_ends(output):
    with hold(output, 4) as first:
        with pytest.raises(UserError, match="A live job"), hold(output, 4):
            pass
        first.check()
    with hold(output, 4), pytest.raises(BrainscaleError, match="taken over"):
        first.check()


def test_of_jobs_that_find_a_dead_machines_lease_one_takes_it_after_it_lapses(output):
    dead = {"machine": ["elsewhere"], "pid": 1, "seconds": 1}
    storage.write(Lease(f"{output}/lease", 7).url, json.dumps(dead).encode())

    def contend(_):
        try:
            with hold(output, 4) as lease:
                time.sleep(3)
                return lease.number
        except UserError:
            return 0

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(contend, range(4))) == [0, 0, 0, 8]


def test_a_holder_notices_another_job_under_its_own_number(output):
    with hold(output, 4) as first:
        storage.remove_folder(f"{output}/lease")
        with hold(output, 4) as second, pytest.raises(BrainscaleError, match="taken over"):
            assert second.number == first.number
            first.check()


def test_a_loan_ends_with_the_next_for_its_place_and_with_the_lease(output):
    with hold(output, 4) as lease:
        replaced, other, newest = (lease.lent(place) for place in ("group-0", "group-1", "group-0"))
        for sound in (lease, other, newest):
            sound.check()
        with pytest.raises(BrainscaleError, match="Other workers have taken"):
            replaced.check()
    with hold(output, 4), pytest.raises(BrainscaleError, match="taken over"):
        newest.check()


def test_the_holder_can_be_asked_for(output):
    assert holder(output) is None
    with hold(output, 4):
        assert holder(output).startswith(f"process {os.getpid()} on ")
    assert holder(output) is None
    storage.write_json(Lease(f"{output}/lease", 7).url, {"machine": ["elsewhere"], "pid": 1, "interval": 0.1})
    assert holder(output) is None


def test_a_file_system_that_keeps_its_listings_sees_another_job(bucket):
    class Caching(s3fs.S3FileSystem):
        protocol = "caching"

    fsspec.register_implementation("caching", Caching, clobber=True)
    with hold(bucket.replace("s3:", "caching:") + "/run", 4) as lease:
        lease.check()
        storage.write_json(Lease(f"{bucket}/run/lease", 2).url, {})
        assert not lease.is_held()


def test_a_conflict_of_conditional_writes_is_tried_again(bucket, proxy):
    faults = iter(["conflict"] * 2)
    proxy.fault = lambda method, path: method == "PUT" and next(faults, None)
    with hold(bucket, 4) as lease:
        assert lease.is_held() and next(faults, None) is None


def test_renewals_leave_no_versions_behind(bucket, minio_server):
    client, name = minio_server.client(), bucket.removeprefix("s3://")
    client.call_s3("put_bucket_versioning", Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    with hold(bucket, 0.2) as lease:
        while storage.read_json(lease.url).get("renewal", 0) < 3:
            time.sleep(0.05)
    assert len(client.call_s3("list_object_versions", Bucket=name)["Versions"]) == 1


def test_a_lease_that_is_replaced_while_nfs_reads_it_is_read_again(tmp_path, monkeypatch):
    files, calls = type(fsspec.filesystem("file")), itertools.count()
    cat_file = files.cat_file

    def stale_twice_in_three(*arguments, **options):
        if next(calls) % 3 < 2:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return cat_file(*arguments, **options)

    monkeypatch.setattr(files, "cat_file", stale_twice_in_three)
    with hold(str(tmp_path)) as lease:
        lease.check()
        assert holder(str(tmp_path)).startswith(f"process {os.getpid()}")

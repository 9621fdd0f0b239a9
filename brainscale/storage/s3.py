"""The S3 client, and a quicker way to read the many small ranges that training asks for."""

import os
import time
from contextlib import suppress
from functools import cache, lru_cache
from http import HTTPStatus
from urllib.request import getproxies

import fsspec
import urllib3

# botocore's waits double from up to a second, so these attempts ride out about a minute's outage.
_ATTEMPTS = 8
_CONNECTIONS = 32
_ACCOUNT = ("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# A signature is reused for this long, and a failure closes the quick way for as long.
_PERIOD_SECONDS = 60


class Client:
    def __init__(self) -> None:
        settings = {
            "retries": {
                # The standard mode shares a budget of 35 retries, which parallel reads use up at once.
                "mode": "legacy",
                "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", _ATTEMPTS)),
            },
            "max_pool_connections": _CONNECTIONS,
            "signature_version": "s3v4",
        }
        self.fs = fsspec.filesystem(
            "s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=settings
        )
        timeout = urllib3.Timeout(connect=self.fs.connect_timeout, read=self.fs.read_timeout)
        certificates = os.environ.get("AWS_CA_BUNDLE")
        self._http = urllib3.PoolManager(
            maxsize=_CONNECTIONS, timeout=timeout, retries=False, ca_certs=certificates
        )
        # Behind a proxy, everything goes through botocore, which knows the rules for one.
        self._direct = not getproxies().keys() & {"http", "https"}
        self._signed = lru_cache(2**14)(lambda url, period: self.fs.sign(url, 10 * _PERIOD_SECONDS))
        self._failed_in: float | None = None

    def quick_range(self, url: str, start: int, end: int) -> bytes | None:
        """One plain request to a signed URL, at a third of botocore's CPU time.

        Returns None on any failure, which `fs` then retries or explains.
        """
        period = time.time() // _PERIOD_SECONDS
        if not self._direct or period == self._failed_in:
            return None
        with suppress(urllib3.exceptions.HTTPError):
            response = self._http.request(
                "GET", self._signed(url, period), headers={"Range": f"bytes={start}-{end - 1}"}
            )
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                return response.data
        self._failed_in = period
        return None


@cache
def _client(*_: object) -> Client:
    return Client()


def client() -> Client:
    """One per account, and per process, because a client hangs after a fork."""
    return _client(os.getpid(), *map(os.environ.get, _ACCOUNT))

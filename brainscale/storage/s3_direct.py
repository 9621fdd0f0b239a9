"""The requests that a large cohort makes by the ten thousand, at a fraction of botocore's CPU time.

botocore still finds the endpoint, the region and the credentials. Each request is tried once, and gives None
on any failure, which botocore then retries or explains.
"""

import hashlib
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, quote, urlencode, urlsplit
from xml.etree import ElementTree

from brainscale.storage.connections import Response, Server

if TYPE_CHECKING:
    from brainscale.storage.s3_filesystem import Listing, S3FileSystem

# Credentials are reused for this long, and a failure leaves all requests to botocore for as long.
_PERIOD_SECONDS = 60
_ALGORITHM = "AWS4-HMAC-SHA256"


@dataclass(frozen=True)
class _Signer:
    """AWS's Signature Version 4."""

    access_key: str
    secret_key: str
    token: str | None
    region: str

    def signed(
        self, method: str, path: str, query: str, headers: dict[str, str], body: bytes
    ) -> dict[str, str]:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/{self.region}/s3/aws4_request"
        content = hashlib.sha256(body).hexdigest()
        headers = headers | {"x-amz-content-sha256": content, "x-amz-date": now}
        if self.token:
            headers["x-amz-security-token"] = self.token
        names = sorted(headers)
        lines = [method, path, query, *(f"{name}:{headers[name]}" for name in names), "", ";".join(names)]
        request = hashlib.sha256("\n".join([*lines, content]).encode()).hexdigest()
        text = f"{_ALGORITHM}\n{now}\n{scope}\n{request}".encode()
        signature = hmac.new(_signing_key(self.secret_key, scope), text, "sha256").hexdigest()
        fields = f"Credential={self.access_key}/{scope}, SignedHeaders={lines[-1]}, Signature={signature}"
        return headers | {"authorization": f"{_ALGORITHM} {fields}"}


@lru_cache(16)
def _signing_key(secret_key: str, scope: str) -> bytes:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


@dataclass(frozen=True)
class _Route:
    """How a bucket is reached."""

    server: Server
    host: str
    root: str  # the path before a key
    signer: _Signer | None


class DirectRequests:
    """`path` is a bucket and a key."""

    def __init__(self, fs: "S3FileSystem", certificates: str | None, is_possible: bool) -> None:
        self._fs, self._is_possible = fs, is_possible
        self._server = cache(lambda origin: Server(origin, certificates, fs.read_timeout))
        self._route = lru_cache(64)(lambda bucket, period: self._find_route(bucket))
        self._failed_in: float | None = None

    def _find_route(self, bucket: str) -> _Route:
        example = urlsplit(self._fs.sign(f"{bucket}/key"))
        signer = None
        if credential := parse_qs(example.query).get("X-Amz-Credential"):
            signer = _Signer(*self._fs.current_keys(), region=credential[0].split("/")[-3])
        server = self._server(f"{example.scheme}://{example.netloc}")
        return _Route(server, example.netloc, example.path.removesuffix("key"), signer)

    def _request(
        self, method: str, path: str, headers: dict[str, str], query: str = "", body: bytes = b""
    ) -> Response | None:
        period = time.time() // _PERIOD_SECONDS
        if not self._is_possible or period == self._failed_in:
            return None
        bucket, _, key = path.partition("/")
        route = self._route(bucket, period)
        target, headers = route.root + quote(key), headers | {"host": route.host}
        if route.signer:
            headers = route.signer.signed(method, target, query, headers, body)
        with suppress(OSError, ValueError):
            response = route.server.request(method, f"{target}?{query}" if query else target, headers, body)
            if response.status < HTTPStatus.MULTIPLE_CHOICES or response.status in (
                HTTPStatus.NOT_FOUND,
                HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
            ):
                return response
        self._failed_in = period
        return None

    def read(self, path: str, start: int | None, end: int | None) -> bytes | None:
        if start and not end:
            return None
        response = self._request("GET", path, {"range": f"bytes={start or 0}-{end - 1}"} if end else {})
        expected = HTTPStatus.PARTIAL_CONTENT if end else HTTPStatus.OK
        if response and response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b""  # as a local file gives past its end
        return response.body if response and response.status == expected else None

    def write(self, path: str, data: bytes) -> bool:
        response = self._request("PUT", path, {"content-length": str(len(data))}, body=data)
        return response is not None and response.status == HTTPStatus.OK

    def listing(self, folder: str, start: str) -> "Listing | None":
        """As `S3FileSystem.listing`."""
        bucket, _, key = f"{folder}/".partition("/")
        request = {"delimiter": "/", "list-type": "2", "prefix": key + start}
        found: Listing = {}
        while True:
            response = self._request("GET", bucket, {}, urlencode(sorted(request.items()), quote_via=quote))
            if response is None or response.status != HTTPStatus.OK:
                return None
            try:
                page = ElementTree.fromstring(response.body)
            except ElementTree.ParseError:  # a name has a character that XML cannot hold
                return None
            space = page.tag.removesuffix("ListBucketResult")
            if space == page.tag:
                return None
            for each in page.findall(f"{space}Contents"):
                name, size, tag = (each.findtext(space + field, "") for field in ("Key", "Size", "ETag"))
                found[name[len(key) :]] = {"size": size, "ETag": tag}
            for each in page.findall(f"{space}CommonPrefixes"):
                found[each.findtext(f"{space}Prefix", "")[len(key) : -1]] = {}
            if page.findtext(f"{space}IsTruncated") != "true":
                return found
            request["continuation-token"] = page.findtext(f"{space}NextContinuationToken", "")

"""The requests that a large cohort makes by the ten thousand, at a fraction of botocore's CPU time.

botocore still finds the endpoint, the region and the credentials, and signs. Each request is sent once.
Any failure gives None, and botocore's client then retries or explains it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qs, quote, urlencode, urlsplit
from xml.etree import ElementTree

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from brainscale.storage.connections import Connections, Request, Response

if TYPE_CHECKING:
    from brainscale.storage.s3_filesystem import Listing, S3FileSystem

# A signature is reused for this long, and a failure leaves all requests to botocore for as long.
_PERIOD_SECONDS = 60
# Answers about the object, which are no failure of this way to reach it.
_ANSWERS = (
    HTTPStatus.OK,
    HTTPStatus.PARTIAL_CONTENT,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
)


class _Call(NamedTuple):
    """A request before it is routed and signed."""

    path: str
    span: range | None = None  # of bytes
    query: str = ""
    body: bytes | None = None


@dataclass(frozen=True, eq=False)
class _Route:
    """How a bucket is reached."""

    origin: str
    root: str  # the path before a key
    signer: S3SigV4Auth | None

    def signature(self, method: str, target: str, body: bytes | None = None) -> dict[str, str]:
        """The headers that authorise a request, whatever its range."""
        request = AWSRequest(method, self.origin + target, data=body)
        if self.signer:
            self.signer.add_auth(request)
        return dict(request.headers)


class DirectRequests:
    """`path` is a bucket and a key. Without `connections`, it makes no request."""

    def __init__(self, fs: "S3FileSystem", connections: Connections | None) -> None:
        self._fs, self._connections = fs, connections
        self._route = lru_cache(64)(lambda bucket, period: self._find_route(bucket))
        self._signed_get = lru_cache(2**12)(lambda route, target: route.signature("GET", target))
        self._failed_in: float | None = None

    def _find_route(self, bucket: str) -> _Route:
        example = urlsplit(self._fs.sign(f"{bucket}/key"))
        signer = None
        if credential := parse_qs(example.query).get("X-Amz-Credential"):
            region = credential[0].split("/")[-3]
            signer = S3SigV4Auth(self._fs.current_credentials(), "s3", region)
        origin = f"{example.scheme}://{example.netloc}"
        return _Route(origin, example.path.removesuffix("key"), signer)

    def _signed(self, call: _Call, period: float) -> Request:
        path, span, query, body = call
        bucket, _, key = path.partition("/")
        route = self._route(bucket, period)
        target = route.root + quote(key) + (f"?{query}" if query else "")
        signature = self._signed_get(route, target) if body is None else route.signature("PUT", target, body)
        wanted = {} if span is None else {"range": f"bytes={span.start}-{span.stop - 1}"}
        return Request(route.origin + target, wanted | signature, body, len(span or ()))

    def _send(self, calls: Sequence[_Call]) -> list[Response | None]:
        period = time.time() // _PERIOD_SECONDS
        if self._connections is None or period == self._failed_in:
            return [None] * len(calls)
        responses = self._connections.send([self._signed(each, period) for each in calls])
        if not all(each and each.status in _ANSWERS for each in responses):
            self._failed_in = period
        return responses

    def read(self, path: str, start: int | None, end: int | None) -> bytes | None:
        if end:
            return self.read_ranges([(path, start or 0, end)])[0]
        (response,) = [None] if start else self._send([_Call(path)])
        return response.data if response and response.status == HTTPStatus.OK else None

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        """Each is a path, a start and an end."""

        def data(response: Response | None) -> bytes | None:
            if response and response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""  # as a local file gives past its end
            return response.data if response and response.status == HTTPStatus.PARTIAL_CONTENT else None

        return list(map(data, self._send([_Call(path, range(start, end)) for path, start, end in ranges])))

    def write(self, path: str, data: bytes) -> bool:
        (response,) = self._send([_Call(path, body=data)])
        return response is not None and response.status == HTTPStatus.OK

    def listing(self, folder: str, start: str) -> "Listing | None":
        """As `S3FileSystem.listing`."""
        bucket, _, key = f"{folder}/".partition("/")
        request = {"delimiter": "/", "list-type": "2", "prefix": key + start}
        found: Listing = {}
        while True:
            query = urlencode(sorted(request.items()), quote_via=quote)
            (response,) = self._send([_Call(bucket, query=query)])
            if response is None or response.status != HTTPStatus.OK:
                return None
            try:
                page = ElementTree.fromstring(response.data)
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

"""The requests to S3, through s3fs or, where there are very many, directly."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, urlencode, urlsplit
from xml.etree import ElementTree

import pycurl
import s3fs
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from fsspec.asyn import sync

from brainscale.runtime.storage.s3 import SIDE_BY_SIDE

# HTTP with little CPU time for each request, and for each byte.
#
# libcurl keeps several requests under way in one thread, each for a fifth of urllib3's time. But it takes the
# interpreter lock for every 16 kB that arrive, so urllib3 fetches what is known to be large.

_BUFFER_BYTES, _LARGE_BYTES = 2**19, 2**21


class Request(NamedTuple):
    url: str
    headers: dict[str, str]
    body: bytes | None = None  # which makes it a PUT
    expected_bytes: int = 0


class Response(NamedTuple):
    status: int
    data: bytes


class Connections:
    """For any number of threads. It follows no redirect, takes no proxy, and decodes no content."""

    def __init__(
        self, threads: int, connect_seconds: int, read_seconds: int, certificates: str | None
    ) -> None:
        self._idle: deque[pycurl.CurlMulti] = deque(maxlen=threads)  # each owns its connections
        self._options = {
            pycurl.CONNECTTIMEOUT: connect_seconds,
            pycurl.LOW_SPEED_LIMIT: 1,
            pycurl.LOW_SPEED_TIME: read_seconds,
            pycurl.BUFFERSIZE: _BUFFER_BYTES,
            pycurl.PROXY: "",
            pycurl.PATH_AS_IS: True,  # the signature covers the path
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            **({pycurl.CAINFO: certificates} if certificates else {}),
        }
        timeout = urllib3.Timeout(connect=connect_seconds, read=read_seconds)
        self._pools = urllib3.PoolManager(
            maxsize=threads, timeout=timeout, retries=False, ca_certs=certificates
        )

    def _get_large(self, request: Request) -> Response | None:
        url = urlsplit(request.url)
        # The manager's own `request` would take the dots out of a path.
        pool = self._pools.connection_from_url(f"{url.scheme}://{url.netloc}")
        try:
            answer = pool.urlopen(
                "GET", url.path, None, request.headers, redirect=False, decode_content=False
            )
        except urllib3.exceptions.HTTPError:
            return None
        return Response(answer.status, answer.data)

    def _handle(self, request: Request, parts: list[bytes]) -> pycurl.Curl:
        # Without a value, a header that libcurl would add is left out.
        lines = [*(f"{name}: {value}" for name, value in request.headers.items()), "Expect:", "Content-Type:"]
        own = {pycurl.URL: request.url, pycurl.HTTPHEADER: lines, pycurl.WRITEFUNCTION: parts.append}
        if request.body is not None:
            own |= {pycurl.CUSTOMREQUEST: "PUT", pycurl.POSTFIELDS: request.body}
        handle = pycurl.Curl()
        for option, value in (self._options | own).items():
            handle.setopt(option, value)
        return handle

    def send(self, requests: Sequence[Request]) -> list[Response | None]:
        """All at once. None where no whole answer came."""
        if len(requests) == 1 and requests[0].expected_bytes > _LARGE_BYTES:
            return [self._get_large(requests[0])]
        try:
            multi = self._idle.pop()
        except IndexError:
            multi = pycurl.CurlMulti()
            multi.setopt(pycurl.M_MAXCONNECTS, SIDE_BY_SIDE)
        bodies: list[list[bytes]] = [[] for _ in requests]
        handles = list(map(self._handle, requests, bodies))
        for handle in handles:
            multi.add_handle(handle)
        while multi.perform()[1]:
            if not multi.select(0.05):  # it returns at once where there is no socket to wait on
                time.sleep(0.001)
        answered = multi.info_read()[1]
        for handle in handles:
            multi.remove_handle(handle)
        self._idle.append(multi)
        return [
            Response(handle.getinfo(pycurl.RESPONSE_CODE), b"".join(parts)) if handle in answered else None
            for handle, parts in zip(handles, bodies, strict=True)
        ]


# The requests that a large cohort makes by the ten thousand, at a fraction of botocore's CPU time.
#
# botocore still finds the endpoint, the region and the credentials, and signs. Each request is sent once. Any
# failure gives None, and botocore's client then retries or explains it.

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


# s3fs for long runs on large buckets: it renews credentials, and lists by the start of a name.

_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"}
_CONFLICT_WAITS = (0.1, 0.2, 0.5, 1, 2, 4)
_UPLOADS = 10

# By name, a file's `size` and `ETag`, and nothing for a folder.
Listing = dict[str, dict[str, Any]]


def _code(error: OSError) -> str:
    """s3fs turns botocore's errors into OSError, and keeps the original as the cause."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", "")


class S3FileSystem(s3fs.S3FileSystem):
    direct: DirectRequests

    async def _call_s3(self, method: str, *defaults: Any, **arguments: Any) -> Any:
        waits, renewed = list(_CONFLICT_WAITS), False
        while True:
            client = await self.set_session()
            try:
                return await super()._call_s3(method, *defaults, **arguments)
            except OSError as error:
                code = await self._explained(error, method, arguments)
                # Two conditional writes of one key met, and neither has won yet.
                if code == "ConditionalRequestConflict" and waits:
                    await asyncio.sleep(waits.pop(0))
                elif code in _EXPIRED and not renewed:
                    # botocore renews the credentials of roles, but reads a credentials file only once.
                    await self.set_session(refresh=self._s3 is client)
                    renewed = True
                elif code in _EXPIRED:
                    raise PermissionError(
                        f"The temporary credentials have expired or are not valid ({code}), so renew them"
                    ) from error
                else:
                    raise

    async def _explained(self, error: OSError, method: str, arguments: dict[str, Any]) -> str:
        """The error's code. The answer to a HEAD has no body to give one, so a GET asks again."""
        if method == "head_object" and _code(error) in ("400", "403"):
            try:
                response = await super()._call_s3("get_object", Range="bytes=0-0", **arguments)
                response["Body"].close()
            except OSError as explained:
                return _code(explained)
        return _code(error)

    async def _cat_file(self, *arguments: Any, **options: Any) -> bytes:
        try:
            return await super()._cat_file(*arguments, **options)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""  # as a local file gives past its end

    async def _pipe_file(self, *arguments: Any, **options: Any) -> Any:
        return await super()._pipe_file(*arguments, max_concurrency=_UPLOADS, **options)

    async def _put_file(self, *arguments: Any, **options: Any) -> Any:
        return await super()._put_file(*arguments, max_concurrency=_UPLOADS, **options)

    def remove_version(self, path: str, version: str) -> None:
        bucket, key, _ = self.split_path(path)
        sync(self.loop, self._call_s3, "delete_object", Bucket=bucket, Key=key, VersionId=version)

    def current_credentials(self) -> Any:
        """The keys and the session's token, renewed if they were about to expire."""
        credentials = sync(self.loop, self.session.get_credentials)
        return sync(self.loop, credentials.get_frozen_credentials)

    def listing(self, folder: str, start: str) -> Listing:
        """What lies in a folder and has a name that starts so."""
        bucket, _, key = f"{folder}/".partition("/")
        request = {"Bucket": bucket, "Prefix": key + start, "Delimiter": "/", **self.req_kw}
        found: Listing = {}
        while True:
            page = sync(self.loop, self._call_s3, "list_objects_v2", **request)
            for each in page.get("Contents", []):
                found[each["Key"][len(key) :]] = {"size": each["Size"], "ETag": each.get("ETag")}
            found |= {each["Prefix"][len(key) : -1]: {} for each in page.get("CommonPrefixes", [])}
            if not page.get("IsTruncated"):
                return found
            request["ContinuationToken"] = page["NextContinuationToken"]

"""HTTP with little CPU time for each request, and for each byte.

libcurl keeps several requests under way in one thread, each for a fifth of urllib3's time. But it takes the
interpreter lock for every 16 kB that arrive, so urllib3 fetches what is known to be large.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import pycurl
import urllib3

from brainscale.storage.s3 import SIDE_BY_SIDE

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

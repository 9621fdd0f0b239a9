"""HTTP/1.1 requests on kept connections, for reading many small pieces.

urllib3 and http.client take longer to parse a response's headers than a small sample takes to arrive. This
knows only what an object store answers when all is well. It raises OSError or ValueError for the rest.
"""

import socket
import ssl
from collections import deque
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

_LONGEST_LINE = 2**16


class Response(NamedTuple):
    status: int
    body: bytes


class _Connection:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._file = link, link.makefile("rb")
        self.is_open = True

    def close(self) -> None:
        self._file.close()
        self._link.close()
        self.is_open = False

    __del__ = close

    def _line(self) -> bytes:
        line = self._file.readline(_LONGEST_LINE)
        if not line.endswith(b"\r\n"):
            raise ConnectionError("the server has closed the connection")
        return line[:-2]

    def _exactly(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) != size:
            raise ValueError("the response is cut short")
        return data

    def _chunks(self) -> bytes:
        chunks = []
        while size := int(self._line().partition(b";")[0], 16):
            chunks.append(self._exactly(size))
            self._line()
        while self._line():  # trailers
            pass
        return b"".join(chunks)

    def exchange(self, request: bytes) -> Response:
        self._link.sendall(request)
        status = int(self._line()[len(b"HTTP/1.1 ") :][:3])
        headers = {}
        while line := self._line():
            name, _, value = line.lower().partition(b":")
            headers[name] = value.strip()
        if headers.get(b"transfer-encoding") == b"chunked":
            body = self._chunks()
        else:
            body = self._exactly(int(headers.get(b"content-length", b"")))
        if headers.get(b"connection") == b"close":
            self.close()
        return Response(status, body)


class Server:
    """Any number of threads may use it. `certificates` is a file of authorities, in place of the system's."""

    def __init__(self, origin: str, certificates: str | None, timeout: float) -> None:
        self._address = urlsplit(origin)
        self._certificates, self._timeout = certificates, timeout
        self._idle: deque[_Connection] = deque()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._certificates)

    def _connect(self) -> _Connection:
        host, is_secure = self._address.hostname, self._address.scheme == "https"
        link = socket.create_connection(
            (host, self._address.port or (443 if is_secure else 80)), self._timeout
        )
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _Connection(self._tls.wrap_socket(link, server_hostname=host) if is_secure else link)

    def request(self, method: str, target: str, headers: dict[str, str], body: bytes = b"") -> Response:
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        message = "\r\n".join([*lines, "", ""]).encode() + body
        try:
            return self._exchange(self._idle.pop(), message)
        except (IndexError, ConnectionError, ssl.SSLEOFError):  # servers close connections that lie idle
            return self._exchange(self._connect(), message)

    def _exchange(self, connection: _Connection, message: bytes) -> Response:
        try:
            response = connection.exchange(message)
        except BaseException:
            connection.close()
            raise
        if connection.is_open:
            self._idle.append(connection)
        return response

"""GETs whose time and size are bounded, whatever the other end does.

They are made all day, and h11 on a plain socket takes under half of the CPU that httpx does.
"""

import contextlib
import functools
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

import h11


class HttpError(Exception):
    """No whole answer came. Its text never quotes the request or the answer."""


class ConnectError(HttpError):
    pass


class SilenceError(HttpError):
    pass


class Connection:
    """To one base URL, for one thread at a time. It stays open between calls if the other end allows."""

    def __init__(self, url: str, unix_socket: str | None = None, *, checks_certificate: bool = True) -> None:
        self._url = url
        self._unix_socket = unix_socket
        self._checks_certificate = checks_certificate
        self._socket: socket.socket | None = None

    def get(
        self, route: str, *, seconds: float, max_bytes: int, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """The status and the body."""
        try:
            request = self._request(route, headers or {})
            if self._socket:
                # The other end may have closed it since the last call.
                with contextlib.suppress(ConnectionError, ssl.SSLError, h11.RemoteProtocolError):
                    return self._exchange(self._socket, request, seconds, max_bytes)
            return self._exchange(self._connect(seconds), request, seconds, max_bytes)
        except TimeoutError:
            raise SilenceError("it timed out") from None
        except (ValueError, h11.LocalProtocolError):
            raise ConnectError("its URL or the token is not valid") from None
        except (OSError, h11.RemoteProtocolError):
            raise HttpError("the connection broke off, or the answer was not HTTP") from None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _request(self, route: str, headers: Mapping[str, str]) -> h11.Request:
        url = urlsplit(self._url)
        fields = {"Host": url.netloc.rpartition("@")[2], "Accept-Encoding": "identity", "User-Agent": "vllm-watchdog"}
        if url.username:
            login = unquote(f"{url.username}:{url.password or ''}")
            fields["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        target = quote(url.path, safe="/%:@") + route
        return h11.Request(method="GET", target=target, headers=list({**fields, **headers}.items()))

    def _connect(self, seconds: float) -> socket.socket:
        url = urlsplit(self._url)
        is_tls = url.scheme == "https"
        try:
            if self._unix_socket:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(seconds)
                self._socket.connect(self._unix_socket)
            else:
                self._socket = socket.create_connection(
                    (url.hostname or "", url.port or (443 if is_tls else 80)), seconds
                )
            if is_tls:
                self._socket = _tls(self._checks_certificate).wrap_socket(self._socket, server_hostname=url.hostname)
        except OSError as error:
            self.close()
            raise (error if isinstance(error, TimeoutError) else ConnectError("the connection failed")) from None
        return self._socket

    def _exchange(self, link: socket.socket, request: h11.Request, seconds: float, max_bytes: int) -> tuple[int, bytes]:
        protocol, until = h11.Connection(h11.CLIENT), time.monotonic() + seconds
        status, pieces, size = 0, [], 0
        try:
            link.settimeout(seconds)
            link.sendall(protocol.send(request))
            protocol.send(h11.EndOfMessage())
            while not isinstance(event := protocol.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    pieces.append(event.data)
                elif event is h11.NEED_DATA:
                    protocol.receive_data(data := link.recv(1 << 16))
                    size += len(data)
                    if size > max_bytes or time.monotonic() > until:
                        raise HttpError(f"its answer did not end within {seconds:g} s and {max_bytes >> 20} MiB")
            return status, b"".join(pieces)
        finally:
            if protocol.their_state is not h11.DONE:
                self.close()


@functools.cache
def _tls(checks_certificate: bool) -> ssl.SSLContext:
    import httpx  # only when it is needed, since it takes 8 MiB

    return httpx.create_ssl_context(verify=checks_certificate, trust_env=False)

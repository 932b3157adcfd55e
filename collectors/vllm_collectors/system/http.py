"""GETs whose time and size are bounded, whatever the other end does."""

import time
from collections.abc import Mapping

import httpx


class HttpError(Exception):
    """No whole answer came. Its text never quotes the request or the answer."""


class ConnectError(HttpError):
    pass


class SilenceError(HttpError):
    pass


class Connection:
    """To one base URL. It stays open between calls if the other end allows."""

    def __init__(self, url: str, unix_socket: str | None = None, *, checks_certificate: bool = True) -> None:
        self._url = url
        # Trusted certificates take long to load, and only TLS needs them.
        verify = checks_certificate and not url.startswith("http:")
        transport = httpx.HTTPTransport(uds=unix_socket, verify=verify, trust_env=False)
        self._client = httpx.Client(transport=transport, trust_env=False, headers={"Accept-Encoding": "identity"})

    def get(
        self, route: str, *, seconds: float, max_bytes: int, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """The status and the body. httpx times only each read, so an answer that trickles has a deadline of its own."""
        until, body = time.monotonic() + seconds, bytearray()
        try:
            with self._client.stream("GET", self._url + route, timeout=seconds, headers=headers) as response:
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > max_bytes or time.monotonic() > until:
                        raise HttpError(f"its answer did not end within {seconds:g} s and {max_bytes >> 20} MiB")
                return response.status_code, bytes(body)
        except httpx.TimeoutException:
            raise SilenceError("it timed out") from None
        except httpx.ConnectError:
            raise ConnectError("the connection failed") from None
        except (ValueError, httpx.InvalidURL, httpx.LocalProtocolError, httpx.UnsupportedProtocol):
            raise ConnectError("its URL or the token is not valid") from None
        except httpx.HTTPError:
            raise HttpError("the connection broke off, or the answer was not HTTP") from None

    def close(self) -> None:
        self._client.close()

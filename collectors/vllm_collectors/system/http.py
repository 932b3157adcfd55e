"""A GET whose time and size are bounded, whatever the other end does."""

import time
from collections.abc import Mapping

import httpx


class TooMuchError(httpx.HTTPError):
    pass


def bounded_get(
    client: httpx.Client, url: str, *, seconds: float, max_bytes: int, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """httpx's timeouts are for each read, so an answer that trickles needs a deadline of its own."""
    until = time.monotonic() + seconds
    body = bytearray()
    plain = {"Accept-Encoding": "identity", **(headers or {})}
    with client.stream("GET", url, timeout=seconds, headers=plain) as response:
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > max_bytes or time.monotonic() > until:
                raise TooMuchError(f"its answer did not end within {seconds:g} s and {max_bytes >> 20} MiB")
        return response.status_code, bytes(body)

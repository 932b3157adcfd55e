"""Runs the routes on a thread of their own."""

import asyncio
import socket
import threading
import time
from typing import ClassVar

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from vllm_watchdog.http import port

MAX_CONNECTIONS = 256
_MAX_CONNECTION_SECONDS = 300.0
_RETRY_SECONDS = 1.0


class _BoundedProtocol(H11Protocol):
    """The oldest connection makes way for a new one, so slow clients can neither pile up nor shut out a scrape."""

    _open: ClassVar[dict["_BoundedProtocol", asyncio.TimerHandle]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._open[self] = self.loop.call_later(_MAX_CONNECTION_SECONDS, transport.abort)
        if len(self._open) > MAX_CONNECTIONS:
            oldest = next(iter(self._open))
            self._open.pop(oldest).cancel()
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if deadline := self._open.pop(self, None):
            deadline.cancel()
        super().connection_lost(exc)


class _QuietServer(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn would wake ten times a second, only to keep a Date header and to look for a signal."""
        await asyncio.Event().wait()


def serve_in_background(app: Starlette, listener: socket.socket, address: str) -> None:
    config = uvicorn.Config(
        app,
        http=_BoundedProtocol,
        loop="asyncio",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        access_log=False,
        log_config=None,
        log_level="error",
        timeout_keep_alive=30,  # longer than a peer keeps a connection, so that it never uses one as it closes
    )

    def serve() -> None:
        _keep_trying(listener, address)
        _QuietServer(config).run([listener])

    threading.Thread(target=serve, name="http", daemon=True).start()


def _keep_trying(listener: socket.socket, address: str) -> None:
    """Under `run` the port may have been taken at the start."""
    while not port.is_open(listener):
        try:
            port.open_port(listener, address)
        except OSError:
            time.sleep(_RETRY_SECONDS)
        else:
            port.announce(listener)

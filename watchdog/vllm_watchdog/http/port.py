"""Opens the --listen port. The supervisor holds its socket too, so the port outlasts any watcher."""

import contextlib
import socket
import sys

from vllm_collectors.system.network import host_and_port
from vllm_watchdog.config.settings import split_address

_BACKLOG = 512


def new_socket(address: str) -> socket.socket:
    host, _ = split_address(address)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
    return listener


def is_open(listener: socket.socket) -> bool:
    return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def open_port(listener: socket.socket, address: str) -> None:
    """Binds and listens. After an OSError it can be tried again, with the same socket."""
    if not listener.getsockname()[1]:  # a rival can come between binding and listening
        listener.bind(split_address(address))
    listener.listen(_BACKLOG)


def announce(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"vllm-watchdog: listening on http://{host_and_port(*listener.getsockname()[:2])}\n")

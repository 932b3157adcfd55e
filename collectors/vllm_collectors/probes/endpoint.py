"""Finds the port that the watched server itself listens on, so that no other server is ever asked."""

import contextlib
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from vllm_collectors.observations import ProcessTable, Role
from vllm_collectors.system import procfs
from vllm_collectors.system.addresses import host_and_port, reachable

_DEFAULT_PORT = 8000
_MAX_TABLE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    unix_socket: str | None = None
    is_guess: bool = False  # the port of a program that embeds vLLM, which may serve something else


def endpoint_from_url(url: str) -> Endpoint:
    if url.startswith("unix:"):
        return Endpoint("http://localhost", "/" + url.removeprefix("unix:").lstrip("/"))
    return Endpoint(url.rstrip("/").removesuffix("/metrics").removesuffix("/v1"))


def find_endpoint(table: ProcessTable) -> Endpoint | None:
    launch = table.launch
    scheme = "https" if launch.tls else "http"
    if table.life is None or not table.processes:
        return None
    if launch.unix_socket:
        # Through the server's own view of the file system, which differs in a sidecar.
        base = "root" if os.path.isabs(launch.unix_socket) else "cwd"
        paths = (f"/proc/{table.life.pid}/{base}/{launch.unix_socket.lstrip('/')}", launch.unix_socket)
        return next((Endpoint(f"{scheme}://localhost", path) for path in paths if os.path.exists(path)), None)
    fronts = {table.life.pid, *(process.pid for process in table.processes if process.role is Role.API)}
    try:
        owned = _listening(fronts)
    except psutil.AccessDenied:
        owned = {launch.port or _DEFAULT_PORT: launch.host or ""} if launch.serves_http else {}
    port = launch.port or _DEFAULT_PORT
    # A port from a configuration file. A process that also runs the model listens for its collectives too.
    has_own_engine = any(process.role is Role.ENGINE for process in table.processes)
    is_guess = not launch.port and not launch.serves_http
    if not launch.port and has_own_engine and len(owned) == 1:
        [port] = owned
    if port not in owned:
        return None
    return Endpoint(f"{scheme}://{host_and_port(reachable(owned[port]), port)}", is_guess=is_guess)


def is_listening(table: ProcessTable) -> bool:
    """Whether the port on its command line is open in the server's own network namespace. This needs no rights."""
    if table.life is None or not table.launch.port:
        return False
    listener = re.compile(rf":{table.launch.port:04X} 0+:0000 0A ".encode())
    return any(listener.search(procfs.read(table.life.pid, f"net/{name}", 1 << 16) or b"") for name in ("tcp", "tcp6"))


def is_held_by_the_server(table: ProcessTable, endpoint: Endpoint) -> bool:
    """From another network namespace, the same port leads elsewhere. Each has its own inode for this file."""
    if endpoint.unix_socket:
        return True
    if table.life is None or (table.launch.port and not is_listening(table)):
        return False
    try:
        return os.path.samefile(f"/proc/{table.life.pid}/net/tcp", "/proc/self/net/tcp")
    except OSError:
        return False


def count_connections(table: ProcessTable, endpoint: Endpoint) -> int | None:
    """Those that are open to the server, in its own network namespace. None where that cannot be read."""
    if table.life is None:
        return None
    if path := table.launch.unix_socket:
        names, pattern = ["unix"], rb" 03 +\d+ " + re.escape(os.fsencode(path)) + rb"\n"
    else:
        port = table.launch.port or urlsplit(endpoint.url).port or _DEFAULT_PORT
        names, pattern = ["tcp", "tcp6"], rf":{port:04X} [0-9A-F]+:[0-9A-F]{{4}} 01 ".encode()
    tables = [procfs.read(table.life.pid, f"net/{name}", _MAX_TABLE_BYTES) for name in names]
    return None if tables[0] is None else sum(len(re.findall(pattern, each or b"")) for each in tables)


def _listening(pids: set[int]) -> dict[int, str]:
    owned = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in psutil.Process(pid).net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    owned[connection.laddr.port] = connection.laddr.ip
    return owned

"""`watch` and `run`: open the port and the state folder, then become the supervisor."""

import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from vllm_collectors.system.addresses import host_and_port
from vllm_watchdog.commands.preflight import check_settings
from vllm_watchdog.config.settings import Settings, split_address
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.storage.state_folder import StateFolder
from vllm_watchdog.supervisor.handover import SETTINGS_VARIABLE, SOCKET_VARIABLE

T = TypeVar("T")


def become_supervisor(settings: Settings, command: list[str]) -> NoReturn:
    check_settings(settings)

    def attempt(action: Callable[[], T], loss: str) -> T | None:
        try:
            return action()
        except WatchdogError as error:
            if not command:
                raise
            print(f"vllm-watchdog: warning: {error} Carrying on without {loss}.", file=sys.stderr)
            return None

    listener = attempt(lambda: _listen(settings.listen), "HTTP")
    attempt(StateFolder(settings.state_dir).check, "saved bundles")
    environ = {**os.environ, SETTINGS_VARIABLE: settings.model_dump_json()}
    if listener:
        listener.set_inheritable(True)
        environ[SOCKET_VARIABLE] = str(listener.fileno())
        print(f"vllm-watchdog: listening on http://{host_and_port(*listener.getsockname()[:2])}", file=sys.stderr)
    sys.stderr.flush()
    shown = ["vllm-watchdog", "run", "--", *command] if command else ["vllm-watchdog", "watch"]
    # A fresh interpreter leaves this one's imports, and their memory, behind.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "vllm_watchdog.supervisor", *shown], environ)


def _listen(address: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=512, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such address"
        raise WatchdogError(f"Cannot listen on {address}: {reason}. Choose another address with --listen.") from None

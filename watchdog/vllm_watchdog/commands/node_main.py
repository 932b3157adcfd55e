"""The node agent as the supervisor's child. The end of their socket means: finish and exit."""

import contextlib
import os
import resource
import signal
import socket
import sys
import threading

from vllm_watchdog.commands.supervised import take_over
from vllm_watchdog.config.settings import NodeSettings
from vllm_watchdog.http.app import build_app
from vllm_watchdog.http.serve import serve_in_background
from vllm_watchdog.node.agent import Agent
from vllm_watchdog.supervisor.handover import CONTROL_FD, LISTEN_FD

# Each read of /proc gives up the interpreter's lock, and waits this long for it while another server's log floods.
_SWITCH_SECONDS = 0.0005


def main() -> None:
    settings, _ = take_over(NodeSettings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))  # each watched process takes one
    agent, is_done = Agent(settings, sys.stdout), threading.Event()

    def wait_for_the_end() -> None:
        with contextlib.suppress(OSError):
            socket.socket(fileno=CONTROL_FD).recv(1)
        is_done.set()

    signal.signal(signal.SIGTERM, lambda *_: is_done.set())
    threading.Thread(target=wait_for_the_end, name="control", daemon=True).start()
    serve_in_background(build_app(agent), socket.socket(fileno=LISTEN_FD), settings.listen)
    agent.run_until(is_done.is_set)
    agent.finish()
    os._exit(0)  # a collector may be blocked for good


if __name__ == "__main__":
    main()

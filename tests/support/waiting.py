import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value."""
    until = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except httpx.TransportError:
            pass
        assert time.monotonic() < until, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(0.1)


def need(is_there, reason):
    """A missing tool skips a user's test and fails CI's."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    need(shutil.which(name), f"needs {name} on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def can_unshare(*options):
    return (
        shutil.which("unshare") and subprocess.run(["unshare", *options, "true"], capture_output=True).returncode == 0
    )


def need_namespace(*options):
    need(can_unshare(*options), f"needs root, to run `unshare {' '.join(options)}`")

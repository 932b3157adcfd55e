import contextlib
import os
import sys

import pytest

from tests.support.programs import StandIn, Watchdog

# Many images forbid bytecode. Each process that a test starts would then compile the whole product again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(tmp_path, cleanup):
    return cleanup(StandIn(tmp_path / "server"))


@pytest.fixture
def watch(tmp_path, cleanup):
    """Starts `vllm-watchdog watch` on one server."""

    def start(server, *options, name="watchdog", **arguments):
        return cleanup(Watchdog(tmp_path / name, "--pid", server.pid, *options, **arguments))

    return start

import pytest

from tests.real.vllm import Vllm
from tests.recordings.recorded import RecordedWatchdog


@pytest.fixture
def watch(tmp_path, cleanup):
    """Starts `vllm-watchdog watch` on one server, and records it."""

    def start(server, *options, name="watchdog", **arguments):
        return cleanup(RecordedWatchdog(tmp_path / name, "--pid", server.pid, *options, **arguments))

    return start


@pytest.fixture
def watched(tmp_path, cleanup, watch):
    """Starts real vLLM, and a watchdog that sees its whole start-up."""

    def start(*arguments, watch_options=(), is_ready=True, **options):
        server = cleanup(Vllm(tmp_path / "vllm", *arguments, **options))
        watchdog = watch(server, *watch_options)
        if is_ready:
            server.wait_until_ready()
            watchdog.reaches("idle")
            assert watchdog.incidents() == []
        return server, watchdog

    return start

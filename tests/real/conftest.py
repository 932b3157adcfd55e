import pytest

from tests.real.vllm import Vllm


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

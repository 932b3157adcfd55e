import contextlib
import threading

import pytest

from tests.support.programs import StandIn
from tests.support.waiting import wait_for
from vllm_watchdog.commands.look_once import look_once
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.live.loop import Loop


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_no_collector_runs_on_after_a_look(tmp_path, cleanup, monkeypatch, is_interrupted):
    server = cleanup(StandIn(tmp_path / "server"))
    if is_interrupted:
        monkeypatch.setattr(Loop, "pause", interrupt)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        assert look_once(Settings(pid=server.pid, url=server.url, state_dir=tmp_path / "state")).processes

    def collectors():
        return {thread.name for thread in set(threading.enumerate()) - before} & {"processes", "stacks", "exits"}

    wait_for(lambda: not collectors(), "the end of the collectors")

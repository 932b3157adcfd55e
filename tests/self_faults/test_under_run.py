"""Under `run`, the watcher fails and the server goes on."""

import os
import signal
import sys

import pytest

from tests.support.programs import Watchdog
from tests.support.waiting import wait_for


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_frozen_or_dead_watcher_neither_blocks_nor_ends_the_server(tmp_path, cleanup, number):
    flood = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)\n"
    flood += "print(('x' * 999 + '\\n') * 12_000, 'the end', flush=True); time.sleep(300)"
    running = cleanup(Watchdog(tmp_path / "run", command=[sys.executable, "-c", flood]))
    running.get("/healthz")
    os.kill(watcher := running.titled("watcher_main"), number)
    (tmp_path / "go").touch()
    running.printed("the end")
    if number is signal.SIGSTOP:
        os.kill(watcher, signal.SIGCONT)
    wait_for(lambda: running.get("/healthz").is_success, "the watcher to be back")
    assert running.process.poll() is None

"""The whole watchdog, beside stand-in servers."""

import json
import os
import signal

from tests.support.private import in_private
from tests.support.programs import StandIn, Watchdog, cli
from tests.support.waiting import wait_for


@in_private
def test_a_crash_is_recorded_with_its_own_servers_circumstances_and_the_next_gets_its_own(tmp_path, cleanup):
    first = cleanup(StandIn(tmp_path / "first", "--attention-backend", "FIRST", env={"PYTHONFAULTHANDLER": "1"}))
    watchdog = cleanup(Watchdog(tmp_path / "watchdog", "--node-name", "box"))
    watchdog.reaches("idle")
    os.kill(first.titled("Worker_TP1"), signal.SIGKILL)
    advice = " ".join(watchdog.reaches("crashed")["incident"]["advice"])
    assert "OOM killer" in advice
    assert "Pass " not in advice
    assert "PYTHONFAULTHANDLER" not in advice
    assert "model some/model, TP 2, attention FIRST" in watchdog.get("/report").text.splitlines()[1]

    first.kill()
    cleanup(StandIn(tmp_path / "second", ranks=3))
    now = watchdog.reaches("idle")["circumstances"]
    assert (now["parallelism"], now["attention_backend"]) == ("TP 3", None)
    [past] = wait_for(lambda: [each for each in watchdog.incidents() if each["resolved_at"]], "the incident's end")
    assert (past["circumstances"]["parallelism"], past["circumstances"]["attention_backend"]) == ("TP 2", "FIRST")
    watchdog.saved_bundle()
    [group] = json.loads(cli("incidents", "--json", watchdog.state_dir).stdout)
    assert (group["count"], group["nodes"], group["ranks"]) == (1, {"box": 1}, {"1": 1})

"""One look at a server, with no daemon: what `dump` and `doctor` start from."""

import time

from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.settings import Settings
from vllm_watchdog.sources import Sources
from vllm_watchdog.verdict import State
from vllm_watchdog.watcher import build_monitor

# Long enough for two looks at every counter, and to prove a stopped process.
_MIN_SECONDS = 3.5
_CAPTURE_SECONDS = 5.0


def look_once(settings: Settings, *, until_judged: bool = False) -> Capture:
    """With `until_judged`, a server that looks stuck is watched until it moves or --stall-after has passed."""
    sources = Sources(settings)
    monitor = build_monitor(settings, sources)
    sources.start()
    began = time.monotonic()

    def is_undecided() -> bool:
        memory, waited = monitor.snapshot.memory, time.monotonic() - began
        if not memory.table_at or (memory.life is None and not settings.url):
            return not memory.table_at and waited < _MIN_SECONDS
        quiet = (each for each in memory.engines.values() if not (each.delivered_at or each.turned_at))
        looks_stuck = monitor.snapshot.verdict.state is State.SUSPECT or any(each.pending_since for each in quiet)
        is_silent = memory.launch.serves_http and not (memory.frontend.answered_at or memory.frontend.closed_since)
        may_wait = until_judged and memory.incident is None and waited < settings.stall_after + _CAPTURE_SECONDS
        return waited < _MIN_SECONDS or (may_wait and (looks_stuck or is_silent))

    while is_undecided():
        monitor.pause()
        monitor.cycle()
    sources.gather_extras(is_stall=False)
    answer = monitor.ask_for_capture(is_fresh=True)
    until = time.monotonic() + _CAPTURE_SECONDS
    while (not answer.done() or sources.extras.is_asked) and time.monotonic() < until:
        monitor.pause()
        monitor.cycle()
    monitor.cycle()
    sources.nvml.close()
    return monitor.draft().finish()

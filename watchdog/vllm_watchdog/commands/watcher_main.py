"""The watcher as the supervisor's child. They talk in lines over a socket, whose end means: finish and exit."""

import contextlib
import os
import signal
import socket
import sys
import threading

from vllm_collectors.observations import Exit, StopNotice
from vllm_collectors.system import clock
from vllm_watchdog.commands.supervised import take_over
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.http.app import build_app
from vllm_watchdog.http.serve import serve_in_background
from vllm_watchdog.live.loop import Snapshot
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.supervisor.handover import CONTROL_FD, LISTEN_FD, OUTPUT_FD
from vllm_watchdog.verdict import State

_LAST_LINES_SECONDS = 1.0
_MAX_SETTLE_SECONDS = 5.0


class Control:
    def __init__(self, connection: socket.socket, watcher: Watcher) -> None:
        self._connection = connection
        self._watcher = watcher
        self._said_failed = False
        self._has_listed = threading.Event()
        self._has_child_exited = False
        self._finish_from: float | None = None

    def listen(self) -> None:
        inbox, pid = self._watcher.sources.inbox, self._watcher.settings.pid
        with contextlib.suppress(OSError):
            for line in self._connection.makefile("r"):
                word, _, status = line.strip().partition(" ")
                if word == "stop":
                    inbox.put(StopNotice())
                elif word == "exit" and pid:
                    self._has_child_exited = True
                    self._has_listed.wait(_MAX_SETTLE_SECONDS)  # an exit means nothing before its life is known
                    inbox.put(Exit(at=clock.now(), pid=pid, status=int(status)))
        self.finish()

    def finish(self) -> None:
        self._finish_from = self._finish_from or clock.now()
        self._watcher.loop.hurry()

    def is_done(self, snapshot: Snapshot) -> bool:
        outcome = snapshot.outcome
        if outcome.has_listed_processes:
            self._has_listed.set()
        recovery = self._watcher.recovery
        was_ended = outcome.life is not None and recovery is not None and recovery.ended == outcome.life
        has_failed = snapshot.verdict.state is State.CRASHED or was_ended
        if has_failed != self._said_failed:
            self._said_failed = has_failed
            with contextlib.suppress(OSError):
                self._connection.sendall(b"1" if has_failed else b"0")
        if self._finish_from is None:
            return False
        waited = clock.now() - self._finish_from
        # A crash that is still being worked out is worth a moment.
        is_unsettled = outcome.is_settling
        awaits_lines = self._has_child_exited and waited < _LAST_LINES_SECONDS
        return waited >= _MAX_SETTLE_SECONDS or not (is_unsettled or awaits_lines)


def main() -> None:
    settings, given = take_over(Settings)
    is_parent = OUTPUT_FD in given
    # Under `run`, stdout belongs to vLLM.
    watcher = Watcher(settings, OUTPUT_FD if is_parent else None, sys.stderr if is_parent else sys.stdout)
    control = Control(socket.socket(fileno=CONTROL_FD), watcher)
    signal.signal(signal.SIGTERM, lambda *_: control.finish())
    threading.Thread(target=control.listen, name="control", daemon=True).start()
    watcher.sources.start()
    if LISTEN_FD in given:
        serve_in_background(build_app(watcher), socket.socket(fileno=LISTEN_FD), settings.listen)
    watcher.run_until(control.is_done)
    watcher.finish()
    os._exit(0)  # a collector may be blocked for good


if __name__ == "__main__":
    main()

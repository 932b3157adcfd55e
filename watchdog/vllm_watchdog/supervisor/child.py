"""Starts the command of `run` with its output relayed, and ends the processes that it leaves behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable

from vllm_collectors.system import procfs
from vllm_watchdog.supervisor.relay import Copy, relay

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_GRACE_SECONDS = 2.0
_ORPHAN_DEADLINE_SECONDS = 10.0


class Child:
    def __init__(self, command: list[str], copy: Copy, signal_mask: Iterable[int]) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

        # One pipe when both streams go to one place, so that their order is kept.
        pipes = {1: os.pipe()} if os.path.sameopenfile(1, 2) else {1: os.pipe(), 2: os.pipe()}
        self._process = subprocess.Popen(
            command, stdout=pipes[1][1], stderr=pipes[max(pipes)][1], close_fds=False, preexec_fn=prepare
        )
        self.pid = self._process.pid
        self.status: int | None = None
        self._relays = []
        copy.start()
        for destination, (read_end, write_end) in pipes.items():
            os.close(write_end)
            self._relays.append(threading.Thread(target=relay, args=(read_end, destination, copy), daemon=True))
            self._relays[-1].start()

    def drain(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        for thread in self._relays:
            thread.join(max(0.0, until - time.monotonic()))


def end_orphans() -> None:
    """Ends what the command has left. Each orphan is this process's child, so its pid is not reused until reaped."""
    began = time.monotonic()
    asked: set[int] = set()
    while (orphans := _children()) and (waited := time.monotonic() - began) < _ORPHAN_DEADLINE_SECONDS:
        for pid in orphans:
            with contextlib.suppress(OSError):
                if waited >= _ORPHAN_GRACE_SECONDS or pid not in asked:
                    os.kill(pid, signal.SIGKILL if waited >= _ORPHAN_GRACE_SECONDS else signal.SIGTERM)
                asked.add(pid)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.05)


def _children() -> list[int]:
    return [pid for pid in procfs.pids() if (stat := procfs.stat(pid)) and stat.parent == os.getpid()]

"""Starts the command of `run`, relays its output with a copy for the watcher, and ends what it leaves behind."""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable

from vllm_collectors.system import procfs

_MAX_WAITING_BYTES = 4 << 20
_MAX_PARTIAL_LINE = 64 << 10

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_GRACE_SECONDS = 2.0
_ORPHAN_DEADLINE_SECONDS = 10.0


class Copy:
    """The pipe that takes the output to the watcher. When the watcher lags, lines are dropped and the gap is marked."""

    def __init__(self) -> None:
        self.read_end, self._write_end = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._write_end, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._dropped: int | None = None
        self._lines = 0
        self._changed = threading.Condition()

    def start(self) -> None:
        threading.Thread(target=self._feed, daemon=True).start()

    def offer(self, lines: bytes, *, cut_bytes: int = 0) -> None:
        with self._changed:
            if self._waiting_bytes + len(lines) > _MAX_WAITING_BYTES:
                self._dropped = (self._dropped or 0) + len(lines) + cut_bytes
            else:
                if self._dropped is not None:
                    self._put(b"\0gap %d %d\0" % (self._dropped, self._lines + 1))
                self._dropped = cut_bytes or None
                self._put(lines)
            self._lines += lines.count(b"\n")

    def renumber(self) -> None:
        """Sends the line number with the next lines, since a new watcher does not know how many it has missed."""
        with self._changed:
            self._dropped = self._dropped or 0

    def _put(self, data: bytes) -> None:
        self._waiting.append(data)
        self._waiting_bytes += len(data)
        self._changed.notify()

    def _feed(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                data = self._waiting.popleft()
                self._waiting_bytes -= len(data)
            _write_all(self._write_end, data)


def _relay(source: int, destination: int, copy: Copy) -> None:
    """Passes a stream on unchanged. The copy gets whole lines only, since half of one could be an unmarked prompt."""
    partial, cut_bytes = b"", 0
    while data := os.read(source, 1 << 16):
        # A progress bar ends its lines with a bare carriage return.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end and cut_bytes:
            first = min(index for index in (data.find(b"\n"), data.find(b"\r")) if index >= 0)
            copy.offer(partial + data[first : first + 1], cut_bytes=cut_bytes + first)
            copy.offer(data[first + 1 : end])
        elif end:
            copy.offer(partial + data[:end])
        if end:
            partial, cut_bytes = data[end:], 0
        elif len(partial) < _MAX_PARTIAL_LINE:
            partial += data
        else:
            cut_bytes += len(data)
        with contextlib.suppress(OSError):  # a closed or full destination must not end the server
            _write_all(destination, data)
    if partial:
        copy.offer(partial + b"\n")


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [], 1.0)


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
            self._relays.append(threading.Thread(target=_relay, args=(read_end, destination, copy), daemon=True))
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

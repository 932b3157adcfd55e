"""The one child process that calls NVML, and the reader that hands its messages to every server."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from vllm_collectors.devices.broadcast import Broadcast
from vllm_collectors.observations import Absence

_RETRY_SECONDS = 600.0
_WAIT_SECONDS = 5.0
_ASK_EVERY = 0.9  # a little under a second, so that a caller that comes twice a second gets one each second


class NvmlLink:
    name = "nvml"
    deadline = 15.0

    def __init__(self) -> None:
        self.interval = 0.0
        self.messages = Broadcast[dict[str, Any]]()
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._partial = b""
        self._ask_at = 0.0
        self.heard_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def collect(self) -> Iterator[Absence]:
        # A child that hangs is never replaced: its successors would pile up behind the same lock.
        pipe = (self._child or self._start()).stdout
        if pipe is None or not _is_readable(pipe, _WAIT_SECONDS):
            return
        data, self.heard_at = pipe.read(1 << 16), time.monotonic()
        *lines, self._partial = (self._partial[-(1 << 20) :] + data).split(b"\n")
        if not data:
            self.close()
            pipe.close()
            yield Absence(text="NVML shows no GPU here.")
        self.messages.send(*(json.loads(line) for line in lines if line.startswith(b"{")))  # it prints warnings too

    def ask_for_report(self) -> None:
        """From any thread, and it never waits: a child that has hung lets the pipe fill."""
        with self._lock, contextlib.suppress(BlockingIOError, BrokenPipeError):
            if self._child and self._child.stdin and time.monotonic() >= self._ask_at:
                self._ask_at = time.monotonic() + _ASK_EVERY
                os.write(self._child.stdin.fileno(), b"\n")

    def close(self) -> None:
        with self._lock:
            child, self._child, self.interval = self._child, None, _RETRY_SECONDS
        if child and child.stdin:
            child.kill()
            child.stdin.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        argv, pipe = [sys.executable, "-P", "-m", "vllm_collectors.devices.nvml_child"], subprocess.PIPE
        child = subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert child.stdin is not None
        os.set_blocking(child.stdin.fileno(), False)
        self._child, self._partial, self.heard_at = child, b"", time.monotonic()
        self.interval = 0.0
        return child


def _is_readable(pipe: IO[bytes], seconds: float) -> bool:
    with selectors.PollSelector() as selector:  # select() takes no descriptor above 1023
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(seconds))

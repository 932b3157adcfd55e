"""The one child process that calls NVML, and the pipes to it."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import threading
import time
from typing import IO, Any

_RETRY_SECONDS = 600.0
_ASK_EVERY = 0.9  # a little under a second, so that a caller that comes twice a second gets one each second


class NvmlLink:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._partial = b""
        self._start_at = self._ask_at = 0.0
        self.heard_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def receive(self, seconds: float) -> list[dict[str, Any]]:
        # A child that hangs is never replaced: its successors would pile up behind the same lock.
        if self._child is None and time.monotonic() >= self._start_at:
            self._start()
        child = self._child
        if child is None or child.stdout is None or not _is_readable(child.stdout, seconds):
            return []
        if not (data := child.stdout.read(1 << 16)):
            self.close()
            child.stdout.close()
            return []
        self.heard_at = time.monotonic()
        *lines, self._partial = (self._partial[-(1 << 20) :] + data).split(b"\n")
        return [json.loads(line) for line in lines if line.startswith(b"{")]  # the library prints warnings too

    def ask_for_report(self) -> None:
        """From any thread, and it never waits: a child that has hung lets the pipe fill."""
        with self._lock, contextlib.suppress(BlockingIOError, BrokenPipeError):
            if self._child and self._child.stdin and time.monotonic() >= self._ask_at:
                self._ask_at = time.monotonic() + _ASK_EVERY
                os.write(self._child.stdin.fileno(), b"\n")

    def close(self) -> None:
        with self._lock:
            child, self._child, self._start_at = self._child, None, time.monotonic() + _RETRY_SECONDS
        if child and child.stdin:
            child.kill()
            child.stdin.close()

    def _start(self) -> None:
        argv, pipe = [sys.executable, "-P", "-m", "vllm_collectors.devices.nvml_child"], subprocess.PIPE
        child = subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert child.stdin is not None
        os.set_blocking(child.stdin.fileno(), False)
        self._child, self._partial, self.heard_at = child, b"", time.monotonic()


def _is_readable(pipe: IO[bytes], seconds: float) -> bool:
    with selectors.PollSelector() as selector:  # select() takes no descriptor above 1023
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(seconds))

"""Runs a program that may hang, flood or refuse to die, without taking the caller along."""

import os
import selectors
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass


class CommandError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class CommandResult:
    status: int
    stdout: bytes
    stderr: bytes


class Commands:
    """One command at a time for each key. One that survives SIGKILL (state D) holds its key, so that none pile up."""

    def __init__(self) -> None:
        self._running: dict[object, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()

    def run(self, key: object, argv: Sequence[str], seconds: float, max_bytes: int = 8 << 20) -> CommandResult:
        with self._lock:
            self._running = {name: child for name, child in self._running.items() if child.poll() is None}
            if key in self._running:
                raise CommandError("an earlier call has not ended")
            try:
                pipe = subprocess.PIPE
                child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
            except OSError as error:
                raise CommandError(f"it could not be started ({error.strerror})") from error
            self._running[key] = child
        assert child.stdout is not None
        assert child.stderr is not None
        until = time.monotonic() + seconds
        try:
            with child.stdout, child.stderr:
                stdout, stderr = _drain([child.stdout.fileno(), child.stderr.fileno()], until, max_bytes)
            return CommandResult(child.wait(max(0.1, until - time.monotonic())), stdout, stderr)
        except (subprocess.TimeoutExpired, TimeoutError):
            raise CommandError(f"it did not finish in {seconds:g} s") from None
        finally:
            child.kill()


def _drain(descriptors: list[int], until: float, max_bytes: int) -> list[bytes]:
    buffers = {descriptor: bytearray() for descriptor in descriptors}
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            if (left := until - time.monotonic()) <= 0:
                raise TimeoutError
            for ready, _ in selector.select(left):
                if not (data := os.read(ready.fd, 1 << 16)):
                    selector.unregister(ready.fd)
                buffers[ready.fd] += data
                if len(buffers[ready.fd]) > max_bytes:
                    raise CommandError(f"it printed more than {max_bytes} bytes")
    return [bytes(buffer) for buffer in buffers.values()]

"""The files and locks that a stuck start-up may be waiting for. It never touches the files: they may hang."""

import os
import platform
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_collectors.observations import Absence, Blocker
from vllm_collectors.system import clock, procfs

_WEIGHTS = re.compile(r"/[^\n]*(\.(safetensors|bin|pt|pth|gguf|incomplete)|/blobs/[0-9a-f]{40,64})$", re.MULTILINE)
_OPENAT = {"x86_64": "257", "aarch64": "56"}.get(platform.machine())
_MAX_FILES = 3


class BlockerCollector:
    name = "files"
    interval = 60.0  # it is woken when there is work
    deadline = 15.0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pids: tuple[int, ...] = ()
        self._model: str | None = None

    def ask(self, pids: Iterable[int], model: str | None) -> None:
        with self._lock:
            self._pids, self._model = tuple(pids), model

    def collect(self) -> Iterator[Blocker | Absence]:
        with self._lock:
            pids, self._pids, model = self._pids, (), self._model
        if not pids:
            yield Absence(text="Open files and locks are looked at only when start-up seems stuck.")
        locks = _held_locks(model) if pids and model else {}
        for pid in pids:
            at = clock.now()
            if path := _file_being_opened(pid):
                yield Blocker(at=at, pid=pid, path=path, how="opening")
            for path in _weight_files(pid)[:_MAX_FILES]:
                yield Blocker(at=at, pid=pid, path=path, how="reading")
            for path, holder in locks.items():
                if holder != pid:
                    yield Blocker(at=at, pid=pid, path=path, how="locked", holder=holder)


def _file_being_opened(pid: int) -> str | None:
    call = (procfs.read(pid, "syscall") or b"").decode().split()
    if len(call) < 3 or call[0] != _OPENAT:
        return None
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            path, terminator, _ = os.pread(memory.fileno(), 4096, int(call[2], 16)).partition(b"\0")
    except (OSError, OverflowError):
        return None
    # Had the call returned meanwhile, that memory could hold anything, a prompt included.
    is_still_there = (procfs.read(pid, "syscall") or b"").decode().split() == call
    return path.decode(errors="replace") if terminator and is_still_there else None


def _weight_files(pid: int) -> list[str]:
    maps = (procfs.read(pid, "maps", 8 << 20) or b"").decode(errors="replace")
    listing = "\n".join([*procfs.open_files(pid).values(), maps])
    return [
        path for path in dict.fromkeys(match[0] for match in _WEIGHTS.finditer(listing)) if "-packages/" not in path
    ]


def _held_locks(model: str) -> dict[str, int]:
    """vLLM and the Hugging Face cache both put the model's name in their lock files' paths."""
    names = {model.replace("/", "-"), model.replace("/", "--")}
    holders = set()
    for line in Path("/proc/locks").read_text().splitlines()[:4096]:
        fields = line.split()
        if "->" not in fields and len(fields) > 4 and fields[4].isdigit():
            holders.add(int(fields[4]))
    return {
        path: holder
        for holder in sorted(holders)
        for descriptor, path in procfs.open_files(holder).items()
        if path.endswith(".lock")
        and any(name in path for name in names)
        and b"lock:" in (procfs.read(holder, f"fdinfo/{descriptor}") or b"")
    }

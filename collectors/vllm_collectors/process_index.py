"""Every visible process's parent and command line, kept cheaply on a host with thousands."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil

from vllm_collectors import procfs

# A young process may still exec or take a title. An old one rarely does, so it is re-read in turns.
_YOUNG_SCANS = 60
_TURNS = 20


@dataclass(frozen=True, slots=True)
class Entry:
    pid: int
    parent: int
    start_ticks: int
    name: str
    argv: tuple[str, ...]
    first_scan: int

    @property
    def title(self) -> str:
        return self.argv[0] if self.argv else self.name


class ProcessIndex:
    def __init__(self, list_pids: Callable[[], Iterable[int]] = psutil.pids) -> None:
        self._list_pids = list_pids
        self._scan = 0
        self.entries: dict[int, Entry] = {}

    def refresh(self, always: Iterable[int] = (), *, in_turns: bool = True) -> None:
        self._scan += 1
        urgent = set(always)
        entries = {}
        for pid in self._list_pids():
            entry = self.entries.get(pid)
            if entry is None or pid in urgent or self._is_due(entry, in_turns):
                entry = self._read(pid, entry)
            if entry is not None:
                entries[pid] = entry
        entries.pop(os.getpid(), None)
        self.entries = entries

    def descendants(self, roots: Iterable[int]) -> list[Entry]:
        """The roots and everything below them, parents first."""
        children: dict[int, list[Entry]] = {}
        for entry in self.entries.values():
            children.setdefault(entry.parent, []).append(entry)
        found = [self.entries[pid] for pid in dict.fromkeys(roots) if pid in self.entries]
        seen = {entry.pid for entry in found}
        for entry in found:  # grows as it is walked
            below = [child for child in children.get(entry.pid, ()) if child.pid not in seen]
            seen.update(child.pid for child in below)
            found.extend(below)
        return found

    def ancestors(self, pid: int) -> list[int]:
        found: list[int] = []
        while (entry := self.entries.get(pid)) and entry.parent not in found:
            pid = entry.parent
            found.append(pid)
        return found

    def _is_due(self, entry: Entry, in_turns: bool) -> bool:
        is_young = entry.first_scan > 1 and self._scan - entry.first_scan < _YOUNG_SCANS
        is_its_turn = in_turns and (len(self.entries) < 200 or entry.pid % _TURNS == self._scan % _TURNS)
        # A raylet's child takes a new title with each task, at any age.
        parent = self.entries.get(entry.parent)
        return (is_young and in_turns) or is_its_turn or (parent is not None and parent.name == "raylet")

    def _read(self, pid: int, known: Entry | None) -> Entry | None:
        stat = procfs.stat(pid)
        if stat is None or stat.is_dead:
            return None
        if known is not None and known.start_ticks != stat.start_ticks:
            known = None
        # Reading the command line of a process that is stuck in a page fault can block with it.
        argv = () if stat.state == "D" and known else _command_line(pid)
        if known is None:
            return Entry(pid, stat.parent, stat.start_ticks, stat.name, argv, self._scan)
        return Entry(pid, stat.parent, stat.start_ticks, stat.name, argv or known.argv, known.first_scan)


def _command_line(pid: int) -> tuple[str, ...]:
    data = (procfs.read(pid, "cmdline", 256 * 1024) or b"").rstrip(b"\0 ")
    return tuple(data.decode(errors="replace").split("\0")) if data else ()

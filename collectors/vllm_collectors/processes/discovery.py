"""Chooses the server to watch, and follows it across restarts. With several to choose from it guesses nothing."""

import time
from collections.abc import Iterable
from dataclasses import replace

from vllm_collectors.observations import Life
from vllm_collectors.processes.index import Entry, ProcessIndex
from vllm_collectors.processes.servers import Choice, find_servers, followed
from vllm_collectors.system import procfs
from vllm_collectors.vllm.arguments import ServerArguments

_CLOCK_TICK = 0.02  # start times are rounded down to it


class Discovery:
    def __init__(self, index: ProcessIndex, pid: int | None = None, *, stay_below_pid: bool = False) -> None:
        self._index = index
        self._pid = pid
        self._stay_below_pid = stay_below_pid
        stat = procfs.stat(pid) if pid else None
        # A command may have ended already, and its end still needs a life to belong to.
        self._scope = Life(pid, stat.start_ticks if stat else 0) if pid and (stat or stay_below_pid) else None
        self._choice = Choice()
        self._is_recognised = False
        self._bystanders: set[Life] = set()
        self._last_alive = time.monotonic()

    def choose(self) -> Choice:
        known, changes = self._choice, self._index.changes
        is_settled = self._is_recognised and self._index.entry(known.life) is not None
        self._index.refresh(
            [*(entry.pid for entry in known.tree), *([self._pid] if self._pid else [])], in_turns=not is_settled
        )
        if is_settled and changes == self._index.changes and not self._index.raylets:
            self._last_alive = time.monotonic()
            return known
        life, candidates = known.life, tuple[int, ...]()
        if not (self._is_recognised and self._index.entry(life)):
            if is_settled:  # the index may still hold others that have ended
                self._index.refresh()
            life, candidates = self._search()
        if self._index.entry(life):
            self._last_alive = time.monotonic()
        self._choice = replace(followed(self._index, life, known, self._index.entries.values()), candidates=candidates)
        return self._choice

    def _search(self) -> tuple[Life | None, tuple[int, ...]]:
        current, scope = self._choice.life, self._index.entry(self._scope)
        if scope is not None:
            found = self._servers(self._index.descendants([scope.pid]))
            if len(found) != 1:
                return current or self._scope, ()
        elif self._stay_below_pid or (self._pid and current is None):
            return current or self._scope, ()
        else:
            found = self._successors() if current else self._servers(self._index.entries.values())
        if len(found) != 1:
            return current, tuple(sorted(entry.pid for entry in found))
        self._is_recognised = True
        self._index.refresh(self._index.entries if self._pid else ())
        self._bystanders = {entry.life for entry in self._servers(self._index.entries.values())}
        return found[0].life, ()

    def _successors(self) -> list[Entry]:
        """Servers that may be the restarted one: never one that ran beside it, unless to take over its port."""
        port = ServerArguments(self._choice.argv).launch().port
        remains = {entry.pid for entry in self._choice.tree}
        fresh = [
            entry
            for entry in self._servers(self._index.entries.values())
            if entry.life not in self._bystanders and entry.pid not in remains
        ]
        alike = [entry for entry in fresh if entry.argv == self._choice.argv]
        on_its_port = [entry for entry in fresh if port and ServerArguments(entry.argv).launch().port == port]
        gone_for = time.monotonic() - self._last_alive + _CLOCK_TICK
        later = [entry for entry in fresh if procfs.seconds_since(entry.start_ticks) <= gone_for and not self._pid]
        return alike or on_its_port or later

    def _servers(self, entries: Iterable[Entry]) -> list[Entry]:
        return find_servers(self._index, entries)

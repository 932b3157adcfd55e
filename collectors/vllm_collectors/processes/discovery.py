"""Chooses the server to watch, and follows it across restarts. With several to choose from it guesses nothing."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_collectors.launchers.ray import CLIENT_THREADS
from vllm_collectors.observations import Life, Role
from vllm_collectors.processes.index import Entry, ProcessIndex
from vllm_collectors.system import procfs
from vllm_collectors.vllm.command_line import is_python, parse_launch, server_arguments
from vllm_collectors.vllm.titles import titled_role

_CLOCK_TICK = 0.02  # start times are rounded down to it


@dataclass(frozen=True, slots=True)
class Choice:
    life: Life | None = None
    argv: tuple[str, ...] = ()
    tree: tuple[Entry, ...] = ()  # parents first; orphans stay in it
    candidates: tuple[int, ...] = ()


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
        is_settled = self._is_recognised and self._entry(known.life) is not None
        self._index.refresh(
            [*(entry.pid for entry in known.tree), *([self._pid] if self._pid else [])], in_turns=not is_settled
        )
        if is_settled and changes == self._index.changes and not self._index.raylets:
            self._last_alive = time.monotonic()
            return known
        life, candidates = known.life, tuple[int, ...]()
        if not (self._is_recognised and self._entry(life)):
            if is_settled:  # the index may still hold others that have ended
                self._index.refresh()
            life, candidates = self._search()
        root = self._entry(life)
        if root:
            self._last_alive = time.monotonic()
        orphans = [entry.pid for entry in known.tree if life == known.life and self._entry(entry.life)]
        roots = [*([root.pid] if root else []), *self._ray_workers(root), *orphans]
        self._choice = Choice(life, root.argv if root else known.argv, self._tree(roots), candidates)
        return self._choice

    def _search(self) -> tuple[Life | None, tuple[int, ...]]:
        current, scope = self._choice.life, self._entry(self._scope)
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
        port = parse_launch(self._choice.argv).port
        remains = {entry.pid for entry in self._choice.tree}
        fresh = [
            entry
            for entry in self._servers(self._index.entries.values())
            if entry.life not in self._bystanders and entry.pid not in remains
        ]
        alike = [entry for entry in fresh if entry.argv == self._choice.argv]
        on_its_port = [entry for entry in fresh if port and parse_launch(entry.argv).port == port]
        gone_for = time.monotonic() - self._last_alive + _CLOCK_TICK
        later = [entry for entry in fresh if procfs.seconds_since(entry.start_ticks) <= gone_for and not self._pid]
        return alike or on_its_port or later

    def _servers(self, entries: Iterable[Entry]) -> list[Entry]:
        """The topmost launchers: `vllm serve`, or a Python program with vLLM's titled processes below it."""
        by_pid = {entry.pid: entry for entry in entries}
        roots: dict[int, Entry] = {}
        ray_nodes: dict[int, Entry] = {}
        for entry in by_pid.values():
            parent = by_pid.get(entry.parent)
            if server_arguments(entry.argv) is not None:
                roots[entry.pid] = entry
            elif parent and titled_role(entry) in (Role.ENGINE, Role.WORKER):
                if parent.pid in self._index.raylets:
                    ray_nodes[parent.pid] = parent
                elif is_python(parent.argv) and parent.pid != 1 and not _is_watchdog(parent):
                    roots[parent.pid] = parent
        found = roots or ray_nodes
        return [entry for entry in found.values() if not found.keys() & self._index.ancestors(entry.pid)]

    def _ray_workers(self, root: Entry | None) -> list[int]:
        """Ray's workers descend from the raylet. They are adopted only when no other server could own them."""
        entries, raylets = self._index.entries, self._index.raylets
        if root is None or not raylets or root.pid in raylets:
            return []
        tree = self._index.descendants([root.pid])
        if any(titled_role(entry) is Role.WORKER for entry in tree) and not parse_launch(root.argv).uses_ray:
            return []
        if not any(procfs.has_thread_named(entry.pid, CLIENT_THREADS) for entry in tree[:8]):
            return []
        if any(server.pid != root.pid and server.pid not in raylets for server in self._servers(entries.values())):
            return []
        return [entry.pid for raylet in sorted(raylets) for entry in self._index.children(raylet) if titled_role(entry)]

    def _tree(self, roots: list[int]) -> tuple[Entry, ...]:
        everything = self._index.descendants(roots)
        pids = {entry.pid for entry in everything}
        return tuple(self._index.descendants(entry.pid for entry in everything if entry.parent not in pids))

    def _entry(self, life: Life | None) -> Entry | None:
        entry = self._index.entries.get(life.pid) if life else None
        return entry if entry and entry.life == life else None


def _is_watchdog(entry: Entry) -> bool:
    """`run` inherits the orphans of its server, and must not pass for a new one."""
    return "vllm_watchdog.supervisor" in entry.argv[:4]

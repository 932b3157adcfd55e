"""The agent of `watch` and `run`, which watches one server at a time. Among several it guesses nothing."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

from vllm_collectors.observations import Exit, Life, StopNotice
from vllm_collectors.processes.census import FoundServer
from vllm_collectors.processes.servers import is_alive
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.live.shared import SharedSources
from vllm_watchdog.live.sources import Sources
from vllm_watchdog.live.target import Target
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.node import agent
from vllm_watchdog.node.admission import Admission
from vllm_watchdog.node.agent import Agent, Watched, unlisted
from vllm_watchdog.node.identity import server_of
from vllm_watchdog.storage.state_folder import Server, Writer
from vllm_watchdog.storage.store import Store
from vllm_watchdog.verdict import State

_FIRST_TABLE_SECONDS = 5.0
_LAST_LINES_SECONDS = 1.0


class OneServerAgent(Agent):
    def __init__(
        self,
        settings: Settings,
        incident_lines: TextIO,
        number: int = 0,
        command: Sequence[str] = (),
        output_pipe: int | None = None,
    ) -> None:
        """Under `run`, the server is the `command` that the supervisor has started, and no other is ever watched."""
        role = "run" if command else f"watch {settings.listen}"
        super().__init__(settings, SharedSources(settings.pid), Store(settings.state_dir, Writer(role, number)))
        self._incident_lines, self._output_pipe, self._is_run = incident_lines, output_pipe, bool(command)
        of_command = server_of(command, os.getuid()) if command else None
        self._fixed = Server(f"{settings.pod}_{settings.container or ''}") if settings.pod else of_command
        self._there_first: set[Life] = set()  # they ran before the watched one was chosen
        self._beside: set[Life] = set()  # they have run while it did
        self._choices: list[FoundServer] = []

    _shown: Watched

    @property
    def shown(self) -> Watched:
        """The server that the routes are about: the latest with an open incident, or else the latest."""
        servers = self.servers
        failed = [each for each in servers if each.outcome.verdict.incident and not each.target.is_given_up]
        self._shown = (failed or servers or [self._shown])[-1]  # one that is handing over stays until that is done
        return self._shown

    @property
    def has_failed(self) -> bool:
        """Whether the server has crashed, or recovery has ended it."""
        outcome, recovery = self.shown.outcome, self.shown.watcher.recovery
        was_ended = outcome.life is not None and recovery is not None and recovery.ended == outcome.life
        return outcome.verdict.state is State.CRASHED or was_ended

    def tell(self, news: Exit | StopNotice) -> None:
        """Passes on what only the parent of the command knows. After its exit, this waits for its last lines."""
        until = time.monotonic() + _FIRST_TABLE_SECONDS
        while not self.shown.outcome.has_listed_processes and time.monotonic() < until:
            time.sleep(0.05)  # the news means nothing before its life is known
        self.shown.watcher.sources.inbox.put(news)
        if isinstance(news, Exit):
            self.shown.watcher.loop.hurry()
            time.sleep(_LAST_LINES_SECONDS)

    def judged(self) -> list[Watched]:
        shown = self.shown
        return [shown, *(each for each in super().judged() if each is not shown and each.watcher.archive.records)]

    def labels_of(self, watched: Watched) -> dict[str, str]:
        return {} if watched is self.shown else super().labels_of(watched)

    def turn(self, now: float) -> None:
        super().turn(now)
        if not (self.servers or self._retiring):
            self._await_a_server()
        self.shown.target.note_choices(self._choices)
        self.shared.census_runner.set_interval(self.shown.watcher.sources.table_interval)

    def _await_a_server(self) -> None:
        """Watches no process: --url and --log need none, and the last server's incidents stay listed."""
        fixed, scope = self._fixed, self.shared.census.scope if self._is_run else None
        ours = (each for each in self.store.departed if self.store.is_ours(each))
        last = next((each for each in ours if fixed is None or fixed.owns(each.server)), None)
        failed = last.latest.life if last and last.latest.incident.resolved_at is None else None
        # A command may have ended already, and its end still needs a life to belong to.
        life = scope if scope and not (failed and failed.pid == scope.pid) else failed
        self._watch(Admission(fixed or (last.server if last else Server()), self.settings), unlisted(life))

    def _chosen(self, newcomers: list[FoundServer]) -> Iterable[FoundServer]:
        lives, scope = {each.life for each in newcomers}, self.shared.census.scope
        is_running = any(each.life and not each.gone_at and is_alive(each.life) for each in self.servers[-1:])
        self._beside = lives if is_running else self._beside
        if self._is_run or (scope and is_alive(scope)):
            choices = [each for each in newcomers if each.is_in_scope]
        else:
            choices = [] if is_running else self._successors(newcomers)
        self._choices = choices
        if len(choices) != 1:
            return []
        self._there_first = self._beside = lives - {choices[0].life}
        return choices

    def _successors(self, newcomers: list[FoundServer]) -> list[FoundServer]:
        """Those that may follow a server that has ended: never one that ran beside it, unless to take over its port."""
        known, commands = [each.server for each in self.servers], [each.target.choose().argv for each in self.servers]
        fresh = []
        for found in (each for each in newcomers if each.life not in self._there_first):
            server = self._server_of(found)
            may_want_its_port = self._fixed or server.name.isdigit() or found.choice.argv in commands
            if found.life not in self._beside or may_want_its_port:
                fresh.append((found, server))
        same = [found for found, server in fresh if server in known]
        on_its_port = [found for found, server in fresh if any(server.name == each.name for each in known)]
        later = [found for found, _ in fresh if found.life not in self._beside and not self.settings.pid]
        return same or on_its_port or later

    def _server_of(self, found: FoundServer) -> Server:
        return self._fixed or server_of(found.choice.argv, found.user)

    def _admission(self, found: FoundServer) -> Admission:
        return Admission(self._server_of(found), self.settings)

    def _takes_the_place_of(self, server: Server, earlier: Watched) -> bool:
        """A crashed server is still awaited beside another, unless they would share a port, a source or a file."""
        settings = self.settings
        would_share = bool(settings.pid or settings.url or settings.log or settings.peer or settings.ready_file)
        return would_share or not earlier.watcher.archive.open_record or super()._takes_the_place_of(server, earlier)

    def _patience(self, watched: Watched) -> float:
        return math.inf if watched is self.servers[-1] else agent.MAY_RETURN_SECONDS

    def _take_over_open_incidents(self) -> None:
        if self._fixed is None:
            super()._take_over_open_incidents()

    def _watcher(self, admission: Admission, target: Target) -> Watcher:
        sources = Sources(self.settings, self.shared, target, self._output_pipe)
        return Watcher(self.settings, sources, self.store.open(admission.server), self._incident_lines)

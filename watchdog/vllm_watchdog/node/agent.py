"""Starts a watcher for each server that appears, and retires it some time after the server has gone."""

import contextlib
import gc
import itertools
import logging
import queue
import socket
from collections.abc import Callable
from typing import TextIO

from vllm_collectors.kubernetes.pods import Pod
from vllm_collectors.processes.census import Census, FoundServer
from vllm_collectors.retries import FailureLog
from vllm_collectors.system import clock, procfs
from vllm_collectors.text import valid_text
from vllm_collectors.vllm.titles import titled_role
from vllm_watchdog.config.settings import NodeSettings
from vllm_watchdog.node.admission import Terms, terms_for
from vllm_watchdog.node.server import WatchedServer
from vllm_watchdog.node.shared import SharedSources
from vllm_watchdog.storage.node_folder import NodeFolder
from vllm_watchdog.verdict import Gap

log = logging.getLogger(__name__)

MAX_SERVERS = 128
# Long enough for a scrape to see how it ended.
STOPPED_SECONDS = 30.0
# Longer than the kubelet's back-off, so that a crash loop stays one server. The crash alert lasts as long.
MAY_RETURN_SECONDS = 600.0
_GARBAGE_TURNS = 14  # by then a retired watcher's collectors have ended
_SETTLED_TURNS = 60  # by then every server that was there at the start has claimed its folder


class Agent:
    def __init__(self, settings: NodeSettings, incident_lines: TextIO) -> None:
        self.settings = settings
        self.host = settings.node_name or settings.kubernetes_node or valid_text(socket.gethostname())
        self.shared = SharedSources(settings)
        self.folder = NodeFolder(settings.state_dir, settings.keep_mib << 20)
        self.servers: dict[str, WatchedServer] = {}  # replaced, never changed, so any thread can read it
        self.turned_at = clock.now()  # so that a loop which never turns fails /healthz too
        self._incident_lines = incident_lines
        self._retiring: dict[str, WatchedServer] = {}
        self._turns = self._collect_garbage_at = 0
        self._is_full = False
        self._said: set[str] = set()
        if self.shared.pods:
            self.shared.pods.on_change = self._pass_on

    def run_until(self, is_done: Callable[[], bool]) -> None:
        self.shared.start()
        if not self.settings.token_file:
            log.warning("Any user of this host can read every server's evidence. To prevent that, give --token-file.")
        failures = FailureLog("The search for servers")
        while not is_done():
            with failures:
                with contextlib.suppress(queue.Empty):
                    census = self.shared.inbox.get(timeout=2)
                    assert isinstance(census, Census)
                    self.turn(census, clock.now())
                self._say(*(f"{gap.source}: {gap.problem}" for gap in self.gaps()))

    def turn(self, census: Census, now: float) -> None:
        self._turns += 1
        for server in self.servers.values():
            if self._is_over(server, census, now):
                self._retire(server, is_given_up=server.gone_at is not None)
        followed = {server.found.life for server in (*self.servers.values(), *self._retiring.values())}
        self._is_full = False
        for found in sorted(census.servers.values(), key=lambda each: each.life.start_ticks):
            is_new = found.life not in followed and found.is_running
            if is_new and (terms := terms_for(found, self.settings, self.shared.pods)):
                self._admit(found, terms)
        self._tidy()
        self.turned_at = now

    def gaps(self) -> tuple[Gap, ...]:
        gaps = [Gap(each.collector, each.problem) for each in self.shared.health() if each.problem]
        if self._is_full:
            gaps.append(Gap("processes", f"Only {MAX_SERVERS} servers are watched. Choose some with --selector."))
        return tuple(gaps)

    def finish(self) -> None:
        for server in self.servers.values():
            self._retire(server)
        until = clock.now() + 10 + (self.settings.on_incident_timeout if self.settings.on_incident else 0)
        for server in self._retiring.values():
            server.has_finished(max(0.0, until - clock.now()))
        self.shared.nvml.link.close()

    def _is_over(self, server: WatchedServer, census: Census, now: float) -> bool:
        if server.found.life in census.servers:
            server.found, server.gone_at = census.servers[server.found.life], None
            return self._have_terms_changed(server)
        if any(titled_role(each) and procfs.is_alive(each.pid, each.start_ticks) for each in server.found.choice.tree):
            return True  # a raylet stood in for a server that has shown up since, and has its ranks
        server.gone_at = server.gone_at or now
        pod = server.pod.latest if server.pod else None
        has_failed = server.watcher.loop.snapshot.verdict.incident is not None
        may_return = has_failed or (pod is not None and not pod.is_being_deleted)
        return now - server.gone_at >= (MAY_RETURN_SECONDS if may_return else STOPPED_SECONDS)

    def _have_terms_changed(self, server: WatchedServer) -> bool:
        """A pod's labels and annotations can be edited while it runs."""
        pods, pod = self.shared.pods, server.pod.latest if server.pod else None
        if pods is None or pod is None or pod.is_being_deleted or not server.found.is_running:
            return False
        if pods.find(pod.node_uid) is server.judged_pod:
            return False
        server.judged_pod = pods.find(pod.node_uid)
        terms = terms_for(server.found, self.settings, pods)
        return terms is None or not terms.is_like(server.terms)

    def _admit(self, found: FoundServer, terms: Terms) -> None:
        identity = self._id_for(found, terms.name)
        earlier = self.servers.get(identity)
        if earlier and earlier.is_continued_by(found, terms):
            earlier.follow(found, terms)
        elif earlier:  # another server of the same name gets the folder once that is free
            self._retire(earlier)
            return
        elif identity in self._retiring:
            return
        elif len(self.servers) >= MAX_SERVERS:
            self._is_full = True
            return
        else:
            server = WatchedServer(identity, found, terms, self.shared, self.folder.of(identity), self._incident_lines)
            self.servers = {**self.servers, identity: server}
            log.info("%s: Watching the server with pid %d.", identity, found.life.pid)
        self.folder.claim(identity, found.life)

    def _id_for(self, found: FoundServer, name: str) -> str:
        """The one that this life had before, or else the first of its name that no living server has."""
        names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
        owners = {
            each: self.servers[each].found.life if each in self.servers else self.folder.owner(each)
            for each in itertools.islice(names, MAX_SERVERS + 1)
        }
        own = (each for each, life in owners.items() if life == found.life)
        free = (each for each, life in owners.items() if not (life and procfs.is_alive(life.pid, life.start_ticks)))
        return next(itertools.chain(own, free), f"{name}-pid{found.life.pid}")

    def _retire(self, server: WatchedServer, *, is_given_up: bool = False) -> None:
        server.retire(is_given_up=is_given_up)
        self._retiring[server.id] = server
        self.servers = {identity: each for identity, each in self.servers.items() if each is not server}
        log.info("%s: No longer watched.", server.id)

    def _tidy(self) -> None:
        before = len(self._retiring)
        self._retiring = {identity: each for identity, each in self._retiring.items() if not each.has_finished()}
        if len(self._retiring) < before:
            self._collect_garbage_at = self._turns + _GARBAGE_TURNS
        if self._turns == self._collect_garbage_at:
            gc.collect()  # a watcher's parts refer to each other, and its last threads end only with them
        if self._turns in (self._collect_garbage_at, _SETTLED_TURNS):
            self.folder.prune({*self.servers, *self._retiring})

    def _pass_on(self, pod: Pod) -> None:
        """From the watch's thread, so that a deletion is known before the exits that it causes."""
        for server in self.servers.values():
            if server.pod and server.pod.latest.uid == pod.uid:
                server.pod.update(pod)

    def _say(self, *problems: str) -> None:
        for problem in set(problems) - self._said:
            log.warning("%s", problem)
        self._said = {*(self._said if len(self._said) < 200 else ()), *problems}

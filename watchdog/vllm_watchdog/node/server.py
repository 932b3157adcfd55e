"""One server on a node, through its restarts: a watcher on a thread of its own."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from vllm_collectors.kubernetes.group_peers import GroupPeers
from vllm_collectors.kubernetes.node_pods import OnePod
from vllm_collectors.kubernetes.pods import Pod
from vllm_collectors.launchers.leader_worker_set import group_selector
from vllm_collectors.logs.container_logs import dockers_log, kubelets_log
from vllm_collectors.logs.files import ContainerLog
from vllm_collectors.observations import Problem
from vllm_collectors.processes.census import FoundServer
from vllm_collectors.processes.servers import Choice
from vllm_watchdog.config.settings import split_address
from vllm_watchdog.live.hosting import Hosting, PodAccess
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.node.admission import Terms
from vllm_watchdog.node.shared import SharedSources


class WatchedServer:
    def __init__(
        self, identity: str, found: FoundServer, terms: Terms, shared: SharedSources, folder: Path, lines: TextIO
    ) -> None:
        self.id = identity
        self.found = found
        self.terms = terms
        self.gone_at: float | None = None
        self.judged_pod = terms.pod  # as it was when its terms were last checked
        self.is_retired = self._is_given_up = False
        self._shared = shared
        self._choice = found.choice
        self._shared_logs: set[str] = set()
        self.pod = OnePod(terms.pod, shared.pods.watch) if terms.pod and shared.pods else None
        hold_file = shared.settings.hold_file or shared.settings.state_dir / "hold"
        settings = terms.settings.model_copy(update={"state_dir": folder, "hold_file": hold_file})
        self.watcher = Watcher(settings, None, lines, self._hosting(terms.pod))
        if terms.problems:
            self.watcher.sources.add(_IgnoredAnnotations(terms.problems))
        self._thread = threading.Thread(target=self._run, name=identity, daemon=True)
        self._thread.start()

    @property
    def labels(self) -> dict[str, str]:
        """They stay the same for as long as it is watched."""
        pod, container = self.terms.pod, self.terms.container
        if pod is None or container is None:
            return {"server": self.id}
        place = {"namespace": pod.namespace, "pod": pod.name, "container": container.name, "workload": pod.workload}
        return {"server": self.id, **place}

    def is_continued_by(self, found: FoundServer, terms: Terms) -> bool:
        """Outside a pod, a port passes from one user's job to the next, whose bundles must not hold this one's log."""
        is_same_command = (found.user, found.choice.argv) == (self.found.user, self.found.choice.argv)
        return terms.is_like(self.terms) and (terms.pod is not None or is_same_command)

    def follow(self, found: FoundServer, terms: Terms) -> None:
        """The same server, started again."""
        self.terms, self.found, self.gone_at = terms, found, None
        self._shared_logs = set()

    def retire(self, *, is_given_up: bool) -> None:
        self._is_given_up, self.is_retired = is_given_up, True
        self.watcher.loop.hurry()

    def has_finished(self, seconds: float = 0.0) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        self.watcher.sources.start()
        self.watcher.run_until(lambda _: self.is_retired)
        self.watcher.sources.stop()
        if self._is_given_up:
            self.watcher.give_up()
        self.watcher.finish()

    def _hosting(self, pod: Pod | None) -> Hosting:
        shared, settings = self._shared, self._shared.settings
        access = group = None
        if pod and self.pod:
            access = PodAccess(shared.api(pod.namespace, pod.name), self.pod)
            if workers := group_selector(pod.labels):
                agents = shared.api(namespace=None), settings.agent_selector
                group = GroupPeers((access.api, workers), agents, split_address(settings.listen)[1])
        return Hosting(
            server=self.id,
            choose=self._choose,
            nvml=shared.nvml.share(),
            kernel_messages=shared.kernel_log.share(),
            container_log=self._container_log,
            shared_logs=self._logs_of_others_too,
            pod=access,
            group=group,
        )

    def _choose(self) -> Choice:
        """It never waits for the census: the process table itself sees which of these have ended."""
        if found := self._shared.census.latest.servers.get(self.found.life):
            self._choice = found.choice
        return self._choice

    def _logs_of_others_too(self) -> set[str]:
        """A neighbour's error must not be taken for this server's. One stays shared, since its last words come late."""
        own, shared = self.found, self._shared_logs
        for other in self._shared.census.latest.servers.values():
            is_near = other.container == own.container and (own.container or own.outputs & other.outputs)
            if is_near and other.life != own.life and other.is_running:
                shared |= own.outputs & other.outputs
                shared |= {log.source} if (log := self._container_log()) else set()
        return shared

    def _container_log(self) -> ContainerLog | None:
        terms, runs_in = self.terms, self.found.container
        if terms.pod and terms.container:
            return kubelets_log(self._shared.settings.pod_logs_dir, terms.pod, terms.container)
        return dockers_log(runs_in.id) if runs_in else None


@dataclass
class _IgnoredAnnotations:
    problems: Sequence[str]
    name: str = "annotations"
    interval: float = 3600.0
    deadline: float = 15.0

    def collect(self) -> Iterator[Problem]:
        yield Problem(text=" ".join(self.problems))

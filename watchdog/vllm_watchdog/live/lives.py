"""Keeps each life's setup apart: the next life is seen seconds before the diagnosis is done with a crash."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_collectors.kubernetes.pods import PodPlace
from vllm_collectors.observations import Life, ProcessTable
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.evidence.setup import OF_DRIVER, Setup
from vllm_watchdog.knowledge.names import OPENING_LINES
from vllm_watchdog.knowledge.situation import Trait
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.logs.server_facts import remember
from vllm_watchdog.verdict import Circumstances, Incident

_KEPT = 8  # lives, and incidents


@dataclass(slots=True)
class _LoggedStart:
    """What the log says from one life's opening lines to the next's."""

    facts: dict[str, str] = field(default_factory=dict)
    openings: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Known:
    log: _LoggedStart
    setup: Setup = field(default_factory=Setup)
    pod: PodPlace | None = None
    shown: Circumstances | None = None  # of `setup`, which is all that a calm tick needs

    def learn(self, setup: Setup) -> None:
        if setup != self.setup:
            self.setup, self.shown = setup, None


class Lives:
    """Everything that it is given is redacted."""

    def __init__(self, *, dumps_cores: bool = False) -> None:
        self._traits = frozenset({Trait.LIVE, *([Trait.DUMPS_CORES] if dumps_cores else [])})
        self._log = _LoggedStart()
        self._latest = _Known(self._log)
        self._known: dict[Life | None, _Known] = {None: self._latest}
        self._has_ended = False
        self._pod: PodPlace | None = None
        self._of_incident: dict[str, tuple[Setup, frozenset[Trait]]] = {}

    def begin(self, life: Life, options: Mapping[str, str], variables: Mapping[str, str]) -> None:
        """Again for the same life, when a launcher becomes the server."""
        if life not in self._known:
            if self._latest.log is self._log and self._latest is not self._known.get(None):
                self._log = _LoggedStart()
            self._known[life] = _Known(self._log, pod=self._pod)
            _keep_the_latest(self._known)
        self._latest, self._has_ended = self._known[life], False
        self._latest.learn(replace(self._latest.setup, options=options, variables=variables))

    def note_table(self, table: ProcessTable) -> None:
        known = self._known.get(table.life)
        if known is None or table.life is None:
            return
        if known is self._latest:
            self._has_ended = not table.processes
        setup = known.setup
        drivers = (OF_DRIVER.get(each.runtime) for each in table.processes if each.runtime)
        platform, place = setup.platform or next(filter(None, drivers), None), _place(known.pod, table.host)
        if (platform, place, table.launch.model) != (setup.platform, setup.place, setup.model):
            known.learn(replace(setup, platform=platform, place=place, model=table.launch.model))

    def note_versions(self, versions: Mapping[str, str]) -> None:
        """A process that is ending shows no packages, and must not take away those that were seen."""
        setup = self._latest.setup
        self._latest.learn(replace(setup, versions={**setup.versions, **versions}))

    def note_pod(self, pod: PodPlace) -> None:
        """An image that is changed in the pod's spec is the next life's."""
        self._pod, known = pod, self._latest
        if known.pod is None or known.pod.container != pod.container:
            known.pod = pod

    def note_log(self, events: Iterable[LogEvent]) -> None:
        for event in events:
            if event.signature in OPENING_LINES:
                if event.signature in self._log.openings:
                    self._log = _LoggedStart()
                    if not self._has_ended:  # the lines before were an earlier life's
                        self._latest.log = self._log
                self._log.openings.add(event.signature)
            self._log.facts = remember(self._log.facts, event)

    def situate(self, outcome: Outcome) -> Outcome:
        """With circumstances on the verdict and on every incident, and their advice fitted to those."""
        verdict, known = outcome.verdict, self._known.get(outcome.life) or _Known(_LoggedStart())
        if known.setup.logged is not known.log.facts or known.setup.topology != verdict.topology:
            known.learn(replace(known.setup, logged=known.log.facts, topology=verdict.topology))
        known.shown = known.shown or known.setup.circumstances()
        if verdict.incident is None:
            verdict = replace(verdict, circumstances=known.shown if outcome.life else None)
        else:
            has_stacks = any(each.frame for each in verdict.processes)
            lacks_log = any(gap.source == "log" for gap in verdict.gaps)
            _, before = self._of_incident.get(verdict.incident.id, (None, frozenset()))
            traits = self._traits | (before & {Trait.STACKS})
            traits |= {trait for trait, is_so in ((Trait.STACKS, has_stacks), (Trait.NO_LOG, lacks_log)) if is_so}
            self._of_incident[verdict.incident.id] = known.setup, traits
            _keep_the_latest(self._of_incident)
            incident = self._situated(verdict.incident)
            verdict = replace(verdict, incident=incident, circumstances=incident.circumstances)
        changes = tuple(replace(change, incident=self._situated(change.incident)) for change in outcome.changes)
        return replace(outcome, verdict=verdict, changes=changes)

    def _situated(self, incident: Incident) -> Incident:
        """One that was never open here is the previous watcher's, which gave it its circumstances."""
        if incident.id not in self._of_incident:
            return incident
        setup, traits = self._of_incident[incident.id]
        return setup.situated(incident, traits)


def _place(pod: PodPlace | None, host: str) -> Circumstances:
    if pod is None:
        return Circumstances(node=host or None)
    return Circumstances(node=pod.node or host, namespace=pod.namespace, workload=pod.workload, image=pod.image)


def _keep_the_latest(kept: dict[Any, Any]) -> None:
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]

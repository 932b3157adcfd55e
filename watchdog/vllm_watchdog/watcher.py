"""The watcher: the monitor, with everything that acts on its verdicts."""

import logging
import sys
from collections import deque
from collections.abc import Callable
from typing import TextIO

from vllm_collectors import clock
from vllm_collectors.runner import Health
from vllm_watchdog.announcer import Announcer
from vllm_watchdog.background import repeat
from vllm_watchdog.diagnosis.inputs import Limits
from vllm_watchdog.diagnosis.memory import Inherited, Memory
from vllm_watchdog.evidence.keeper import Keeper
from vllm_watchdog.evidence.report import render_report
from vllm_watchdog.evidence.store import Record, Store
from vllm_watchdog.hook import IncidentHook
from vllm_watchdog.intake import Intake
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.monitor import Monitor, Snapshot
from vllm_watchdog.pod_events import PodEvents
from vllm_watchdog.privacy.redaction import Redactor
from vllm_watchdog.readiness import ReadyFile
from vllm_watchdog.recovery import Recovery
from vllm_watchdog.settings import Settings
from vllm_watchdog.sources import Sources
from vllm_watchdog.verdict import State

log = logging.getLogger(__name__)

# The last lines, and evidence gathered after the verdict, arrive a little later than the verdict.
_SAVE_AGAIN_AFTER = (1.0, 5.0, 20.0)
_FLUSH_SECONDS = 3.0
_PRIVATE_SETTINGS = {"redact", "on_incident"}


def build_monitor(settings: Settings, sources: Sources, inherited: Inherited | None = None) -> Monitor:
    redactor = Redactor(settings.redact)
    intake = Intake(load_catalogue(settings.signatures), redactor, has_own_patterns=bool(settings.redact))
    memory = Memory(limits=Limits(settings.stall_after, settings.startup_stall_after), inherited=inherited)
    shown = settings.model_dump(mode="json", exclude=_PRIVATE_SETTINGS, exclude_none=True)
    monitor = Monitor(memory, sources, intake, {name: redactor.line(str(value)) for name, value in shown.items()})
    sources.followed_life = lambda: monitor.snapshot.memory.life
    return monitor


class Watcher:
    def __init__(self, settings: Settings, output_pipe: int | None, incident_lines: TextIO) -> None:
        self.settings = settings
        self.sources = Sources(settings, output_pipe)
        self.hook = IncidentHook(settings.on_incident, settings.on_incident_timeout)
        self.keeper = Keeper(Store(settings.state_dir), self.hook.offer)
        still_open = (each for each in self.keeper.records[:1] if each.incident.resolved_at is None)
        self.monitor = build_monitor(
            settings, self.sources, next((Inherited(each.life, each.incident) for each in still_open), None)
        )
        self.monitor.other_health = self._health
        self.recovery = Recovery(settings, lambda incident: self.keeper.is_saved(incident) and self.hook.wait(0))
        self._announcer = Announcer(incident_lines)
        self._ready_file = ReadyFile(settings.ready_file) if settings.ready_file else None
        self._events = None
        if status := self.sources.pod_status:
            self._events = PodEvents(status.api, settings.container, lambda: status.uid)
            self.recovery.on_outcome = self._events.note_recovery
        self._saved: object = None
        self._save_again_at: list[float] = []
        self._last_failure = ""
        self._gathered_for: deque[str] = deque(maxlen=16)

    def start(self) -> None:
        self.sources.start()
        if self.settings.restart_after is not None:
            repeat("recovery", lambda: self.recovery.consider(self.monitor.snapshot.memory, clock.now()), 0.5)
        if ready_file := self._ready_file:
            repeat("readiness", lambda: ready_file.update(self.monitor.snapshot.memory, clock.now()), 1.0)

    def run_until(self, is_done: Callable[[Snapshot], bool]) -> None:
        while not is_done(self.monitor.snapshot):
            self.monitor.pause()
            try:
                self._announcer.announce(self.monitor.cycle(self._keep).verdict)
            except Exception as error:  # /healthz fails if no cycle succeeds
                if repr(error) != self._last_failure:
                    log.exception("A cycle failed, and the next will be tried. Please report this as a watchdog bug")
                self._last_failure = repr(error)

    def finish(self) -> None:
        """An open incident's evidence must outlive this process."""
        snapshot = self.monitor.snapshot
        self._announcer.flush()
        self.sources.nvml.close()
        if snapshot.verdict.incident:
            self._save(snapshot)
            self.keeper.flush(_FLUSH_SECONDS)
            path = self.keeper.store.bundle_path(snapshot.verdict.incident.id)
            where = f"Bundle: {path}" if self.keeper.is_saved(snapshot.verdict.incident.id) else self.keeper.problem
            print(f"{render_report(self.monitor.draft().finish())}\n{where or ''}", file=sys.stderr, flush=True)
        self.keeper.flush(_FLUSH_SECONDS)
        if self._events:
            self._events.flush(_FLUSH_SECONDS)
        self.hook.wait(self.settings.on_incident_timeout)

    def gather_extras(self, incident_id: str, *, is_stall: bool) -> None:
        if incident_id not in self._gathered_for:
            self._gathered_for.append(incident_id)
            self.sources.gather_extras(is_stall=is_stall)

    def _health(self) -> tuple[Health, ...]:
        outputs = {"store": self.keeper, "pod_events": self._events, "ready_file": self._ready_file}
        return tuple(Health(name, output.problem, 0.0) for name, output in outputs.items() if output)

    def _keep(self, snapshot: Snapshot) -> None:
        """Before the verdict is published, so that /incidents and the counters never lag behind /status."""
        before = self.monitor.snapshot.memory
        memory, incident = snapshot.memory, snapshot.verdict.incident
        if memory.resolved and memory.resolved is not before.resolved:
            self.keeper.resolve(memory.resolved)
        if incident:
            # The last process's end is news too: a restart can close the incident moments later.
            news = incident.id, incident.kind, incident.culprit, snapshot.verdict.state, bool(memory.living())
            if news != self._saved:
                self._saved, self._save_again_at = news, [0.0, *(memory.now + delay for delay in _SAVE_AGAIN_AFTER)]
            if self._save_again_at and memory.now >= self._save_again_at[0]:
                del self._save_again_at[0]
                self._save(snapshot)
        # The stacks are on disk before anything touches the server.
        saved = incident.id if incident and self.keeper.is_saved(incident.id) else None
        is_stall = snapshot.verdict.state is State.STALLED
        self.sources.tell_peers(saved if is_stall else None)
        if saved:
            self.gather_extras(saved, is_stall=is_stall)
        if self._events:
            self._events.announce(snapshot.verdict)

    def _save(self, snapshot: Snapshot) -> None:
        if incident := snapshot.verdict.incident:
            record = Record(incident=incident, state=snapshot.verdict.state, life=snapshot.memory.life)
            self.keeper.keep(record, self.monitor.draft(snapshot))

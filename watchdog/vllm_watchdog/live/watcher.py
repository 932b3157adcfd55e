"""The watcher: the loop for one server, put together with every output that the settings ask for."""

from collections.abc import Callable
from functools import partial
from typing import TextIO

from vllm_collectors.retries import FailureLog
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.diagnosis.inputs import Inherited
from vllm_watchdog.live.hosting import Hosting
from vllm_watchdog.live.loop import Loop, Snapshot
from vllm_watchdog.live.sources import Sources
from vllm_watchdog.outputs.announcer import Announcer
from vllm_watchdog.outputs.hook import IncidentHook
from vllm_watchdog.outputs.notifications import apprise_link, webhook
from vllm_watchdog.outputs.notifications.notifier import Notifier
from vllm_watchdog.outputs.output import Output
from vllm_watchdog.outputs.pod_events import PodEvents
from vllm_watchdog.outputs.ready_file import ReadyFile
from vllm_watchdog.outputs.recovery import Recovery
from vllm_watchdog.outputs.saver import Saver
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.storage.state_folder import StateFolder
from vllm_watchdog.verdict import Side, State, Verdict


class Watcher:
    def __init__(
        self, settings: Settings, output_pipe: int | None, incident_lines: TextIO, hosting: Hosting | None = None
    ) -> None:
        self.settings = settings
        self.sources = Sources(settings, output_pipe, hosting)
        server = hosting.server if hosting else None
        self.archive = Archive(StateFolder(settings.state_dir))
        still_open = (each for each in self.archive.records[:1] if each.incident.resolved_at is None)
        self.loop = Loop(
            settings, self.sources, next((Inherited(each.life, each.incident) for each in still_open), None)
        )
        saver = Saver(self.archive, self.loop.capture, prints_report=hosting is None)
        self.hook = (
            IncidentHook(
                settings.on_incident, settings.on_incident_timeout, self.archive, saver.has_saves_to_come, server
            )
            if settings.on_incident
            else None
        )
        self.recovery = (
            Recovery(settings, self._is_evidence_safe, self.loop.announce) if settings.restart_after else None
        )
        self.notifiers = _notifiers(settings, server)
        pod, status = self.sources.pod, self.sources.pod_status
        # The hook waits for the saver's bundle, and recovery for both.
        outputs: list[Output | None] = [
            Announcer(incident_lines, server),
            saver,
            PodEvents(pod.api, lambda: status.container, lambda: status.uid, server) if pod and status else None,
            ReadyFile(settings.ready_file) if settings.ready_file else None,
            *self.notifiers,
            self.hook,
            self.recovery,
        ]
        self._outputs = [output for output in outputs if output]
        self._failures = FailureLog("The loop")

    def run_until(self, is_done: Callable[[Snapshot], bool]) -> None:
        while not is_done(self.loop.snapshot):
            self.loop.pause()
            with self._failures:  # /healthz fails if no cycle succeeds
                self._gather_once_saved(self.loop.cycle(self._outputs))

    def give_up(self) -> None:
        """The server has gone for good. Nothing else would ever end its incident, or close its page."""
        self.loop.cycle(self._outputs, is_given_up=True)

    def finish(self) -> None:
        self.sources.nvml.close()
        for output in self._outputs:
            output.finish()

    def _is_evidence_safe(self, incident_id: str) -> bool:
        # A signal cuts a core dump short.
        if _is_stalled_on_devices(self.loop.snapshot.verdict) and self.sources.awaits_core_dumps(incident_id):
            return False
        return self.archive.is_saved(incident_id) and (self.hook is None or self.hook.has_shipped_its_findings)

    def _gather_once_saved(self, snapshot: Snapshot) -> None:
        """The stacks are on disk before anything touches the server."""
        incident, is_stall = snapshot.verdict.incident, snapshot.verdict.state is State.STALLED
        saved = incident.id if incident and self.archive.is_saved(incident.id) else None
        is_on_devices = _is_stalled_on_devices(snapshot.verdict)
        self.sources.tell_peers(saved if is_stall else None, is_on_devices=is_on_devices)
        if saved:
            self.sources.gather_extras(saved, is_stall=is_stall)
        if saved and is_on_devices:
            self.sources.dump_cores(saved, snapshot.outcome.unaffected)


def _notifiers(settings: Settings, server: str | None) -> list[Notifier]:
    notify = partial(apprise_link.notify, folder=settings.state_dir / "notify")
    ways = (("webhook", webhook.post, settings.webhook), ("notify", notify, settings.notify))
    return [Notifier(name, send, urls, server) for name, send, urls in ways if urls]


def _is_stalled_on_devices(verdict: Verdict) -> bool:
    return verdict.state is State.STALLED and verdict.incident is not None and verdict.incident.side is Side.DEVICE

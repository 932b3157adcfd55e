"""The recent past, kept because a crash leaves nothing to attach to."""

from collections import deque
from collections.abc import Iterable

from vllm_collectors.observations import Life, Stack
from vllm_watchdog.diagnosis.inputs import Limits, Recording, Tick
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.evidence.capture import HostStack, Moment
from vllm_watchdog.evidence.tick_history import TickHistory

_STACKS_KEPT = 3
_MAX_MOMENTS = 200


class Recorder:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._history = TickHistory()
        self._life: Life | None = None
        self._stacks: dict[tuple[str, int], deque[HostStack]] = {}
        self.timeline: deque[Moment] = deque(maxlen=_MAX_MOMENTS)

    def record(self, tick: Tick, outcome: Outcome) -> None:
        verdict, pids = outcome.verdict, {process.pid for process in outcome.processes}
        if outcome.life != self._life:
            self._history = self._history if self._life is None else TickHistory()
            self._life, self._stacks = outcome.life, {}
        self._history.add(tick)
        self.add_stacks(outcome.node_report.host, (stack for stack in tick.seen.stacks if stack.pid in pids))
        if tick.seen.tables:
            shown = {(process.host, process.pid) for process in verdict.processes}
            self._stacks = {
                (host, pid): kept for (host, pid), kept in self._stacks.items() if pid in pids or (host, pid) in shown
            }
        incident = verdict.incident.id if verdict.incident else None
        last = self.timeline[-1] if self.timeline else None
        if last is None or (last.state, last.incident) != (verdict.state, incident):
            self.timeline.append(Moment(tick.now, verdict.state, verdict.summary, incident))

    def add_stacks(self, host: str, stacks: Iterable[Stack], count: int = _STACKS_KEPT) -> None:
        for stack in stacks:
            kept = self._stacks.setdefault((host, stack.pid), deque(maxlen=count))
            if not kept or stack.at > kept[-1].stack.at + 0.1:  # a peer repeats its latest
                kept.append(HostStack(host, stack))

    def stacks(self) -> tuple[HostStack, ...]:
        return tuple(stack for kept in self._stacks.values() for stack in kept)

    def latest_stacks(self) -> tuple[HostStack, ...]:
        return tuple(kept[-1] for kept in self._stacks.values())

    def recording(self) -> Recording | None:
        ticks = self._history.recent()
        return Recording(limits=self._limits, earlier=self._history.earlier(), ticks=ticks) if ticks else None

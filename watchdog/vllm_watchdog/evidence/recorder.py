"""The recent past, kept because a crash leaves nothing to attach to."""

from collections import deque
from collections.abc import Iterable

from vllm_collectors.observations import Stack
from vllm_watchdog.diagnosis.memory import Memory
from vllm_watchdog.evidence.capture import HostStack, Moment, Recording, Tick
from vllm_watchdog.verdict import Verdict

_STACKS_KEPT = 3
_MAX_TICKS = 120
_MAX_WEIGHT = 4000  # in processes and log events; a stack counts as several
_MAX_MOMENTS = 200


class Recorder:
    def __init__(self) -> None:
        self._ticks: deque[tuple[Memory, Tick, int]] = deque()
        self._weight = 0
        self._stacks: dict[tuple[str, int], deque[HostStack]] = {}
        self.timeline: deque[Moment] = deque(maxlen=_MAX_MOMENTS)

    def record(self, before: Memory, tick: Tick, memory: Memory, verdict: Verdict) -> None:
        self._keep_tick(before, tick)
        if memory.life != before.life:
            self._stacks.clear()
        self.add_stacks(memory.host or "", (stack for stack in tick.seen.stacks if stack.pid in memory.members))
        if tick.seen.tables:
            shown = {(process.host, process.pid) for process in verdict.processes}
            self._stacks = {
                (host, pid): kept
                for (host, pid), kept in self._stacks.items()
                if pid in memory.members or (host, pid) in shown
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
        return Recording(self._ticks[0][0], tuple(tick for _, tick, _ in self._ticks)) if self._ticks else None

    def _keep_tick(self, before: Memory, tick: Tick) -> None:
        seen = tick.seen
        weight = (
            sum(len(table.processes) for table in seen.tables)
            + sum(len(answer.report.views) for answer in seen.peers if answer.report)
            + 20 * len(seen.stacks)
            + len(seen.log_events)
            + len(seen.backlog_events)
        )
        self._ticks.append((before, tick, weight))
        self._weight += weight
        while len(self._ticks) > 1 and (len(self._ticks) > _MAX_TICKS or self._weight > _MAX_WEIGHT):
            self._weight -= self._ticks.popleft()[2]

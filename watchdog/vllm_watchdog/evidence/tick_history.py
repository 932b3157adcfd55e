"""The observations that a bundle stores: the last minute in full, and before that only what happens once."""

from collections import deque

from vllm_watchdog.diagnosis.inputs import Observations, Tick
from vllm_watchdog.knowledge.names import ROUTINE_ROLES
from vllm_watchdog.logs.events import LogEvent

_MAX_TICKS = 120
# In processes and log events.
_MAX_RECENT_WEIGHT = 4000
_MAX_EARLIER_WEIGHT = 1000
_WEIGHT_OF_A_STACK = 20


class TickHistory:
    def __init__(self) -> None:
        self._recent: deque[Tick] = deque()
        self._earlier: deque[Tick] = deque()
        self._recent_weight = self._earlier_weight = 0
        self._last_gist: dict[str, object] = {}

    def add(self, tick: Tick) -> None:
        self._recent.append(tick)
        self._recent_weight += _weight(tick.seen)
        while len(self._recent) > _MAX_TICKS or (len(self._recent) > 1 and self._recent_weight > _MAX_RECENT_WEIGHT):
            oldest = self._recent.popleft()
            self._recent_weight -= _weight(oldest.seen)
            self._keep_what_happens_once(oldest)

    def recent(self) -> tuple[Tick, ...]:
        return tuple(self._recent)

    def earlier(self) -> tuple[Tick, ...]:
        return tuple(self._earlier)

    def _keep_what_happens_once(self, tick: Tick) -> None:
        seen = tick.seen
        kept = Observations(
            tables=tuple(
                table
                for table in seen.tables
                if self._is_news("table", [(each.pid, each.role, each.rank) for each in table.processes])
            ),
            probes=tuple(probe for probe in seen.probes if self._is_news("probe", probe.answer)),
            peers=tuple(
                answer
                for answer in seen.peers
                if answer.report and answer.report.proof and self._is_news("proof", answer.report.proof.digest())
            ),
            log_events=tuple(filter(_is_worth_keeping, seen.log_events)),
            backlog_events=tuple(filter(_is_worth_keeping, seen.backlog_events)),
            exits=seen.exits,
            xids=seen.xids,
            oom_kills=seen.oom_kills,
            flight_records=seen.flight_records,
            interfaces=seen.interfaces,
            stop_announced=seen.stop_announced,
            restarts=seen.restarts,
        )
        if kept != Observations():
            self._earlier.append(Tick(tick.now, kept))
            self._earlier_weight += _weight(kept)
        while self._earlier_weight > _MAX_EARLIER_WEIGHT:
            self._earlier_weight -= _weight(self._earlier.popleft().seen)

    def _is_news(self, subject: str, gist: object) -> bool:
        is_news = self._last_gist.get(subject) != gist
        self._last_gist[subject] = gist
        return is_news


def _is_worth_keeping(event: LogEvent) -> bool:
    return event.role not in ROUTINE_ROLES


def _weight(seen: Observations) -> int:
    processes = sum(len(table.processes) for table in seen.tables)
    remote = sum(len(answer.report.views) for answer in seen.peers if answer.report)
    events = len(seen.log_events) + len(seen.backlog_events) + len(seen.xids)
    processes += sum(len(readings.devices) for readings in seen.devices)
    return 1 + processes + remote + events + _WEIGHT_OF_A_STACK * len(seen.stacks)

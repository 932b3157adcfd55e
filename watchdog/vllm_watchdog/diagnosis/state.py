"""The state of the fold. It is private to the diagnosis, and never stored. A time of 0 means never."""

from dataclasses import dataclass, field

from vllm_collectors.observations import (
    Blocker,
    DeviceReading,
    EngineMetrics,
    Exit,
    FlightRecord,
    Launch,
    Life,
    OomKill,
    Process,
    Role,
    Xid,
)
from vllm_collectors.topology import Topology
from vllm_watchdog.diagnosis.from_log.story import LogStory
from vllm_watchdog.diagnosis.inputs import Inherited, Limits, PeerAnswer
from vllm_watchdog.diagnosis.stack_reading import StackReading, Task
from vllm_watchdog.verdict import Finding, Gap, Incident, State

FRESH_SECONDS = 12.0
_FIRST_LOOK_SECONDS = 6.0  # by then every source has been read once


@dataclass(frozen=True, slots=True, kw_only=True)
class TrackedProcess:
    process: Process
    role: Role
    met_at: float = 0.0
    rank: int | None = None
    engine: int | None = None
    own_engine_pid: int | None = None  # where its engine has the number of another that lives: a second LLM()
    runs_model: bool = False
    signals_steps: bool = False
    shows_cpu: bool = False
    device_readings: tuple[tuple[float, DeviceReading], ...] = ()  # the last few with their times, newest last
    output_thread: int | None = None
    readings: tuple[StackReading, ...] = ()  # the last few, newest last
    places: tuple[int, ...] = ()  # the last few different ones, newest last
    moved_at: float = 0.0  # its stack was last in none of those: a loop that polls goes round in a few
    asked_at: float = 0.0
    still_since: float | None = None  # its main thread has not run since
    stopped_since: float | None = None
    resumed_at: float = 0.0
    exit: Exit | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def is_rank(self) -> bool:
        return self.role is Role.WORKER or (self.role is Role.ENGINE and self.runs_model)

    @property
    def engine_key(self) -> int:
        """The engine's number, or minus a pid where that is unknown or ambiguous and so matches no metrics."""
        if self.own_engine_pid is not None:
            return -self.own_engine_pid
        return self.engine if self.engine is not None else -self.pid

    @property
    def is_in_its_loop(self) -> bool:
        return bool(self.readings) and self.readings[-1].task in (Task.IDLE, Task.STEP, Task.UTILITY)

    def reading(self, now: float) -> StackReading | None:
        return self.readings[-1] if self.readings and now - self.readings[-1].at <= FRESH_SECONDS else None


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineProgress:
    metrics: EngineMetrics | None = None
    metrics_at: float = 0.0
    pending_since: float | None = None
    pending_seen_at: float = 0.0
    idle_at: float = 0.0
    # Output for clients. It is known to have come between these two times.
    delivered_after: float = 0.0
    delivered_at: float = 0.0
    # The loop went round, with or without output.
    turning_since: float = 0.0
    turned_at: float = 0.0
    wrote_at: float = 0.0
    output_streak_began: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Frontend:
    answered_at: float = 0.0
    closed_since: float | None = None
    silent_since: float | None = None
    timed_out_at: float = 0.0
    is_unhealthy: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Startup:
    ready_at: float = 0.0
    was_seen: bool = False  # missing evidence of readiness is not evidence of starting
    loops_since: float | None = None
    advanced_at: float = 0.0
    compiled_at: float = 0.0
    window_began: float = 0.0
    window_bytes: int = 0

    @property
    def is_ready(self) -> bool:
        return self.ready_at > 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """A finding, with what its rule needs to tell when it is over."""

    finding: Finding
    rule: str
    began_at: float
    engines: tuple[int, ...] = ()
    host: str | None = None  # the peer that reported it
    is_consequence: bool = False  # something else, not seen, went wrong first


@dataclass(frozen=True, slots=True)
class Announced:
    """The open incident as the outputs last heard of it."""

    incident: Incident
    state: State
    has_processes: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Lasting:
    """What outlives one life of the server."""

    limits: Limits = field(default_factory=Limits)
    now: float = 0.0
    watching_since: float = 0.0
    head_start: float = 0.0  # in a replay: how long the wait had lasted when the recording began
    gaps: tuple[Gap, ...] = ()
    host: str | None = None
    candidates: tuple[int, ...] = ()
    peer_asked_at: float = 0.0
    group_heard_at: float = 0.0
    group_delivered_at: float = 0.0
    resolved: tuple[Incident, ...] = ()  # in this step
    announced: Announced | None = None
    inherited: Inherited | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FoldState(Lasting):
    """Its own fields belong to one life of the server, and begin afresh with the next."""

    life: Life | None = None
    born_at: float = 0.0
    life_seen_at: float = 0.0
    is_first_life: bool = True
    launch: Launch = field(default_factory=Launch)
    topology: Topology = field(default_factory=Topology)
    departed_engines: frozenset[int] = frozenset()
    table_at: float = 0.0
    members: dict[int, TrackedProcess] = field(default_factory=dict)
    engines: dict[int, EngineProgress] = field(default_factory=dict)
    frontend: Frontend = field(default_factory=Frontend)
    startup: Startup = field(default_factory=Startup)
    blockers: tuple[Blocker, ...] = ()
    blockers_asked_at: float = 0.0
    flight_records: tuple[FlightRecord, ...] = ()
    peers: dict[str, PeerAnswer] = field(default_factory=dict)
    last_answers: dict[str, PeerAnswer] = field(default_factory=dict)  # each peer's last that had a report
    story: LogStory = field(default_factory=LogStory)
    backlog: LogStory = field(default_factory=LogStory)
    log_cause: Finding | None = None
    xids: tuple[tuple[Xid, float], ...] = ()  # each with when it was last seen, the worst first
    oom_kills: tuple[OomKill, ...] = ()
    failed_at: float | None = None
    stop_at: float | None = None
    is_stop_announced: bool = False  # by a signal or the pod's deletion. A logged stop may be one engine's alone.
    case: Case | None = None
    found_at: float = 0.0  # when a rule last fired
    incident: Incident | None = None

    def living(self, *roles: Role) -> list[TrackedProcess]:
        return [each for each in self.members.values() if each.exit is None and (not roles or each.role in roles)]

    def stopped(self) -> list[TrackedProcess]:
        return [each for each in self.living(Role.API, Role.ENGINE, Role.WORKER) if each.stopped_since]

    def exits(self) -> list[tuple[TrackedProcess, Exit]]:
        return sorted(((each, each.exit) for each in self.members.values() if each.exit), key=lambda pair: pair[1].at)

    def engine_process(self, key: int) -> TrackedProcess | None:
        return next((member for member in self.living(Role.ENGINE) if member.engine_key == key), None)

    def waited(self, since: float, until: float | None = None) -> float:
        """Time that the watchdog itself lost is not stall time."""
        if self.head_start and since <= self.watching_since + _FIRST_LOOK_SECONDS:
            return (until or self.now) - self.watching_since + self.head_start
        return (until or self.now) - max(since, self.watching_since)

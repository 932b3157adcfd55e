"""The state of the fold. Bundles store it, so a new field needs a default. A time of 0 means never."""

from dataclasses import dataclass, field
from enum import StrEnum

from vllm_collectors.observations import Blocker, EngineMetrics, Exit, FlightRecord, Launch, Life, Process, Role
from vllm_watchdog.diagnosis.frames import StackReading as Reading
from vllm_watchdog.diagnosis.inputs import Limits, PeerAnswer
from vllm_watchdog.diagnosis.log_story import LogStory
from vllm_watchdog.verdict import Finding, Gap, Incident

FRESH_SECONDS = 12.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    process: Process
    role: Role
    rank: int | None = None
    engine: int | None = None
    runs_model: bool = False
    signals_steps: bool = False
    output_thread: int | None = None
    readings: tuple[Reading, ...] = ()  # the last few, newest last
    asked_at: float = 0.0
    still_since: float | None = None  # its main thread has not run since
    stopped_since: float | None = None
    resumed_at: float = 0.0
    exit: Exit | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def engine_key(self) -> int:
        """An untitled engine among several cannot be matched with its metrics, so it is tracked by itself."""
        return self.engine if self.engine is not None else -self.pid

    def reading(self, now: float) -> Reading | None:
        return self.readings[-1] if self.readings and now - self.readings[-1].at <= FRESH_SECONDS else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Engine:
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


class Basis(StrEnum):
    """Which rule a finding comes from: that decides what may refine it and what resolves it."""

    DEATH = "death"
    LOG = "log"
    PEER = "peer"
    PAUSE = "pause"
    STALL = "stall"
    FRONTEND = "frontend"
    STARTUP = "startup"


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    finding: Finding
    basis: Basis
    began_at: float
    engines: tuple[int, ...] = ()
    is_consequence: bool = False  # something else, not seen, went wrong first


@dataclass(frozen=True, slots=True)
class Inherited:
    """An incident that was open when the previous watcher ended."""

    life: Life | None
    incident: Incident


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    limits: Limits = field(default_factory=Limits)
    now: float = 0.0
    watching_since: float = 0.0
    gaps: tuple[Gap, ...] = ()
    host: str | None = None
    candidates: tuple[int, ...] = ()
    peers: dict[str, PeerAnswer] = field(default_factory=dict)
    last_answers: dict[str, PeerAnswer] = field(default_factory=dict)  # each peer's last that had a report
    peer_asked_at: float = 0.0
    group_heard_at: float = 0.0
    group_delivered_at: float = 0.0
    resolved: Incident | None = None  # the latest one to end
    inherited: Inherited | None = None

    # The rest belongs to one life of the server.
    life: Life | None = None
    born_at: float = 0.0
    life_seen_at: float = 0.0
    is_first_life: bool = True
    launch: Launch = field(default_factory=Launch)
    table_at: float = 0.0
    members: dict[int, Member] = field(default_factory=dict)
    engines: dict[int, Engine] = field(default_factory=dict)
    frontend: Frontend = field(default_factory=Frontend)
    startup: Startup = field(default_factory=Startup)
    blockers: tuple[Blocker, ...] = ()
    blockers_asked_at: float = 0.0
    flight_records: tuple[FlightRecord, ...] = ()
    story: LogStory = field(default_factory=LogStory)
    backlog: LogStory = field(default_factory=LogStory)
    log_cause: Finding | None = None
    platform_fault: Finding | None = None
    platform_fault_at: float = 0.0  # for a reader of the bundle; no rule needs it
    failed_at: float | None = None
    stop_at: float | None = None
    case: Case | None = None
    found_at: float = 0.0  # when a rule last fired
    incident: Incident | None = None

    def living(self, *roles: Role) -> list[Member]:
        return [each for each in self.members.values() if each.exit is None and (not roles or each.role in roles)]

    def exits(self) -> list[tuple[Member, Exit]]:
        return sorted(((each, each.exit) for each in self.members.values() if each.exit), key=lambda pair: pair[1].at)

    def engine_process(self, key: int) -> Member | None:
        return next((member for member in self.living(Role.ENGINE) if member.engine_key == key), None)

    def waited(self, since: float) -> float:
        """Time that the watchdog itself lost is not stall time."""
        return self.now - max(since, self.watching_since)

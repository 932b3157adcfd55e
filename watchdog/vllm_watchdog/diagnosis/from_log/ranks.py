"""Gathers what a log claims about each process's rank. Whatever is ambiguous resolves to None."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from vllm_collectors.ranks import Claim, Scope, conflict, resolve
from vllm_collectors.topology import ENGINE_AXES, SETTING_NAMES, Axis, Source, Topology
from vllm_collectors.vllm.title_parts import claims_in
from vllm_watchdog.knowledge.names import Group
from vllm_watchdog.logs.events import LogEvent

_MAX_PROCESSES = 1024


@dataclass(frozen=True, slots=True)
class LoggedProcess:
    host: str | None
    pid: int
    name: str
    claims: tuple[Claim, ...]  # the latest in each scope


@dataclass(frozen=True, slots=True)
class RankMap:
    topology: Topology = field(default_factory=Topology)
    engine_at: tuple[str, int | None] | None = None  # the source and pid of the engine that last gave its sizes
    world: int | None = None
    highest_in_world: int = 0
    shows_second_engine: bool = False  # a prefix or the live server does, whatever sizes were logged
    shows_shared_world: bool = False  # only workers that share one have their engine in their prefix
    driver_is_rank_zero: bool = False  # the V0 engine runs rank 0 itself, with no prefix
    processes: dict[str, LoggedProcess] = field(default_factory=dict)  # by source, node and pid
    headless: bool = False  # the log has a node whose engine is on another

    def size(self, axis: Axis) -> int:
        """The least that the axis's size can be."""
        return self.topology.size(axis) or 1

    @property
    def world_size(self) -> int | None:
        return max(self.world or 0, (self.topology.ranks_per_engine or 0) * self.size(Axis.DATA)) or None

    @property
    def has_several_engines(self) -> bool:
        return self.shows_second_engine or self.topology.has_several_engines

    def ranked(self) -> list[tuple[int, LoggedProcess]]:
        """The processes whose rank is known, in its order."""
        found = ((self._resolve(each.claims), each) for each in self.processes.values())
        return sorted(((rank, each) for rank, each in found if rank is not None), key=lambda pair: pair[0])

    def process_of(self, rank: int | None) -> LoggedProcess | None:
        found = [process for its_rank, process in self.ranked() if its_rank == rank]
        return found[0] if len({process.pid for process in found}) == 1 else None

    def claims_of_pid(self, pid: int | None, address: str | None = None) -> list[Claim]:
        """The claims about a pid, which nodes reuse. Ray gives an address only to nodes other than the driver's."""
        host = address if any(each.host == address for each in self.processes.values()) else None
        found = (each for each in self.processes.values() if each.pid == pid and (not address or each.host == host))
        return self._widened(_agreed(found), self.topology)

    def local_claims(self, pid: int, topology: Topology) -> list[Claim]:
        """The claims about a process of this node, whose topology may be known better than the log knows it."""
        found = (each for each in self.processes.values() if each.pid == pid)
        return self._widened(_agreed(one for one in found if not (one.host and one.name.startswith("Ray"))), topology)

    def of_pid(self, pid: int | None, address: str | None = None) -> int | None:
        return self._resolve(self.claims_of_pid(pid, address))

    def of_worker_index(self, index: int, engine_name: str) -> int | None:
        """The rank that an engine calls `VllmWorker-n`."""
        return self._resolve([Claim(Scope.ENGINE, index, Source.LOG), *claims_in(engine_name)])

    def of_speaker(self, event: LogEvent) -> int | None:
        """The rank that printed a line. Its prefix comes first, and then what was logged under its pid."""
        speaker, claims = event.speaker, _claims_in_prefix(event)
        if (rank := self._resolve(claims)) is not None:
            return rank
        if known := self.processes.get(_key(event)):
            claims += known.claims
        elif not speaker.name:
            claims += self.claims_of_pid(speaker.pid)
        runs_its_only_rank = self.has_several_engines and self.topology.ranks_per_engine == 1 and event.in_worker
        is_driver = self.driver_is_rank_zero and event.in_worker and not (event.relayed or speaker.name or speaker.pid)
        if (runs_its_only_rank and speaker.name.startswith("EngineCore")) or (is_driver and (self.world_size or 1) > 1):
            claims.append(Claim(Scope.ENGINE, 0, Source.ASSUMED))
        return self._resolve([*claims, *self.of_v0_worker(speaker.name)])

    def of_v0_worker(self, text: str) -> list[Claim]:
        """The claim in the name of a V0 worker. It has no number, but beside the driver there may be only one."""
        return [Claim(Scope.SERVER, 1, Source.ASSUMED)] if "VllmWorkerProcess" in text and self.world_size == 2 else []

    def _resolve(self, claims: Sequence[Claim]) -> int | None:
        claims = self._widened(claims, self.topology)
        return resolve(claims, self.topology, may_lack_engines=self.shows_second_engine).rank

    def _widened(self, claims: Sequence[Claim], topology: Topology) -> list[Claim]:
        """Adds that a number in torch's world is global, where the engines are seen to share one world."""
        size = topology.ranks_per_engine
        is_shared = self.shows_shared_world or (size and max(self.world or 0, self.highest_in_world + 1) > size)
        in_world = (claim.number for claim in claims if is_shared and claim.scope is Scope.WORLD)
        return [*claims, *(Claim(Scope.SERVER, number, Source.ASSUMED) for number in in_world)]


def learn_numbering(known: RankMap, title: str, in_world: int | None = None) -> RankMap:
    """Learns from any process's title or prefix how the server's ranks are numbered."""
    engine = next((claim.number for claim in claims_in(title) if claim.scope is Axis.DATA), None)
    if engine and not known.shows_second_engine:
        known = replace(known, shows_second_engine=True)
    if engine is not None and "Worker" in title and not known.shows_shared_world:
        known = replace(known, shows_shared_world=True)
    return replace(known, highest_in_world=in_world) if in_world and in_world > known.highest_in_world else known


def learn_ranks(known: RankMap, event: LogEvent) -> RankMap:
    """Learns sizes from a line that is no failure, and claims about the process that printed it."""
    known, speaker = _learn_sizes(known, event), event.speaker
    if Group.V0 in event.fields:
        known = replace(known, driver_is_rank_zero=True)
    if Group.HEADLESS in event.fields:
        known = replace(known, headless=True)
    world, rank = event.number(Group.WORLD), event.number(Group.RANK)
    scope = _scope_of(event, known)
    if scope and world and world > (known.world or 0):
        known = replace(known, world=world)
    stated = [Claim(scope, rank, Source.LOG)] if scope and rank is not None else []
    if speaker.pid is None or not (stated or "Worker" in speaker.name):
        return known
    old = known.processes.get(_key(event)) or LoggedProcess(speaker.host, speaker.pid, speaker.name, ())
    every = (*old.claims, *known.of_v0_worker(speaker.name), *_claims_in_prefix(event), *stated)
    claims = tuple({claim.scope: claim for claim in every}.values())
    if claims == old.claims:
        return known
    processes = known.processes | {_key(event): replace(old, name=speaker.name or old.name, claims=claims)}
    return replace(known, processes=dict(list(processes.items())[-_MAX_PROCESSES:]))


def _key(event: LogEvent) -> str:
    return f"{event.source} {event.speaker.host} {event.speaker.pid}"


def _claims_in_prefix(event: LogEvent) -> list[Claim]:
    in_world = [] if event.speaker.rank is None else [Claim(Scope.WORLD, event.speaker.rank, Source.LOG)]
    return [*claims_in(event.speaker.name), *in_world]


def _agreed(processes: Iterable[LoggedProcess]) -> list[Claim]:
    """The processes' claims, or none if they conflict: several ranks then have that pid."""
    claims = [claim for process in processes for claim in process.claims]
    return [] if conflict(claims) else claims


def _scope_of(event: LogEvent, known: RankMap) -> Scope | None:
    """The scope of the rank that a line gives, by the size beside it. None for a group that may be any ranks'."""
    world = event.number(Group.WORLD)
    if Group.COMMUNICATOR in event.fields:
        return Scope.WORLD if world is not None and world == known.world_size else None
    if world is None:
        return Scope.SERVER
    if world == known.topology.ranks_per_engine:
        return Scope.ENGINE
    return Scope.WORLD if Group.LOCAL not in event.fields or known.world_size in (None, world) else None


def _learn_sizes(known: RankMap, event: LogEvent) -> RankMap:
    counts = {axis: count for axis, name in SETTING_NAMES.items() if (count := event.number(name))}
    if not counts:
        return known
    if Axis.TENSOR in counts:  # such a line leaves out only defaults, and settings that its release lacks
        counts = dict.fromkeys((Axis.DATA, *ENGINE_AXES), 1) | counts
    if Axis.TENSOR in counts and Group.VERSION in event.fields and event.stage:
        engine_at = event.source, event.speaker.pid
        last = known.engine_at
        is_successor = last is not None and last[0] == event.source and last != engine_at
        if is_successor and not known.has_several_engines:  # a script's next engine may be smaller
            known = replace(known, topology=Topology(), world=None, highest_in_world=0)
        known = replace(known, engine_at=engine_at)
    return replace(known, topology=known.topology.with_sizes(counts, Source.LOG))

"""Maps the pids and titles in a log to global ranks. Whatever is ambiguous maps to None."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from vllm_collectors.topology import ENGINE_AXES, SETTING_NAMES, Axis, Source, Topology, indexes_in
from vllm_watchdog.knowledge.names import Group
from vllm_watchdog.logs.events import LogEvent

_MAX_PROCESSES = 1024
_INDEX = re.compile(r"VllmWorker(?: rank=|-)(\d{1,5})$")
_ENGINE = re.compile(r"EngineCore_(?:DP)?(\d{1,5})$")


@dataclass(frozen=True, slots=True)
class LoggedRank:
    source: str
    host: str | None
    pid: int
    name: str
    rank: int


@dataclass(frozen=True, slots=True)
class RankMap:
    topology: Topology = field(default_factory=Topology)
    engine_at: tuple[str, int | None] | None = None  # the source and pid of the engine that last gave its sizes
    world: int | None = None
    driver_is_rank_zero: bool = False  # the V0 engine runs rank 0 itself, with no prefix
    processes: tuple[LoggedRank, ...] = ()
    headless: bool = False  # the log has a node whose engine is on another

    def size(self, axis: str) -> int:
        """The least that it can be."""
        return self.topology.size(Axis(axis)) or 1

    @property
    def engine_size(self) -> int | None:
        return self.topology.ranks_per_engine

    @property
    def world_size(self) -> int | None:
        return max(self.world or 0, (self.engine_size or 0) * self.size("DP")) or None

    def local(self) -> dict[str, int]:
        """By pid, leaving out other nodes' Ray workers and any pid that two ranks share."""
        own = {(one.pid, one.rank) for one in self.processes if not (one.host and one.name.startswith("Ray"))}
        uses = Counter(pid for pid, _ in own)
        return {str(pid): rank for pid, rank in sorted(own) if uses[pid] == 1}

    def of_pid(self, pid: int | None, address: str | None = None) -> int | None:
        """Containers on different nodes reuse pids. Ray gives an address only to nodes other than the driver's."""
        host = address if any(process.host == address for process in self.processes) else None
        ranks = {one.rank for one in self.processes if one.pid == pid and (address is None or one.host == host)}
        return ranks.pop() if len(ranks) == 1 else None

    def process_of(self, rank: int | None) -> LoggedRank | None:
        found = [process for process in self.processes if process.rank == rank]
        return found[0] if len({process.pid for process in found}) == 1 else None

    def of_worker_index(self, index: int, engine_name: str) -> int | None:
        """`VllmWorker-n` counts within one engine."""
        engine = _ENGINE.match(engine_name)
        if not engine:
            return index if self.size("DP") == 1 else None
        return self.topology.rank_of_worker(int(engine[1]), index)

    def of_speaker(self, event: LogEvent) -> int | None:
        speaker = event.speaker
        if speaker.rank is not None:
            return speaker.rank
        if (rank := self._of_title(speaker.name)) is not None:
            return rank
        for process in self.processes:
            if (process.pid, process.host, process.source) == (speaker.pid, speaker.host, event.source):
                return process.rank
        if event.in_worker and self.engine_size == 1 < self.size("DP") and _ENGINE.match(speaker.name):
            return self.of_worker_index(0, speaker.name)  # each engine runs its one rank itself
        if speaker.name == "VllmWorkerProcess" and self.world_size == 2:
            return 1
        if not speaker.name and speaker.pid:
            return self.of_pid(speaker.pid)
        driver = self.driver_is_rank_zero and event.in_worker and not event.relayed and not speaker.name
        return 0 if driver and (self.world_size or 1) > 1 else None

    def _of_title(self, name: str) -> int | None:
        if index := _INDEX.match(name):
            return self.of_worker_index(int(index[1]), "")
        indexes = indexes_in(name) if "Worker" in name else {}
        return self.topology.rank_at(indexes) if indexes else None


def learn_ranks(known: RankMap, event: LogEvent) -> RankMap:
    """Returns `known` itself when the event adds nothing."""
    known = _learn_sizes(known, event)
    if Group.V0 in event.fields:
        known = replace(known, driver_is_rank_zero=True)
    if Group.HEADLESS in event.fields:
        known = replace(known, headless=True)
    world, rank = event.number(Group.WORLD), event.number(Group.RANK)
    if Group.LOCAL in event.fields and (known.size("DP") > 1 or world != (known.world_size or world)):
        world = rank = None  # numbered within one engine or one communicator
    if Group.COMMUNICATOR in event.fields and (world is None or world != known.world_size):
        world = rank = None
    if world and world > (known.world or 0):
        known = replace(known, world=world)
    speaker = event.speaker
    if rank is None and "Worker" in speaker.name:
        rank = known.of_speaker(event)
    if rank is None or speaker.pid is None:
        return known
    process = LoggedRank(event.source, speaker.host, speaker.pid, speaker.name, rank)
    same = [p for p in known.processes if (p.pid, p.host, p.source) == (process.pid, process.host, process.source)]
    if same and same[0].rank == rank:
        return known
    others = (other for other in known.processes if other not in same)
    return replace(known, processes=(*others, process)[-_MAX_PROCESSES:])


def _learn_sizes(known: RankMap, event: LogEvent) -> RankMap:
    counts = {axis: count for axis, name in SETTING_NAMES.items() if (count := event.number(name))}
    if not counts:
        return known
    if Axis.TENSOR in counts:  # such a line leaves out only defaults, and settings that its release lacks
        counts = dict.fromkeys((Axis.DATA, *ENGINE_AXES), 1) | counts
    if Axis.TENSOR in counts and Group.VERSION in event.fields and event.stage:
        engine_at = event.source, event.speaker.pid
        is_successor = (
            known.engine_at is not None and known.engine_at[0] == event.source and known.engine_at != engine_at
        )
        if is_successor and not known.topology.has_several_engines:  # a script's next engine may be smaller
            known = replace(known, topology=Topology(), world=None)
        known = replace(known, engine_at=engine_at)
    return replace(known, topology=known.topology.with_sizes(counts, Source.LOG))

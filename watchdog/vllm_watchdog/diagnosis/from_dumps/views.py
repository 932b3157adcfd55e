"""Gives each dumped process its rank and its engine, and sums it up as the witnesses see it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_collectors.topology import Axis, Topology, indexes_in
from vllm_collectors.vllm.title_parts import engine_number_in
from vllm_watchdog.diagnosis.from_dumps.members import Member
from vllm_watchdog.diagnosis.from_log.ranks import RankMap
from vllm_watchdog.diagnosis.inputs import ProcessView


def views_of(members: Sequence[Member], topology: Topology, logged: RankMap) -> list[ProcessView]:
    """In the order of `members`."""
    is_on_accelerator = not any(each.runs_model and reading.shows_cpu for each in members for reading in each.readings)
    engines = [each for each in members if each.role is Role.ENGINE]
    workers = [each for each in members if each.role is Role.WORKER]
    views = []
    for member in members:
        engine, last = _engine_of(member, engines, topology), member.reading
        rank = _rank_of(member, engine, workers, topology, logged) if member.runs_model else None
        views.append(
            ProcessView(
                pid=member.stack.pid,
                host=member.host,
                role=member.role,
                rank=rank,
                engine=engine,
                runs_model=member.runs_model,
                activity=last.activity,
                is_steady=len({each.activity for each in member.readings}) == 1,
                in_weight_load=last.in_weight_load,
                frame=last.frame,
                is_on_accelerator=is_on_accelerator,
                host_work=last.host_work if all(each.host_work for each in member.readings) else None,
                may_wait_for_peers=any(each.may_wait_for_peers for each in member.readings),
                is_asleep=any(each.is_asleep for each in member.readings),
            )
        )
    return views


def without_shared_ranks(views: Sequence[ProcessView]) -> list[ProcessView]:
    """Two processes with one rank belong to two servers, or to two lives of one."""
    uses = Counter(view.rank for view in views)
    return [view if uses[view.rank] == 1 else replace(view, rank=None) for view in views]


def _engine_of(member: Member, engines: Sequence[Member], topology: Topology) -> int | None:
    if member.role not in (Role.ENGINE, Role.WORKER):
        return None
    title, parent = member.process.title, member.process.parent
    if member.role is Role.ENGINE:
        number = engine_number_in(title)
    elif (number := indexes_in(title).get(Axis.DATA)) is None and parent:
        parents = [each for each in engines if each.process.pid == parent]
        number = engine_number_in(parents[0].process.title) if len(parents) == 1 else None
    return 0 if number is None and topology.size(Axis.DATA) == 1 else number


def _rank_of(
    member: Member, engine: int | None, workers: Sequence[Member], topology: Topology, logged: RankMap
) -> int | None:
    rank = None
    if engine is not None and member.role is Role.ENGINE:
        is_first_rank = topology.ranks_per_engine == 1 or any(each.is_v0_worker for each in workers)
        rank = topology.rank_of_worker(engine, 0) if is_first_rank else None
    elif engine is not None:
        rank = topology.rank_at(indexes_in(member.process.title), engine)
    if rank is None and member.host is None:
        rank = logged.of_pid(member.process.pid)
    return _rank_by_spawn_order(member, workers, topology) if rank is None else rank


def _rank_by_spawn_order(member: Member, workers: Sequence[Member], topology: Topology) -> int | None:
    """A dump has no start times, so pids give the order."""
    if member.role is not Role.WORKER or any(each.process.title or each.host or not each.stack.pid for each in workers):
        return None
    first = topology.first_spawned_rank(len(workers), are_v0=all(each.is_v0_worker for each in workers))
    return None if first is None else first + sum(each.stack.pid < member.stack.pid for each in workers)

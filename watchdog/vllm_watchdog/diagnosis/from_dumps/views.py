"""Gives each dumped process its rank and its engine, and sums it up as the witnesses see it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_collectors.ranks import Claim, Position, Scope, by_start_order, resolve
from vllm_collectors.topology import Axis, Source, Topology
from vllm_collectors.vllm.title_parts import claims_in
from vllm_watchdog.diagnosis.from_dumps.roles import IdentifiedProcess
from vllm_watchdog.diagnosis.from_log.ranks import RankMap
from vllm_watchdog.diagnosis.inputs import ProcessView


def views_of(members: Sequence[IdentifiedProcess], topology: Topology, logged: RankMap) -> list[ProcessView]:
    """A view of each process, in the same order."""
    is_on_accelerator = not any(each.runs_model and reading.shows_cpu for each in members for reading in each.readings)
    views = []
    for member in members:
        (rank, engine), last = _position(member, members, topology, logged), member.reading
        views.append(
            ProcessView(
                pid=member.stack.pid,
                host=member.label,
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
    """Takes a rank from two processes that share it: they belong to two servers, or to two lives of one."""
    uses = Counter(view.rank for view in views)
    return [view if uses[view.rank] == 1 else replace(view, rank=None) for view in views]


def _position(
    member: IdentifiedProcess, members: Sequence[IdentifiedProcess], topology: Topology, logged: RankMap
) -> Position:
    if member.role not in (Role.ENGINE, Role.WORKER):
        return Position()
    process, workers = member.process, [each for each in members if each.role is Role.WORKER]
    claims = [*claims_in(process.title)]
    parents = [each for each in members if each.role is Role.ENGINE and process.parent == each.stack.pid]
    if len(parents) == 1:
        claims += claims_in(parents[0].process.title)
    in_log = logged.claims_of_pid(process.pid) if member.runs_model and member.label is None else ()
    is_driver = member.role is Role.ENGINE and any(each.is_v0_worker for each in workers)
    if member.runs_model and (topology.ranks_per_engine == 1 or is_driver):
        claims.append(Claim(Scope.ENGINE, 0, Source.ASSUMED))
    have_only_pids = all(each.stack.pid and not (each.process.title or each.label) for each in workers)
    if member.role is Role.WORKER and have_only_pids:
        place = sum(each.stack.pid < member.stack.pid for each in workers)  # a dump has no start times
        claims += by_start_order(place, len(workers), topology, are_v0=all(each.is_v0_worker for each in workers))
    # A paste may hold only some engines, so it takes a stated size or the log to show that there is one.
    has_one_engine = topology.size(Axis.DATA) == 1 or (bool(in_log) and not logged.has_several_engines)
    return resolve([*claims, *in_log], topology, may_lack_engines=not has_one_engine)

"""Merges what the command line, the log, the peers and the titles say about the server's shape."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_collectors.topology import Axis, Source, Topology
from vllm_watchdog.diagnosis.state import FoldState

# A peer's titles show only its own part of the server.
_STATED = (Source.COMMAND_LINE, Source.CONFIG_FILE, Source.LOG)


def merge_topology(state: FoldState) -> FoldState:
    """It is made anew at each step, so a size shrinks when its source does."""
    topology = state.launch.topology().with_sizes(_stated(state.story.rank_map.topology), Source.LOG)
    departed = set(state.departed_engines)
    for answer in state.last_answers.values():
        if answer.report:
            topology = topology.with_sizes(_stated(answer.report.topology), Source.PEERS)
            departed.update(answer.report.topology.departed_engines)
    if state.peers:
        topology = topology.with_sizes({Axis.NODES: 1 + len(state.peers)}, Source.PEERS)
    topology = _with_titles(topology, state)
    if topology.ranks is None:  # lines from before watching began may be an earlier server's, so they come last
        topology = topology.with_sizes(_stated(state.backlog.rank_map.topology), Source.LOG)
    departed -= {member.engine for member in state.living(Role.ENGINE)}
    return replace(state, topology=replace(topology, departed_engines=tuple(sorted(departed))))


def _stated(topology: Topology) -> dict[Axis, int]:
    return {axis: size.count for axis, size in topology.sizes.items() if size.source in _STATED and axis.is_known}


def _with_titles(topology: Topology, state: FoldState) -> Topology:
    """The dead count too: a rank that has crashed makes the server no smaller."""
    engines: list[int] = []
    ranks: dict[int, list[str]] = {}
    for member in state.members.values():
        if member.role is Role.ENGINE:
            engines.append(member.engine or 0)
        if member.is_rank:
            title = member.process.title if member.role is Role.WORKER else ""
            ranks.setdefault(member.engine_key, []).append(title)
    return topology.with_titles(engines, ranks.values())

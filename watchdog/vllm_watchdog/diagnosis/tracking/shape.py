"""Merges what the command line, the log, the peers and the titles say about the server's shape."""

from functools import reduce

from vllm_collectors.observations import Role
from vllm_collectors.topology import Axis, Source, Topology
from vllm_watchdog.diagnosis.from_log.ranks import learn_numbering
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.views import all_views
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Activity, State

# A peer's titles show only its own part of the server.
_STATED = (Source.COMMAND_LINE, Source.CONFIG_FILE, Source.LOG)
_ENDED = (State.ABSENT, State.STOPPED, State.CRASHED)


def merge_topology(state: FoldState) -> FoldState:
    """Works out the topology anew at each step, so that a size shrinks when its source does."""
    topology = state.launch.topology().with_sizes(_stated(state.story.rank_map.topology), Source.LOG)
    departed = set(state.departed_engines)
    for report in (answer.report for answer in state.last_answers.values() if answer.report):
        if report.state not in _ENDED:  # or it may show the server before this one
            topology = topology.with_sizes(_stated(report.topology), Source.PEERS)
            departed.update(report.topology.departed_engines)
        elif report.state is State.STOPPED and report.proof is None and state.startup.is_ready:
            departed.update(
                view.engine for view in report.views if view.role is Role.ENGINE and view.engine is not None
            )
    if state.peers:
        topology = topology.with_sizes({Axis.NODES: 1 + len(state.peers)}, Source.PEERS)
    topology = _with_titles(topology, state)
    if topology.ranks is None:  # lines from before watching began may be an earlier server's, so they come last
        topology = topology.with_sizes(_stated(state.backlog.rank_map.topology), Source.LOG)
    if departed:
        departed -= {
            view.engine for view in all_views(state) if view.role is Role.ENGINE and view.activity is not Activity.DEAD
        }
    topology = replace(topology, departed_engines=tuple(sorted(departed)))
    # The log's numbers are read by what is seen live too: watching may have begun after its opening lines.
    rank_map = reduce(learn_numbering, (each.process.title for each in state.members.values()), state.story.rank_map)
    if topology.has_several_engines and not rank_map.shows_second_engine:
        rank_map = replace(rank_map, shows_second_engine=True)
    story = state.story if rank_map is state.story.rank_map else replace(state.story, rank_map=rank_map)
    return replace(state, story=story, topology=topology, departed_engines=frozenset(departed))


def _stated(topology: Topology) -> dict[Axis, int]:
    return {axis: size.count for axis, size in topology.sizes.items() if size.source in _STATED}


def _with_titles(topology: Topology, state: FoldState) -> Topology:
    """The dead count too: a rank that has crashed makes the server no smaller."""
    members = state.members.values()
    engines = (each.engine or 0 for each in members if each.role is Role.ENGINE)
    ranks = [each for each in members if each.is_rank]
    titles = ((each.engine_key, each.process.title if each.role is Role.WORKER else "") for each in ranks)
    return topology.with_titles(engines, titles)

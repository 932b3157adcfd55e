"""The server's sizes. A paste often holds only some ranks, so counting them proves nothing."""

from collections.abc import Sequence

from vllm_collectors.launchers.ray import is_ray_worker
from vllm_collectors.observations import Role
from vllm_collectors.topology import ENGINE_AXES, Axis, Source, Topology, indexes_in
from vllm_collectors.vllm.title_parts import engine_number_in
from vllm_watchdog.diagnosis.from_dumps.views import IdentifiedProcess

_ONE_PROCESS_EXECUTOR = "uniproc_executor.py"
_LOOP_WITHOUT_PEERS = "EngineCoreProc.run_busy_loop"  # that of engines in lockstep is DPEngineCoreProc's


def topology_of(members: Sequence[IdentifiedProcess], logged: Topology) -> Topology:
    topology = Topology()
    for stated in (*(stated for each in members for stated in each.process.stated), logged):
        for axis, size in stated.sizes.items():
            topology = topology.with_sizes({axis: size.count}, size.source)
    doubted = _doubted(topology, members)
    topology = topology.with_sizes(dict.fromkeys(_undivided(members), 1), Source.TITLES)
    return Topology({axis: size for axis, size in topology.sizes.items() if axis not in doubted})


def _doubted(topology: Topology, members: Sequence[IdentifiedProcess]) -> set[Axis]:
    """Sizes that the processes contradict, as when the command line was shortened for a report."""
    titles = [each.process.title for each in members]
    shown = [pair for title in titles for pair in indexes_in(title).items()]
    # A title has only the axes that are larger than 1.
    doubted = {axis for axis, index in shown if (topology.size(axis) or 1) <= max(index, 1)}
    if sum(each.role is Role.ENGINE for each in members) > (topology.size(Axis.DATA) or 1):
        doubted.add(Axis.DATA)
    if not doubted and topology.ranks is not None and sum(each.runs_model for each in members) > topology.ranks:
        doubted.update(ENGINE_AXES)
    # One rank runs in its engine's process, as a rule. A worker that has no title to confirm it suggests more.
    workers = (each.process.title for each in members if each.role is Role.WORKER)
    if topology.ranks_per_engine == 1 and any(not title or is_ray_worker(title) for title in workers):
        doubted.update(ENGINE_AXES)
    return doubted | ({Axis.NODES} if any(map(is_ray_worker, titles)) else set())


def _undivided(members: Sequence[IdentifiedProcess]) -> set[Axis]:
    """The axes whose size is proven to be 1."""
    engines = [each for each in members if each.role is Role.ENGINE]
    workers = [each for each in members if each.role is Role.WORKER]
    axes: set[Axis] = set()
    if indexes := [found for each in workers if (found := indexes_in(each.process.title))]:
        axes = {Axis.DATA, *ENGINE_AXES}.difference(*indexes)
    if not workers and any(map(_is_its_own_executor, engines)):
        axes.update(ENGINE_AXES)
    return axes | {Axis.DATA} if len(engines) == 1 and _is_only_engine(engines[0]) else axes


def _is_its_own_executor(engine: IdentifiedProcess) -> bool:
    """Under torchrun each rank uses the same executor's file, but within the script and not in an engine's process."""
    frames = engine.frames
    is_own_process = bool(engine.process.title) or any(frame.name.endswith("run_engine_core") for frame in frames)
    return is_own_process and any(frame.file.endswith(_ONE_PROCESS_EXECUTOR) for frame in frames)


def _is_only_engine(engine: IdentifiedProcess) -> bool:
    if engine.process.title:
        return engine_number_in(engine.process.title) is None
    return any(frame.name == _LOOP_WITHOUT_PEERS for frame in engine.frames)

"""Sums up each process, on this node and its peers, and names it for people."""

from collections.abc import Collection, Iterable, Sequence

from vllm_collectors.intervals import PEER_LASTS, STACK_LASTS
from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.inputs import NodeReport, PeerAnswer, ProcessView
from vllm_watchdog.diagnosis.stack_reading import StackReading
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking import devices
from vllm_watchdog.diagnosis.tracking.standstill import is_at_a_standstill
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.plumbing.wording import capitalised, ranges
from vllm_watchdog.verdict import Activity, Culprit

# Long enough to cover the slow sampling of a healthy server.
_LAST_ACTIVITY_SECONDS = 150.0


def view(member: TrackedProcess, state: FoldState) -> ProcessView:
    fresh = [reading for reading in member.readings if state.now - reading.at <= STACK_LASTS]
    last = member.readings[-1] if member.readings else None
    activity = last.activity if last and state.now - last.at <= _LAST_ACTIVITY_SECONDS else Activity.UNKNOWN
    if member.exit or member.stopped_since is not None:
        activity = Activity.DEAD if member.exit else Activity.STOPPED
    return replace(
        view_of_samples(member.pid, fresh, last),
        host=state.host,
        role=member.role,
        rank=member.rank,
        engine=member.engine,
        runs_model=member.is_rank,
        activity=activity,
        is_steady=len(fresh) >= 2 and all(reading.activity is activity for reading in fresh),
        is_on_accelerator=devices.is_on_accelerator(member),
        device=devices.latest_device(member, state.now),
        is_device_busy=devices.is_device_busy(member, state.now),
        is_device_computing=devices.is_device_computing(member, state.now),
        is_at_a_standstill=is_at_a_standstill(member, state),
    )


def view_of_samples(pid: int, fresh: Sequence[StackReading], last: StackReading | None) -> ProcessView:
    """The part of a view that stacks alone give, whether they were sampled or pasted."""
    return ProcessView(
        pid=pid,
        in_weight_load=last is not None and last.in_weight_load,
        frame=last.frame if last else None,
        host_work=fresh[-1].host_work if fresh and all(reading.host_work for reading in fresh) else None,
        may_wait_for_peers=any(reading.may_wait_for_peers for reading in fresh),
        is_asleep=any(reading.is_asleep for reading in fresh),
        is_scheduling=bool(fresh) and all(reading.is_scheduling for reading in fresh),
    )


def local_views(state: FoldState) -> list[ProcessView]:
    root = state.life.pid if state.life else None
    return [view(each, state) for each in state.members.values() if each.role is not Role.OTHER or each.pid == root]


def peer_reports(state: FoldState) -> list[NodeReport]:
    return [report for report, _ in dated_peer_reports(state)]


def dated_peer_reports(state: FoldState) -> list[tuple[NodeReport, float]]:
    """The current reports, each with when it was received. Its ages count back from then."""
    return [(each.report, each.at) for each in state.last_answers.values() if each.report and _is_current(each, state)]


def unreachable_views(state: FoldState) -> list[ProcessView]:
    """The processes of peers that have gone silent, for people. The rules treat them as out of sight."""
    reports = (each.report for each in state.last_answers.values() if each.report and not _is_current(each, state))
    lost = (each for report in reports for each in report.views)
    return [each if each.activity is Activity.DEAD else replace(each, activity=Activity.UNKNOWN) for each in lost]


def _is_current(answer: PeerAnswer, state: FoldState) -> bool:
    return state.now - answer.at <= PEER_LASTS


def all_views(state: FoldState) -> list[ProcessView]:
    return [*local_views(state), *(each for report in peer_reports(state) for each in report.views)]


def views_of_engines(state: FoldState, keys: Collection[int]) -> list[ProcessView]:
    """Those engines and their ranks, on every node, with any whose engine is not known."""
    local = (view(each, state) for each in state.living() if each.engine is None or each.engine_key in keys)
    remote = (each for report in peer_reports(state) for each in report.views if each.engine in (None, *keys))
    return [each for each in (*local, *remote) if each.role in (Role.ENGINE, Role.WORKER)]


def ranks_in_sight(state: FoldState) -> int:
    return sum(each.runs_model and each.activity is not Activity.DEAD for each in all_views(state))


def culprit_of(process: ProcessView) -> Culprit:
    culprit = Culprit(rank=process.rank, pid=process.pid, host=process.host, engine=process.engine)
    return replace(culprit, device=process.device.index, device_uuid=process.device.uuid) if process.device else culprit


def view_of_culprit(views: Iterable[ProcessView], culprit: Culprit | None) -> ProcessView | None:
    return next((each for each in views if culprit and (each.pid, each.host) == (culprit.pid, culprit.host)), None)


def name(process: ProcessView) -> str:
    if process.rank is not None:
        return f"rank {process.rank}"
    if process.role is Role.ENGINE:
        return f"engine {process.engine}" if process.engine else "the engine"
    return {Role.API: "the API server", Role.WORKER: f"worker {process.pid}"}.get(process.role, "the server")


def names(processes: Sequence[ProcessView]) -> str:
    ranks = sorted(process.rank for process in processes if process.rank is not None)
    if len(processes) == 1:
        return name(processes[0])
    return f"ranks {ranges(ranks)}" if len(ranks) == len(processes) else f"{len(processes)} processes"


def subject(*processes: ProcessView) -> str:
    """Their names, to begin a sentence."""
    return capitalised(names(processes))

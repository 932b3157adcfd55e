"""The verdict on dumps, alone or beside a log. A dump shows one moment, so a hang in it is only ever possible."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_collectors.observations import Role, Stack
from vllm_watchdog.diagnosis.blame.scene import Scene, scene_among
from vllm_watchdog.diagnosis.blame.witnesses import find_blame
from vllm_watchdog.diagnosis.from_dumps.views import (
    IdentifiedProcess,
    identify,
    topology_of,
    view_of,
    without_shared_ranks,
)
from vllm_watchdog.diagnosis.from_log.verdict import LoggedLives, as_incident, judge_lives
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.policy.summary import process_verdicts
from vllm_watchdog.diagnosis.rules.startup_hang import kind_of_startup_hang
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.dumps.samples import DumpedProcess
from vllm_watchdog.verdict import HANG_KINDS, Activity, Confidence, Finding, Gap, Hint, Kind, Phase, State, Verdict

_PY_SPY_ERROR = "Error: "
_ONE_MOMENT = "A dump shows one moment, and a healthy step can look the same."
_TAKE_MORE = "Dump every process again a few seconds later, and pass all the dumps: a hang looks the same each time."
_NO_WORK = (
    "The dumps show no work under way. They cannot show a request that waits in a queue or for a remote KV cache, "
    "or a process that was not dumped."
)
_NO_ENGINE = "The dumps hold no engine or worker of vLLM. Dump those too: py-spy dump --subprocesses --pid SERVER_PID"
_NO_SIZES = Gap(
    "dumps", "They do not say how many ranks there are. Add the server's log, or a text dump of `vllm serve` itself."
)
_TWO_SERVERS = Gap("dumps", "Several processes have the same rank. Pass the dumps of one life of one server.")


@dataclass(frozen=True, slots=True)
class DumpVerdict:
    verdict: Verdict
    stacks: tuple[tuple[str | None, Stack], ...]  # the last of each process, with its host in the verdict


def judge_dumps(processes: Sequence[DumpedProcess], lives: LoggedLives) -> DumpVerdict:
    members, rank_map = identify(processes), lives.last.rank_map
    if any(rank_map.of_pid(each.pid) is not None for each in processes):  # then an earlier life's fault is history
        lives = replace(lives, earlier=None)
    logged = judge_lives(_without_py_spy_errors(lives))
    topology = topology_of(members, rank_map.topology)
    placed = [view_of(each, members, topology, rank_map) for each in members]
    views = without_shared_ranks(placed)
    expected_ranks = topology.ranks if views == placed else None

    incident, gaps = logged.incident, () if views == placed else (_TWO_SERVERS,)
    has_root_cause = incident is not None and (incident.kind not in HANG_KINDS or incident.culprit is not None)
    if not has_root_cause and (phase := _phase_of_work(members, logged)):
        incident = as_incident(_hang(scene_among(views, topology, expected_ranks), views, phase, incident), "dump")
        state, summary = State.STALLED, incident.summary
        gaps = gaps or ((_NO_SIZES,) if expected_ranks is None else ())
    elif incident:
        state, summary = logged.state, logged.summary
    else:
        state, summary = _without_work(members, logged)

    dumped = process_verdicts(views, incident)
    pids, ranks = {view.pid for view in views}, {view.rank for view in views}
    only_logged = (each for each in logged.processes if each.pid not in pids and each.rank not in ranks)
    verdict = Verdict(
        state=state, summary=summary, processes=(*dumped, *only_logged), incident=incident, gaps=gaps, topology=topology
    )
    return DumpVerdict(verdict, tuple((each.label, each.stack) for each in members))


def _without_py_spy_errors(lives: LoggedLives) -> LoggedLives:
    """Drops what a failed attempt at a dump printed, which reads like an exception of the server's."""
    clues = tuple(clue for clue in lives.last.clues if clue.signature or not clue.text.startswith(_PY_SPY_ERROR))
    return replace(lives, last=replace(lives.last, clues=clues))


def _engines_and_ranks(members: Sequence[IdentifiedProcess]) -> list[IdentifiedProcess]:
    return [each for each in members if each.role in (Role.ENGINE, Role.WORKER)]


def _phase_of_work(members: Sequence[IdentifiedProcess], logged: Verdict) -> Phase | None:
    """Whether the work that is under way is a start-up's or a step's. None if there is none."""
    core = _engines_and_ranks(members)
    if not core:  # a front end does part of the start-up before there is an engine
        is_starting = any(each.runs_vllm and each.reading.task is Task.START for each in members)
        return Phase.STARTUP if is_starting else None
    busy = [each for each in core if each.reading.activity not in (Activity.IDLE, Activity.UNKNOWN)]
    if not busy:
        return None
    # A worker runs the steps of start-up in its usual loop, so its engine or its log knows better.
    tasks = {each.reading.task for each in busy if each.role is Role.ENGINE}
    if not tasks and logged.incident and logged.incident.phase is Phase.STARTUP:
        return Phase.STARTUP
    return Phase.STARTUP if Task.START in (tasks or {each.reading.task for each in busy}) else Phase.SERVING


def _hang(scene: Scene, views: Sequence[ProcessView], phase: Phase, logged_stall: Finding | None) -> Finding:
    kind = kind_of_startup_hang(views, None) if phase is Phase.STARTUP else Kind.ENGINE_STALL
    summary = "Start-up is under way." if phase is Phase.STARTUP else "A step is under way."
    hang = find_blame(Finding(kind=kind, phase=phase, confidence=Confidence.POSSIBLE, summary=summary), scene, None)
    return replace(
        hang,
        rule="stack_dump",
        confidence=Confidence.POSSIBLE,
        summary=f"{hang.summary} {'The log, too, shows that progress stopped.' if logged_stall else _ONE_MOMENT}",
        culprit=hang.culprit and replace(hang.culprit, pid=hang.culprit.pid or None),
        evidence=(*hang.evidence, *(logged_stall.evidence if logged_stall else ())),
        hints=(Hint(_TAKE_MORE),),
    )


def _without_work(members: Sequence[IdentifiedProcess], logged: Verdict) -> tuple[State, str]:
    state, summary = (State.IDLE, _NO_WORK) if _engines_and_ranks(members) else (State.UNKNOWN, _NO_ENGINE)
    return (state, summary) if logged.state is State.UNKNOWN else (logged.state, f"{logged.summary} {summary}")

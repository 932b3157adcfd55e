"""The rules, in order. The first that fires gives the finding."""

from dataclasses import replace

from vllm_watchdog.diagnosis.rules.engine_stall import EngineStall
from vllm_watchdog.diagnosis.rules.logged_failure import DeadEngine, LoggedFailure
from vllm_watchdog.diagnosis.rules.path_stall import DeadThread, FrontendStall, PathStall
from vllm_watchdog.diagnosis.rules.peer_failure import PeerFailure
from vllm_watchdog.diagnosis.rules.process_exit import ProcessExit
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.rules.startup_hang import StartupHang
from vllm_watchdog.diagnosis.rules.stopped_process import StoppedProcess
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.diagnosis.tracking.exits import is_going_down

# These need no timeout and rest on this node's own evidence, so they are what a node tells its peers.
PROOFS = (ProcessExit(), DeadThread(), LoggedFailure(), StoppedProcess())

RULES: tuple[Rule, ...] = (
    PeerFailure(own_proof=lambda state: _first_to_fire(PROOFS, state)),  # only where it came before this node's
    *PROOFS,
    EngineStall(),
    StartupHang(),
    FrontendStall(),
    PathStall(),
    DeadEngine(),
)


def strongest_case(state: FoldState) -> Case | None:
    case = _first_to_fire(RULES, state)
    return case and replace(case, finding=replace(case.finding, rule=case.rule))


def rule_of(case: Case) -> Rule:
    return next(rule for rule in RULES if rule.name == case.rule)


def _first_to_fire(rules: tuple[Rule, ...], state: FoldState) -> Case | None:
    is_ending = is_going_down(state)
    return next(filter(None, (rule.find(state) for rule in rules if rule.judges_exits or not is_ending)), None)

"""The rules, in order. The first that fires gives the finding."""

from dataclasses import replace

from vllm_watchdog.diagnosis.rules.hangs import EngineStall, StartupHang
from vllm_watchdog.diagnosis.rules.path_stall import FrontendStall, PathStall
from vllm_watchdog.diagnosis.rules.proofs import PROOFS, DeadEngine, PeerFailure
from vllm_watchdog.diagnosis.rules.rule import Rule, first_to_fire
from vllm_watchdog.diagnosis.state import Case, FoldState

RULES: tuple[Rule, ...] = (
    PeerFailure(),  # only where it came before this node's
    *PROOFS,
    EngineStall(),
    StartupHang(),
    FrontendStall(),
    PathStall(),
    DeadEngine(),
)


def strongest_case(state: FoldState) -> Case | None:
    case = first_to_fire(RULES, state)
    return case and replace(case, finding=replace(case.finding, rule=case.rule))


def rule_of(case: Case) -> Rule:
    return next(rule for rule in RULES if rule.name == case.rule)

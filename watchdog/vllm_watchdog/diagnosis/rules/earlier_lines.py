"""A line from before watching began opens nothing. It can explain a hang, if one of this life's pids wrote it."""

from dataclasses import replace

from vllm_watchdog.diagnosis.from_log.cause import only_consequences, root_cause
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.failures import placed
from vllm_watchdog.verdict import HANG_KINDS, Finding


def explained_by_earlier_lines(hang: Finding, state: FoldState) -> Finding:
    if hang.culprit is not None or not state.backlog.fatal or state.backlog.stop_requested:
        return hang
    cause = root_cause(state.backlog)
    if cause is None or cause.kind in HANG_KINDS or cause.culprit is None or only_consequences(state.backlog):
        return hang
    if not any(each.pid == each.process.own_pid == cause.culprit.pid for each in state.living()):
        return hang
    return replace(placed(cause, state, is_logged=True), evidence=(*cause.evidence, *hang.evidence))

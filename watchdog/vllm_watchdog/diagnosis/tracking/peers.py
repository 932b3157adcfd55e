"""Keeps each peer's latest answer, and remembers one that is missed."""

from vllm_collectors.intervals import FLOWING_PROBE_INTERVAL, PEER_INTERVAL, PEER_IS_LOST_AFTER, PEER_LASTS
from vllm_watchdog.diagnosis.inputs import Observations, PeerAnswer
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.views import ranks_in_sight
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Gap

_FORGOTTEN_SECONDS = 60.0
_ON_THE_WAY_SECONDS = 1.0
# Output is dated by the probe before the one that showed it, and the news then waits for a request.
_NEWS_OF_OUTPUT_LASTS = 3 * FLOWING_PROBE_INTERVAL + 2 * PEER_INTERVAL


def absorb_peers(state: FoldState, seen: Observations) -> FoldState:
    for answer in seen.peers:
        state = _absorb_answer(state, answer)
    if seen.group_output_age is not None:
        delivered_at = state.now - _ON_THE_WAY_SECONDS - seen.group_output_age
        state = replace(state, group_heard_at=state.now, group_delivered_at=delivered_at)
    if seen.peer_wants_samples:
        state = replace(state, peer_asked_at=state.now)
    unasked = (peer for peer, answer in state.peers.items() if state.now - answer.at > _FORGOTTEN_SECONDS)
    return _without(state, {peer for peer in unasked if not _is_missed(peer, state)})


def peer_gaps(state: FoldState) -> list[Gap]:
    """A gap for each peer with no current report, such as one that is no longer asked because it has left DNS."""
    silence = "is unreachable, so its ranks are not judged. Check its watchdog and the token."
    return [
        Gap("peers", f"{peer} {each.problem or silence}")
        for peer, each in state.peers.items()
        if each.report is None or state.clock.age(each.at) > PEER_IS_LOST_AFTER
    ]


def is_engines_node_heard(state: FoldState) -> bool:
    return state.now - state.group_heard_at <= PEER_IS_LOST_AFTER


def is_group_untroubled(state: FoldState) -> bool:
    """For a node of workers: the watchdog beside the engine is heard from, and no node asks for samples."""
    return is_engines_node_heard(state) and state.now - state.peer_asked_at > PEER_LASTS


def does_group_deliver(state: FoldState) -> bool:
    return is_group_untroubled(state) and state.now - state.group_delivered_at <= _NEWS_OF_OUTPUT_LASTS


def _absorb_answer(state: FoldState, answer: PeerAnswer) -> FoldState:
    if answer.report is None:
        return replace(state, peers=state.peers | {answer.peer: answer})
    # A node is first asked by a name, and then by its address.
    aliases = {peer for peer, each in state.last_answers.items() if each.instance == answer.instance != ""}
    state = _without(state, aliases - {answer.peer})
    latest = {answer.peer: answer}
    return replace(state, peers=state.peers | latest, last_answers=state.last_answers | latest)


def _is_missed(peer: str, state: FoldState) -> bool:
    last = state.last_answers.get(peer)
    if last is None or last.report is None:
        return False
    newer = (each.report for each in state.last_answers.values() if each.report and each.at > last.at)
    if any(report.host == last.report.host for report in newer):
        return False
    is_at_fault = state.case is not None and state.case.host == last.report.host
    had_ranks = any(view.runs_model for view in last.report.views)
    return is_at_fault or (had_ranks and ranks_in_sight(state) < (state.topology.ranks or 0))


def _without(state: FoldState, peers: set[str]) -> FoldState:
    if not peers:
        return state
    return replace(
        state,
        peers={peer: answer for peer, answer in state.peers.items() if peer not in peers},
        last_answers={peer: answer for peer, answer in state.last_answers.items() if peer not in peers},
    )

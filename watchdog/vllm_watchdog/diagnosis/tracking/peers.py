"""Keeps each peer's latest answer, and remembers one that is missed."""

from dataclasses import replace

from vllm_watchdog.diagnosis.inputs import Observations, PeerAnswer, View
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, Memory
from vllm_watchdog.diagnosis.tracking.views import ranks_in_sight
from vllm_watchdog.verdict import Activity

_FORGOTTEN_SECONDS = 60.0
_ON_THE_WAY_SECONDS = 1.0


def absorb_peers(memory: Memory, seen: Observations) -> Memory:
    for answer in seen.peers:
        memory = _absorb_answer(memory, answer)
    if seen.group_output_age is not None:
        delivered_at = memory.now - _ON_THE_WAY_SECONDS - seen.group_output_age
        memory = replace(memory, group_heard_at=memory.now, group_delivered_at=delivered_at)
    if seen.peer_wants_samples:
        memory = replace(memory, peer_asked_at=memory.now)
    unasked = (peer for peer, answer in memory.peers.items() if memory.now - answer.at > _FORGOTTEN_SECONDS)
    return _without(memory, {peer for peer in unasked if not _is_missed(peer, memory)})


def unreachable_peers(memory: Memory) -> list[str]:
    """Also those that are no longer asked, because their address has left DNS."""
    return [
        peer for peer, each in memory.peers.items() if each.report is None or memory.waited(each.at) > FRESH_SECONDS
    ]


def _absorb_answer(memory: Memory, answer: PeerAnswer) -> Memory:
    if answer.report is None:
        return replace(memory, peers=memory.peers | {answer.peer: answer})
    # A node is first asked by a name, and then by its address.
    aliases = {
        peer for peer, each in memory.last_answers.items() if answer.instance and each.instance == answer.instance
    }
    memory = _without(memory, aliases - {answer.peer})
    answer = replace(answer, report=replace(answer.report, views=tuple(map(_understood, answer.report.views))))
    latest = {answer.peer: answer}
    return replace(memory, peers=memory.peers | latest, last_answers=memory.last_answers | latest)


def _understood(view: View) -> View:
    """An activity from a later release may be work or a wait, so it must count as neither."""
    return view if view.activity.is_known else replace(view, activity=Activity.UNKNOWN, is_steady=False)


def _is_missed(peer: str, memory: Memory) -> bool:
    last = memory.last_answers.get(peer)
    if last is None or last.report is None:
        return False
    newer = (each.report for each in memory.last_answers.values() if each.report and each.at > last.at)
    if any(report.host == last.report.host for report in newer):
        return False
    is_at_fault = memory.case is not None and memory.case.host == last.report.host
    had_ranks = any(view.runs_model for view in last.report.views)
    return is_at_fault or (had_ranks and ranks_in_sight(memory) < (memory.topology.ranks or 0))


def _without(memory: Memory, peers: set[str]) -> Memory:
    if not peers:
        return memory
    return replace(
        memory,
        peers={peer: answer for peer, answer in memory.peers.items() if peer not in peers},
        last_answers={peer: answer for peer, answer in memory.last_answers.items() if peer not in peers},
    )

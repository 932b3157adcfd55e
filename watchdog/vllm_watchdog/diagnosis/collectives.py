"""Compares Flight Recorder dumps. They miss vLLM's hot path, so they can confirm a culprit but never clear one."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_collectors.observations import FlightRecord
from vllm_watchdog.diagnosis.memory import Case, Memory
from vllm_watchdog.diagnosis.views import all_views, culprit_of, peer_reports
from vllm_watchdog.verdict import Activity, Confidence, Evidence


def add_flight_records(case: Case, memory: Memory) -> Case:
    remote = (record for report in peer_reports(memory) for record in report.flight_records)
    ranks = {view.rank: view for view in all_views(memory) if view.runs_model}
    records = list({record.rank: record for record in (*memory.flight_records, *remote)}.values())
    late = late_rank(records)
    if late is None:
        return case
    (rank, text, is_whole_world), finding = late, case.finding
    evidence = Evidence("flight_recorder", text)
    if finding.culprit and finding.culprit.rank == rank:
        finding = replace(finding, confidence=Confidence.CERTAIN)
    # A rank that is late for one group may only be waiting in another.
    is_everyone = is_whole_world and len(records) == memory.topology.ranks
    process = ranks.get(rank)
    if finding.culprit is None and is_everyone and process and process.activity is not Activity.WAITING_FOR_PEERS:
        summary = f"Nothing has advanced for {memory.now - case.began_at:.0f} s. {text}."
        finding = replace(finding, culprit=culprit_of(process), summary=summary, evidence=(evidence, *finding.evidence))
        return replace(case, finding=finding)
    return replace(case, finding=replace(finding, evidence=(*finding.evidence, evidence)))


def late_rank(records: Sequence[FlightRecord]) -> tuple[int, str, bool] | None:
    """The only rank that is behind in any group, a sentence, and whether that group holds every record."""
    late: dict[int, tuple[int, str, bool]] = {}
    for group in sorted({name for record in records for name in record.last_collectives}):
        members = {each.rank: each.last_collectives[group] for each in records if group in each.last_collectives}
        number, operation = max(members.values())
        for rank, (reached, _) in members.items():
            if reached < number and not late.get(rank, (0, "", False))[2]:
                text = f"Rank {rank} never reached collective {number} ({operation}) of group {group}"
                late[rank] = rank, text, len(members) == len(records)
    return next(iter(late.values())) if len(late) == 1 else None

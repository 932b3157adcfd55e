"""The diagnosis: one pure step from observations to a verdict. It reads no clock and does no I/O."""

from dataclasses import fields, replace

from vllm_collectors.observations import ProcessTable, Role
from vllm_watchdog.diagnosis import (
    deaths,
    endings,
    failures,
    frontend,
    incidents,
    members,
    progress,
    sampling,
    shape,
    startup_progress,
)
from vllm_watchdog.diagnosis.collectives import add_flight_records
from vllm_watchdog.diagnosis.group import earliest_proof
from vllm_watchdog.diagnosis.inputs import Inherited, Limits, Observations, Wanted
from vllm_watchdog.diagnosis.memory import FRESH_SECONDS, Case, Lasting, Memory
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.diagnosis.outcomes import outcome_of
from vllm_watchdog.diagnosis.pauses import find_pause
from vllm_watchdog.diagnosis.stalls import find_stall
from vllm_watchdog.diagnosis.startup_hangs import find_startup_hang

# A longer gap between steps means that the watchdog was frozen or starved.
_LOST_SECONDS = 3.0
_CONCLUDED_SECONDS = 4.0  # the kubelet takes this long to publish an exit
_ON_THE_WAY_SECONDS = 1.0
_MAX_BLOCKERS = 256


def begin(limits: Limits, inherited: Inherited | None = None) -> tuple[Memory, Outcome]:
    """The state is only for handing back to `step`."""
    memory = Memory(limits=limits, inherited=inherited)
    return memory, outcome_of(memory)


def step(memory: Memory, seen: Observations, now: float) -> tuple[Memory, Outcome, Wanted]:
    before = memory
    has_lost_time = not 0 <= now - memory.now <= _LOST_SECONDS
    memory = replace(memory, now=now, watching_since=now if has_lost_time else memory.watching_since)
    memory = _absorb(memory, seen)
    memory = progress.judge_pending(
        startup_progress.judge_readiness(members.assign_ranks(shape.merge_topology(memory)))
    )
    memory = endings.forget_scale_down(failures.forget_what_it_survived(before, memory))
    memory = incidents.follow(memory, _strongest_case(memory))
    outcome = outcome_of(memory)
    memory, wanted = sampling.plan(memory, outcome.verdict.state)
    return memory, outcome, wanted


def _absorb(memory: Memory, seen: Observations) -> Memory:
    for table in seen.tables:
        memory = _absorb_table(memory, table)
    for ended in seen.exits:
        memory = members.absorb_exit(memory, ended)
    for stack in seen.stacks:
        memory = progress.compare_stages(members.absorb_stack(memory, stack), stack.pid)
    # An answer that was asked for before this life was seen may come from the previous one.
    for probe in (probe for probe in seen.probes if memory.is_first_life or probe.asked_at >= memory.life_seen_at):
        memory = replace(progress.absorb_probe(memory, probe), frontend=frontend.absorb_answer(memory.frontend, probe))
    blockers = [each for each in (*memory.blockers, *seen.blockers) if memory.now - each.at <= FRESH_SECONDS / 2]
    asked = {**memory.peers, **{answer.peer: answer for answer in seen.peers}}
    peers = {peer: answer for peer, answer in asked.items() if memory.now - answer.at <= 5 * FRESH_SECONDS}
    answered = {**memory.last_answers, **{answer.peer: answer for answer in seen.peers if answer.report}}
    if seen.group_output_age is not None:
        delivered_at = memory.now - _ON_THE_WAY_SECONDS - seen.group_output_age
        memory = replace(memory, group_heard_at=memory.now, group_delivered_at=delivered_at)
    # A dump describes one stall, here or on the node that asks.
    is_stalled = memory.incident is not None or memory.now - memory.peer_asked_at <= FRESH_SECONDS
    records = {record.rank: record for record in (*memory.flight_records, *seen.flight_records) if is_stalled}
    return replace(
        failures.absorb_log(memory, seen),
        flight_records=tuple(records.values()),
        blockers=tuple(blockers[-_MAX_BLOCKERS:]),
        peers=peers,
        last_answers={peer: answer for peer, answer in answered.items() if peer in peers},
        peer_asked_at=memory.now if seen.peer_wants_samples else memory.peer_asked_at,
        gaps=memory.gaps if seen.gaps is None else seen.gaps,
    )


def _absorb_table(memory: Memory, table: ProcessTable) -> Memory:
    if table.life != memory.life:
        if _is_concluded(memory):
            memory = _new_life(memory, table)
        else:
            table = replace(table, life=memory.life, launch=memory.launch, processes=())
    updated = members.absorb_table(replace(memory, host=table.host, candidates=table.candidates), table)
    return startup_progress.measure_growth(memory, progress.count_writes(memory, updated))


def _is_concluded(memory: Memory) -> bool:
    """A quick restart must wait, or it would sweep away the crash before it."""
    if exits := memory.exits():
        return memory.now - exits[0][1].at >= _CONCLUDED_SECONDS
    return not memory.living(Role.API, Role.ENGINE, Role.WORKER)


def _new_life(memory: Memory, table: ProcessTable) -> Memory:
    is_first = memory.is_first_life and memory.life is None
    old = incidents.resolve(memory)
    return Memory(
        **{each.name: getattr(old, each.name) for each in fields(Lasting)},
        backlog=old.backlog if is_first else Memory().backlog,
        life=table.life,
        born_at=table.at - table.life_age,
        life_seen_at=table.at,
        is_first_life=is_first,
    )


def _strongest_case(memory: Memory) -> Case | None:
    """Proof first. While processes are leaving, nothing else is worth saying."""
    if memory.exits():
        death = deaths.find_death(memory)
        return earliest_proof(memory, death) if death else None
    if proof := earliest_proof(memory, failures.find_failure(memory) or find_pause(memory)):
        return proof
    if stall := find_stall(memory) or find_startup_hang(memory):
        return failures.explain_from_backlog(add_flight_records(stall, memory), memory)
    return frontend.find_frontend_stall(memory) or frontend.find_dead_engine(memory)

"""The diagnosis: one pure step from observations to an outcome. It reads no clock and does no I/O."""

from dataclasses import fields, replace

from vllm_collectors.observations import ProcessTable, Role
from vllm_watchdog.diagnosis.inputs import Inherited, Limits, Observations, Wanted
from vllm_watchdog.diagnosis.outcome import Outcome
from vllm_watchdog.diagnosis.policy import incidents, sampling
from vllm_watchdog.diagnosis.policy.changes import take_changes
from vllm_watchdog.diagnosis.policy.conclusion import outcome_of
from vllm_watchdog.diagnosis.rules.order import strongest_case
from vllm_watchdog.diagnosis.state import FRESH_SECONDS, Lasting, Memory
from vllm_watchdog.diagnosis.tracking import departures, failures, peers, port, processes, progress, shape, startup

# A longer gap between steps means that the watchdog was frozen or starved.
_LOST_SECONDS = 3.0
_CONCLUDED_SECONDS = 4.0  # the kubelet takes this long to publish an exit
_BLOCKER_SECONDS = 6.0  # two rounds of looking for them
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
    # Each pass needs the one before it: ranks need sizes, and progress is kept for each engine and its ranks.
    memory = shape.merge_topology(memory)
    memory = processes.assign_ranks(memory)
    memory = startup.judge_readiness(memory)
    memory = progress.judge_pending(memory)
    # Progress forgives a failure, and only an engine that left without one is forgotten.
    memory = failures.forget_what_it_survived(before, memory)
    memory = departures.forget_departures(memory)
    memory = incidents.follow(memory, strongest_case(memory))
    outcome = outcome_of(memory)
    memory, wanted = sampling.plan(memory, outcome.verdict.state)
    memory, changes = take_changes(memory, outcome.verdict)
    return memory, replace(outcome, changes=changes), wanted


def _absorb(memory: Memory, seen: Observations) -> Memory:
    for table in seen.tables:
        memory = _absorb_table(memory, table)
    for ended in seen.exits:
        memory = processes.absorb_exit(memory, ended)
    for stack in seen.stacks:
        memory = progress.compare_stages(processes.absorb_stack(memory, stack), stack.pid)
    # An answer that was asked for before this life was seen may come from the previous one.
    for probe in (probe for probe in seen.probes if memory.is_first_life or probe.asked_at >= memory.life_seen_at):
        memory = replace(progress.absorb_probe(memory, probe), frontend=port.absorb_answer(memory.frontend, probe))
    memory = failures.absorb_log(peers.absorb_peers(memory, seen), seen)
    return _absorb_extras(memory, seen)


def _absorb_extras(memory: Memory, seen: Observations) -> Memory:
    blockers = [each for each in (*memory.blockers, *seen.blockers) if memory.now - each.at <= _BLOCKER_SECONDS]
    # A dump describes one stall, here or on the node that asks.
    is_stalled = memory.incident is not None or memory.now - memory.peer_asked_at <= FRESH_SECONDS
    records = {record.rank: record for record in (*memory.flight_records, *seen.flight_records) if is_stalled}
    return replace(
        memory,
        flight_records=tuple(records.values()),
        blockers=tuple(blockers[-_MAX_BLOCKERS:]),
        gaps=memory.gaps if seen.gaps is None else seen.gaps,
    )


def _absorb_table(memory: Memory, table: ProcessTable) -> Memory:
    if table.life != memory.life:
        if _is_concluded(memory):
            memory = _new_life(memory, table)
        else:
            table = replace(table, life=memory.life, launch=memory.launch, processes=())
    updated = processes.absorb_table(replace(memory, host=table.host, candidates=table.candidates), table)
    return startup.measure_growth(memory, progress.count_writes(memory, updated))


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

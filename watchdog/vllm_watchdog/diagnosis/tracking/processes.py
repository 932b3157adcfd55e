"""Keeps the list of the server's processes: who they are, what their stacks said, and how they ended."""

from vllm_collectors.launchers.ray import is_ray_worker
from vllm_collectors.observations import Exit, Process, ProcessTable, Role, Stack
from vllm_collectors.ranks import Claim, Scope, by_start_order, resolve
from vllm_collectors.topology import Axis, Source
from vllm_collectors.vllm.title_parts import claims_in
from vllm_watchdog.diagnosis.stack_reading import Task, read_stack
from vllm_watchdog.diagnosis.state import ENGINE_THREADS, FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking import threads
from vllm_watchdog.diagnosis.tracking.startup import ENOUGH_BYTES, growth
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Activity

_PLACES_KEPT = 3
_READINGS_KEPT = 3
_RSS_TABLES = 8
_MAX_DEAD = 256
_COMPUTING_SECONDS = 0.1  # of CPU, between two tables


def absorb_table(state: FoldState, table: ProcessTable) -> FoldState:
    members = {}
    for process in table.processes:
        known = state.members.get(process.pid)
        is_same = known is not None and known.process.start_ticks == process.start_ticks
        members[process.pid] = _updated(known if is_same else None, process, table.at)
    gone = [each for each in state.members.values() if each.pid not in members and _matters(each, state)]
    for member in gone[:_MAX_DEAD]:
        members[member.pid] = replace(member, exit=member.exit or Exit(at=table.at, pid=member.pid, status=None))
    return replace(state, members=members, table_at=table.at, launch=table.launch)


def absorb_exit(state: FoldState, ended: Exit) -> FoldState:
    member = state.members.get(ended.pid)
    if member is None and state.life and state.life.pid == ended.pid:  # it ended before it could be listed
        member = TrackedProcess(process=Process(pid=ended.pid, title="the command"), role=Role.OTHER)
    if member is None or not _matters(member, state):
        return state
    if known := member.exit:  # the kernel, the table, the parent and the kubelet may each report it
        ended = replace(
            known, at=min(known.at, ended.at), status=ended.status if known.status is None else known.status
        )
    return _with(state, replace(member, exit=ended))


def absorb_stack(state: FoldState, stack: Stack) -> FoldState:
    member = state.members.get(stack.pid)
    if member is None:
        return state
    reading = read_stack(stack)
    role = reading.role or member.role if member.role is Role.OTHER else member.role
    return _with(
        state,
        replace(
            member,
            role=role,
            readings=(*member.readings, reading)[-_READINGS_KEPT:],
            places=(*(each for each in member.places if each != reading.place), reading.place)[-_PLACES_KEPT:],
            moved_at=member.moved_at if reading.place in member.places else stack.at,
            runs_model=member.runs_model or reading.runs_model,
            signals_steps=member.signals_steps or reading.signals_steps,
            shows_cpu=member.shows_cpu or reading.shows_cpu,
            threads=threads.after_sample(replace(member, role=role), stack, reading),
        ),
    )


def assign_ranks(state: FoldState) -> FoldState:
    """Gives each engine and worker its rank, from all that the collector, the log and the stacks say of it."""
    topology, members = state.topology, dict(state.members)
    workers = [member for member in members.values() if member.role is Role.WORKER]
    for member in state.living(Role.ENGINE, Role.WORKER):
        is_alone = member.role is Role.ENGINE and _is_alone(member, workers, state)
        # Of unknown size or on Ray, its workers may be on another node.
        must_run_model = is_alone and topology.ranks_per_engine == 1 and not state.launch.uses_ray
        claims = [] if member.process.engine is None else [Claim(Axis.DATA, member.process.engine, Source.TITLES)]
        if member.role is Role.WORKER:
            claims += _claims_of_worker(member, workers, state)
        elif member.runs_model or is_alone:
            claims.append(Claim(Scope.ENGINE, 0, Source.ASSUMED))
        rank, engine = resolve(claims, topology)
        if (rank, engine, must_run_model) != (member.rank, member.engine, member.must_run_model):
            members[member.pid] = replace(member, rank=rank, engine=engine, must_run_model=must_run_model)
    return replace(state, members=_engines_told_apart(members))


def _engines_told_apart(members: dict[int, TrackedProcess]) -> dict[int, TrackedProcess]:
    """Each LLM() of a script calls its engine number 0. The oldest keeps that, and the rest go by their pids."""
    living = sorted((each for each in members.values() if not each.exit), key=lambda each: each.process.start_ticks)
    taken, changed = set(), {}
    for engine in (each for each in living if each.role is Role.ENGINE):
        if engine.engine_key in taken:
            changed[engine.pid] = replace(engine, own_engine_pid=engine.pid)
        taken.add(engine.engine_key)
    members = members | changed
    for worker in (each for each in living if each.role is Role.WORKER):
        parent = members.get(worker.process.parent)
        if parent and parent.own_engine_pid != worker.own_engine_pid:
            changed[worker.pid] = replace(worker, own_engine_pid=parent.own_engine_pid)
    return members | changed


def _is_alone(engine: TrackedProcess, workers: list[TrackedProcess], state: FoldState) -> bool:
    has_workers = bool(workers) or any(each.activity is Activity.WAITING_FOR_WORKERS for each in engine.readings)
    return state.startup.is_ready and state.topology.ranks_per_engine in (1, None) and not has_workers


def _claims_of_worker(member: TrackedProcess, workers: list[TrackedProcess], state: FoldState) -> list[Claim]:
    process, topology, pid = member.process, state.topology, member.process.own_pid or member.pid
    titled, logged = claims_in(process.title), state.story.rank_map.local_claims(pid, topology)
    # In a restarted container pids repeat, so an old log is trusted only for Ray's workers, which have no other way.
    if not logged and is_ray_worker(process.title):
        logged = state.backlog.rank_map.local_claims(pid, topology)
    claims = [*titled, *logged]
    if process.rank is not None and not titled:
        claims.append(Claim(Scope.SERVER, process.rank, Source.ASSUMED))
    # Where the workers were counted, more may yet be found.
    if process.role is not Role.WORKER and all(size.source is not Source.TITLES for size in topology.sizes.values()):
        place = sorted(workers, key=lambda each: (each.process.start_ticks, each.pid)).index(member)
        are_v0 = all(any(reading.is_v0_worker for reading in each.readings) for each in workers)
        claims += by_start_order(place, len(workers), topology, are_v0=are_v0)
    return claims


def _updated(known: TrackedProcess | None, process: Process, at: float) -> TrackedProcess:
    member = known or TrackedProcess(process=process, role=process.role, met_at=at)
    if member.exit:  # a table taken just before the exit
        return member
    was, path_threads = member.process, threads.after_table(member.threads, process, at)
    has_main_run = process.main_runtime is None or process.main_runtime != was.main_runtime
    is_still = not has_main_run and all(each.ran_at < at for each in path_threads)
    still_since = member.still_since or at if is_still else at
    readings = member.readings
    all_wait = all(each.last.is_waiting for each in path_threads if each.last.stage in ENGINE_THREADS)
    if readings and readings[-1].task is Task.IDLE and all_wait and is_still and still_since <= readings[-1].at:
        # A thread that has not run is where it was, so an idle engine costs no sample.
        readings = (*readings[:-1], replace(readings[-1], at=max(at, readings[-1].at)))
    has_written = None not in (was.main_writes, process.main_writes) and was.main_writes != process.main_writes
    is_loop_alive = process.is_in_epoll or has_written
    earlier_rss = (*member.earlier_rss[1 - _RSS_TABLES :], was.rss)
    grown = growth(was, process, beyond=max(earlier_rss))  # a loop that frees what it takes loads nothing
    is_titled = process.role is not Role.OTHER or not process.may_be_vllm
    return replace(
        member,
        process=process,
        readings=readings,
        threads=path_threads,
        computed_at=at if process.cpu_seconds - was.cpu_seconds >= _COMPUTING_SECONDS else member.computed_at,
        loaded_at=at if grown >= ENOUGH_BYTES else member.loaded_at,
        earlier_rss=earlier_rss,
        has_shown_epoll=member.has_shown_epoll or process.is_in_epoll,
        tables_without_its_loop=0
        if is_loop_alive or not member.has_shown_epoll
        else member.tables_without_its_loop + 1,
        loop_alive_at=at if is_loop_alive else member.loop_alive_at,
        still_since=still_since if process.main_runtime is not None else None,
        # A launcher's role can be taken over by titled front ends; a role read from a stack stays.
        role=process.role if is_titled or member.process.role is not Role.OTHER else member.role,
        rank=member.rank if process.rank is None else process.rank,
        engine=member.engine if process.engine is None else process.engine,
        # A tracer's stop ("t") is left out: profilers, py-spy included, pause for a moment.
        stopped_since=(member.stopped_since or at) if process.state == "T" else None,
        resumed_at=at if member.stopped_since else member.resumed_at,
    )


def _matters(member: TrackedProcess, state: FoldState) -> bool:
    return member.role is not Role.OTHER or (state.life is not None and member.pid == state.life.pid)


def _with(state: FoldState, member: TrackedProcess) -> FoldState:
    return replace(state, members={**state.members, member.pid: member})

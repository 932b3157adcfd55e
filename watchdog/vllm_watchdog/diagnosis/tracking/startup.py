"""Tracks whether the server is still starting, and whether a start-up or a compile is getting anywhere."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.stack_reading import Task
from vllm_watchdog.diagnosis.state import Member, Memory, Startup
from vllm_watchdog.diagnosis.tracking.views import all_views, dated_peer_reports, local_views, ranks_in_sight
from vllm_watchdog.verdict import Activity, State

# Polling and "Waiting for..." lines move a few kilobytes. Loading moves far more than this in a window.
_WINDOW_SECONDS = 10.0
_ENOUGH_BYTES = 256 << 10
_BYTES_PER_FAULT = 128 << 10  # what the kernel reads ahead
_BUSY_CPU_SECONDS = 0.05
_PORT_OPENS_WITHIN = 30.0
_OWN_WORK = (Activity.LOADING, Activity.COMPILING, Activity.WAITING_FOR_LOCK)


def measure_growth(before: Memory, memory: Memory) -> Memory:
    startup, at = memory.startup, memory.table_at
    if at - startup.window_began > _WINDOW_SECONDS:
        startup = replace(startup, window_began=at, window_bytes=0)
    pairs = [(before.members.get(member.pid), member) for member in memory.living()]
    grown = startup.window_bytes + sum(_growth(old, new) for old, new in pairs if old)
    if grown >= _ENOUGH_BYTES or not startup.advanced_at:
        startup, grown = replace(startup, advanced_at=at, window_began=at), 0
    if before.members and any(_compiled(old, new, at) for old, new in pairs):
        startup = replace(startup, advanced_at=at, compiled_at=at)
    return replace(memory, startup=replace(startup, window_bytes=grown))


def judge_readiness(memory: Memory) -> Memory:
    if memory.startup.is_ready and _builds_another_engine(memory):
        memory = start_over(memory)
    startup, frontend, now = memory.startup, memory.frontend, memory.now
    if startup.is_ready:
        return memory
    loops = memory.living(Role.ENGINE) or memory.living(Role.WORKER)
    is_looping = memory.story.ready or (bool(loops) and all(member.is_in_its_loop for member in loops))
    since = startup.loops_since or now if is_looping else None
    awaits_port = memory.launch.serves_http and frontend.silent_since is None
    has_looped_long_enough = since is not None and (not awaits_port or now - since >= _PORT_OPENS_WITHIN)
    is_ready = frontend.answered_at > 0 or has_looped_long_enough
    was_seen = startup.was_seen or _shows_start_up(memory)
    return replace(
        memory, startup=replace(startup, ready_at=now if is_ready else 0.0, loops_since=since, was_seen=was_seen)
    )


def start_over(memory: Memory) -> Memory:
    """For a program that builds another engine."""
    story = replace(memory.story, stop_requested=False, ready=False, stage=None)
    return replace(memory, startup=Startup(advanced_at=memory.now), story=story, stop_at=None)


def _builds_another_engine(memory: Memory) -> bool:
    if memory.frontend.answered_at or memory.topology.has_several_engines:
        return False
    newcomers = (each for each in memory.living(Role.ENGINE) if each.met_at > memory.startup.ready_at)
    return any(each.readings and each.readings[-1].task is Task.START for each in newcomers)


def _shows_start_up(memory: Memory) -> bool:
    is_in_start_up_code = any(each.task is Task.START for member in memory.living() for each in member.readings[-1:])
    # A closed port proves it only if the port is known, and a script need not have one.
    has_known_port = memory.launch.serves_http and memory.launch.port is not None
    is_port_closed = has_known_port and memory.frontend.closed_since is not None
    return memory.story.stage is not None or is_in_start_up_code or is_port_closed


def _growth(old: Member, new: Member) -> int:
    was, now = old.process, new.process
    moved = now.bytes_moved - was.bytes_moved if now.bytes_moved is not None and was.bytes_moved is not None else 0
    return max(0, moved) + max(0, now.rss - was.rss) + max(0, now.major_faults - was.major_faults) * _BYTES_PER_FAULT


def _compiled(old: Member | None, new: Member, at: float) -> bool:
    reading = new.reading(at)
    if not (new.process.is_compiler or (reading and reading.activity is Activity.COMPILING)):
        return False
    return old is None or new.process.cpu_seconds - old.process.cpu_seconds >= _BUSY_CPU_SECONDS


def advanced_at(memory: Memory) -> float:
    """On this node or a peer."""
    peers = (at - report.quiet_for for report, at in dated_peer_reports(memory) if report.state is not State.ABSENT)
    return max([memory.startup.advanced_at, *peers])


def waits_for_another_node(memory: Memory) -> bool:
    """Unless every rank is in sight, one that is late or still loading may be what this node waits for."""
    topology = memory.topology
    engines = sum(view.role is Role.ENGINE for view in all_views(memory))
    is_spread = topology.may_span_nodes or 0 < engines < (topology.engines or 0)
    if not is_spread or any(view.activity in _OWN_WORK for view in local_views(memory)):
        return False
    return topology.ranks is None or ranks_in_sight(memory) < topology.ranks

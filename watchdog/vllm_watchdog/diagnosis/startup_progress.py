"""Tracks whether the server is still starting, and whether a start-up or a compile is getting anywhere."""

from dataclasses import replace

from vllm_collectors.observations import Role
from vllm_watchdog.diagnosis.frames import Task
from vllm_watchdog.diagnosis.memory import Member, Memory
from vllm_watchdog.verdict import Activity

# Polling and "Waiting for..." lines move a few kilobytes. Loading moves far more than this in a window.
_WINDOW_SECONDS = 10.0
_ENOUGH_BYTES = 256 << 10
_BYTES_PER_FAULT = 128 << 10  # what the kernel reads ahead
_BUSY_CPU_SECONDS = 0.05
_PORT_OPENS_WITHIN = 30.0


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
    startup, frontend, now = memory.startup, memory.frontend, memory.now
    if startup.is_ready:
        return memory
    loops = memory.living(Role.ENGINE) or memory.living(Role.WORKER)
    is_looping = memory.story.ready or (bool(loops) and all(_is_in_loop(member) for member in loops))
    since = startup.loops_since or now if is_looping else None
    awaits_port = memory.launch.serves_http and frontend.silent_since is None
    is_ready = frontend.answered_at > 0 or (
        since is not None and (not awaits_port or now - since >= _PORT_OPENS_WITHIN)
    )
    was_seen = (
        startup.was_seen
        or memory.story.stage is not None
        or any(reading.task is Task.START for member in memory.living() for reading in member.readings[-1:])
        # A closed port proves it only if the port is known, and a script need not have one.
        or (memory.launch.serves_http and memory.launch.port is not None and frontend.closed_since is not None)
    )
    return replace(
        memory, startup=replace(startup, ready_at=now if is_ready else 0.0, loops_since=since, was_seen=was_seen)
    )


def _is_in_loop(member: Member) -> bool:
    return bool(member.readings) and member.readings[-1].task in (Task.IDLE, Task.STEP, Task.UTILITY)


def _growth(old: Member, new: Member) -> int:
    was, now = old.process, new.process
    moved = now.bytes_moved - was.bytes_moved if now.bytes_moved is not None and was.bytes_moved is not None else 0
    return max(0, moved) + max(0, now.rss - was.rss) + max(0, now.major_faults - was.major_faults) * _BYTES_PER_FAULT


def _compiled(old: Member | None, new: Member, at: float) -> bool:
    reading = new.reading(at)
    if not (new.process.is_compiler or (reading and reading.activity is Activity.COMPILING)):
        return False
    return old is None or new.process.cpu_seconds - old.process.cpu_seconds >= _BUSY_CPU_SECONDS

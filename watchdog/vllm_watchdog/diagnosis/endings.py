"""Tells the exits of a crash from those of a shutdown or a scale-down."""

import signal
from dataclasses import replace

from vllm_collectors.observations import Exit, Role
from vllm_watchdog.diagnosis.memory import Member, Memory, Startup

SETTLE_SECONDS = 1.5
TOGETHER_SECONDS = 0.4
LOG_DELAY_SECONDS = 1.0
_CARRIED_ON_SECONDS = 3.0
_SCALED_DOWN_SECONDS = 10.0
_SLOWEST_SHUTDOWN = 30.0

# Linux's numbers: `diagnose` replays bundles on any system.
KILLED = -9
CLEAN = (0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def is_settling(memory: Memory) -> bool:
    """The last lines, the other exits and the peers' reports are still on their way."""
    seconds = 2 * SETTLE_SECONDS if memory.peers else SETTLE_SECONDS
    return any(memory.now - ended.at < seconds for _, ended in memory.exits()[:1])


def fatal_exits(memory: Memory) -> list[tuple[Member, Exit]]:
    return [(member, ended) for member, ended in memory.exits() if _is_fatal(member, ended, memory)]


def ended_cleanly(memory: Memory) -> bool:
    """Asked only when no exit is fatal."""
    exits = memory.exits()
    closed_since = memory.frontend.closed_since
    closed_first = bool(exits and memory.startup.is_ready and closed_since and closed_since < exits[0][1].at)
    was_torn_down = any(member.role is Role.WORKER and ended.status == KILLED for member, ended in exits)
    began_cleanly = any(ended.status in CLEAN for _, ended in exits[:1])
    return memory.stop_at is not None or closed_first or was_torn_down or began_cleanly


def forget_scale_down(memory: Memory) -> Memory:
    """An engine that leaves in good order is no fault, if others serve on or a script goes on to build the next."""
    exits = memory.exits()
    if not exits or memory.incident or memory.now - exits[-1][1].at < _SCALED_DOWN_SECONDS:
        return memory
    serves_on = memory.frontend.answered_at - exits[-1][1].at >= _SCALED_DOWN_SECONDS and all(
        _left_with_its_engine(member, ended, memory) for member, ended in exits
    )
    has_lost_an_engine = any(member.role is Role.ENGINE for member, _ in exits)
    script_goes_on = (
        not memory.launch.serves_http
        and has_lost_an_engine
        and all(
            ended.status in (None, *CLEAN) and memory.life and member.pid != memory.life.pid for member, ended in exits
        )
    )
    if not (serves_on or script_goes_on):
        return memory
    members = {member.pid: member for member in memory.living()}
    kept = {member.engine_key for member in members.values()}
    engines = {key: engine for key, engine in memory.engines.items() if key in kept}
    startup = memory.startup if serves_on else Startup()
    return replace(
        memory,
        members=members,
        departed_engines=memory.departed_engines | (memory.engines.keys() - kept if serves_on else set()),
        engines=engines,
        startup=startup,
        stop_at=None,
        story=replace(memory.story, stop_requested=False, ready=serves_on, stage=None),
    )


def _is_fatal(member: Member, ended: Exit, memory: Memory) -> bool:
    is_launcher_killed = ended.status == KILLED and memory.life is not None and member.pid == memory.life.pid
    # The orphans of a killed launcher log a shutdown of their own.
    if memory.stop_at is not None and memory.stop_at <= ended.at + (0 if is_launcher_killed else LOG_DELAY_SECONDS):
        return False
    if ended.status is None or ended.status in CLEAN:
        still_answers = memory.frontend.answered_at - ended.at >= _CARRIED_ON_SECONDS
        peers = [
            each for each in memory.living(Role.WORKER) if member.role is Role.WORKER and each.engine == member.engine
        ]
        is_left_behind = bool(peers) and memory.table_at - ended.at >= _SLOWEST_SHUTDOWN
        return (
            (still_answers or is_left_behind)
            and memory.stop_at is None
            and not _left_with_its_engine(member, ended, memory)
        )
    return ended.status != KILLED or not (_is_teardown(member, ended, memory) or _follows_a_shutdown(ended, memory))


def _follows_a_shutdown(ended: Exit, memory: Memory) -> bool:
    """vLLM kills whatever is slow to leave once a process has left in order, or the port has closed."""
    first = memory.exits()[0][1]
    closed_since = memory.frontend.closed_since if memory.frontend.answered_at else None
    has_closed = closed_since is not None and closed_since < ended.at
    return has_closed or (first.status in CLEAN and first.at < ended.at - TOGETHER_SECONDS)


def _is_teardown(member: Member, ended: Exit, memory: Memory) -> bool:
    """vLLM's launcher ends an engine with SIGKILL to its whole tree, in a clean shutdown as after a fault."""
    if member.role not in (Role.ENGINE, Role.WORKER) or _launcher_status(memory) == KILLED:
        return False
    family = [each for each in memory.members.values() if each.engine == member.engine and each is not member]
    together = {
        each.role
        for each in family
        if each.exit
        and each.exit.status in (KILLED, -signal.SIGTERM)
        and abs(each.exit.at - ended.at) <= TOGETHER_SECONDS
    }
    if member.role is Role.WORKER:
        return Role.ENGINE in together
    if any(each.role is Role.WORKER for each in family):
        return Role.WORKER in together
    # A lone engine's kill looks the same either way, until the log or a port that stays open tells.
    has_port = memory.frontend.answered_at > 0
    return has_port and memory.failed_at is None and memory.frontend.answered_at - ended.at < LOG_DELAY_SECONDS


def _launcher_status(memory: Memory) -> int | None:
    launcher = memory.members.get(memory.life.pid) if memory.life else None
    return launcher.exit.status if launcher and launcher.exit else None


def _left_with_its_engine(member: Member, ended: Exit, memory: Memory) -> bool:
    remaining = {each.engine for each in memory.living(Role.ENGINE)}
    is_in_order = ended.status is None or ended.status in CLEAN
    return is_in_order and member.role is not Role.API and bool(remaining) and member.engine not in remaining

"""Tells the exits of a crash from those of a shutdown or a scale-down."""

import signal

from vllm_collectors.observations import Exit, Role
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess

SETTLE_SECONDS = 1.5
TOGETHER_SECONDS = 0.4
LOG_DELAY_SECONDS = 1.0
_CARRIED_ON_SECONDS = 3.0
_SLOWEST_SHUTDOWN = 30.0

# Linux's numbers: `diagnose` replays bundles on any system.
KILLED = -9
CLEAN = (0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def is_settling(state: FoldState) -> bool:
    """Whether the first exit is so recent that the last lines, other exits and peers' reports are on their way."""
    seconds = 2 * SETTLE_SECONDS if state.peers else SETTLE_SECONDS
    return any(state.now - ended.at < seconds for _, ended in state.exits()[:1])


def fatal_exits(state: FoldState) -> list[tuple[TrackedProcess, Exit]]:
    return [(member, ended) for member, ended in state.exits() if _is_fatal(member, ended, state)]


def ended_cleanly(state: FoldState) -> bool:
    """Whether anything shows a shutdown. It is asked only when no exit is fatal."""
    exits = state.exits()
    closed_since = state.frontend.closed_since
    closed_first = bool(exits and state.startup.is_ready and closed_since and closed_since < exits[0][1].at)
    was_torn_down = any(member.role is Role.WORKER and ended.status == KILLED for member, ended in exits)
    began_cleanly = any(ended.status in CLEAN for _, ended in exits[:1])
    return state.stop_at is not None or closed_first or was_torn_down or began_cleanly


def is_going_down(state: FoldState) -> bool:
    """Whether the whole server is ending. An engine that leaves in good order does not take the others along."""
    exits = state.exits()
    if not exits:
        return False
    if is_settling(state) or state.stop_at is not None or state.failed_at is not None or fatal_exits(state):
        return True
    has_closed = state.frontend.answered_at > 0 and state.frontend.closed_since is not None
    return has_closed or not state.living(Role.ENGINE) or not only_whole_engines_left(state)


def only_whole_engines_left(state: FoldState) -> bool:
    return all(_left_with_its_engine(member, ended, state) for member, ended in state.exits())


def _is_fatal(member: TrackedProcess, ended: Exit, state: FoldState) -> bool:
    is_launcher_killed = ended.status == KILLED and _is_launcher(member, state)
    # The orphans of a killed launcher log a shutdown of their own.
    if state.stop_at is not None and state.stop_at <= ended.at + (0 if is_launcher_killed else LOG_DELAY_SECONDS):
        return False
    if ended.status is None or ended.status in CLEAN:
        return state.stop_at is None and _is_missed(member, ended, state)
    if ended.status != KILLED or not (_is_teardown(member, ended, state) or _follows_a_shutdown(ended, state)):
        return True
    # It looked like a shutdown, but none followed.
    still_answers = state.frontend.answered_at - ended.at >= _SLOWEST_SHUTDOWN
    return still_answers and state.stop_at is None and not state.living(Role.ENGINE)


def _is_missed(member: TrackedProcess, ended: Exit, state: FoldState) -> bool:
    """Whether the rest of the server carries on and needs a process that left quietly."""
    if _left_with_its_engine(member, ended, state) and state.living(Role.ENGINE):
        return False
    still_answers = state.frontend.answered_at - ended.at >= _CARRIED_ON_SECONDS
    is_orphaned = member.role is Role.ENGINE and _launcher_exit(state) is not None
    was_left_behind = not is_orphaned and any(each.exit is None for each in _family(member, ended, state))
    return still_answers or (was_left_behind and state.table_at - ended.at >= _SLOWEST_SHUTDOWN)


def _follows_a_shutdown(ended: Exit, state: FoldState) -> bool:
    """vLLM kills whatever is slow to leave once a process has left in order, or the port has closed."""
    first = state.exits()[0][1]
    closed_since = state.frontend.closed_since if state.frontend.answered_at else None
    has_closed = closed_since is not None and closed_since < ended.at
    return has_closed or (first.status in CLEAN and first.at < ended.at - TOGETHER_SECONDS)


def _is_teardown(member: TrackedProcess, ended: Exit, state: FoldState) -> bool:
    """vLLM's launcher ends an engine with SIGKILL to its whole tree, in a clean shutdown as after a fault."""
    was_launcher_killed = (launcher := _launcher_exit(state)) is not None and launcher.status == KILLED
    if member.role not in (Role.ENGINE, Role.WORKER) or was_launcher_killed:
        return False
    family = _family(member, ended, state)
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
    has_port = state.frontend.answered_at > 0
    return has_port and state.failed_at is None and state.frontend.answered_at - ended.at < LOG_DELAY_SECONDS


def _is_launcher(member: TrackedProcess, state: FoldState) -> bool:
    return state.life is not None and member.pid == state.life.pid


def _launcher_exit(state: FoldState) -> Exit | None:
    return next((ended for member, ended in state.exits() if _is_launcher(member, state)), None)


def _family(member: TrackedProcess, ended: Exit, state: FoldState) -> list[TrackedProcess]:
    """The other processes of its engine, without those that came later to take their place."""
    if member.role not in (Role.ENGINE, Role.WORKER):
        return []
    alike = (each for each in state.members.values() if each.engine_key == member.engine_key and each is not member)
    return [each for each in alike if each.role in (Role.ENGINE, Role.WORKER) and each.met_at < ended.at]


def _left_with_its_engine(member: TrackedProcess, ended: Exit, state: FoldState) -> bool:
    if member.role not in (Role.ENGINE, Role.WORKER) or _is_launcher(member, state):
        return False
    return all(each.exit for each in _family(member, ended, state))

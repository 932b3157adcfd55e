"""Keeps the threads that a request passes through outside the engine's steps, and the front ends' event loops."""

from vllm_collectors.intervals import STACK_LASTS
from vllm_collectors.observations import Process, Role, Stack
from vllm_watchdog.diagnosis.stack_reading import PathThread, StackReading
from vllm_watchdog.diagnosis.state import ENGINE_THREADS, TrackedProcess, TrackedThread
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Activity, PathStage

_STAGES = {Role.API: (PathStage.TOKENIZER,), Role.ENGINE: (*ENGINE_THREADS, PathStage.SCHEDULER)}
_MAX_THREADS = 16


def after_sample(member: TrackedProcess, stack: Stack, reading: StackReading) -> tuple[TrackedThread, ...]:
    """Updates them from a sample. That leaves out a thread that changed meanwhile, so an absent one is kept."""
    seen = [each for each in reading.path if each.stage in _STAGES.get(member.role, ())]
    if member.role is Role.API and reading.frame:
        main, is_idle = stack.threads[0], reading.activity is Activity.IDLE
        loop = PathThread(stage=PathStage.FRONT_END, name=main.name, tid=None, frame=reading.frame, is_waiting=is_idle)
        seen.insert(0, loop)
    known = {_identity(each.last): each for each in member.threads}
    updated = {_identity(each): _seen(known.get(_identity(each)), each, reading.at) for each in seen}
    absent = (each for key, each in known.items() if key not in updated and each.last.stage in ENGINE_THREADS)
    # Those at work come first, so that a large pool cannot crowd them out.
    in_order = sorted(
        (*absent, *updated.values()), key=lambda each: (each.last.stage not in ENGINE_THREADS, each.last.is_waiting)
    )
    return tuple(in_order[:_MAX_THREADS])


def after_table(threads: tuple[TrackedThread, ...], process: Process, at: float) -> tuple[TrackedThread, ...]:
    runtimes = dict(process.thread_runtimes)
    return tuple(_listed(each, runtimes.get(each.last.tid or 0), at) for each in threads)


def worth_listing(member: TrackedProcess) -> tuple[int, ...]:
    """The ids of those whose every move the process table should show."""
    return tuple(
        each.last.tid for each in member.threads if each.last.tid and each.last.stage is not PathStage.SCHEDULER
    )


def ended(member: TrackedProcess) -> TrackedThread | None:
    """The engine's input or output thread, if one has ended. They should last as long as it does."""
    return next((each for each in member.threads if each.ended_at and each.last.stage in ENGINE_THREADS), None)


def _identity(thread: PathThread) -> tuple[PathStage, object]:
    return thread.stage, None if thread.stage in (*ENGINE_THREADS, PathStage.FRONT_END) else thread.tid or thread.name


def _seen(known: TrackedThread | None, thread: PathThread, at: float) -> TrackedThread:
    if known is None or known.last.tid != thread.tid:
        known = TrackedThread(last=thread, seen_at=at)
    is_same_job = at - known.seen_at <= STACK_LASTS or known.last.frame.name == thread.frame.name
    goes_on = known.busy_since is not None and is_same_job
    return replace(
        known,
        last=thread,
        seen_at=at,
        busy_since=None if thread.is_waiting else known.busy_since if goes_on else at,
        was_seen_waiting=known.was_seen_waiting or thread.is_waiting,
    )


def _listed(thread: TrackedThread, runtime: int | None, at: float) -> TrackedThread:
    """Notes that it has run or ended. An id that no table ever listed may be of another pid namespace."""
    if runtime is None:
        return thread if thread.runtime is None or thread.ended_at else replace(thread, ended_at=at, ran_at=at)
    if runtime == thread.runtime and not thread.ended_at:
        return thread
    return replace(thread, runtime=runtime, ran_at=thread.ran_at if thread.runtime is None else at, ended_at=None)

"""Reads from one stack sample whether a process is held up by its own host, as against its device or its peers."""

from collections.abc import Iterable, Sequence

from vllm_collectors.observations import Frame, Thread
from vllm_watchdog.knowledge.frames import InStack, OnHost, host_frames, stack_frames

_WAITS = {
    OnHost.FILE: "a file",
    OnHost.SOCKET: "a socket",
    OnHost.LOCK: "a lock",
    OnHost.SUBPROCESS: "a child process",
}


def host_work(lead: Thread, others: Sequence[Thread]) -> str | None:
    """In words, what holds up the thread that has the work. None unless a device cannot be the cause."""
    if is_in_driver(lead):
        return None
    if lead.is_blocked_on_a_file or OnHost.NATIVE_FILE in _native(lead):  # the kernel's word needs no second look
        return _WAITS[OnHost.FILE]
    wait = _innermost_wait(lead)
    # Such a thread may be what the lock waits for, or may hold the GIL and so freeze this one at any line.
    if any(_may_wait_for_device(thread, even_asleep=wait is OnHost.LOCK) for thread in others):
        return None
    if may_wait_for_peers(lead, others):
        return None
    if _is_compiling(lead):
        return "a compile"
    return _WAITS[wait] if wait else None


def may_wait_for_peers(lead: Thread, others: Iterable[Thread]) -> bool:
    """In code between ranks, for a file lock that another rank may hold, or for a thread that is in a collective."""
    if OnHost.BETWEEN_RANKS in _anywhere(lead) or _is_anywhere(InStack.WAITING_FOR_LOCK, lead):
        return True
    return _innermost_wait(lead) is OnHost.LOCK and any(
        _is_anywhere(InStack.WAITING_FOR_PEERS, each) for each in others
    )


def is_in_driver(thread: Thread) -> bool:
    return OnHost.NATIVE_DRIVER in _native(thread)


def shows_cpu_build(threads: Iterable[Thread]) -> bool:
    return any(OnHost.CPU_BUILD in _anywhere(thread) for thread in threads)


def _may_wait_for_device(thread: Thread, *, even_asleep: bool) -> bool:
    if is_in_driver(thread) or _is_anywhere(InStack.WAITING_FOR_DEVICE, thread):
        return True
    if _innermost_wait(thread) or OnHost.HOUSEKEEPING in _anywhere(thread) or _is_compiling(thread):
        return False
    is_in_event_loop = InStack.EVENT_LOOP in _in_stack(thread.frames[0])
    return not is_in_event_loop and (even_asleep or thread.is_active is not False)


def _is_compiling(thread: Thread) -> bool:
    """The innermost part decides: a compiler goes on to load what it has compiled, and a tuner to run it."""
    for frame in thread.frames:
        if OnHost.RUNS_KERNELS in _of(frame):
            return False
        if InStack.COMPILING in _in_stack(frame):
            return True
    return False


def _innermost_wait(thread: Thread) -> OnHost | None:
    return next((wait for wait in _WAITS if wait in _of(thread.frames[0])), None)


def _native(thread: Thread) -> frozenset[OnHost]:
    return host_frames().of_frame(thread.native_leaf, "") if thread.native_leaf else frozenset()


def _is_anywhere(meaning: InStack, thread: Thread) -> bool:
    return any(meaning in _in_stack(frame) for frame in thread.frames)


def _anywhere(thread: Thread) -> frozenset[OnHost]:
    return frozenset[OnHost]().union(*map(_of, thread.frames))


def _of(frame: Frame) -> frozenset[OnHost]:
    return host_frames().of_frame(frame.name, frame.file)


def _in_stack(frame: Frame) -> frozenset[InStack]:
    return stack_frames().of_frame(frame.name, frame.file)

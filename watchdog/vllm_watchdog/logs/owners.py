"""Tells whose traceback it is. vLLM often shares a log with a trainer or a wrapper, which has exceptions of its own."""

import re
from enum import Enum, auto

from vllm_watchdog.knowledge.frames import InTraceback
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.logs.places import Meanings, is_in_vllm, is_installed
from vllm_watchdog.logs.tracebacks import Traceback, TracebackFrame

ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")

_VLLM_PROCESS = re.compile(r"A(?:PI|pi)Server|Worker(?:$|_[A-Z]|Proc)|VllmWorker|RayWorker|DPCoordinator|\w*EngineCore")
_NAMED_FOR_VLLM = re.compile(r"(?i)llm|engine")
_LOGGED = re.compile(r"\b(?:ERROR|WARN(?:ING)?|CRITICAL)\b")
_MAX_NAMES = 64


class Owner(Enum):
    VLLM = auto()
    UNKNOWN = auto()  # nothing in it is vLLM's, but a paste may have lost that part
    OTHER = auto()  # another program, which caught it


class VllmProcesses:
    """The processes, by name, that have logged in vLLM's format. For a Ray actor, the name is its class."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def see(self, line: Line) -> None:
        if line.origin and len(self._names) < _MAX_NAMES:
            self._names.add(line.speaker.name)

    def owner_of(self, traceback: Traceback, stack: Meanings, *, is_known_fault: bool) -> Owner:
        first, frames = traceback.first, traceback.all_frames()
        name = first.speaker.name
        if traceback.announcement or any(map(is_in_vllm, frames)):
            return Owner.VLLM
        if _VLLM_PROCESS.match(name):
            # Many programs name a Ray actor just so.
            is_a_namesake = name == "Worker" and name not in self._names and any(self._names) and not is_known_fault
            is_its_own = is_a_namesake and frames and not is_installed(frames[0])
            return Owner.OTHER if is_its_own and _was_caught_outside(traceback, frames) else Owner.VLLM
        if name:
            if name in self._names or _NAMED_FOR_VLLM.search(name):
                # Ray drops lines that another worker has printed, so frames can be missing.
                runs_elsewhere = name not in self._names and any(self._names)
                return Owner.VLLM if is_known_fault or not (frames or runs_elsewhere) else Owner.OTHER
            return Owner.OTHER if frames or self._names else Owner.UNKNOWN
        if first.origin or InTraceback.FATAL in stack or not frames:
            return Owner.VLLM
        return Owner.OTHER if _was_caught_outside(traceback, frames) else Owner.UNKNOWN


def _was_caught_outside(traceback: Traceback, frames: list[TracebackFrame]) -> bool:
    """Whether another program caught it. Such a traceback begins where it was caught, not where the program began."""
    if not traceback.has_heading:
        return False
    if any(_LOGGED.search(line.prefix + line.text[:200]) for line in (traceback.first, traceback.lead) if line):
        return True
    outermost = next((frame for frame in frames if not frame.file.endswith(("threading.py", "/thread.py"))), frames[0])
    return outermost.function not in ENTRY_POINTS and not is_installed(outermost)

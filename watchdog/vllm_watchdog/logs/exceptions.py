"""Decides what a finished traceback means: whether it was fatal, and which exception of its chain matters."""

import re
from collections.abc import Iterable

from vllm_watchdog.knowledge.frames import Folded, InTraceback, folded_frames, traceback_frames
from vllm_watchdog.knowledge.line_roles import LineRole
from vllm_watchdog.knowledge.names import Note, SignatureId
from vllm_watchdog.logs.meanings import LineMeaning, strongest
from vllm_watchdog.logs.mentions import QUIET_LEVELS, REQUEST_ORIGIN
from vllm_watchdog.logs.tracebacks import Found, Raised, Traceback, TracebackFrame
from vllm_watchdog.verdict import Kind, Phase

_SWALLOWED = ("Exception ignored", "--- Logging error", "Invocation of ", "Unexpected error pre-processing request")
# A process cannot catch these and carry on: its device context is gone.
_NO_RETURN = (Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.HARDWARE_FAULT, Kind.COLLECTIVE_TIMEOUT)
_DEAD_ACTOR = re.compile(
    r"pid: (?P<pid>\d{1,9})\n.{0,200}?ip: (?P<ip>[\w.:]{1,45})\n.{0,80}?process has died", re.DOTALL
)
_RELAYS = ("Worker failed with error", "RayTaskError", "Call to ")
_KINDS = {InTraceback.WEIGHTS: Kind.WEIGHT_LOAD_ERROR, InTraceback.CONFIG: Kind.CONFIG_ERROR}
_PHASES = {InTraceback.STARTUP: Phase.STARTUP, InTraceback.SERVING: Phase.SERVING}
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")
# Anchored, because a client's text can stand later in a message.
_DEVICE_SPEAKS = re.compile(r"(?:RuntimeError|torch\.AcceleratorError): (?:CUDA|HIP) error: ")


_Stack = frozenset[InTraceback]  # what its frames mean


def _place(frame: TracebackFrame) -> tuple[str, str]:
    # The start of a long path says where vLLM is installed, which may be in a folder of any name.
    return frame.function, frame.file[-100:].replace("\\", "/")


def _meanings(frames: Iterable[TracebackFrame]) -> _Stack:
    return traceback_frames().of_stack([_place(frame) for frame in frames])


def read_traceback(traceback: Traceback) -> LineMeaning | None:
    """None for one that harms nothing."""
    if traceback.first.level in QUIET_LEVELS:
        return None
    frames = [frame for raised in traceback.raised for frame in raised.frames] + traceback.frames
    stack = _meanings(frames)
    if InTraceback.CLIENT in stack:
        return None
    uncaught = _uncaught(traceback, frames)
    if _was_survived(traceback, stack, uncaught):
        return _lost_device(traceback, stack) or _failed_call(traceback)
    if not traceback.raised:
        return _cut_short(traceback)
    raised, found = _root(traceback)
    if ending := _asked_to_end(traceback, found):
        stop = LineMeaning(role=LineRole.STOP, line=ending.line, text=ending.message[0], frame=_where(ending))
        return stop if ending.type == "KeyboardInterrupt" else _lost_device(traceback, stack)
    fatal = traceback.announcement is not None or InTraceback.FATAL in stack or uncaught
    if not fatal and _is_about_a_request(traceback, stack):
        if not (dead := _dead_engine(traceback)):
            return _one_request(traceback, stack)
        raised, found = dead, dead.matches[0]
    if not fatal and _is_a_lost_connection(found):
        return None
    meaning = _meaning(raised, found, stack, fatal=fatal, relayed=_was_relayed(traceback))
    if InTraceback.WORKER_CALL in stack and stack.isdisjoint((InTraceback.MODEL_STEP, InTraceback.SERVING)):
        meaning.fields[Note.OUTSIDE_A_STEP] = "1"
    if _is_foreign(traceback, frames):
        meaning.fields[Note.FOREIGN] = "1"
    return meaning


def _was_survived(traceback: Traceback, stack: _Stack, uncaught: bool) -> bool:
    one_call_failed = InTraceback.SURVIVABLE in stack and InTraceback.MODEL_STEP not in stack and not uncaught
    return one_call_failed or traceback.lead_in.startswith(_SWALLOWED)


def _is_about_a_request(traceback: Traceback, stack: _Stack) -> bool:
    return InTraceback.REQUEST in stack or bool(REQUEST_ORIGIN.search(traceback.first.origin))


def _dead_engine(traceback: Traceback) -> Raised | None:
    """A request's error may quote the client, so only the exception's type counts."""
    dead = next((one for one in traceback.raised if one.type.endswith("EngineDeadError") and one.matches), None)
    return dead if dead and dead.matches[0].match.signature.role is LineRole.CONSEQUENCE else None


def _is_a_lost_connection(found: Found | None) -> bool:
    """Any thread can lose one."""
    return found is not None and found.match.signature.id == SignatureId.CHANNEL_CLOSED


def _was_relayed(traceback: Traceback) -> bool:
    return any(part in one.message[0] for one in traceback.raised for part in _RELAYS)


def _is_foreign(traceback: Traceback, frames: list[TracebackFrame]) -> bool:
    """A client's or a harness's, pasted with the log."""
    return bool(frames) and traceback.first.bare and not any("vllm" in frame.file for frame in frames)


def _lost_device(traceback: Traceback, stack: _Stack) -> LineMeaning | None:
    """Catching these does not bring the device's context back."""
    for raised in traceback.raised:
        found = strongest(raised.matches)
        if found and found.match.signature.kind in _NO_RETURN and _DEVICE_SPEAKS.match(raised.message[0]):
            return _meaning(raised, found, stack, fatal=True, relayed=False)
    return None


def _failed_call(traceback: Traceback) -> LineMeaning | None:
    if not traceback.lead_in.startswith("Invocation of collective_rpc "):
        return None
    return LineMeaning(role=LineRole.FACT, line=traceback.first, text="", fields={Note.CALL_FAILED: "1"})


def _one_request(traceback: Traceback, stack: _Stack) -> LineMeaning | None:
    """A request that fails shows a running server. Nothing of its text is kept."""
    if InTraceback.BACKGROUND in stack:
        return None
    return LineMeaning(role=LineRole.ACTIVITY, line=traceback.first, text="", fields={Note.REFUSED: "1"})


def _uncaught(traceback: Traceback, frames: list[TracebackFrame]) -> bool:
    """Printed by the interpreter as the process ends, even if it began in code that also serves requests."""
    ours = any("vllm" in frame.file for frame in frames)
    return ours and not traceback.first.origin and any(map(_ends_the_process, traceback.raised))


def _ends_the_process(raised: Raised) -> bool:
    """A caught traceback begins where it was caught, which for an optional import is a library's own module."""
    if not raised.frames:
        return False
    first = raised.frames[0]
    library = first.file.endswith("threading.py") or (first.function == "<module>" and "-packages" in first.file)
    return first.function in _ENTRY_POINTS and not library


def _asked_to_end(traceback: Traceback, found: Found | None) -> Raised | None:
    first, last = traceback.raised[0], traceback.raised[-1]
    if first.type in ("KeyboardInterrupt", "SystemExit"):
        return first
    explained = found is not None and found.match.signature.role is LineRole.CAUSE
    return last if last.type == "KeyboardInterrupt" and not explained else None


def _root(traceback: Traceback) -> tuple[Raised, Found | None]:
    """The first exception with a known cause; else the first that is no mere consequence; else the best known."""
    chain = [(raised, strongest(raised.matches)) for raised in traceback.raised]
    chain = [(raised, found) for raised, found in chain if found or "RayTaskError" not in raised.type] or chain
    causes = [
        (raised, found) for raised, found in chain if found and found.match.signature.role is not LineRole.CONSEQUENCE
    ]
    if causes:
        return min(causes, key=lambda pair: pair[1].match.signature.vague)
    named = [(raised, found) for raised, found in chain if found and not found.match.signature.vague]
    unknown = [(raised, None) for raised, found in chain if not found]
    if unknown and not (named and named[0][0] is chain[0][0]):
        return unknown[0]
    return (named or chain)[0]


def _meaning(raised: Raised, found: Found | None, stack: _Stack, *, fatal: bool, relayed: bool) -> LineMeaning:
    line, match = found or (raised.line, None)
    kind = match.signature.kind if match else None
    role = match.signature.role if match else LineRole.CAUSE
    if role is not LineRole.CONSEQUENCE:
        # An exception that was caught and logged is fatal only if something fatal follows.
        alone = not raised.frames and role is LineRole.CAUSE and kind in (Kind.DEVICE_OOM, Kind.DEVICE_ERROR)
        role = LineRole.CAUSE if fatal or alone or kind in _NO_RETURN else LineRole.CLUE
    if match is None:
        own = _meanings(raised.frames) if raised.frames else stack
        kind = next((kind for meaning, kind in _KINDS.items() if meaning in own), Kind.ENGINE_EXCEPTION)
    text = raised.message[0]
    if line is not raised.line:
        text = f"{text[:160]} ... {line.text.strip()}"
    elif not match and len(raised.message) > 1 and (text.rstrip().endswith(":") or "validation error" in text):
        text = f"{text} {raised.message[1].strip()}"
    details: dict[str, str] = next(({Note.PHASE: phase} for meaning, phase in _PHASES.items() if meaning in stack), {})
    if actor := _DEAD_ACTOR.search("\n".join(raised.message)):
        details |= actor.groupdict()
    return LineMeaning(
        fields=details,
        role=role,
        line=raised.line,
        text=text,
        match=match,
        kind=kind,
        exception=raised.type,
        frame=_where(raised),
        in_worker=InTraceback.RANK_CODE in stack,
        relayed=relayed or InTraceback.RELAY in _meanings(raised.frames[-1:]),
    )


def _cut_short(traceback: Traceback) -> LineMeaning | None:
    found = strongest(traceback.announced)
    if not found:
        return None
    line, match = found
    return LineMeaning(role=match.signature.role, line=line, text=line.text, match=match, kind=match.signature.kind)


def _where(raised: Raised) -> str | None:
    for frame in reversed(raised.frames):
        if Folded.WRAPPER not in folded_frames().of_frame(*_place(frame)):
            name = frame.file.replace("\\", "/").rpartition("/")[2]
            return f"{frame.function} ({name}:{frame.line})"
    return None

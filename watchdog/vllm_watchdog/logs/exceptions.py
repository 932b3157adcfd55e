"""Decides what a finished traceback means: whether it was fatal, and which exception of its chain matters."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ahocorasick_rs import AhoCorasick

from vllm_watchdog.knowledge.line_roles import LineRole
from vllm_watchdog.logs.meanings import LineMeaning, strongest
from vllm_watchdog.logs.mentions import QUIET_LEVELS, REQUEST_ORIGIN
from vllm_watchdog.logs.tracebacks import Found, Raised, Traceback, TracebackFrame
from vllm_watchdog.verdict import Kind

_SWALLOWED = ("Exception ignored", "--- Logging error", "Invocation of ", "Unexpected error pre-processing request")
# A process cannot catch these and carry on: its device context is gone.
_NO_RETURN = (Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_ASSERT, Kind.HARDWARE_FAULT, Kind.COLLECTIVE_TIMEOUT)
_DEAD_ACTOR = re.compile(
    r"pid: (?P<pid>\d{1,9})\n.{0,200}?ip: (?P<ip>[\w.:]{1,45})\n.{0,80}?process has died", re.DOTALL
)
_RELAYS = ("Worker failed with error", "RayTaskError", "Call to ")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")
# Anchored, because a client's text can stand later in a message.
_DEVICE_SPEAKS = re.compile(r"(?:RuntimeError|torch\.AcceleratorError): (?:CUDA|HIP) error: ")


@cache
def _meanings() -> dict[str, AhoCorasick]:
    groups = tomllib.loads(
        (Path(__file__).parents[1] / "knowledge" / "traceback_frames.toml").read_text(encoding="utf-8")
    )
    return {name: AhoCorasick(parts) for name, parts in groups.items()}


def _spell(frames: Iterable[TracebackFrame]) -> str:
    return "".join(f"{frame.file[-100:]}:{frame.function}\n" for frame in frames).replace("\\", "/")


def _has(meaning: str, stack: str) -> bool:
    return bool(_meanings()[meaning].find_matches_as_indexes(stack))


def read_traceback(traceback: Traceback) -> LineMeaning | None:
    """None for one that harms nothing."""
    if traceback.first.level in QUIET_LEVELS:
        return None
    frames = [frame for raised in traceback.raised for frame in raised.frames] + traceback.frames
    stack = _spell(frames)
    if _has("client", stack):
        return None
    uncaught = _uncaught(traceback, frames)
    survived = _has("survivable", stack) and ":execute_model" not in stack and not uncaught
    if survived or traceback.lead_in.startswith(_SWALLOWED):
        return _lost_device(traceback, stack)
    if not traceback.raised:
        return _cut_short(traceback)
    raised, found = _root(traceback)
    if ending := _asked_to_end(traceback, found):
        stop = LineMeaning(role=LineRole.STOP, line=ending.line, text=ending.message[0], frame=_where(ending))
        return stop if ending.type == "KeyboardInterrupt" else _lost_device(traceback, stack)
    fatal = traceback.announcement is not None or _has("fatal", stack) or uncaught
    if not fatal and (_has("request", stack) or REQUEST_ORIGIN.search(traceback.first.origin)):
        # Its message may quote the client, so only the exception's type counts.
        dead = next((one for one in traceback.raised if one.type.endswith("EngineDeadError") and one.matches), None)
        if not dead or dead.matches[0].match.signature.role is not LineRole.CONSEQUENCE:
            return _one_request(traceback, stack)
        raised, found = dead, dead.matches[0]
    if not fatal and found and found.match.signature.id == "channel-closed":
        return None  # any thread can lose a connection
    relayed = any(part in one.message[0] for one in traceback.raised for part in _RELAYS)
    reading = _reading(raised, found, stack, fatal=fatal, relayed=relayed)
    if frames and traceback.first.bare and not any("vllm" in frame.file for frame in frames):
        reading.fields["foreign"] = "1"  # a client's or a harness's, pasted with the log
    return reading


def _lost_device(traceback: Traceback, stack: str) -> LineMeaning | None:
    """Catching these does not bring the device's context back."""
    for raised in traceback.raised:
        found = strongest(raised.matches)
        if found and found.match.signature.kind in _NO_RETURN and _DEVICE_SPEAKS.match(raised.message[0]):
            return _reading(raised, found, stack, fatal=True, relayed=False)
    return None


def _one_request(traceback: Traceback, stack: str) -> LineMeaning | None:
    """A request that fails shows a running server. Nothing of its text is kept."""
    if _has("background", stack):
        return None
    return LineMeaning(role=LineRole.ACTIVITY, line=traceback.first, text="", fields={"refused": "1"})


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


def _reading(raised: Raised, found: Found | None, stack: str, *, fatal: bool, relayed: bool) -> LineMeaning:
    line, match = found or (raised.line, None)
    kind = match.signature.kind if match else None
    role = match.signature.role if match else LineRole.CAUSE
    if role is not LineRole.CONSEQUENCE:
        # An exception that was caught and logged is fatal only if something fatal follows.
        alone = not raised.frames and role is LineRole.CAUSE and kind in (Kind.DEVICE_OOM, Kind.DEVICE_ERROR)
        role = LineRole.CAUSE if fatal or alone or kind in _NO_RETURN else LineRole.CLUE
    if match is None:
        own = _spell(raised.frames) or stack
        by_frames = {"weights": Kind.WEIGHT_LOAD_ERROR, "config": Kind.CONFIG_ERROR}
        kind = next((kind for meaning, kind in by_frames.items() if _has(meaning, own)), Kind.ENGINE_EXCEPTION)
    text = raised.message[0]
    if line is not raised.line:
        text = f"{text[:160]} ... {line.text.strip()}"
    elif not match and len(raised.message) > 1 and (text.rstrip().endswith(":") or "validation error" in text):
        text = f"{text} {raised.message[1].strip()}"
    details = next(({"phase": phase} for phase in ("startup", "serving") if _has(phase, stack)), {})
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
        in_worker=_has("worker", stack),
        relayed=relayed or _has("relay", _spell(raised.frames[-1:])),
    )


def _cut_short(traceback: Traceback) -> LineMeaning | None:
    found = strongest(traceback.announced)
    if not found:
        return None
    line, match = found
    return LineMeaning(role=match.signature.role, line=line, text=line.text, match=match, kind=match.signature.kind)


def _where(raised: Raised) -> str | None:
    for frame in reversed(raised.frames):
        if not _has("plumbing", _spell([frame])):
            name = frame.file.replace("\\", "/").rpartition("/")[2]
            return f"{frame.function} ({name}:{frame.line})"
    return None

"""Says where a logged stack was: what its frames mean, which are vLLM's, and which to name."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vllm_watchdog.knowledge.frames import Folded, InTraceback, folded_frames, traceback_frames
from vllm_watchdog.logs.tracebacks import TracebackFrame

Meanings = frozenset[InTraceback]

# The start of a path says where things are installed, which may be in a folder of any name, such as envs/vllm.
_INSTALLED = re.compile(r".*(?:-packages|/lib(?:64)?/python[\d.]{1,5}t?|/Lib)/")
# Trainers keep their own glue in folders that are named like plugins.
_CHECKED_OUT = re.compile(r"(?:.*/)?(?=vllm(?!_rollout|_utils)(?:_[a-z]{2,12})?/)")
_PATH_PARTS = 8


class Place(NamedTuple):
    frame: str | None = None  # the innermost that is worth naming
    vllm_frame: str | None = None


def meanings_of(frames: Iterable[TracebackFrame]) -> Meanings:
    return traceback_frames().of_stack([_key(frame) for frame in frames])


def is_installed(frame: TracebackFrame) -> bool:
    """Whether it is part of Python or of a package, as against someone's own script."""
    return frame.file.startswith("<") or _INSTALLED.match(frame.file.replace("\\", "/")) is not None


def is_in_vllm(frame: TracebackFrame) -> bool:
    """Whether it is in vLLM, one of its plugins or its command."""
    return "vllm" in frame.file and _short_path(frame).startswith("vllm")


def place_of(frames: Sequence[TracebackFrame]) -> Place:
    """The frames to name, of a stack whose outermost frame comes first."""
    worth_naming = (frame for frame in reversed(frames) if Folded.WRAPPER not in folded_frames().of_frame(*_key(frame)))
    own = (frame for frame in reversed(frames) if is_in_vllm(frame))
    return Place(next(map(_named, worth_naming), None), next(map(_named, own), None))


def _key(frame: TracebackFrame) -> tuple[str, str]:
    return frame.function, frame.file[-100:].replace("\\", "/")


def _named(frame: TracebackFrame) -> str:
    return f"{frame.function} ({_short_path(frame)}:{frame.line})"


def _short_path(frame: TracebackFrame) -> str:
    """The path from its package on. Of any other file only the name, since its folders may be private."""
    path = frame.file.replace("\\", "/")
    if root := _INSTALLED.match(path) or _CHECKED_OUT.match(path):
        return "/".join(path[root.end() :].split("/")[:-1][:_PATH_PARTS] + path.split("/")[-1:])
    return path.rpartition("/")[2]

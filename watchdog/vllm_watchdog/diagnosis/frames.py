"""Reads the meaning of one stack sample, by the patterns in frames.toml."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, lru_cache
from importlib import resources
from itertools import pairwise
from posixpath import basename

from vllm_collectors.observations import Frame, Role, Stack
from vllm_watchdog.verdict import Activity


class Task(StrEnum):
    IDLE = "idle"
    UTILITY = "utility"
    STEP = "step"
    START = "start"


_MARKED_ACTIVITIES = tuple(Activity)[:6]


@dataclass(frozen=True, slots=True, kw_only=True)
class StackReading:
    at: float
    role: Role | None = None
    task: Task | None = None
    activity: Activity = Activity.UNKNOWN
    frame: Frame | None = None
    stage: str | None = None
    in_weight_load: bool = False
    runs_model: bool = False
    signals_steps: bool = False
    is_v0_worker: bool = False
    output_thread: int | None = None


def read_stack(stack: Stack) -> StackReading:
    """Any thread can hold the work: asynchronous scheduling and Ray leave the main one looking idle."""
    threads = [(thread, _meanings(thread.frames)) for thread in stack.threads if thread.frames]
    if not threads:
        return StackReading(at=stack.at)
    busy = (each for each in threads if _task(each[1]) in (Task.STEP, Task.UTILITY))
    lead, meanings = next(busy, threads[0])
    anywhere = frozenset().union(*(meanings for _, meanings in threads))
    task = _task(meanings)
    stage = next(
        (frame for frame in reversed(lead.frames) if "stages" in _frame_meanings(frame.name, frame.file)), None
    )
    activity = _activity(task, meanings, lead.frames[0])
    return StackReading(
        at=stack.at,
        role=next((role for role in (Role.WORKER, Role.ENGINE, Role.API) if role in anywhere), None),
        task=task,
        activity=activity,
        frame=_shortened(_telling_frame(lead.frames, activity)),
        stage=Task.IDLE.value if task is Task.IDLE else _own_name(stage.name) if stage else None,
        in_weight_load="loading" in meanings,
        runs_model="runs_model" in meanings,
        signals_steps="signals_steps" in meanings,
        is_v0_worker="v0_worker" in anywhere,
        output_thread=next((thread.tid for thread, meanings in threads if "output_thread" in meanings), None),
    )


def is_plumbing(frame: Frame) -> bool:
    return "plumbing" in _frame_meanings(frame.name, frame.file)


def describe(frame: Frame) -> str:
    return f"{frame.name} ({basename(frame.file)}:{frame.line})"


def _task(meanings: frozenset[str]) -> Task | None:
    return Task.START if "building" in meanings else next((task for task in Task if task in meanings), None)


def _activity(task: Task | None, meanings: frozenset[str], innermost: Frame) -> Activity:
    if task is Task.IDLE:
        return Activity.IDLE
    if marked := next((activity for activity in _MARKED_ACTIVITIES if activity in meanings), None):
        return marked
    is_in_event_loop = task is None and "event_loop" in _frame_meanings(innermost.name, innermost.file)
    return Activity.IDLE if is_in_event_loop else Activity.WORKING


def _telling_frame(frames: Sequence[Frame], activity: Activity) -> Frame:
    """For a process that waits, what it waits in says more than how."""
    waits = activity.startswith("waiting")
    telling = (frame for frame in frames if not waits or activity in _frame_meanings(frame.name, frame.file))
    return next((frame for frame in telling if not is_plumbing(frame)), frames[0])


def _shortened(frame: Frame) -> Frame:
    return replace(frame, name=frame.name.rpartition("<locals>.")[2])


def _meanings(frames: Sequence[Frame]) -> frozenset[str]:
    calls = {f"{_own_name(outer.name)}>{_own_name(inner.name)}" for inner, outer in pairwise(frames)}
    by_call = (meaning for meaning, patterns in _patterns().items() if not calls.isdisjoint(patterns))
    return frozenset(by_call).union(*(_frame_meanings(frame.name, frame.file) for frame in frames))


@lru_cache(maxsize=4096)
def _frame_meanings(name: str, file: str) -> frozenset[str]:
    def matches(pattern: str) -> bool:
        function, _, part = pattern.partition("@")
        return function in ("*", name, _own_name(name)) and part in file

    return frozenset(meaning for meaning, patterns in _patterns().items() if any(map(matches, patterns)))


def _own_name(qualified: str) -> str:
    return qualified.rpartition(".")[2]


@cache
def _patterns() -> dict[str, list[str]]:
    return tomllib.loads(
        resources.files("vllm_watchdog.knowledge").joinpath("stack_frames.toml").read_text(encoding="utf-8")
    )

"""Turns format 1's replay.json into today's recording. Every other part of format 1 reads as it is.

Format 1 stored the diagnosis's own state from before the first tick. The observations that this state held become
the recording's earlier ticks.
"""

from collections.abc import Iterator
from typing import Any

from vllm_collectors.topology import SETTING_NAMES
from vllm_watchdog.verdict import HANG_KINDS, State, Verdict

Json = dict[str, Any]

_SIZES = ("tensor_parallel", "pipeline_parallel", "context_parallel", "data_parallel", "nodes")


def upgrade_recording(stored: Json, verdict: Verdict) -> Json:
    """Raises LookupError, TypeError or AttributeError where a field is missing or of another type."""
    memory, ticks = stored["memory"], stored["ticks"]
    earlier: list[Json] = [{"now": at, "seen": seen} for at, seen in sorted(_held_in(memory), key=lambda pair: pair[0])]
    for tick in (*earlier, *ticks):
        _upgrade_observations(tick["seen"], memory.get("life"))
    is_enough = bool(ticks) and _shows_the_whole_fault(ticks[0]["now"], verdict)
    return {"limits": memory.get("limits", {}), "earlier": earlier, "ticks": ticks, "is_enough": is_enough}


def _shows_the_whole_fault(start: float, verdict: Verdict) -> bool:
    incident = verdict.incident
    if incident is None:
        return True
    still_hangs = incident.kind in HANG_KINDS and verdict.state is State.STALLED
    return still_hangs or (incident.began_at or 0) >= start


def _held_in(memory: Json) -> Iterator[tuple[float, Json]]:
    if not memory.get("life"):
        return
    at, members, story = memory["life_seen_at"], memory["members"].values(), memory["story"]
    placed = [{**each["process"], **{name: each[name] for name in ("role", "rank", "engine")}} for each in members]
    table = {name: memory[name] for name in ("host", "life", "launch")}
    yield at, {"tables": [{**table, "at": at, "life_age": at - memory["born_at"], "processes": placed}]}
    sizes = {SETTING_NAMES[axis]: str(size) for axis, size in story["rank_map"]["sizes"].items()}
    yield at, {"log_events": [{"role": "fact", "source": "", "line": 0, "fields": sizes}]}
    if answered_at := memory["frontend"]["answered_at"]:
        yield answered_at, {"probes": [{"at": answered_at, "asked_at": answered_at, "answer": "ok"}]}
    if failed_at := memory["failed_at"]:
        faults = [memory["platform_fault"]] if memory["platform_fault"] else []
        yield failed_at, {"log_events": [*story["clues"], *story["fatal"]], "platform_faults": faults}
    if memory["stop_at"]:
        yield memory["stop_at"], {"stop_announced": True}
    yield from ((each["exit"]["at"], {"exits": [each["exit"]]}) for each in members if each["exit"])


def _upgrade_observations(seen: Json, life: Json | None) -> None:
    for table in seen.get("tables", ()):
        launch = table.get("launch", {})
        if not launch.get("serves_http"):  # there, 1 stood for a size that was not known
            table["launch"] = {name: value for name, value in launch.items() if not (name in _SIZES and value == 1)}
    # These were stored already judged.
    for fault in seen.pop("platform_faults", ()):
        pid = (fault["culprit"] or {}).get("pid")
        report = {"life": life or {"pid": 0, "start_ticks": 0}, "text": fault["evidence"][0]["text"], "pid": pid}
        if fault["cause"] == "oom":
            seen.setdefault("oom_kills", []).append(report)
        else:
            seen.setdefault("xids", []).append({**report, "code": fault["cause"].removeprefix("xid ")})

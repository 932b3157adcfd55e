"""The words that the report and the page share."""

import shlex
import time
from collections.abc import Sequence
from posixpath import basename

from vllm_collectors.observations import DeviceReading
from vllm_collectors.system.environment import Environment
from vllm_collectors.topology import Topology
from vllm_collectors.vllm.arguments import is_server
from vllm_watchdog.plumbing.wording import ranges
from vllm_watchdog.privacy.plain_text import strip_escapes
from vllm_watchdog.verdict import Activity, Culprit, Evidence, ProcessVerdict, State

_HEADLINES = {
    State.ABSENT: "vLLM is not running",
    State.SUSPECT: "vLLM may be stuck",
    State.CRASHED: "vLLM has crashed",
    State.STOPPED: "vLLM has stopped",
    State.UNKNOWN: "vLLM's state is unknown",
}
_ROLES = {"api": "API server", "engine": "engine", "worker": "worker"}


def one_line(text: str, limit: int = 1000) -> str:
    """Makes outside text safe to show: bounded, and unable to move a cursor or to start a line of its own."""
    line = " ".join(strip_escapes(text[: 2 * limit]).splitlines()).encode(errors="replace").decode()
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def headline(state: State) -> str:
    return _HEADLINES.get(state, f"vLLM is {state}")


def date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def time_of_day(at: float) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(at))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"


def spaced(identifier: str) -> str:
    return identifier.replace("_", " ")


def doing(activity: str, is_blamed: bool) -> str:
    """An activity in words. A culprit is "stuck", since "working" would read as good news."""
    return "stuck" if is_blamed and activity == Activity.WORKING else spaced(activity)


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def who(processes: Sequence[ProcessVerdict]) -> str:
    ranks = {each.rank for each in processes if each.rank is not None}
    parts = [f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)}"] if ranks else []
    unranked = [each for each in processes if each.rank is None]
    for role in dict.fromkeys(each.role for each in unranked):
        alike, name = [each for each in unranked if each.role == role], _ROLES.get(role, "launcher")
        number = {"engine": alike[0].engine, "worker": f"pid {alike[0].pid}"}.get(role)
        parts.append(f"{len(alike)} {name}s" if len(alike) > 1 else f"{name} {number}" if number else name)
    return ", ".join(parts)


def culprit_name(culprit: Culprit | None) -> str | None:
    if culprit is None:
        return None
    parts = [
        f"rank {culprit.rank}" if culprit.rank is not None else "",
        f"engine {culprit.engine}" if culprit.engine is not None and culprit.rank is None else "",
        f"pid {culprit.pid}" if culprit.pid is not None else "",
        f"GPU {culprit.device}" if culprit.device is not None else "",
        culprit.device_uuid or "",
    ]
    return " on ".join(filter(None, (", ".join(filter(None, parts)), culprit.host))) or None


def device(reading: DeviceReading) -> str:
    values = {
        "{} % busy": reading.utilisation,
        "{} % memory traffic": reading.memory_traffic,
        "{:.0f} W": reading.power_watts,
    }
    known = [form.format(value) for form, value in values.items() if value is not None]
    return f"GPU {reading.index}{' (shared)' * reading.is_shared}: {', '.join(known) or 'no current reading'}"


def is_culprit(process: ProcessVerdict, culprit: Culprit | None) -> bool:
    if culprit is None or culprit.host not in (None, process.host):
        return False
    return culprit.pid == process.pid if culprit.pid else culprit.rank is not None and culprit.rank == process.rank


def place(evidence: Evidence) -> str:
    name = basename(evidence.file) if evidence.file and evidence.source == "log" else evidence.source
    return name if evidence.line is None else f"{name}:{evidence.line}"


def shape(topology: Topology | None) -> str:
    if topology is None:
        return ""
    count = topology.ranks
    ranks = "an unknown number of ranks" if count is None else f"{count} rank{'s' * (count != 1)}"
    sizes = [f"{axis} {size.count} ({size.source})" for axis, size in topology.sizes.items() if size.count > 1]
    left = [f"left: engine {ranges(topology.departed_engines)}"] if topology.departed_engines else []
    return "; ".join([ranks, *sizes, *left])


def versions(node: Environment) -> str:
    names = sorted(node.versions, key=lambda name: {"vllm": 0, "torch": 1}.get(name, 2))
    return ", ".join(f"{name} {node.versions[name]}" for name in names if name != "devices")


def variables(node: Environment) -> str:
    return " ".join(f"{name}={value}" for name, value in node.variables.items())


def command_line(argv: Sequence[str]) -> str:
    """A command as it was typed, without the interpreter that the kernel puts in front of a script."""
    is_script = len(argv) > 1 and basename(argv[1]) == "vllm" and is_server(argv)
    words = ["vllm", *argv[2:]] if is_script else argv
    return shlex.join(words).replace("'[removed]'", "[removed]")

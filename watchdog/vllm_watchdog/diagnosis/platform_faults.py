"""What the kernel's, the kubelet's and the driver's reports mean."""

from collections.abc import Sequence

from vllm_collectors.observations import OomKill, Xid
from vllm_watchdog.knowledge.advice import advice_for
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Kind

# Only the Xids that end a job. The rest are informational or follow one of these.
_XIDS = {
    Kind.ILLEGAL_MEMORY_ACCESS: {31: "a memory page fault"},
    Kind.DEVICE_ERROR: {13: "an engine exception"},
    Kind.HARDWARE_FAULT: {
        48: "a double-bit memory error",
        62: "a halted controller",
        64: "a failed row remap",
        74: "an NVLink error",
        79: "that it fell off the bus",
        94: "a contained memory error",
        95: "an uncontained memory error",
        119: "a firmware timeout",
        120: "a firmware error",
        140: "an unrecovered memory error",
    },
}


def platform_fault(reports: Sequence[OomKill | Xid]) -> Finding | None:
    return next(filter(None, map(_meaning, reports)), None)


def _meaning(report: OomKill | Xid) -> Finding | None:
    if isinstance(report, OomKill):
        return _finding(Kind.HOST_OOM, "The kernel killed a process for lack of memory.", report, "oom")
    for kind, meanings in _XIDS.items():
        is_a_neighbours = report.is_shared and kind is not Kind.HARDWARE_FAULT
        if (meaning := meanings.get(report.code)) and not is_a_neighbours:
            return _finding(kind, f"A GPU reported {meaning} (Xid {report.code}).", report, f"xid {report.code}")
    return None


def _finding(kind: Kind, summary: str, report: OomKill | Xid, cause: str) -> Finding:
    return Finding(
        kind=kind,
        phase=None,
        confidence=Confidence.CERTAIN,
        summary=summary,
        culprit=Culprit(pid=report.pid) if report.pid else None,
        evidence=(Evidence("process" if isinstance(report, OomKill) else "device", report.text),),
        advice=advice_for(kind),
        cause=cause,
    )

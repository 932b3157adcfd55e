"""What the reports of the kernel, the kubelet and the driver mean."""

from collections.abc import Iterable

from vllm_collectors.observations import OomKill, Xid
from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.knowledge.xids import XidMeaning, meaning_of
from vllm_watchdog.plumbing.frozen import replace
from vllm_watchdog.verdict import Confidence, Culprit, Evidence, Finding, Hint, Kind

_MAX_REPORTS = 64
_MAX_EVIDENCE = 6


def absorb_reports(state: FoldState, xids: Iterable[Xid], oom_kills: Iterable[OomKill]) -> FoldState:
    """A GPU repeats its Xids, so each is kept once, with its latest time. The bound drops the least severe."""
    latest = {(xid.code, xid.pid, xid.device, xid.is_drivers_text): (xid, at) for xid, at in state.xids}
    latest |= {(xid.code, xid.pid, xid.device, xid.is_drivers_text): (xid, state.now) for xid in xids if _meaning(xid)}
    worst_first = sorted(latest.values(), key=lambda pair: _badness(pair[0]), reverse=True)
    return replace(
        state, xids=tuple(worst_first[:_MAX_REPORTS]), oom_kills=(*state.oom_kills, *oom_kills)[:_MAX_REPORTS]
    )


def platform_fault(state: FoldState) -> Finding | None:
    """Broken hardware comes first, then a kill for lack of memory, then the faults of a kernel."""
    xids = [xid for xid, _ in state.xids]
    meaning = _meaning(xids[0]) if xids else None
    if meaning and meaning.is_fatal and (meaning.kind is Kind.HARDWARE_FAULT or not state.oom_kills):
        return _xid_finding(meaning, xids)
    return _oom_finding(state.oom_kills[0]) if state.oom_kills else None


def xids_since(state: FoldState, since: float) -> list[Evidence]:
    """Even one that opens no incident belongs in the evidence of a stall."""
    return [Evidence("device", xid.text) for xid, at in state.xids if at >= since][:_MAX_EVIDENCE]


def _meaning(xid: Xid) -> XidMeaning | None:
    """None also for an error that may be a neighbour's alone."""
    meaning = meaning_of(xid.code, xid.text if xid.is_drivers_text else None)
    return None if meaning and meaning.is_contained and xid.is_shared else meaning


def _badness(xid: Xid) -> tuple[bool, int]:
    meaning = _meaning(xid)
    return (meaning.is_fatal, meaning.severity) if meaning else (False, 0)


def _xid_finding(meaning: XidMeaning, worst_first: list[Xid]) -> Finding:
    code = worst_first[0].code
    finding = Finding(
        kind=meaning.kind,
        phase=None,
        confidence=Confidence.CERTAIN,
        summary=f"{meaning.title} (Xid {code}).",
        evidence=tuple(Evidence("device", xid.text) for xid in worst_first[:_MAX_EVIDENCE]),
        hints=tuple(map(Hint, meaning.advice)),
        cause=f"xid {code}",
    )
    gpus = {(xid.device, xid.device_uuid) for xid in worst_first if xid.code == code and xid.device is not None}
    if len(gpus) > 1:
        return with_blame(finding, None, "driver", f"Xid {code} was reported on {len(gpus)} GPUs.")
    pids = {xid.pid for xid in worst_first if xid.code == code and xid.pid}
    if gpus:
        [(index, uuid)], pid = gpus, min(pids) if len(pids) == 1 and meaning.names_process else None
        culprit = Culprit(pid=pid, device=index, device_uuid=uuid)
        return with_blame(finding, culprit, "driver", f"Xid {code} was reported on this GPU alone.")
    if not meaning.names_process:
        return with_blame(finding, None, "driver", f"The process that Xid {code} names may be a bystander.")
    if len(pids) != 1:
        return with_blame(
            finding, None, "driver", f"Xid {code} was reported for {len(pids) or 'none'} of the processes."
        )
    return with_blame(finding, Culprit(pid=pids.pop()), "driver", f"Xid {code} was reported for this process alone.")


def _oom_finding(kill: OomKill) -> Finding:
    finding = Finding(
        kind=Kind.HOST_OOM,
        phase=None,
        confidence=Confidence.CERTAIN,
        summary="The kernel killed a process for lack of memory.",
        evidence=(Evidence("process", kill.text),),
        cause="oom",
    )
    if kill.pid is None:
        return with_blame(finding, None, "kernel", "The report does not say which process was killed.")
    return with_blame(finding, Culprit(pid=kill.pid), "kernel", "The kernel's report names this process.")

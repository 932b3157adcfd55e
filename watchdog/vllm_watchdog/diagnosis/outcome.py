"""All that the rest of the program learns from one step of the diagnosis."""

from dataclasses import dataclass, field

from vllm_collectors.observations import Life, Process
from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.verdict import Incident, Verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    at: float  # 0 before the first step
    verdict: Verdict
    resolved: Incident | None = None
    node_report: NodeReport = field(default_factory=NodeReport)  # for the peers
    life: Life | None = None
    processes: tuple[Process, ...] = ()  # on this node, with those that have ended
    living: tuple[Process, ...] = ()
    sampled_at: dict[Life, float] = field(default_factory=dict)  # for each process that may have a Python stack
    last_progress_at: float = 0.0
    has_listed_processes: bool = False
    has_peers: bool = False
    is_settling: bool = False  # a process has exited, and why is still being worked out
    may_be_stuck: bool = False  # there is no incident, but watching for longer might find one
    is_restart_due: bool = False
    is_withdrawal_due: bool = False  # from its Service, by the readiness probe

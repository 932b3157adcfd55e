"""The servers of a node, as /servers lists them."""

from collections.abc import Iterable

from vllm_watchdog.node.server import WatchedServer
from vllm_watchdog.verdict import ServerSummary, State

_WORST_FIRST = (
    *(State.CRASHED, State.STALLED, State.SUSPECT, State.UNKNOWN, State.ABSENT),
    *(State.STARTING, State.SERVING, State.IDLE, State.SLEEPING, State.STOPPED),
)


def judged(servers: Iterable[WatchedServer]) -> list[WatchedServer]:
    """Leaves out one that was found a moment ago and has no verdict yet."""
    return [server for server in servers if server.watcher.loop.snapshot.outcome.has_listed_processes]


def summaries(servers: Iterable[WatchedServer]) -> list[ServerSummary]:
    return sorted(map(_summary, judged(servers)), key=lambda each: (_WORST_FIRST.index(each.state), each.id))


def _summary(server: WatchedServer) -> ServerSummary:
    outcome, labels = server.watcher.loop.snapshot.outcome, server.labels
    return ServerSummary(
        id=server.id,
        pid=(outcome.life or server.found.life).pid,
        state=outcome.verdict.state,
        summary=outcome.verdict.summary,
        incident=outcome.verdict.incident,
        gaps=outcome.verdict.gaps,
        namespace=labels.get("namespace"),
        pod=labels.get("pod"),
        container=labels.get("container"),
        workload=labels.get("workload"),
    )

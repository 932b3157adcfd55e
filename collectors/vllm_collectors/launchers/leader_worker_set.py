"""The other nodes of a LeaderWorkerSet group."""

from collections.abc import Mapping

from vllm_collectors.probes.peers import MAX_PEERS

_LABELS = "leaderworkerset.sigs.k8s.io/"


def leader_worker_set_peers(environ: Mapping[str, str]) -> list[str]:
    """The leader asks its workers. Worker i's name is the leader's with "-i" added to the first label."""
    leader, size = environ.get("LWS_LEADER_ADDRESS", ""), environ.get("LWS_GROUP_SIZE", "")
    if not leader or not size.isdecimal() or environ.get("LWS_WORKER_INDEX", "0") != "0":
        return []
    first, dot, rest = leader.partition(".")
    return [f"{first}-{index}{dot}{rest}" for index in range(1, min(int(size), MAX_PEERS))]


def group_selector(labels: Mapping[str, str]) -> str | None:
    """For a leader's pod, the label selector of its workers."""
    key = labels.get(f"{_LABELS}group-key")
    is_leader = labels.get(f"{_LABELS}worker-index") == "0"
    return f"{_LABELS}group-key={key},{_LABELS}worker-index!=0" if key and is_leader else None


def set_name(labels: Mapping[str, str]) -> str | None:
    return labels.get(f"{_LABELS}name")

"""Which container and pod a process is in, by its control group. This needs no rights."""

import re
from dataclasses import dataclass

from vllm_collectors.system import procfs

# The systemd driver spells a uid with underscores. A static pod's has no separators.
_POD = re.compile(rb"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_CONTAINER = re.compile(rb"[/:-]([0-9a-f]{64})(?=\.scope|/|\n)")


@dataclass(frozen=True, slots=True)
class Container:
    id: str
    pod_uid: str | None = None


def container_of(pid: int) -> Container | None:
    return container_in(procfs.read(pid, "cgroup") or b"")


def container_in(groups: bytes) -> Container | None:
    """The innermost container that a cgroup file names. In a sidecar, the path leaves out the pod."""
    for line in groups.splitlines(keepends=True):
        if containers := _CONTAINER.findall(line):
            pods = _POD.findall(line)
            return Container(containers[-1].decode(), pods[-1].decode().replace("_", "-") if pods else None)
    return None

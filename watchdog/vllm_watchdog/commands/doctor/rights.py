"""Works out which of the kernel's rules keeps the watchdog from a process. py-spy's own messages mislead."""

from dataclasses import dataclass
from enum import IntFlag
from pathlib import Path

from vllm_collectors.system import procfs


class Capability(IntFlag):
    DAC_OVERRIDE = 1 << 1
    DAC_READ_SEARCH = 1 << 2
    SYS_PTRACE = 1 << 19


_ADD = (
    "Kubernetes: securityContext.capabilities.add: [{0}]; Docker: --cap-add {0}; systemd: AmbientCapabilities=CAP_{0}"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    uid: int
    gid: int
    permitted: int = 0
    effective: int = 0
    is_filtered: bool = False  # by seccomp
    label: str = ""  # AppArmor's or SELinux's

    def can(self, capabilities: Capability) -> bool:
        return bool(self.effective & capabilities)


def read_identity(pid: int) -> Identity | None:
    lines = (procfs.read(pid, "status", 1 << 20) or b"").decode(errors="replace").splitlines()
    status = {name: values.split() for name, _, values in (line.partition(":") for line in lines)}
    if not {"Uid", "Gid", "CapPrm", "CapEff"} <= status.keys():
        return None
    return Identity(
        uid=int(status["Uid"][1]),
        gid=int(status["Gid"][1]),
        permitted=int(status["CapPrm"][0], 16),
        effective=int(status["CapEff"][0], 16),
        is_filtered=status.get("Seccomp", ["0"]) != ["0"],
        label=(procfs.read(pid, "attr/current") or b"").decode(errors="replace").strip("\0\n"),
    )


def read_ptrace_scope() -> int:
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except (OSError, ValueError):
        return 0  # a kernel without Yama


def why_no_stacks(own: Identity, server: Identity, ptrace_scope: int) -> str:
    """The cause and the fix of a refusal to read stacks, once one has happened."""
    if ptrace_scope >= 3:
        return (
            "kernel.yama.ptrace_scope is 3, which forbids all tracing until the host reboots. "
            "Set it to 2 or less in /etc/sysctl.d on the host, and reboot."
        )
    if own.can(Capability.SYS_PTRACE):
        return _despite_the_capability(own, server)
    grant = _how_to_grant(own, "SYS_PTRACE")
    if (own.uid, own.gid) != (server.uid, server.gid):
        cause = f"vLLM runs as {server.uid}:{server.gid} (uid:gid) and the watchdog as {own.uid}:{own.gid}."
        if ptrace_scope or server.permitted:
            also = f"kernel.yama.ptrace_scope is {ptrace_scope}" if ptrace_scope else "vLLM holds capabilities"
            return f"{cause} Matching them is not enough, since {also}. To fix it, {grant}."
        return f"{cause} Run the watchdog as {_as_user(server)}, or {grant}."
    if ptrace_scope:
        return (
            f"kernel.yama.ptrace_scope is {ptrace_scope}, so even the same user needs a capability, under `run` too. "
            f"Either {grant}, or run `sysctl kernel.yama.ptrace_scope=0` on the host."
        )
    if server.permitted & ~own.effective:
        return (
            "vLLM holds capabilities that the watchdog lacks, and a process may not trace a more privileged one. "
            f"Either {grant}, or drop ALL capabilities from vLLM."
        )
    return f"The users match, so vLLM is not dumpable or a security policy refuses. First {grant}.{_policies(own)}"


def why_no_counters(own: Identity, server: Identity) -> str:
    """The cause and the fix where stacks can be read, but /proc/PID/io, environ and fd cannot."""
    if own.uid != server.uid and not own.can(Capability.DAC_READ_SEARCH | Capability.DAC_OVERRIDE):
        return (
            f"vLLM's files in /proc belong to uid {server.uid}, so its counters, variables, port and log are hidden. "
            f"To fix it, {_how_to_grant(own, 'DAC_READ_SEARCH')}."
        )
    return "/proc/PID/io cannot be read. Use a kernel with CONFIG_TASK_IO_ACCOUNTING; sandboxes may lack it."


def why_no_signals(own: Identity, server: Identity) -> str:
    return (
        f"--restart-after cannot end processes of uid {server.uid}. "
        f"Run the watchdog as {_as_user(server)}, or {_how_to_grant(own, 'KILL')}."
    )


def _as_user(server: Identity) -> str:
    uid, gid = server.uid, server.gid
    return f"{uid}:{gid} (Kubernetes: runAsUser: {uid} and runAsGroup: {gid}; Docker: --user {uid}:{gid})"


def _how_to_grant(own: Identity, name: str) -> str:
    how = _ADD.format(name)
    if own.uid == 0:
        return f"give the watchdog the {name} capability ({how})"
    # A container runtime grants a capability to root alone, and says nothing.
    return f"run the watchdog as root (sudo, or runAsUser: 0) with the {name} capability ({how})"


def _despite_the_capability(own: Identity, server: Identity) -> str:
    cause = "The watchdog has SYS_PTRACE and is still refused."
    if own.uid != 0:
        return f"{cause} py-spy inherits it only from root or as an ambient capability: run as root.{_policies(own)}"
    if own.uid != server.uid and not own.can(Capability.DAC_READ_SEARCH | Capability.DAC_OVERRIDE):
        return f"{cause} It may not read uid {server.uid}'s Python: {_how_to_grant(own, 'DAC_READ_SEARCH')}."
    return cause + (_policies(own) or " A capability counts only in its own user namespace: run in vLLM's.")


def _policies(own: Identity) -> str:
    hints = []
    if own.label not in ("", "unconfined", "kernel"):
        hints.append(
            f" It is confined by the security profile {own.label}: give it the same one as vLLM, or none "
            "(Docker: --security-opt apparmor=unconfined)."
        )
    if own.is_filtered:
        hints.append(" A seccomp filter is active: it must allow process_vm_readv, as RuntimeDefault does.")
    return "".join(hints)

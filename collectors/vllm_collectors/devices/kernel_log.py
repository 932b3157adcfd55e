"""Xids and OOM kills from the kernel's log, counted only for this server."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from vllm_collectors.devices.gpu import Use
from vllm_collectors.observations import Absence, Life, OomKill, ProcessTable, Role, Xid
from vllm_collectors.system import procfs

_XID = re.compile(
    r"NVRM: Xid \((?:PCI:)?(?P<bus>[0-9a-fA-F:]+)[.\d]*(?P<mig_instance> GPU-I:[^)]{1,32})?\): "
    r"(?P<code>\d+),(?: pid=(?P<pid>\d+))?"
)
_OOM_KILL = re.compile(r"[Oo]ut of memory.{0,40}: Killed process (\d+)")


class MessageSource(Protocol):
    @property
    def absence(self) -> Absence | None: ...

    def take(self) -> Iterable[str]: ...


def concerns_a_server(text: str) -> bool:
    return bool(_XID.search(text) or _OOM_KILL.search(text))


class KernelLogCollector:
    name = "kernel_log"
    deadline = 15.0

    def __init__(
        self, table: Callable[[], ProcessTable], gpus: Callable[[], Iterable[Use]], messages: MessageSource
    ) -> None:
        self.interval = 3600.0 if messages.absence else 1.0
        self._table = table
        self._gpus = gpus
        self._messages = messages
        self._life: Life | None = None
        self._pids: set[int] = set()

    def collect(self) -> Iterator[Xid | OomKill | Absence]:
        if self._messages.absence:
            yield self._messages.absence
            return
        lines, table = self._messages.take(), self._table()  # in this order, since the first may wait
        if table.life != self._life:
            self._life, self._pids = table.life, set()
        # The dead are remembered: a kill is read after its victim has gone. The kernel logs the host's pids.
        if procfs.sees_host_pids():
            self._pids |= {process.pid for process in table.processes if process.role is not Role.OTHER}
        for text in lines:
            if table.life and (report := self._ours(text, table.life)):
                yield report

    def _ours(self, text: str, life: Life) -> Xid | OomKill | None:
        if kill := _OOM_KILL.search(text):
            return OomKill(life=life, text=text[:300], pid=int(kill[1])) if int(kill[1]) in self._pids else None
        if not (xid := _XID.search(text)):
            return None
        # NVML pads the PCI domain to eight digits and adds the function.
        use = next((use for use in self._gpus() if f"{xid['bus'].lower()}." in (use.gpu.bus or "").lower()), None)
        report = Xid(life=life, code=int(xid["code"]), text=text[:300])
        if use:
            report = replace(report, device=use.gpu.index, device_uuid=use.gpu.uuid)
        if xid["pid"] and int(xid["pid"]) in self._pids:
            return replace(report, pid=int(xid["pid"]))
        if use is None:
            return None
        # The instance may be a neighbour's, whose processes NVML does not show to this container.
        is_shared = use.is_shared or bool(xid["mig_instance"])
        return replace(report, pid=use.pid, is_shared=is_shared)

"""NVIDIA GPUs, through one child process that may hang without harm. Silent when there are none."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from vllm_collectors.devices.gpu_owners import Gpu, Use, uses
from vllm_collectors.observations import Attachment, Life, Problem, ProcessTable, Xid

SILENT_SECONDS = 30.0
_RETRY_SECONDS = 600.0


class NvmlCollector:
    name = "nvml"
    deadline = 15.0

    def __init__(self, table: Callable[[], ProcessTable], silent_seconds: float = SILENT_SECONDS) -> None:
        self.interval = 0.1
        self._table = table
        self._silent_seconds = silent_seconds
        self._child: subprocess.Popen[bytes] | None = None
        self._heard_at = 0.0
        self._partial = b""
        self._life: Life | None = None
        self.uses: dict[int, Use] = {}

    def collect(self) -> Iterator[Xid | Attachment | Problem]:
        # A child that hangs is never replaced: its successors would pile up behind the same lock.
        if self._child is None:
            argv = [sys.executable, "-P", "-m", "vllm_collectors.devices.nvml_child"]
            null = subprocess.DEVNULL
            self._child = subprocess.Popen(argv, stdin=null, stdout=subprocess.PIPE, stderr=null)
            self._heard_at, self.interval = time.monotonic(), 0.1
        assert self._child.stdout is not None
        if not select.select([self._child.stdout], [], [], min(5.0, self._silent_seconds))[0]:
            if time.monotonic() - self._heard_at > self._silent_seconds:
                yield Problem(text="NVML does not answer, so the driver may be stuck. Look for Xids in `dmesg`.")
        elif data := os.read(self._child.stdout.fileno(), 1 << 16):
            self._heard_at = time.monotonic()
            *lines, self._partial = (self._partial[-(1 << 20) :] + data).split(b"\n")
            for line in lines:
                yield from self._read(line)
        else:
            self.close()
            self.interval = _RETRY_SECONDS

    def close(self) -> None:
        child, self._child = self._child, None
        if child and child.stdout:
            child.kill()
            child.stdout.close()

    def _read(self, line: bytes) -> Iterator[Xid | Attachment]:
        if not line.startswith(b"{"):  # the library prints warnings of its own
            return
        message, table = json.loads(line), self._table()
        if table.life != self._life:
            self._life, self.uses = table.life, {}
        if "devices" in message:
            gpus = [Gpu(**device) for device in message["devices"]]
            # Kept for the whole life: a process that a fault has ended is no longer listed.
            self.uses = {**self.uses, **{use.gpu.index: use for use in uses(gpus, table)}}
            yield Attachment(name="nvml.txt", text="".join(self._line(gpu) for gpu in gpus))
        elif table.life and (use := self.uses.get(message["index"])):
            text = f"NVML reported Xid {message['xid']} on GPU {use.gpu.index} ({use.gpu.bus})"
            yield Xid(
                life=table.life,
                code=message["xid"],
                text=text,
                pid=use.pid,
                is_shared=use.is_shared,
                is_drivers_text=False,
            )

    def _line(self, gpu: Gpu) -> str:
        used, total = ("?" if size is None else size >> 20 for size in (gpu.memory_used, gpu.memory_total))
        facts = f"utilisation {gpu.utilisation} %, {used} of {total} MiB, uncorrected ECC errors {gpu.ecc_errors}"
        owner = "used by this server" if gpu.index in self.uses else "not known to be used by this server"
        return f"GPU {gpu.index} ({gpu.name}, {gpu.bus}), {owner}: {facts.replace('None', '?')}\n"

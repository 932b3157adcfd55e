"""Readings and Xids of the NVIDIA GPUs that the server uses."""

import contextlib
import json
import logging
import os
import selectors
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from vllm_collectors.devices.broadcast import Broadcast
from vllm_collectors.devices.gpu_owners import Gpu, GpuOwners, Use
from vllm_collectors.intervals import URGENT_INTERVAL
from vllm_collectors.observations import (
    Absence,
    Attachment,
    DeviceReadings,
    Life,
    Problem,
    Process,
    ProcessTable,
    Runtime,
    Xid,
)
from vllm_collectors.system import clock, procfs

_RETRY_SECONDS = 600.0
_WAIT_SECONDS = 5.0
_ASK_EVERY = 0.9  # a little under a second, so that a caller that comes twice a second gets one each second
log = logging.getLogger(__name__)

SILENT_SECONDS = 30.0
_QUIET_INTERVAL = 10.0  # with no news there is only a gap to word
_CONTEXT_WITHIN = 120.0  # a rank loads the driver some time before it takes a GPU
_HOW_TO_SEE = (
    "Run the watchdog on the host or under `vllm-watchdog run`, or set NVIDIA_VISIBLE_DEVICES=all and "
    "NVIDIA_DRIVER_CAPABILITIES=utility in its container (the chart: watchdog.nvml: true; Docker: --gpus all). "
    "In a pod that takes NVIDIA's container runtime. On GKE, use the node agent with node.gke: true."
)
_NO_NVML = f"vLLM uses CUDA, but NVML shows no GPU here, so Xids and GPU readings are missed. {_HOW_TO_SEE}"
_NOT_LISTED = (
    "vLLM uses CUDA, but none of the GPUs that NVML shows here is known to be its own, so Xids and GPU readings are "
    f"missed. Check CUDA_VISIBLE_DEVICES. {_HOW_TO_SEE}"
)


class NvmlLink:
    """Runs the one child process that calls NVML, and hands its messages to every server."""

    name = "nvml"
    deadline = 15.0

    def __init__(self) -> None:
        self.interval = 0.0
        self.messages = Broadcast[dict[str, Any]]()
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._partial = b""
        self._ask_at = 0.0
        self.heard_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def collect(self) -> Iterator[Absence]:
        # A child that hangs is never replaced: its successors would pile up behind the same lock.
        pipe = (self._child or self._start()).stdout
        if pipe is None or not _is_readable(pipe, _WAIT_SECONDS):
            return
        data, self.heard_at = pipe.read(1 << 16), time.monotonic()
        *lines, self._partial = (self._partial[-(1 << 20) :] + data).split(b"\n")
        if not data:
            self.close()
            pipe.close()
            yield Absence(text="NVML shows no GPU here.")
        self.messages.send(*(json.loads(line) for line in lines if line.startswith(b"{")))  # it prints warnings too

    def ask_for_report(self) -> None:
        """Asks for readings now, from any thread. It never waits: a child that has hung lets the pipe fill."""
        with self._lock, contextlib.suppress(BlockingIOError, BrokenPipeError):
            if self._child and self._child.stdin and time.monotonic() >= self._ask_at:
                self._ask_at = time.monotonic() + _ASK_EVERY
                os.write(self._child.stdin.fileno(), b"\n")

    def close(self) -> None:
        with self._lock:
            child, self._child, self.interval = self._child, None, _RETRY_SECONDS
        if child and child.stdin:
            child.kill()
            child.stdin.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        argv, pipe = [sys.executable, "-P", "-m", "vllm_collectors.devices.nvml_child"], subprocess.PIPE
        child = subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert child.stdin is not None
        os.set_blocking(child.stdin.fileno(), False)
        self._child, self._partial, self.heard_at = child, b"", time.monotonic()
        self.interval = 0.0
        return child


def _is_readable(pipe: IO[bytes], seconds: float) -> bool:
    with selectors.PollSelector() as selector:  # select() takes no descriptor above 1023
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(seconds))


class NvmlCollector:
    name = "nvml"
    deadline = 15.0

    def __init__(self, table: Callable[[], ProcessTable], link: NvmlLink, wake: Callable[[], None]) -> None:
        """`wake` has it called, when the link has news."""
        self.interval = _QUIET_INTERVAL
        self._table = table
        self._link = link
        self._messages = link.messages.subscribe(wake)
        link.ask_for_report()
        self._life: Life | None = None
        self._owners = GpuOwners()
        self._mapped_for: list[Life] | None = None  # the ranks at the latest report
        self._unclaimed: deque[dict[str, Any]] = deque(maxlen=64)
        self._said: set[Runtime] = set()

    @property
    def uses(self) -> dict[int, Use]:
        return self._owners.uses

    def collect(self) -> Iterator[Xid | DeviceReadings | Attachment | Problem | Absence]:
        messages, table = self._messages.take(), self._table()
        if table.life != self._life:
            self._life, self._owners = table.life, GpuOwners()
            self._unclaimed.clear()
        for message in messages:
            if "devices" in message:
                yield from self._report(message["devices"], table)
            elif xid := self._xid(message):
                yield xid
            else:  # a report follows each Xid, and may show that the GPU is the server's
                self._unclaimed.append(message)
        ranks, self.interval = table.model_runners(), _QUIET_INTERVAL
        if self._link.is_running and self._awaits_mapping(ranks):
            self._link.ask_for_report()
            self.interval = URGENT_INTERVAL
        if gap := self._gap(ranks):
            yield gap

    def _report(
        self, devices: Sequence[dict[str, Any]], table: ProcessTable
    ) -> Iterator[Xid | DeviceReadings | Attachment]:
        at, gpus = clock.now(), [Gpu(**{**device, "contexts": dict(device["contexts"])}) for device in devices]
        self._owners.update(gpus, table)
        self._mapped_for = [rank.life for rank in table.model_runners()]
        yield Attachment(name="nvml.txt", text="".join(self._line(gpu) for gpu in gpus))
        readings = tuple(each for gpu in gpus if gpu.index in self.uses for each in self.uses[gpu.index].readings(gpu))
        if table.life and readings:
            yield DeviceReadings(at=at, life=table.life, devices=readings)
        while self._unclaimed:
            if xid := self._xid(self._unclaimed.popleft()):
                yield xid

    def _xid(self, message: dict[str, Any]) -> Xid | None:
        if self._life is None or (use := self.uses.get(message["index"])) is None:
            return None
        return Xid(
            life=self._life,
            code=message["xid"],
            text=f"NVML reported Xid {message['xid']} on GPU {use.gpu.index} ({use.gpu.bus})",
            pid=use.pid,
            is_shared=use.is_shared,
            is_drivers_text=False,
            device=use.gpu.index,
            device_uuid=use.gpu.uuid,
        )

    def _awaits_mapping(self, ranks: Sequence[Process]) -> bool:
        """Whether a new rank's GPU is unknown. If a fault ends it first, NVML no longer says where it ran."""
        placed = {use.pid for use in self.uses.values()}
        is_news = self._mapped_for not in (None, [rank.life for rank in ranks])
        return is_news or any(
            rank.runtime is Runtime.CUDA and rank.pid not in placed and _is_young(rank) for rank in ranks
        )

    def _gap(self, ranks: Sequence[Process]) -> Problem | Absence | None:
        if self._link.is_running and time.monotonic() - self._link.heard_at > SILENT_SECONDS:
            return Problem(text="NVML does not answer, so the driver may be stuck. Look for Xids in `dmesg`.")
        on_cuda = [rank for rank in ranks if rank.runtime is Runtime.CUDA]
        if on_cuda and not self._link.is_running:
            return Problem(text=_NO_NVML)
        if self.uses:
            return None
        is_mapped = self._mapped_for == [rank.life for rank in ranks]
        if on_cuda and is_mapped and not any(map(_is_young, on_cuda)):
            return Problem(text=_NOT_LISTED)
        for runtime in {rank.runtime for rank in ranks if rank.runtime} - {Runtime.CPU, Runtime.CUDA}:
            text = f"vLLM runs on {runtime} devices, which are not read: only NVIDIA's are. Stacks and logs still are."
            if runtime not in self._said:
                self._said.add(runtime)
                log.warning(text)
            return Absence(text=text)
        if self._link.is_running:
            return Absence(text="NVML has shown no GPU that is known to be this server's.")
        return Absence(text="NVML shows no GPU here, and no rank is known to use one.")

    def _line(self, gpu: Gpu) -> str:
        used, total = ("?" if size is None else size >> 20 for size in (gpu.memory_used, gpu.memory_total))
        watts = None if gpu.milliwatts is None else gpu.milliwatts // 1000
        facts = (
            f"utilisation {gpu.utilisation} %, {used} of {total} MiB, memory traffic {gpu.memory_traffic} %, "
            f"{watts} W, uncorrected ECC errors {gpu.ecc_errors}"
        )
        owner = "used by this server" if gpu.index in self.uses else "not known to be used by this server"
        return f"GPU {gpu.index} ({gpu.name}, {gpu.bus}), {owner}: {facts.replace('None', '?')}\n"


def _is_young(rank: Process) -> bool:
    return procfs.seconds_since(rank.start_ticks) < _CONTEXT_WITHIN

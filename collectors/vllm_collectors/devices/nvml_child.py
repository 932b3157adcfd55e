"""Prints NVML's readings and Xids as JSON lines, or exits if there is no GPU.

It is a program of its own, because any NVML call can block for good. Any byte on its input asks for a report now.
"""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any

import pynvml  # type: ignore[import-untyped]

_REPORT_SECONDS = 10.0
_WAIT_MILLISECONDS = 200
_PAUSE_SECONDS = 0.05  # a lost GPU fails the wait at once


def _ask(call: Callable[[], Any]) -> Any:
    """The call's answer, or None: each model of GPU lacks some calls."""
    try:
        return call()
    except pynvml.NVMLError:
        return None


def _identify(index: int, handle: Any) -> dict[str, Any]:
    return {
        "index": index,
        "uuid": _ask(lambda: pynvml.nvmlDeviceGetUUID(handle)),
        "name": _ask(lambda: pynvml.nvmlDeviceGetName(handle)),
        "bus": _ask(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId),
        "minor": _ask(lambda: pynvml.nvmlDeviceGetMinorNumber(handle)),
    }


def _measure(handle: Any) -> dict[str, Any]:
    uncorrected, volatile = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    rates = _ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle))
    memory = _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    processes = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return {
        "is_partitioned": bool(_ask(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
        "utilisation": rates and rates.gpu,
        "memory_traffic": rates and rates.memory,
        "milliwatts": _ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle)),
        "memory_used": memory and memory.used,
        "memory_total": memory and memory.total,
        "ecc_errors": _ask(lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, uncorrected, volatile)),
        "contexts": [(each.pid, each.usedGpuMemory) for each in processes or ()],
    }


def _is_asked() -> bool:
    if not select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]:
        return False
    if not os.read(sys.stdin.fileno(), 4096):  # the watchdog has gone
        sys.exit()
    return True


def _pass_on_xid(events: Any, milliseconds: int) -> bool:
    event = _ask(lambda: pynvml.nvmlEventSetWait_v2(events, milliseconds)) if events else None
    if event:
        index = _ask(lambda: pynvml.nvmlDeviceGetIndex(event.device))
        print(json.dumps({"xid": event.eventData, "index": index}), flush=True)
    return bool(event)


def _wait(events: Any) -> None:
    """Waits until a report is due or asked for, or an Xid has come: its GPU may not be known as the server's yet."""
    until = time.monotonic() + _REPORT_SECONDS
    while time.monotonic() < until:
        is_asked = _is_asked()
        if _pass_on_xid(events, 0 if is_asked else _WAIT_MILLISECONDS) or is_asked:
            return


def _watch() -> None:
    pynvml.nvmlInit()
    events, gpus = _ask(pynvml.nvmlEventSetCreate), []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append((handle, _identify(index, handle)))
            if events:
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    while gpus:
        print(json.dumps({"devices": [identity | _measure(handle) for handle, identity in gpus]}), flush=True)
        _wait(events)


if __name__ == "__main__":
    with contextlib.suppress(pynvml.NVMLError, BrokenPipeError):
        _watch()

"""A program of its own, because any NVML call can block for good. It prints JSON lines, or exits: no GPU."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import pynvml  # type: ignore[import-untyped]

_REPORT_SECONDS = 10.0
_WAIT_MILLISECONDS = 1000


def _ask(call: Callable[[], Any]) -> Any:
    """Each model of GPU lacks some of these."""
    try:
        return call()
    except pynvml.NVMLError:
        return None


def _describe(index: int, handle: Any) -> dict[str, Any]:
    uncorrected, volatile = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return {
        "index": index,
        "name": _ask(lambda: pynvml.nvmlDeviceGetName(handle)),
        "bus": _ask(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId),
        "minor": _ask(lambda: pynvml.nvmlDeviceGetMinorNumber(handle)),
        "utilisation": _ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        "memory_used": _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
        "memory_total": _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
        "ecc_errors": _ask(lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, uncorrected, volatile)),
        "pids": _ask(lambda: [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]),
    }


def _watch() -> None:
    pynvml.nvmlInit()
    events, handles = pynvml.nvmlEventSetCreate(), {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceRegisterEvents(handles[index], pynvml.nvmlEventTypeXidCriticalError, events)
    while handles:
        print(json.dumps({"devices": [_describe(*each) for each in handles.items()]}), flush=True)
        until = time.monotonic() + _REPORT_SECONDS
        while time.monotonic() < until:
            if event := _ask(lambda: pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS)):
                index = _ask(lambda: pynvml.nvmlDeviceGetIndex(event.device))
                print(json.dumps({"xid": event.eventData, "index": index}), flush=True)
            time.sleep(0.05)  # a lost GPU fails the wait at once


if __name__ == "__main__":
    with contextlib.suppress(pynvml.NVMLError, BrokenPipeError):
        _watch()

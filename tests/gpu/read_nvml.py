"""read_nvml.py UUID: prints one GPU's readings as JSON, straight from NVML, to hold the watchdog's against."""

import json
import sys

import pynvml


def read(uuid):
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    [gpu] = (handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle) == uuid)
    rates = pynvml.nvmlDeviceGetUtilizationRates(gpu)
    return {
        "index": pynvml.nvmlDeviceGetIndex(gpu),
        "uuid": uuid,
        "name": pynvml.nvmlDeviceGetName(gpu),
        "utilisation": rates.gpu,
        "memory_traffic": rates.memory,
        "power_watts": pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "pids": [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)],
    }


if __name__ == "__main__":
    print(json.dumps(read(sys.argv[1])))

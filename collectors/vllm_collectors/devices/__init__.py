"""GPUs: NVML, the kernel's log, vendors' tools and Flight Recorder."""

"""Keeps the last few readings of each rank's GPU, and says what they show."""

from vllm_collectors.intervals import DEVICE_LASTS
from vllm_collectors.observations import DeviceReading, DeviceReadings, Runtime
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess
from vllm_watchdog.plumbing.frozen import replace

_READINGS_KEPT = 3
_SHOWN_SECONDS = 12.0  # a healthy server's GPUs are read every 10 s
# In percent. Stuck GPUs were reported at 96 to 100 % of utilisation with no memory traffic.
_IDLE_UP_TO = 5
_BUSY_FROM = 80
_TRAFFIC_FROM = 10
_NO_TRAFFIC_UP_TO = 1


def absorb_devices(state: FoldState, readings: DeviceReadings) -> FoldState:
    if readings.life != state.life:
        return state
    by_pid = {device.pid: device for device in readings.devices}
    updated = {
        member.pid: replace(
            member, device_readings=(*member.device_readings, (readings.at, by_pid[member.pid]))[-_READINGS_KEPT:]
        )
        for member in state.living()
        if member.pid in by_pid
    }
    return replace(state, members=state.members | updated)


def is_on_accelerator(member: TrackedProcess) -> bool | None:
    """Tells it by the driver that the process has loaded or, where that cannot be read, by its frames."""
    if member.process.runtime is not None:
        return member.process.runtime is not Runtime.CPU
    return False if member.shows_cpu else None


def latest_device(member: TrackedProcess, now: float) -> DeviceReading | None:
    """The last reading of its GPU. Once that is old, it says only which GPU that is."""
    if not member.device_readings:
        return None
    at, device = member.device_readings[-1]
    return (
        device
        if now - at <= _SHOWN_SECONDS
        else replace(device, utilisation=None, memory_traffic=None, power_watts=None)
    )


def is_device_busy(member: TrackedProcess, now: float) -> bool | None:
    """Whether its GPU runs kernels. None unless several current readings agree."""
    shares = [device.utilisation for device in _own_current_readings(member, now) if device.utilisation is not None]
    if len(shares) < 2:
        return None
    return True if min(shares) >= _BUSY_FROM else False if max(shares) <= _IDLE_UP_TO else None


def is_device_computing(member: TrackedProcess, now: float) -> bool:
    """Whether its GPU moves memory, as in a long step. A kernel that spins, or waits in a collective, does not."""
    return any((device.memory_traffic or 0) >= _TRAFFIC_FROM for device in _own_current_readings(member, now))


def moves_no_memory(member: TrackedProcess, since: float) -> bool:
    """Whether its GPU moves next to none. A kernel that is bound by arithmetic still moves a little."""
    traffic = [device.memory_traffic for at, device in member.device_readings if at >= since][-2:]
    return len(traffic) == 2 and all(each is not None and each <= _NO_TRAFFIC_UP_TO for each in traffic)


def _own_current_readings(member: TrackedProcess, now: float) -> list[DeviceReading]:
    return [device for at, device in member.device_readings if now - at <= DEVICE_LASTS and not device.is_shared]

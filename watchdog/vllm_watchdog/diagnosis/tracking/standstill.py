"""Whether the last seconds show that a process computes nothing, on its host or its device. In doubt, it may."""

from vllm_collectors.intervals import TABLE_INTERVAL
from vllm_watchdog.diagnosis.stack_reading import StackReading
from vllm_watchdog.diagnosis.state import FoldState, TrackedProcess
from vllm_watchdog.diagnosis.tracking import devices
from vllm_watchdog.verdict import WAITING_ACTIVITIES, Activity

_WINDOW_SECONDS = 2.6 * TABLE_INTERVAL
_WAITS = WAITING_ACTIVITIES | {Activity.IDLE}


def is_at_a_standstill(member: TrackedProcess, state: FoldState) -> bool:
    since = state.now - _WINDOW_SECONDS
    readings = [reading for reading in member.readings if reading.at >= since]
    is_idle = bool(readings) and all(reading.activity is Activity.IDLE for reading in readings)
    if (len(readings) < 2 and not is_idle) or member.loaded_at >= since or any(each.is_tuning for each in readings):
        return False
    has_a_device = member.is_rank and devices.is_on_accelerator(member) is not False
    if has_a_device and not devices.moves_no_memory(member, since):
        return False
    # Whoever waits may spin, so CPU time says nothing about it.
    if all(reading.activity in _WAITS for reading in readings):
        return True
    if any(reading.activity is not Activity.WORKING for reading in readings):
        return False
    if has_a_device and all(reading.is_in_model for reading in readings):
        return _does_no_work_for_its_device(member, readings, state)
    return member.computed_at < since and any(reading.is_asleep for reading in readings)


def _does_no_work_for_its_device(member: TrackedProcess, readings: list[StackReading], state: FoldState) -> bool:
    """A model's Python only queues kernels, so it never runs for long. Native code that leaves the GPU idle may."""
    is_held_by_its_device = devices.is_device_busy(member, state.now) is True
    return is_held_by_its_device or all(reading.is_asleep or reading.holds_gil for reading in readings)

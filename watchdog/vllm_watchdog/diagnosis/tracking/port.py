"""Whether vLLM's port answers."""

from dataclasses import replace
from http import HTTPStatus

from vllm_collectors.observations import Answer, Probe
from vllm_watchdog.diagnosis.state import Frontend


def absorb_answer(frontend: Frontend, probe: Probe) -> Frontend:
    if probe.answer is Answer.OK:
        status = probe.health_status
        is_unhealthy = frontend.is_unhealthy if status is None else status == HTTPStatus.SERVICE_UNAVAILABLE
        return Frontend(answered_at=probe.at, is_unhealthy=is_unhealthy)
    if probe.answer is Answer.TIMEOUT:
        return replace(frontend, silent_since=frontend.silent_since or probe.asked_at, timed_out_at=probe.at)
    closed_since = frontend.closed_since or probe.at if probe.answer is Answer.CLOSED else None
    return replace(frontend, silent_since=None, closed_since=closed_since)

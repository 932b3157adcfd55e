"""The few series of vLLM's /metrics that show demand and progress."""

import math
import re
from collections import defaultdict

from vllm_collectors.observations import EngineMetrics

MAX_ENGINES = 1024
# request_success_total is left out: a client that gives up during a hang can move it.
_FIELDS = {
    b"generation_tokens_total": "tokens",
    b"prompt_tokens_total": "tokens",
    b"iteration_tokens_total_count": "tokens",
    b"kv_cache_usage_perc": "cache_usage",
    b"gpu_cache_usage_perc": "cache_usage",
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"num_requests_kv_fetch_by_stage": "remote",
    b"engine_sleep_state": "asleep",
}
# A full parse of the 50 kB page would cost more than everything else that the watchdog does.
_SAMPLE = re.compile(rb"\nvllm:(" + b"|".join(_FIELDS) + rb")(\{[^\n]{0,2000}\})? (\S{1,40})")
_ENGINE = re.compile(rb'[{,]engine="(\d{1,5})"')


def parse_metrics(page: bytes) -> tuple[EngineMetrics, ...]:
    engines: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, labels, text in _SAMPLE.findall(b"\n" + page):
        try:
            value = float(text)
        except ValueError:
            continue
        label = _ENGINE.search(labels)
        if math.isfinite(value) and b'sleep_state="awake"' not in labels and len(engines) < MAX_ENGINES:
            engines[int(label[1]) if label else 0][_FIELDS[name]] += value
    return tuple(
        EngineMetrics(
            engine=engine,
            tokens=values["tokens"],
            cache_usage=values["cache_usage"],
            running=values["running"],
            waiting=values["waiting"],
            waiting_for_remote_cache=values["remote"],
            asleep=values["asleep"] > 0,
        )
        for engine, values in sorted(engines.items())
        if "tokens" in values  # demand without a measure of progress would read as a stall
    )

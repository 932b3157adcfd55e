"""Healthy logs that look alarming, and logs whose fault is the way they end."""

import pytest

from tests.logs import savings
from tests.logs.reading import (
    ILLEGAL,
    answer,
    engine_start,
    error,
    events_of,
    fault,
    record,
    started,
    stats,
    story_of,
    traceback,
    verdict_of,
    worker_dies,
    worker_raises,
)
from vllm_watchdog.diagnosis.from_log.cause import root_cause
from vllm_watchdog.knowledge.names import FAILURE_ROLES
from vllm_watchdog.logs.catalogue import load_catalogue

WAIT = "No available shared memory broadcast block found in 60 seconds."
HARMLESS = {
    "a bad request": error(
        traceback(f"ValueError: bad role '{ILLEGAL}'", "vllm/entrypoints/openai/serving_chat.py:create"),
        origin="serving_chat.py:2",
    ),
    "a bad request under uvicorn": [
        "ERROR:    Exception in ASGI application",
        *traceback(f"ValueError: {ILLEGAL}", "starlette/routing.py:app"),
    ],
    "a missing adapter": worker_raises("Worker_TP0 pid=8", "ValueError: no adapter", "lora.py:add_lora"),
    "a path that quotes an error": [f'INFO:     192.0.2.1:5 - "GET /{ILLEGAL} HTTP/1.1" 404 Not Found'],
    "an error that quotes the client": error([f"Cannot parse '{ILLEGAL}'"], origin="utils.py:2"),
    "a warning with a traceback": [
        record(row, level="WARNING") for row in traceback(f"RuntimeError: {ILLEGAL}", "a.py:f")
    ],
    "a side thread": traceback("KeyError: 1", "threading.py:_bootstrap", "vllm/metrics.py:push"),
    "a destructor": ["Exception ignored in: <function f>", *traceback("KeyError: 1", "vllm/llm.py:<module>")],
    "a rejected kernel": [
        "[rank0]:E0102 03:00:00.1 9 torch/_inductor/select_algorithm.py:2] out of resource: shared memory. Ignoring.",
        "2026-01-02 03:00:00,1 - WARNING - autotuner.py:4 - Skipping tactic 3: CUDA error: invalid argument",
    ],
    "library chatter": [
        "node-a:9:9 [0] ras/client.cc:1 NCCL WARN Call to bind failed: Address already in use",
        "node-a:9:9 [0] NCCL INFO NET/Plugin : dlerror=libnccl-net.so: cannot open shared object file",
        "NVRM: Xid (PCI:0000:3b:00): 63, Row Remapper: New row marked for remapping",
    ],
    "another program's death": ["[8.000001] Out of memory: Killed process 77 (chrome) total-vm:1kB"],
    "noise after SIGTERM": [record("[shutdown] API server: shutdown triggered"), *worker_dies(0, None)],
    "a script's exit": [
        "Processed prompts: 100%|##| 2/2 [00:01<00:00,  2.0it/s]",
        *error(["Engine core proc EngineCore_DP0 died unexpectedly, shutting down client."]),
    ],
    "Ctrl-C": [
        *traceback("asyncio.exceptions.CancelledError", "vllm/a.py:serve"),
        *["", "During handling of the above exception, another exception occurred:", ""],
        *traceback("KeyboardInterrupt", "bin/vllm:<module>"),
    ],
    "a stall that recovered": [stats(0, 2), record(WAIT), stats(50, 2)],
    "a slow wake-up": [record(WAIT), record("It took 71.2 seconds to wake up tags {'weights'}.")],
    "an idle worker's wait": [stats(0, 0), record(WAIT, "VllmWorker rank=0 pid=8", "DEBUG")],
    "a wait that ended": [record(WAIT), record("Prefix cache reset", at="03:20:00")],
    "a long prefill": [stats(0, 1, cache, f"03:0{cache}:00") for cache in range(6)],
    "a long idle": [stats(0, 0, at=f"03:0{minute}:00") for minute in range(6)],
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_healthy_log_raises_no_alarm(case):
    log = [*started(), *HARMLESS[case]]
    assert verdict_of(log).incident is None
    assert root_cause(story_of(log)) is None


def request(prompt):
    return f"Received request c-1: prompt: {prompt}, params: SamplingParams(n=1), lora_request: None."


QUOTING = {
    "prompt": lambda text: [record(request(repr(text)), origin="logger.py:4")],
    "output": lambda text: [record(f"Generated response c-1: output: {text!r}, finish_reason: stop")],
    "with no header": lambda text: [request(repr(text))],
    "repeated headers": lambda text: [
        record(row, origin="logger.py:4") for row in request(f"'a\n{text}\nb'").split("\n")
    ],
    "raw newlines": lambda text: record(request(f"'it\\'s\n{text}\nb'"), origin="logger.py:4").split("\n"),
}


@pytest.mark.parametrize("save", [savings.plain, savings.cri_in_parts, savings.docker, savings.json_formatter])
@pytest.mark.parametrize("form", QUOTING)
def test_no_signature_is_evidence_when_a_client_quotes_it(form, save):
    samples = [signature.sample for signature in load_catalogue().signatures if signature.role in FAILURE_ROLES]
    log = [*started(), *(row for sample in samples for row in QUOTING[form](sample))]
    assert [event.text for event in events_of(save(log)) if event.role in FAILURE_ROLES] == []
    assert fault(save([*log, *worker_dies(1)])) == ("worker_died", 1)


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        ("vLLM is using nccl==2.27.5", "init_hang"),
        ("Loading model from scratch...", "weight_load_hang"),
        ("Dynamo bytecode transform time: 7.0 s", "compile_hang"),
        ("[Warmup][Prompt][3/24] batch_size:1", "compile_hang"),
    ],
)
def test_a_log_that_ends_in_start_up_gives_the_step_and_admits_that_it_may_be_cut(last, kind):
    incident = verdict_of([*engine_start(), record(last)]).incident
    assert (incident.kind, incident.phase, incident.evidence[0].text) == (kind, "startup", last)
    assert "cut here would look the same" in incident.summary


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ([stats(0, 2)] * 3, "engine_stall"),
        ([stats(0, 2), record("Added request 4.", at="03:05:00")], "engine_stall"),
        ([record(WAIT), record("[shutdown] API server: shutdown triggered")], "engine_stall"),
        ([stats(0, 0, waiting="2 reqs, Deferred: 2 reqs")] * 3, "kv_transfer_stall"),
        (["Executing <Task pending name='a'> took 45.120 seconds"] * 2, "frontend_stall"),
    ],
)
def test_a_log_that_ends_without_progress_is_a_stall_of_no_rank(ending, kind):
    assert answer([*started(), stats(50, 2), *ending])[:3] == ("stalled", kind, None)


def test_one_report_without_tokens_is_only_suspect():
    assert answer([*started(), stats(0, 2)]) == ("suspect", None, None, None)


def test_an_unfinished_batch_is_suspect_and_not_idle():
    assert answer([*engine_start(), "Processed prompts:  40%|##  | 2/5 [00:01<00:01,  2.0it/s]"])[0] == "suspect"


def test_only_lasting_progress_clears_an_exception():
    log = [*started(), *worker_raises("Worker_TP1 pid=9", "KeyError: 3"), stats(5, 1)]
    assert fault(log) == ("engine_exception", 1)
    assert fault([*log, stats(5, 1), stats(5, 1)]) == (None, None)


@pytest.mark.parametrize(
    "text", [["Dear diary,", "vLLM is fast."], traceback("KeyError: 1", "shop.py:<module>"), ["Killed"]]
)
def test_text_that_is_not_a_vllm_log_is_unknown(text):
    assert answer(text) == ("unknown", None, None, None)


@pytest.mark.parametrize(("end", "state"), [("03:06:00", "suspect"), ("03:20:00", "stalled")])
def test_a_pause_that_ended_in_tokens_lengthens_the_allowance(end, state):
    paused = [*started(), stats(0, 1), stats(9, 1, at="03:03:00"), stats(0, 1, at="03:03:10")]
    assert answer([*paused, record("Prefix cache reset", at=end)])[0] == state

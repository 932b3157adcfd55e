"""Fatal signals: faulthandler's dumps, shells' reports, and messages that only look like a crash."""

import pytest

from tests.logs.reading import error, fault, record, started, traceback, verdict_of, worker_dies, worker_raises

WORKER = ("torch/graphs.py:replay", "vllm/v1/worker/runner.py:execute_model", "vllm/executor.py:worker_busy_loop")
ENGINE = ("xgrammar/matcher.py:fill", "vllm/v1/engine/core.py:run_busy_loop")
REPORTS = [
    "Segmentation fault (core dumped)",
    "Segmentation fault",
    "Aborted",
    "Aborted (core dumped)",
    "Floating point exception (core dumped)",
    "Illegal instruction",
    "start.sh: line 4:   77 Segmentation fault      (core dumped) vllm serve m",
    "start.sh: line 4:   77 Illegal instruction     (core dumped) vllm serve m",
    "[1]+  Aborted                 (core dumped) vllm serve m",
    "[1]    77 segmentation fault  vllm serve m",
    "zsh: abort      vllm serve m",
]
CUT_REQUEST = record("Received request c-1: prompt: 'Tell me about ...", origin="logger.py:4")
BEFORE_THE_REPORT = {
    "nothing": [],
    "a request": [record("Received request c-1: prompt: 'Hi', lora_request: None.", origin="logger.py:4")],
    "a request that was cut short": [CUT_REQUEST],
    "a request's error": traceback("ValueError: too long", "starlette/routing.py:app"),
    "a finished batch": ["Processed prompts: 100%|##| 2/2 [00:01<00:00,  2.0it/s]"],
}


def dump(signal, *frames):
    def thread(title, frames):
        rows = (frame.split(":") for frame in frames)
        listed = (f'  File "/env/site-packages/{file}", line 7 in {name}' for file, name in rows)
        return ["", f"{title} 0x00007f01 (most recent call first):", *listed]

    other = thread("Thread", ["zmq/poll.py:poll", "vllm/usage/usage_lib.py:report"])
    return [f"Fatal Python error: {signal}", *other, *thread("Current thread", frames), "", "Extension modules: a"]


@pytest.mark.parametrize("signal", ["Aborted", "Segmentation fault", "Illegal instruction", "Floating point exception"])
@pytest.mark.parametrize("before", [[], ["terminate called without an active exception"]])
def test_a_dump_gives_the_frame_of_the_thread_that_crashed_and_the_worker_that_died(signal, before):
    incident = verdict_of([*started(), *before, *dump(signal, *WORKER), *worker_dies(1, None)]).incident
    assert (incident.kind, incident.culprit.rank) == ("native_crash", 1)
    assert "in replay (torch/graphs.py:7) under execute_model (vllm/v1/worker/runner.py:7)" in incident.summary
    assert "not in this log" not in incident.summary


@pytest.mark.parametrize("signal", ["Aborted", "Segmentation fault"])
def test_a_dump_of_the_engine_blames_no_worker(signal):
    incident = verdict_of([*started(), *dump(signal, *ENGINE), *worker_dies(1, None)]).incident
    assert incident.culprit is None
    assert incident.summary.startswith("The engine: ")


def test_two_dumps_blame_nobody():
    assert fault([*started(), *dump("Aborted", *WORKER) * 2, *worker_dies(1, None)]) == ("native_crash", None)


def test_a_dump_with_no_prefix_is_not_the_drivers():
    assert fault([*started(engine="a V0"), *dump("Segmentation fault", *WORKER)]) == ("native_crash", None)


def test_a_dump_places_a_drivers_message():
    log = [*started(), "Memory access fault by GPU node-2 on address 0x1.", *dump("Aborted", *WORKER), *worker_dies(1)]
    assert fault(log) == ("illegal_memory_access", 1)
    assert "in replay" in verdict_of(log).summary


@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("before", BEFORE_THE_REPORT)
def test_a_shells_report_of_a_fatal_signal_is_a_crash(report, before):
    assert fault([*started(), *BEFORE_THE_REPORT[before], report]) == ("native_crash", None)


@pytest.mark.parametrize(("report", "kind"), [("Killed", "worker_died"), ("Bus error (core dumped)", "shm_exhausted")])
@pytest.mark.parametrize("after", [[], ["$ "], [record("Automatically detected platform cuda.")]])
def test_a_report_after_a_request_that_never_ends_is_read_whatever_follows(report, kind, after):
    assert fault([*started(), CUT_REQUEST, report, *after]) == (kind, None)


def test_a_report_inside_a_request_that_does_end_is_the_clients():
    assert fault([*started(), CUT_REQUEST, REPORTS[0], "why?', lora_request: None."]) == (None, None)


@pytest.mark.parametrize("line", ["Aborted request c-1.", "Aborted 3 jobs", "will abort in 5 s", "i2c bus error 4"])
def test_other_uses_of_a_signals_name_are_no_crash(line):
    assert fault([*started(), line]) == (None, None)


def test_a_compilers_fatal_error_is_a_crash_only_if_the_process_does_not_live_to_raise():
    log = [*started(), "LLVM ERROR: Cannot select: intrinsic"]
    assert fault([*log, *worker_raises("Worker_TP1 pid=9", "RuntimeError: no kernel")]) == ("engine_exception", 1)
    assert fault([*log, *worker_dies(1, -6)]) == ("native_crash", 1)
    assert "corrupted" not in verdict_of([*log, *error(["EngineDeadError: gone"])]).summary

"""A stop during a start is a hang only after a long silence."""

import pytest

from tests.logs.reading import answer, engine_start, error, fault, record, started, traceback, verdict_of, worker_raises

SERVER = "vllm/entrypoints/openai/api_server.py:signal_handler"
CTRL_C = traceback("KeyboardInterrupt", "bin/vllm:<module>", SERVER)
LOADING = [*engine_start(), record("Starting to load model m...")]
STOPS = {
    "SIGTERM": lambda at: [record("[shutdown] API server: shutdown triggered", at=at)],
    "SIGTERM, at the engine": lambda at: [record("Shutdown initiated (timeout=0)", "EngineCore pid=5", at=at)],
    "Ctrl-C, logged": lambda at: error(CTRL_C, at=at),
    "Ctrl-C, then a record": lambda at: [*CTRL_C, record("Parent process exited, terminating worker", at=at)],
    "a record, then Ctrl-C": lambda at: [record("Parent process exited, terminating worker", at=at), *CTRL_C],
    "Slurm": lambda at: [f"slurmstepd: error: *** JOB 7 ON node-a CANCELLED AT 2026-01-02T{at} ***"],
}


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_during_a_start_that_was_advancing_is_no_fault(stop):
    verdict = verdict_of([*LOADING, *STOPS[stop]("03:00:40")])
    assert (verdict.state, verdict.incident) == ("stopped", None)
    assert "while loading weights" in verdict.summary


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(("at", "words"), [("03:25:00", "25 minutes"), ("05:10:00", "2 h 10 min")])
def test_a_stop_after_a_long_silence_is_a_hang_of_that_length(stop, at, words):
    incident = verdict_of([*LOADING, *STOPS[stop](at)]).incident
    assert incident.kind == "weight_load_hang"
    assert f"{words} without progress" in incident.summary


@pytest.mark.parametrize(("at", "state"), [("11:00:09", "stopped"), ("11:30:00", "stalled")])
def test_a_hosts_stamps_in_another_zone_time_a_traceback(at, state):
    log = [*(f"2026-01-02T11:00:00.1Z {row}" for row in LOADING), *(f"2026-01-02T{at}.1Z {row}" for row in CTRL_C)]
    assert answer(log)[0] == state


@pytest.mark.parametrize(
    "advance",
    [
        record("Prefetched shard 80 of 90", at="03:24:50"),
        "Loading safetensors checkpoint shards:  90% Completed | 81/90 [24:45<02:45, 18.3s/it]",
    ],
)
def test_a_slow_start_that_still_advances_is_not_silent(advance):
    assert answer([*LOADING, advance, *STOPS["SIGTERM"]("03:25:00")])[0] == "stopped"


@pytest.mark.parametrize("stop", [CTRL_C, ["Terminated"], ["llm-1 exited with code 143"]])
def test_a_stop_with_no_time_is_no_fault_and_admits_what_is_unknown(stop):
    verdict = verdict_of([*LOADING, *stop])
    assert verdict.state == "stopped"
    assert "does not show how long" in verdict.summary


def test_torchruns_exception_for_a_signal_is_no_crash():
    notice = "W0102 03:00:15.1 12 api.py:719] Received Signals.SIGTERM death signal, shutting down workers"
    raised = traceback("api.SignalException: Process 12 got signal: 15", "bin/torchrun:<module>")
    assert answer([*LOADING, notice, *raised])[0] == "stopped"


def test_a_ctrl_c_with_no_time_that_ends_a_wait_for_peers_is_a_hang():
    waiting = traceback("KeyboardInterrupt", "vllm/distributed/pynccl_wrapper.py:ncclCommInitRank")
    incident = verdict_of([*engine_start(), *CTRL_C, *waiting]).incident
    assert (incident.kind, incident.confidence) == ("init_hang", "possible")
    assert "ncclCommInitRank" in incident.summary
    assert fault([*engine_start(), *error(waiting, at="03:00:02")]) == (None, None)


def test_tracebacks_that_cut_each_other_short_after_ctrl_c_are_no_crash():
    cut = traceback("", "multiprocessing/process.py:_bootstrap", "vllm/v1/engine/core.py:run_engine_core")[:-1]
    assert answer([*LOADING, *cut, *CTRL_C])[0] == "stopped"


def test_the_end_of_another_job_hides_no_later_crash():
    assert fault([*started(), "Terminated", *worker_raises("Worker_TP1 pid=9", "KeyError: 1")]) == (
        "engine_exception",
        1,
    )


ENGINE_STOPS = record("[shutdown] EngineCore: trigger received signal=SIGTERM", "EngineCore pid=5")


@pytest.mark.parametrize(
    ("exception", "kind"),
    [("KeyError: 'chat'", "engine_exception"), ("RuntimeError: Engine core initialization failed.", "worker_died")],
)
def test_a_parent_that_fails_stops_its_engine_before_it_prints_why(exception, kind):
    failure = traceback(exception, "bin/vllm:<module>", "vllm/entrypoints/api_server.py:run_server")
    assert fault([*LOADING, ENGINE_STOPS, *failure]) == (kind, None)
    assert fault([*LOADING, ENGINE_STOPS, *STOPS["SIGTERM"]("03:00:01"), *failure]) == (None, None)


def test_a_scripts_next_engine_can_fail():
    log = [*started(), ENGINE_STOPS, *engine_start(), *worker_raises("Worker_TP1 pid=9", "KeyError: 1")]
    assert fault(log) == ("engine_exception", 1)

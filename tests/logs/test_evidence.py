"""Uses what a log holds: the inside of wrappers, earlier warnings, times and places."""

import pytest

from tests.logs.reading import (
    ILLEGAL,
    answer,
    engine_start,
    error,
    fault,
    record,
    started,
    stats,
    traceback,
    verdict_of,
    worker_dies,
    worker_raises,
)

STEP = ("vllm/v1/engine/core.py:run_engine_core", "vllm/v1/worker/runner.py:execute_model")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TORCHSCRIPT = [
    "RuntimeError: The following operation failed in the TorchScript interpreter.",
    "Traceback of TorchScript (most recent call last):",
    *['  File "code/block.py", line 3, in forward', "    x = inner(x)", "", "/tracer/layer.py(4): forward"] * 40,
]
WRAPPERS = {
    "TorchScript": TORCHSCRIPT,
    "Dynamo": ["torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:"],
    "Triton": ["triton.compiler.errors.CompilationError: at 40:4:", *["    x = tl.load(p)", ""] * 20, "    ^"],
    "two of them": ["torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:", *TORCHSCRIPT],
}
NO_OPERATOR = "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'"


def warning(text, who=""):
    return record(text, who, "WARNING")


def said(log):
    incident = verdict_of(log).incident
    return " ".join([incident.summary, *incident.advice, *(evidence.text for evidence in incident.evidence)])


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("logged", [error, list])
@pytest.mark.parametrize(
    ("inner", "kind", "words"),
    [
        (f"RuntimeError: {ILLEGAL}", "illegal_memory_access", "illegal memory access, in execute_model"),
        (OOM, "device_oom", "out of memory, in execute_model"),
        ("IndexError: no row 9", "engine_exception", "raised IndexError: no row 9"),
    ],
)
def test_a_wrapper_gives_way_to_the_error_at_its_end(wrapper, logged, inner, kind, words):
    log = [*started(), *logged(traceback("\n".join([*WRAPPERS[wrapper], inner]), *STEP))]
    assert answer(log) == ("crashed", kind, None, len(log))
    assert words in verdict_of(log).summary


@pytest.mark.parametrize(
    ("frame", "kind"), [("vllm/nixl.py:connect", "engine_exception"), ("vllm/m.py:load_weights", "weight_load_error")]
)
@pytest.mark.parametrize("lead", [[], ["2026-01-02T03:00:00.1Z ERROR core.run_engine_core: no backend"]])
def test_a_traceback_that_is_cut_before_its_exception_still_gives_the_place(frame, kind, lead):
    log = [*lead, *traceback("", STEP[0], frame)[:-1]]
    assert answer(log) == ("crashed", kind, None, 1)
    assert frame.partition(":")[0] in verdict_of(log).summary


def test_a_cut_traceback_yields_to_a_whole_one_and_is_harmless_in_a_request():
    assert fault([*traceback("", *STEP)[:-1], *worker_raises("Worker_TP1 pid=9", OOM)]) == ("device_oom", 1)
    assert fault([*started(), *traceback("", "starlette/r.py:app", "vllm/serving_chat.py:f")[:-1]]) == (None, None)


def test_dynamos_header_on_every_line_is_peeled():
    rows = traceback("KeyError: 1", *STEP)
    assert fault([f"2026-01-02T03:00:00.1Z ERROR core.run: {row}" for row in rows]) == ("engine_exception", None)
    assert fault([*started(), *(f"2026-01-02T03:00:00.1Z  WARN core.run: {row}" for row in rows)]) == (None, None)


def test_of_two_overlapping_copies_of_a_traceback_the_earlier_exception_is_cited():
    rows, who = traceback(OOM, *STEP), "EngineCore pid=5"
    bare = [f"({who}) {row}" for row in rows]
    assert answer([*bare[:3], *error(rows, who), *bare[3:]]) == ("crashed", "device_oom", None, 3 + len(rows))


@pytest.mark.parametrize(
    ("reason", "name"),
    [
        (
            "ImportError('libcudart.so.12: cannot open shared object file: No such file or directory')",
            "libcudart.so.12",
        ),
        ("ImportError('/env/vllm/_C.abi3.so: undefined symbol: _ZN3c10')", "_C.abi3.so"),
        ("ModuleNotFoundError(\"No module named 'vllm._C'\")", "vllm._C"),
    ],
)
def test_an_earlier_warning_that_names_what_is_missing_is_evidence(reason, name):
    log = [warning(f"Failed to import from vllm._C with {reason}"), *engine_start()]
    incident = verdict_of([*log, *worker_raises("Worker pid=9", NO_OPERATOR)]).incident
    assert (incident.kind, incident.evidence[1].line) == ("config_error", 1)
    assert f" {name} did not load" in incident.advice[0]
    assert name not in said([*log, *worker_raises("Worker pid=9", OOM)])


def test_a_warning_explains_an_unknown_exception_that_names_the_same_module():
    log = [warning("Could not import deep_gemm: libnvrtc.so.12: cannot open shared object file"), *started()]
    assert "libnvrtc.so.12" in said([*log, *worker_raises("Worker pid=9", "NameError: name 'deep_gemm' is unbound")])


def waits(rank, name):
    return f"(Worker_TP{rank} pid={rank + 8}) [aiter] waiting for baton release at /jit/build/lock_module_{name}"


@pytest.mark.parametrize("release", [["[aiter] finish build [module_old], cost 4.0s"], []])
def test_a_lock_that_was_released_or_passed_is_no_evidence(release):
    first, second = ([waits(rank, name) for rank in range(12)] for name in ("old", "new"))
    words = said([*engine_start(), record("Model loading took 1 GiB"), *first, *release, *second])
    assert "/jit/build/lock_module_new is stale" in words
    assert "module_old" not in words


def test_a_released_lock_is_no_hang_on_a_running_server():
    assert fault([*started(), waits(1, "a"), "[aiter] finish build [module_b], cost 4.0s"]) == ("compile_hang", None)
    assert fault([*started(), waits(1, "a"), "[aiter] finish build [module_a], cost 4.0s"]) == (None, None)


@pytest.mark.parametrize(
    "message",
    [
        "NIXL transfer failure: transfer_failed | Context: {}",
        "Mooncake transfer failed for request c-1",
        "Failed to transfer KV cache for request c-1: ret -1",
        "pulling kv_caches for ['c-1'] failed: no route",
        "KV cache transfer failed: link down",
    ],
)
@pytest.mark.parametrize("before", [[], engine_start(), started()])
def test_kv_transfers_that_fail_with_no_progress_afterwards_are_a_fault(message, before):
    failures = [row for rank in range(2) for row in error([message], f"Worker_TP{rank} pid={rank + 8}", "c.py:1")]
    assert fault([*before, *failures]) == ("kv_transfer_stall", None)
    assert fault([*before, *failures, stats(40, 1)]) == (None, None)
    assert fault([*started(), failures[0]]) == (None, None)


def test_routine_words_about_kv_transfers_are_no_fault():
    metrics = record("KV Transfer metrics: Num successful transfers=4, Num failed transfers=0")
    expired = warning("Releasing expired KV blocks for request c-1 which were retrieved by 0 decode worker(s)")
    assert fault([*started(), *[metrics, expired] * 3]) == (None, None)


def store_lost(rank, remote="192.0.2.7", call="recvValue"):
    socket = f"SocketImpl(fd=7, addr=[192.0.2.8]:4000{rank}, remote=[{remote}]:29501)"
    return f"[rank{rank}]:[W102 03:10:00.1 TCPStore.cpp:125] [c10d] {call} failed on {socket}: Broken pipe"


@pytest.mark.parametrize("call", ["recvValue", "sendBytes"])
def test_a_node_that_lost_its_head_has_a_fault_of_no_rank(call):
    headless = [record("Launching vLLM (v0.32.0) headless multiproc executor, with head node address 192.0.2.7:1")]
    for before in ([], [*headless, record("Model loading took 3.1 GiB")]):
        log = [*before, store_lost(2, call=call), store_lost(3, call=call)]
        assert answer(log) == ("crashed", "worker_died", None, len(before) + 1)
        assert "192.0.2.7" in verdict_of(log).incident.advice[0]


@pytest.mark.parametrize(
    "ending",
    [
        [store_lost(1, "localhost")],
        [record("[shutdown] API server: shutdown triggered"), store_lost(1)],
        [store_lost(1), record("[shutdown] API server: shutdown triggered")],
        ["Processed prompts: 100%|##| 2/2 [00:01<00:00,  2.0it/s]", store_lost(1)],
    ],
)
def test_the_store_also_closes_at_an_orderly_end(ending):
    assert fault([*started(), *ending]) == (None, None)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (worker_raises("Worker_TP1 pid=9", OOM, at="04:05:06"), "Logged at 01-02 04:05:06."),
        (["Fatal Python error: Aborted"], "Logged at or after 01-02 03:00:00."),
        (
            ["Fatal Python error: Aborted", *error(["EngineDeadError: gone"], at="03:10:00")],
            "Logged between 01-02 03:00:00 and 01-02 03:10:00.",
        ),
    ],
)
def test_the_summary_gives_the_time_as_well_as_the_log_does(failure, words):
    assert verdict_of([*started(), *failure]).summary.endswith(words)


@pytest.mark.parametrize(
    "root", ["home/ann/envs/vllm/lib/python3.12/site-packages", "home/ann/vllm", r"C:\ann\Lib\site-packages"[2:]]
)
def test_the_summary_gives_the_innermost_frame_of_vllm_from_its_package_on(root):
    frames = (f"{root}/vllm/v1/engine/core.py:run_engine_core", f"{root}/vllm/lora/utils.py:f", "home/ann/op.py:g")
    summary = verdict_of(error(traceback("KeyError: 1", *frames))).summary
    assert summary.startswith("In g (op.py:7) under f (vllm/lora/utils.py:7), ")


@pytest.mark.parametrize(
    ("exception", "words"),
    [
        ("openai_harmony.HarmonyError: error downloading or loading vocab file", "TIKTOKEN_ENCODINGS_BASE"),
        ("Exception: data did not match any variant of untagged enum ModelWrapper", "--tokenizer"),
        ("RuntimeError: No HIP GPUs are available", "num_gpus"),
    ],
)
def test_advice_gives_the_fix_that_is_known_to_help(exception, words):
    assert words in said([*engine_start(), *worker_raises("Worker pid=9", exception)])


def test_the_batch_that_vllm_dumps_is_in_flight():
    batch = "SchedulerOutput(scheduled_new_reqs=[NewRequestData(req_id=c-1,prompt_token_ids_len=52,mm_features=[])])"
    log = [*started(), *error([f"Dumping scheduler output for model execution: {batch}"]), *worker_dies(1)]
    assert [(one.id, one.prompt_tokens) for one in verdict_of(log).incident.in_flight.requests] == [("c-1", 52)]


@pytest.mark.parametrize(
    "message", ["RuntimeError: No topology was found. Pass --nodes.", "NotImplementedError: Sinks are not supported"]
)
def test_a_start_that_vllm_refuses_is_a_matter_of_settings(message):
    assert fault(worker_raises("Worker pid=9", message, "vllm/worker.py:init_device"))[0] == "config_error"
    assert fault(worker_raises("Worker pid=9", message))[0] == "engine_exception"


def test_a_report_of_speculation_shows_a_running_server():
    report = "SpecDecoding metrics: Mean acceptance length: 2.1, Drafted throughput: 9.00 tokens/s"
    assert answer([record(report)])[0] == "idle"


def test_a_finished_batch_outdates_the_last_report_of_requests():
    assert (
        answer([*engine_start(), stats(9, 2), "Processed prompts: 100%|##| 2/2 [00:01<00:00,  2.0it/s]"])[0] == "idle"
    )


@pytest.mark.parametrize(
    "message",
    [
        "NIXL transfer failed for request c-1 with state ERR. Marking blocks as invalid.",
        "NIXL transfer setup/initiation failed for request c-1.",
        "Transfer failed with state ERR for request c-1",
        "Mooncake transfer engine returned -1",
        "RDMA read failed for request c-1",
    ],
)
def test_each_connectors_words_for_a_failed_transfer_count_once_they_repeat(message):
    failed = [record(message, f"Worker_TP{rank} pid=2{rank}", "ERROR") for rank in range(2)]
    assert fault([*started(), *failed]) == ("kv_transfer_stall", None)
    assert fault([*started(), failed[0]]) == (None, None)


def test_an_excerpt_in_which_several_ranks_miss_the_store_is_a_lost_head():
    words = 'Failed to check the "should dump" flag on TCPStore, with error: Broken pipe'
    lost = [f"[rank{rank}]:[W102 03:10:00.1 ProcessGroupNCCL.cpp:16] {words}" for rank in (8, 9, 10)]
    assert fault(lost) == ("worker_died", None)
    assert fault([*started(), *lost]) == (None, None)


def test_a_wait_for_a_build_lock_is_a_compile_hang_before_the_weights_too():
    begun = record("Initializing a V1 LLM engine (v0.11.2) with config: model='m'")
    assert fault([begun, "[aiter] waiting for baton release at /build/lock_module_a"]) == ("compile_hang", None)

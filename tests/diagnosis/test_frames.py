import pytest

from tests.diagnosis.stacks import ENGINE, WORKER, constructed, recorded
from vllm_collectors.observations import Stack
from vllm_watchdog.diagnosis.stack_reading import read_stack


def read(threads):
    return read_stack(Stack(at=1, pid=1, threads=threads))


@pytest.mark.parametrize(
    ("situation", "process", "task", "activity"),
    [
        ("0.32-idle", "api", None, "idle"),
        ("0.32-idle", "EngineCore", "idle", "idle"),
        ("0.32-idle", "Worker_TP0", "idle", "idle"),
        ("0.11-idle", "EngineCore", "idle", "idle"),
        ("0.11-idle", "Worker_TP1", "idle", "idle"),
        ("0.11-busy", "EngineCore", "step", "waiting_for_workers"),
        ("0.11-busy", "Worker_TP0", "step", "working"),
        ("0.32-api-blocked", "api", None, "working"),
        ("0.32-dp2-idle", "APIServer_1", None, "idle"),
        ("0.32-one-process-stuck", "EngineCore", "step", "working"),
        ("0.32-rank1-raised", "Worker_TP1", "idle", "idle"),
        ("0.32-rank1-spinning", "Worker_TP1", "step", "working"),
        ("0.32-rank1-stuck", "EngineCore", "step", "waiting_for_workers"),
        ("0.32-rank1-stuck", "Worker_TP0", "step", "waiting_for_peers"),
        ("0.32-download-lock", "api", "start", "waiting_for_workers"),
        ("0.32-download-lock", "EngineCore", "start", "waiting_for_workers"),
        ("0.32-download-lock", "Worker_TP0", "start", "waiting_for_lock"),
        ("0.32-weights-never-open", "Worker_TP0", "start", "loading"),
        ("0.32-weights-stalled", "Worker_TP1", "start", "loading"),
    ],
)
def test_recorded_stacks_are_understood(situation, process, task, activity):
    reading = read(recorded(situation)[process])
    assert (reading.task, reading.activity) == (task, activity)


def test_a_worker_whose_copy_thread_waits_for_the_gpu_is_not_idle():
    threads = constructed(
        f"{WORKER} > dequeue", "async_output_busy_loop > enqueue_output > get_output@vllm/v1/worker/x.py"
    )
    assert read(threads).activity == "waiting_for_device"


def test_an_idle_copy_thread_does_not_make_a_worker_busy():
    assert read(constructed(f"{WORKER} > dequeue", "async_output_busy_loop > Queue.get@queue.py")).activity == "idle"


def test_a_utility_call_is_pending_work_although_it_runs_under_the_input_queue():
    stack = f"{ENGINE} > _process_input_queue > _handle_client_request > _invoke_utility_method > get_response"
    assert read(constructed(stack)).task == "utility"


def test_running_the_model_while_the_engine_is_built_is_start_up():
    stack = "run_mp_engine > LLMEngine.__init__@vllm/engine/llm_engine.py > profile_run > execute_model"
    assert read(constructed(stack)).task == "start"


@pytest.mark.parametrize(
    ("stack", "activity"),
    [
        ("RayWorkerProc.run@vllm/v1/executor/ray_executor_v2.py > worker_busy_loop > forward", "working"),
        ("execute_model_ray@vllm/v1/executor/ray_utils.py > forward", "working"),
        (f"{ENGINE} > _process_engine_step > execute_model@vllm/v1/executor/ray_executor.py", "waiting_for_workers"),
    ],
)
def test_a_ray_worker_is_not_taken_for_the_executor_that_shares_its_file(stack, activity):
    assert read(constructed(stack)).activity == activity


@pytest.mark.parametrize(
    ("stack", "name"),
    [
        ("main > run@asyncio/runners.py", "run"),
        (f"{WORKER} > forward > _call_impl@torch/nn/modules/module.py", "forward"),
        (f"{WORKER} > forward > wait@threading.py", "forward"),
        (f"{WORKER} > forward > result@concurrent/futures/_base.py", "result"),
        (f"{WORKER} > forward > all_reduce > spin", "all_reduce"),
    ],
)
def test_the_frame_that_names_a_fault(stack, name):
    assert read(constructed(stack)).frame.name == name

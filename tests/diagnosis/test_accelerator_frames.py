import pytest

from tests.diagnosis.stacks import ENGINE, IDLE_WORKER, WORKER, constructed
from tests.diagnosis.world import serving
from vllm_collectors.observations import Stack
from vllm_watchdog.diagnosis.stack_reading import read_stack

TRITON = "run@triton/runtime/jit.py"
MODULE_LOAD = "CompiledKernel._init_handles@triton/compiler/compiler.py"
BENCH = "_bench@triton/runtime/autotuner.py"
CUTE = "generate_mlir@cutlass/base_dsl/dsl.py"
FLY = "_compile_or_execute@flydsl/compiler/jit_function.py"
POLLS = f"{ENGINE} > _process_engine_step > step_with_batch_queue > _handle_inputs_while_waiting"


def read(stack):
    return read_stack(Stack(at=1, pid=1, threads=constructed(stack)))


@pytest.mark.parametrize(
    ("frames", "activity"),
    [
        (f"{TRITON} > compile@triton/compiler/compiler.py > make_llir@triton/backends/nvidia/compiler.py", "compiling"),
        (f"{TRITON} > launch_metadata@triton/compiler/compiler.py > {MODULE_LOAD}", "waiting_for_device"),
        (f"compile_fx@torch/_inductor/compile_fx.py > {MODULE_LOAD}", "waiting_for_device"),
        (f"{MODULE_LOAD} > _build@triton/runtime/build.py", "compiling"),
        ("runner@triton/compiler/compiler.py > __call__@triton/backends/nvidia/driver.py", "working"),
        (f"{BENCH} > {TRITON} > compile@triton/compiler/compiler.py", "compiling"),
        (f"{BENCH} > {TRITON}", "working"),
        (f"{BENCH} > synchronize@torch/cuda/__init__.py", "waiting_for_device"),
        ("compile_fx@torch/_inductor/compile_fx.py > benchmark_gpu@torch/_inductor/runtime/benchmarking.py", "working"),
        ("JitSpec.build_and_load@flashinfer/jit/core.py", "compiling"),
        ("launch@flashinfer/jit/cake_program.py", "working"),
        ("wrapper@aiter/jit/core.py > build_module@aiter/jit/core.py", "compiling"),
        ("wrapper@aiter/jit/core.py", "working"),
        (f"{CUTE} > compile_and_cache@cutlass/base_dsl/dsl.py", "compiling"),
        (f"{CUTE} > run_compiled_program@cutlass/base_dsl/jit_executor.py", "working"),
        ("__call__@tilelang/jit/__init__.py > JITImpl.compile@tilelang/jit/__init__.py", "compiling"),
        ("__call__@tilelang/jit/__init__.py > __call__@tilelang/jit/kernel.py", "working"),
        (f"{FLY} > MlirCompiler.compile@flydsl/compiler/jit_function.py", "compiling"),
        (f"{FLY} > __call__@flydsl/compiler/jit_executor.py", "working"),
        ("_PendingCopy.wait@vllm/v1/worker/gpu/spec_decode/utils.py", "waiting_for_device"),
        ("wait@vllm/v1/worker/gpu/spec_decode/adaptive_verification.py", "waiting_for_device"),
        ("record_confidences@vllm/v1/worker/gpu/spec_decode/adaptive_verification.py", "working"),
        ("Buffer.dispatch@nixl_ep_cu12/buffer.py", "waiting_for_peers"),
        ("combine@nixl_ep/buffer.py", "waiting_for_peers"),
        ("_do_quant@vllm/model_executor/layers/fused_moe/prepare_finalize/nixl_ep.py", "working"),
        ("dispatch@mori/ops/dispatch_combine.py", "waiting_for_peers"),
        ("combine@mori/ops/dispatch_combine_v2/dispatch_combine_op.py", "waiting_for_peers"),
    ],
)
def test_what_a_rank_does_in_a_step(frames, activity):
    assert read(f"{WORKER} > execute_model > {frames}").activity == activity


@pytest.mark.parametrize("frames", ["spin_until_readable", "poll_kv_transfers > poll", "next_kv_transfer_poll_time"])
def test_a_worker_that_polls_its_transfers_between_calls_is_idle(frames):
    reading = read(f"{WORKER} > {frames}")
    assert (reading.task, reading.activity) == ("idle", "idle")


@pytest.mark.parametrize(
    ("stack", "activity"),
    [
        (POLLS, "waiting_for_workers"),
        (f"{POLLS} > wait_briefly > spin_until_readable", "waiting_for_workers"),
        (f"{POLLS} > _handle_client_request > add_request", "working"),
    ],
)
def test_a_polling_engine_waits_unless_it_handles_a_request(stack, activity):
    assert read(stack).activity == activity


def test_an_engine_that_polls_for_idle_workers_is_not_the_culprit():
    world = serving()
    world.engine().threads = constructed(POLLS)
    world.worker(0).threads = world.worker(1).threads = IDLE_WORKER
    assert (world.run(40).incident.kind, world.named) == ("engine_stall", set())

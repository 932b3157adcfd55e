"""Compiles, autotuning and warm-up on a GPU are slow, and a host that waits for a stuck one looks as busy."""

import pytest

from tests.diagnosis.stacks import ENGINE_WAITS, WORKER, constructed
from tests.diagnosis.world import serving, starting

WAIT = "synchronize@torch/cuda/streams.py"
FLASHINFER_TUNER = "kernel_warmup > flashinfer_autotune > _profile_single_kernel@flashinfer/autotuner/autotuner.py"
TRITON_TUNER = "_bench@triton/runtime/autotuner.py"
WARM_UPS = ["kernel_warmup", "capture_model > capture@vllm/v1/worker/gpu/spec_decode/dflash/speculator.py"]
COMPILES = [
    "_compile@cutlass/base_dsl/compiler.py",
    "lower@tilelang/engine/lower.py",
    "compile@flydsl/compiler/jit_function.py",
    "compile@triton/compiler/compiler.py",
]


def place(world, frames, cpu=1.0):
    for rank in (0, 1):
        world.worker(rank).threads, world.worker(rank).cpu_per_second = constructed(f"{WORKER} > {frames}"), cpu
    return world


def starting_in(frames, cpu=1.0):
    return place(starting(), frames, cpu)


def serving_in(frames, cpu=1.0):
    world = serving()
    world.engine().threads = ENGINE_WAITS
    return place(world, frames, cpu)


def keep_moving(world, frames, seconds):
    for minute in range(seconds // 60):
        place(world, f"{frames} > {WAIT}").run(45)
        place(world, f"{frames} > layer_{minute % 4}").run(15)
    return world


@pytest.mark.parametrize(("begin", "frames"), list(zip([starting_in, serving_in] * 2, COMPILES, strict=True)))
def test_a_compile_lasts_while_it_uses_the_cpu(begin, frames):
    world = begin(frames).run(300)
    assert not world.incidents
    assert 105 <= place(world, frames, cpu=0).seconds_to_incident() <= 124
    assert world.incident.kind == "compile_hang"


@pytest.mark.parametrize(("frames", "seconds"), [(FLASHINFER_TUNER, 780), (WARM_UPS[0], 240), (WARM_UPS[1], 240)])
def test_a_silent_start_up_lasts_while_its_stack_moves(frames, seconds):
    assert keep_moving(starting(), frames, seconds).states == {"starting"}


def test_tuning_while_serving_lasts_while_its_stack_moves():
    assert not keep_moving(serving_in(TRITON_TUNER), TRITON_TUNER, 300).incidents


@pytest.mark.parametrize(
    ("begin", "frames", "places", "seconds"),
    [(starting_in, WARM_UPS[0], 3, 160), (serving_in, TRITON_TUNER, 3, 210), (serving_in, TRITON_TUNER, 9, 730)],
)
def test_a_loop_that_polls_is_a_hang_in_the_end(begin, frames, places, seconds):
    world = begin(frames)
    for turn in range(seconds // 5):
        place(world, f"{frames} > poll_{turn % places}").run(5)
    assert len(world.incidents) == 1


@pytest.mark.parametrize("frames", [FLASHINFER_TUNER, *WARM_UPS, *COMPILES])
def test_a_start_up_that_uses_no_cpu_there_is_a_hang(frames):
    assert 119 <= starting_in(frames, cpu=0).seconds_to_incident() <= 123


@pytest.mark.parametrize(
    ("begin", "frames", "seconds", "kind"),
    [
        (starting_in, f"{FLASHINFER_TUNER} > {WAIT}", 720, "init_hang"),
        (starting_in, f"{FLASHINFER_TUNER} > all_reduce", 120, "init_hang"),
        (starting_in, f"{WARM_UPS[1]} > {WAIT}", 132, "init_hang"),
        (starting_in, COMPILES[0], 720, "compile_hang"),
        (serving_in, f"{TRITON_TUNER} > {WAIT}", 140, "engine_stall"),
        (serving_in, f"{TRITON_TUNER} > __call__@triton/backends/nvidia/driver.py", 140, "engine_stall"),
        (serving_in, "_init_handles@triton/compiler/compiler.py", 20, "engine_stall"),
    ],
)
def test_spinning_in_one_place_is_a_hang_in_the_end(begin, frames, seconds, kind):
    world = begin(frames)
    assert seconds - 2 <= world.seconds_to_incident(800) <= seconds + 8
    assert (world.run(60).incident.kind, len(world.incidents)) == (kind, 1)


@pytest.mark.parametrize(
    "line",
    [
        "\r[AutoTuner]: Tuning flashinfer::fp4_gemm:  50%|##  | 11/22 [07:51<07:51, 42.84s/profile]",
        "\rJIT kernel warmup (412 compile keys):  50%|##  | 20/40 [02:00<02:00]",
        "\rCompiling CuTeDSL kernels:  50%|## | 2/4 [02:00<02:00]",
        "\rCapturing decode CUDA graphs (FULL):  50%|# | 2/4 [00:02<00:02]",
        "\rCapturing multi-module MTP CUDA graphs (PIECEWISE):  50%|# | 2/4 [00:02<00:02]",
        "\rLoading safetensors checkpoint shards (eager):  50% Completed | 2/4 [00:02<00:02]",
        "JIT kernel warmup starting.",
        "Compile and warming up model for size 8192",
        "Running FlashInfer autotune with 8192 tokens and token buckets (1,).",
    ],
)
def test_a_line_of_the_warm_up_is_progress(line):
    world = starting(may_trace=False).run(100)
    world.log(f"(Worker_TP0 pid=200) {line}\n")
    assert 119 <= world.seconds_to_incident() <= 123


@pytest.mark.parametrize("frames", [WARM_UPS[0], COMPILES[0]])
def test_slow_work_that_has_ended_does_not_delay_the_next_stall(frames):
    world = serving_in(frames).run(10).show("0.32-busy").decode().run(3).show("0.32-rank1-stuck")
    for rank in (0, 1):
        world.worker(rank).cpu_per_second = 1.0
    assert world.seconds_to_incident() <= 23

"""What frames mean: in a running process, in a traceback, and to a reader."""

from enum import StrEnum
from functools import cache

from vllm_watchdog.knowledge.data_files import FOLDER
from vllm_watchdog.knowledge.frame_patterns import FramePatterns


class InStack(StrEnum):
    """The keys of stack_frames.toml, which describes them."""

    WORKER = "worker"
    ENGINE = "engine"
    API = "api"
    V0_WORKER = "v0_worker"
    IDLE = "idle"
    UTILITY = "utility"
    STEP = "step"
    START = "start"
    BUILDING = "building"
    COMPILING = "compiling"
    TUNING = "tuning"
    WARMING_UP = "warming_up"
    INTERRUPTS_WAIT = "interrupts_wait"
    WAITING_FOR_LOCK = "waiting_for_lock"
    WAITING_FOR_DEVICE = "waiting_for_device"
    WAITING_FOR_PEERS = "waiting_for_peers"
    WAITING_FOR_WORKERS = "waiting_for_workers"
    LOADING = "loading"
    LOOP_PART = "loop_part"
    RUNS_MODEL = "runs_model"
    SIGNALS_STEPS = "signals_steps"
    INPUT_THREAD = "input_thread"
    OUTPUT_THREAD = "output_thread"
    AWAITS_WORK = "awaits_work"
    POOL_THREAD = "pool_thread"
    POOL_WORK = "pool_work"
    SIDE_JOB = "side_job"
    EXECUTOR = "executor"
    EVENT_LOOP = "event_loop"


class InTraceback(StrEnum):
    """The keys of traceback_frames.toml, which describes them."""

    FATAL = "fatal"
    SURVIVABLE = "survivable"
    CLIENT = "client"
    STARTUP = "startup"
    SERVING = "serving"
    REQUEST = "request"
    BACKGROUND = "background"
    RANK_CODE = "rank_code"
    RELAY = "relay"
    WEIGHTS = "weights"
    CONFIG = "config"
    MODEL_STEP = "model_step"
    WORKER_CALL = "worker_call"
    WORKER = "worker"
    ENGINE = "engine"
    FRONT_END = "front_end"
    HELD_UP = "held_up"


class OnHost(StrEnum):
    """The keys of host_frames.toml, which describes them."""

    FILE = "file"
    SOCKET = "socket"
    LOCK = "lock"
    SUBPROCESS = "subprocess"
    BETWEEN_RANKS = "between_ranks"
    RUNS_KERNELS = "runs_kernels"
    HOUSEKEEPING = "housekeeping"
    CPU_BUILD = "cpu_build"
    NATIVE_DRIVER = "native_driver"
    NATIVE_FILE = "native_file"


class Folded(StrEnum):
    """The keys of folded_frames.toml, which describes them."""

    WRAPPER = "wrapper"
    LIBRARY = "library"
    RUNNER = "runner"


@cache
def stack_frames() -> FramePatterns[InStack]:
    return FramePatterns(FOLDER / "stack_frames.toml", InStack)


@cache
def traceback_frames() -> FramePatterns[InTraceback]:
    return FramePatterns(FOLDER / "traceback_frames.toml", InTraceback)


@cache
def host_frames() -> FramePatterns[OnHost]:
    return FramePatterns(FOLDER / "host_frames.toml", OnHost)


@cache
def folded_frames() -> FramePatterns[Folded]:
    return FramePatterns(FOLDER / "folded_frames.toml", Folded)

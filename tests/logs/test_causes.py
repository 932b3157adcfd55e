import random

import pytest

from tests.logs.reading import (
    EXPECTED,
    ILLEGAL,
    PEER_LOST,
    engine_start,
    error,
    fault,
    lines_of,
    record,
    recorded,
    started,
    story_of,
    times_out,
    traceback,
    verdict_of,
    worker_dies,
    worker_raises,
)
from vllm_watchdog.diagnosis.from_log.cause import only_consequences, root_cause
from vllm_watchdog.diagnosis.from_log.story import LogStory, absorb, forget_failures
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.logs.reader import LogReader

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.mark.parametrize("name", EXPECTED)
def test_no_prefix_of_a_recorded_log_names_a_wrong_rank(name):
    reader, story, named = LogReader(load_catalogue(), "live"), LogStory(), set()
    for line in lines_of(name):
        story = absorb(story, reader.feed(f"{line}\n".encode()) + reader.pause())
        if finding := root_cause(story):
            named.add((finding.kind, finding.culprit and finding.culprit.rank))
    assert named == (set() if name in ("stopped", "weights-never-open") else {EXPECTED[name][1:3]})


def test_the_story_has_what_the_live_watchdog_reads():
    story = story_of(recorded("stopped"))
    assert (story.step, story.ready, story.stop_requested, story.fatal) == ("serve", True, True, ())
    assert [(rank, each.pid) for rank, each in story.rank_map.ranked()] == [(0, 29997), (1, 29998)]
    assert story.rank_map.world_size == 2
    starting = story_of(recorded("weights-never-open"))
    assert (starting.step, starting.ready, starting.last_milestone.line) == ("weights", False, 33)
    crashed = story_of(recorded("worker-killed"))
    assert (crashed.stop_requested, bool(crashed.fatal), only_consequences(crashed)) == (False, True, True)
    assert root_cause(crashed).culprit.pid == 5060
    assert root_cause(forget_failures(crashed)) is None


def test_waiting_is_neither_a_milestone_nor_a_failure():
    waits = [record("Waiting for 1 local, 0 remote core engine proc(s) to start.")] * 3
    story = story_of(
        [*engine_start(), *waits, record("No available shared memory broadcast block found in 60 seconds")]
    )
    assert (story.milestones, root_cause(story)) == (1, None)


def test_a_survivor_that_speaks_first_is_not_blamed():
    log = [*started(), *worker_raises("Worker_TP0 pid=8", PEER_LOST)]
    assert fault(log) == ("collective_error", None)
    assert only_consequences(story_of(log))
    assert fault([*log, *worker_dies(1)]) == ("worker_died", 1)
    assert fault([*log, *worker_dies(0, -6)]) == ("collective_error", None)


def test_an_unknown_error_in_a_survivor_does_not_outrank_the_death_before_it():
    assert fault([*started(), *worker_dies(1), *worker_raises("Worker_TP0 pid=8", "KeyError: 3")]) == ("worker_died", 1)


@pytest.mark.parametrize(
    ("sizes", "who", "rank"),
    [
        ({"tp": 2, "pp": 2}, "Worker_PP1_TP1 pid=9", 3),
        ({"tp": 4, "dp": 2}, "Worker_DP1_TP2_EP6 pid=9", 6),
        ({"tp": 2, "pp": 2, "dp": 2}, "Worker_DP1_PP1_TP0 pid=9", 6),
        ({"tp": 1, "dp": 2}, "EngineCore_DP1 pid=9", 1),
        ({"tp": 4}, "VllmWorker rank=2 pid=9", 2),
        ({"tp": 4, "dp": 2}, "VllmWorker rank=2 pid=9", None),
        ({"tp": 2, "pp": 2}, "VllmWorker TP1 pid=9", None),
        ({"tp": 2, "engine": "an"}, "VllmWorkerProcess pid=9", 1),
        ({"tp": 4, "engine": "an"}, "VllmWorkerProcess pid=9", None),
    ],
)
def test_a_title_gives_the_global_rank_or_none(sizes, who, rank):
    assert fault([*started(**sizes), *worker_raises(who, OOM)]) == ("device_oom", rank)


def test_a_pipeline_stage_gives_no_rank_when_the_sizes_were_not_pasted():
    assert fault(worker_raises("Worker_PP1_TP1 pid=9", OOM)) == ("device_oom", None)


def test_a_fault_in_the_scheduler_is_not_the_ranks_that_shares_its_process():
    joined = record("rank 0 in world size 1 is assigned as TP rank 0", "EngineCore pid=5")
    failure = traceback("KeyError: 3", "vllm/v1/engine/core.py:run_engine_core", "vllm/v1/core/scheduler.py:schedule")
    assert fault([joined, *started(tp=1), *error(failure, "EngineCore pid=5")]) == ("engine_exception", None)


def test_a_dead_workers_index_counts_within_its_engine():
    assert fault([*started(tp=4, dp=2), *worker_dies(1, who="EngineCore_DP1 pid=5")]) == ("worker_died", 5)


def test_a_fault_on_every_rank_names_none():
    log = [*started(), *worker_raises("Worker_TP0 pid=8", OOM), *worker_raises("Worker_TP1 pid=9", OOM)]
    assert fault(log) == ("device_oom", None)


def test_a_line_that_ray_folded_names_none():
    *rows, last = worker_raises("Worker_TP1 pid=9", OOM)
    assert fault([*started(), *rows, f"{last} [repeated 3x across cluster]"]) == ("device_oom", None)


@pytest.mark.parametrize(("address", "rank"), [("192.0.2.8", 2), ("192.0.2.9", None)])
def test_a_pid_on_one_node_says_nothing_about_another(address, rank):
    log = [
        record("rank 2 in world size 4 is assigned as TP rank 2", "RayWorkerWrapper pid=70, ip=192.0.2.8"),
        "(raylet) A worker died or was killed while executing a task by an unexpected system error. "
        f"Worker IP address: {address} Worker port: 1 Worker PID: 70 The process is killed by SIGKILL by OOM killer",
    ]
    assert fault(log) == ("worker_died", rank)


@pytest.mark.parametrize("seed", range(10))
def test_the_rank_behind_in_its_group_is_named_and_no_other_on_the_way(seed):
    rng = random.Random(seed)
    late = rng.randrange(8)
    log = started(tp=4, pp=2)
    for rank in rng.sample(range(8), 8):
        log += times_out(rank, 10 + 40 * (rank // 4) - (rank == late), group=rank // 4)
        culprit = root_cause(story_of(log)).culprit
        assert culprit is None or culprit.rank == late
    assert fault(log) == ("collective_timeout", late)


def test_the_one_silent_rank_is_named_only_when_the_log_is_over():
    log = [*started(tp=4), *times_out(0, 10), *times_out(1, 10), *times_out(3, 10)]
    assert root_cause(story_of(log)).culprit is None
    assert fault(log) == ("collective_timeout", 2)
    assert fault([*log, *times_out(2, 10)]) == ("collective_timeout", None)


def test_a_collective_call_that_fails_on_one_rank_and_leaves_the_rest_waiting_names_it():
    log = [*started(tp=4), *worker_raises("Worker_TP2 pid=9", "RuntimeError: HCCL function error: code is 7")]
    timeout = traceback("TimeoutError: RPC call to execute_model timed out.", "core.py:run_engine_core")
    assert fault(log) == ("collective_error", None)
    assert fault([*log, *error(timeout, "EngineCore pid=5")]) == ("collective_error", 2)


@pytest.mark.parametrize(
    ("exception", "kind"),
    [
        ("DistBackendError: NCCL error in: a.hpp\nLast error:\nCuda failure 2 'out of memory'", "device_oom"),
        (
            "DistBackendError: NCCL error in: a.hpp\nLast error:\nError while creating shared memory segment",
            "shm_exhausted",
        ),
        (f"RuntimeError: Worker failed with error '{ILLEGAL}'", "illegal_memory_access"),
        (
            "RuntimeError: CUDA error: invalid argument\nCompile with X to enable device-side assertions.",
            "device_error",
        ),
    ],
)
def test_a_wrapper_gives_way_to_what_it_holds(exception, kind):
    assert fault(worker_raises("Worker_TP1 pid=9", exception))[0] == kind


def test_rays_wrapper_gives_way_to_the_exception_inside():
    inner = traceback("KeyError: 'w1'", "vllm/model_executor/models/m.py:load_weights")[1:]
    outer = traceback("ray.exceptions.RayTaskError(KeyError): ray::W.execute_method()", "core.py:run_engine_core")
    incident = verdict_of(error([*outer, *inner])).incident
    assert (incident.kind, incident.evidence[0].text) == ("weight_load_error", "KeyError: 'w1'")


def test_the_kernels_log_explains_what_came_before_it():
    joined = record("rank 1 in world size 2 is assigned as TP rank 1", "Worker pid=9")
    killer = "[812.000001] Memory cgroup out of memory: Killed process 9 (VLLM::Worker_TP) total-vm:1kB"
    assert fault([joined, *started(), *worker_dies(1), killer]) == ("host_oom", 1)
    xid = "[812.000001] NVRM: Xid (PCI:0000:3b:00): 79, pid=9, name=python3, GPU has fallen off the bus."
    launch = worker_raises("Worker_TP1 pid=9", "RuntimeError: CUDA error: unspecified launch failure")
    assert fault([joined, *started(), *launch, xid]) == ("hardware_fault", 1)


def test_advice_names_the_missing_interface_beside_those_that_exist():
    failure = worker_raises("Worker pid=9", "RuntimeError: ifa != nullptr. Unable to find address for: eth7")
    advice = verdict_of(["2: ens3: <BROADCAST,MULTICAST,UP> mtu 1500", *failure]).incident.advice
    assert "names eth7" in advice[0]
    assert advice[1].endswith("exist: ens3.")
    assert not any("{" in sentence for sentence in verdict_of(failure).incident.advice)


def test_a_crash_loop_reports_its_last_failure_with_one_fingerprint():
    def life(pid):
        return [record("vLLM API server version 0.11.2"), *started(), *worker_raises(f"Worker_TP1 pid={pid}", OOM)]

    once, twice = verdict_of(life(9)), verdict_of([*life(9), *life(19), *life(29)[:3]])
    assert (twice.incident.culprit.pid, twice.incident.fingerprint) == (19, once.incident.fingerprint)
    assert twice.summary.endswith("started again afterwards.")

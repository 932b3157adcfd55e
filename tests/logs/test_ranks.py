"""Which rank a log's numbers mean, where there are several engines."""

import pytest

from tests.logs.reading import ILLEGAL, engine_start, error, fault, record, started, traceback, verdict_of

FAILS = traceback(f"RuntimeError: {ILLEGAL}", "vllm/v1/worker/gpu_model_runner.py:execute_model")


def joins(world, rank, pid):
    return record(f"world_size={world} rank={rank} local_rank=0 distributed_init_method=tcp://a:1", f"Worker pid={pid}")


@pytest.mark.parametrize(
    ("tp", "earlier", "prefix", "rank"),
    [
        (2, [], "(Worker_DP1_TP1 pid=203) [rank1]:", 3),
        (2, [], "(Worker_DP1_TP1 pid=203) [rank3]:", 3),
        (2, [], "(Worker_DP1_TP1 pid=203) [rank2]:", None),  # they conflict
        (2, [], "(Worker_DP0_TP1 pid=203) [rank3]:", None),
        (2, [], "(Worker_TP1 pid=203) [rank1]:", None),  # of either engine of a dense model
        (2, [joins(2, 1, 203)], "[rank1]:", None),
        (2, [joins(4, 1, 203)], "[rank1]:", 1),  # the engines share one world
        (2, [joins(4, 3, 203)], "(Worker pid=203)", 3),
        (2, [record("Starting to load model m...", "Worker_DP0_TP0 pid=200")], "[rank1]:", 1),
        (2, [], "[rank3]:", 3),
        (1, [], "(EngineCore_DP1 pid=203) [rank0]:", 1),
        (1, [], "[rank0]:", None),
    ],
)
def test_torchs_number_is_global_only_where_the_engines_share_a_world(tp, earlier, prefix, rank):
    log = [*started(tp=tp, dp=2), *earlier, *(f"{prefix} {row}" for row in FAILS)]
    assert fault(log) == ("illegal_memory_access", rank)


def test_a_second_engines_prefix_outweighs_a_dense_engines_own_sizes():
    log = [*started(tp=2, dp=1), f"(EngineCore_DP1 pid=7) {engine_start()[0]}", *error(FAILS, "Worker_TP1 pid=203")]
    culprit = verdict_of(log).incident.culprit
    assert (culprit.rank, culprit.pid) == (None, 203)


def test_rays_executor_counts_within_its_engine():
    died = error(["RayWorkerProc rank=[1] died unexpectedly, shutting down executor."], "EngineCore_DP1 pid=7")
    culprit = verdict_of([*started(tp=2, dp=2), *died]).incident.culprit
    assert (culprit.rank, culprit.pid) == (3, None)

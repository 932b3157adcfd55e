"""What real CUDA and NCCL say when they fail, and NCCL's Flight Recorder. These have no simulated twin."""

import sys
from pathlib import Path

import pytest

from tests.logs.reading import diagnose_logs
from tests.support.programs import Program
from vllm_collectors.devices.flight_recorder import flight_records
from vllm_collectors.observations import FlightRecord, Life
from vllm_collectors.system import procfs
from vllm_collectors.system.commands import Commands
from vllm_collectors.system.server_files import ServerFiles

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.fixture
def job(tmp_path, cleanup, records, request):
    def start(fault, rank=0, **env):
        argv = [sys.executable, Path(__file__).with_name("failing_job.py"), fault, tmp_path / "store", rank]
        environ = {"NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "lo", **env}
        program = cleanup(Program(argv, tmp_path / f"rank{rank}.log", environ))
        request.addfinalizer(lambda: records.keep_log(program))
        return program

    return start


@pytest.mark.parametrize(
    ("fault", "ranks", "env", "kind"),
    [
        pytest.param("out_of_memory", 1, {}, "device_oom", id="out_of_memory"),
        pytest.param("bad_index", 1, {}, "device_assert", id="bad_index"),
        pytest.param("no_gpu", 1, {"CUDA_VISIBLE_DEVICES": ""}, "device_error", id="no_gpu"),
        pytest.param("same_gpu", 2, {}, "config_error", id="same_gpu"),
        pytest.param(
            "late_collective", 1, {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}, "collective_timeout", id="late"
        ),
    ],
)
def test_a_real_error_is_diagnosed(job, fault, ranks, env, kind):
    programs = [job(fault, rank, **env) for rank in range(ranks)]
    assert all(program.process.wait(50) for program in programs)
    incident = diagnose_logs([programs[0].log]).incident
    assert incident, programs[0].output()
    print(f"\n  {incident.kind}: {incident.summary}")
    assert incident.kind == kind


def test_nccl_writes_a_dump_when_its_pipe_is_asked(job, tmp_path, records):
    env = {
        "TORCH_FR_BUFFER_SIZE": "100",
        "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/trace_",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": f"{tmp_path}/pipe_",
    }
    program = job("wait_to_be_asked", **env)
    program.printed("collectives were entered")
    files = ServerFiles(Life(program.pid, procfs.stat(program.pid).start_ticks))
    found = list(flight_records(files, env, [0], 1, Commands()))
    for dump in tmp_path.glob("trace_*"):
        (records.folder / dump.name).write_bytes(dump.read_bytes())
    assert found == [FlightRecord(rank=0, last_collectives={"0": (3, "nccl:broadcast")})]
    assert program.process.poll() is None

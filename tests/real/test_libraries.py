"""Real output of PyTorch's Flight Recorder and of oneCCL."""

import json
import sys

import pytest

from tests.real.vllm import FAULT_CODE, extras, program
from tests.support.programs import Program, cli
from vllm_collectors.devices.flight_recorder import flight_records
from vllm_collectors.observations import Life
from vllm_collectors.system import procfs
from vllm_collectors.system.commands import Commands
from vllm_collectors.system.server_files import ServerFiles
from vllm_watchdog.diagnosis.blame.witnesses import late_rank

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(300)]


@pytest.mark.short
def test_dumps_of_a_gloo_job_name_the_late_rank(tmp_path, cleanup):
    env = {"TORCH_FR_BUFFER_SIZE": "100", "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/trace_", "GLOO_SOCKET_IFNAME": "lo"}
    job = [program("python"), FAULT_CODE / "late_rank.py", env["TORCH_FR_DUMP_TEMP_FILE"]]
    ranks = [cleanup(Program([*job, rank], tmp_path / f"{rank}.log", env)) for rank in range(3)]
    for rank in ranks:
        rank.printed("dumped")
    files = ServerFiles(Life(ranks[0].pid, procfs.stat(ranks[0].pid).start_ticks))
    rank, text, is_whole_world = late_rank(list(flight_records(files, env, range(3), 3, Commands())))
    print(f"\n  {text}")
    assert (rank, is_whole_world) == (1, True)


def test_a_real_oneccl_error_is_diagnosed(tmp_path):
    library = next(extras().rglob("libccl.so.1"))
    fail = f"import ctypes; ctypes.CDLL({str(library)!r})._ZN3ccl6detail11environment8instanceEv()"
    options = ["--listen", "127.0.0.1:0", "--state-dir", tmp_path]
    done = cli("run", *options, "--", sys.executable, "-c", fail, env={"CCL_WORKER_COUNT": "0"}, cwd=tmp_path)
    [record] = tmp_path.glob("incidents/*.json")
    incident = json.loads(record.read_text())["incident"]
    print(f"\n  {incident['kind']}: {incident['summary']}")
    assert (done.returncode, incident["kind"]) in [(134, "collective_error"), (134, "config_error")]
    assert "CCL_ERROR" in incident["evidence"][0]["text"]

import os
import socket
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.waiting import wait_for
from vllm_collectors.devices import core_dumps
from vllm_collectors.observations import Attachment, Life, Problem, Process, ProcessTable, Role, Runtime
from vllm_collectors.processes.table import Invocation
from vllm_collectors.system import procfs

ARMED = {
    "CUDA_ENABLE_USER_TRIGGERED_COREDUMP": "1",
    "CUDA_COREDUMP_GENERATION_FLAGS": "skip_global_memory,skip_abort",
}
HOST = socket.gethostname()


@pytest.fixture
def rank(tmp_path, cleanup, monkeypatch):
    """A process that knows itself as pid 7, and whose own variables are gone, as after taking a title."""
    monkeypatch.setattr(core_dumps, "_SETTLED_AFTER", 0)
    child = cleanup(subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=tmp_path, env={"PATH": os.environ["PATH"]}))
    life = Life(child.pid, procfs.stat(child.pid).start_ticks)
    process = Process(pid=life.pid, start_ticks=life.start_ticks, own_pid=7, role=Role.WORKER, rank=0)
    table = ProcessTable(at=0, life=life, processes=(replace(process, runtime=Runtime.CUDA),))

    def start(environ, pipe=f"corepipe.cuda.{HOST}.7"):
        os.mkfifo(tmp_path / pipe)
        reader = cleanup(open(os.open(tmp_path / pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0))  # noqa: SIM115
        collector = core_dumps.CoreDumpCollector(lambda: table, lambda: Invocation(life, (), environ))
        return SimpleNamespace(collector=collector, heard=lambda: reader.read(9), pid=life.pid)

    return start


def test_a_rank_is_asked_once_and_is_busy_until_its_dump_is_written(rank, tmp_path):
    armed = rank(ARMED)
    assert (list(armed.collector.collect()), armed.heard()) == ([], b"")
    armed.collector.ask()
    note = next(asking := armed.collector.collect())
    assert (armed.heard(), armed.collector.is_busy) == (b"1", True)
    for words in (f"{tmp_path}/core_TIME_{HOST}_7.nvcudmp", "info cuda kernels", "prompts"):
        assert words in note.text
    (tmp_path / f"core_1800000000_{HOST}_7.nvcudmp").write_text("a dump")
    assert (list(asking), armed.collector.is_busy) == ([], False)
    assert (list(armed.collector.collect()), armed.heard()) == ([], b"")


def test_a_rank_that_still_serves_is_not_asked(rank):
    armed = rank(ARMED)
    armed.collector.ask(spared=frozenset({armed.pid}))
    assert "No CUDA core dump was asked for" in next(armed.collector.collect()).text
    assert armed.heard() == b""


def test_a_chosen_pipe_is_found_and_a_dump_that_never_comes_is_not_awaited_for_good(rank, tmp_path, monkeypatch):
    monkeypatch.setattr(core_dumps, "PATIENCE_SECONDS", 0.3)
    environ = {**ARMED, "CUDA_COREDUMP_PIPE": f"{tmp_path}/ask_%h.%p.%t"}
    armed, neighbour = rank(environ, f"ask_{HOST}.7.1800000000"), rank(environ, "ask_other-pod.7.1900000000")
    armed.collector.ask()
    wait_for(lambda: not armed.collector.is_busy, "its deadline")
    list(armed.collector.collect())
    assert (armed.heard(), neighbour.heard()) == (b"1", b"")


@pytest.mark.parametrize(
    ("environ", "reason"),
    [
        ({}, "CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1"),
        ({**ARMED, "CUDA_COREDUMP_GENERATION_FLAGS": "skip_global_memory"}, "would end the rank"),
        ({**ARMED, "CUDA_MPS_PIPE_DIRECTORY": "/mps"}, "under MPS"),
        ({**ARMED, "CUDA_COREDUMP_PIPE": "plain"}, "no such pipe"),
    ],
)
def test_a_rank_that_is_not_set_up_is_left_alone_and_the_reason_is_given(rank, tmp_path, environ, reason):
    (tmp_path / "plain").touch()
    unarmed = rank(environ)
    unarmed.collector.ask()
    said = {type(each): reason in each.text for each in unarmed.collector.collect()}
    assert said == {Attachment: True, Problem: True}
    assert (unarmed.heard(), (tmp_path / "plain").read_text(), unarmed.collector.is_busy) == (b"", "", False)

import io
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.programs import StandIn, cli
from tests.support.waiting import need_program, wait_for
from vllm_collectors.devices.core_dumps import CoreDumpCollector
from vllm_collectors.observations import DeviceReadings, Life
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.live import watcher as watching
from vllm_watchdog.live.intake import Intake
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.node.one_server import OneServerAgent
from vllm_watchdog.privacy.redaction import Redactor
from vllm_watchdog.verdict import Confidence, Incident, Kind, Phase, Side, State


@pytest.fixture
def on_cuda(tmp_path, cleanup):
    """Starts a stand-in whose processes have loaded a library with the driver's name."""
    need_program("cc")
    source = Path(__file__).parents[1] / "collectors/fake_nvml.c"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / name, source], check=True)
    return lambda **env: cleanup(StandIn(tmp_path / "server", env={"LD_PRELOAD": f"{tmp_path}/libcuda.so.1", **env}))


def test_readings_of_another_life_are_dropped():
    intake, ours = Intake(load_catalogue(()), Redactor(())), DeviceReadings(at=1, life=Life(5, 5), devices=())
    for readings in (ours, replace(ours, life=Life(5, 6))):
        intake.add(readings, ours.life)
    assert intake.take().devices == (ours,)


def test_doctor_finds_the_ranks_gpus_and_says_why_no_core_dump_would_be_asked_for(on_cuda, tmp_path):
    server = on_cuda()
    for rank in (0, 1):
        (tmp_path / f"pid{rank}").write_text(str(server.titled(f"VLLM::Worker_TP{rank}")))
    env = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML": str(tmp_path)}

    def has_both_lines():  # on a busy machine one look can end before NVML has answered
        text = cli("doctor", "--pid", server.pid, "--state-dir", tmp_path / "state", "--cuda-core-dump", env=env).stdout
        return "ok   devices" in text and "FIX  core_dump     --cuda-core-dump will ask for nothing" in text

    wait_for(has_both_lines, "doctor's lines")


def test_a_peer_dumps_only_for_a_stall_on_the_devices(on_cuda, watch, tmp_path, cleanup):
    server = on_cuda(
        CUDA_ENABLE_USER_TRIGGERED_COREDUMP="1",
        CUDA_COREDUMP_GENERATION_FLAGS="skip_abort",
        CUDA_COREDUMP_PIPE=f"{tmp_path}/ask.%p",
    )
    pipes = []
    for rank in (0, 1):
        os.mkfifo(path := tmp_path / f"ask.{server.titled(f'VLLM::Worker_TP{rank}')}")
        pipes.append(cleanup(io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK))))
    willing, unwilling = watch(server, "--cuda-core-dump"), watch(server, name="unwilling")
    for each in (willing, unwilling):
        each.reaches("idle")
    wait_for(lambda: willing.dump()["manifest.json"].count(b"No rank is known to use CUDA") == 0, "the ranks")
    (server.faults / "rank1").write_text("sleep")  # an engine that is well would be spared
    server.generate()
    willing.reaches("suspect", "stalled")
    unwilling.get("/observations?stall=a&on_devices=true").raise_for_status()
    willing.get("/observations?stall=a").raise_for_status()
    for each in (willing, unwilling):
        assert "attachments/cuda-core-dump.txt" not in each.dump()
    assert [pipe.read(9) for pipe in pipes] == [b"", b""]
    for _ in range(2):
        willing.get("/observations?stall=a&on_devices=true").raise_for_status()
    note = wait_for(lambda: willing.dump().get("attachments/cuda-core-dump.txt"), "the attachment")
    assert (note.count(b"was asked"), [pipe.read(9) for pipe in pipes]) == (2, [b"1", b"1"])


@pytest.mark.parametrize(
    ("state", "side", "is_saved", "asks"),
    [
        (State.STALLED, Side.DEVICE, True, 1),
        (State.STALLED, Side.DEVICE, False, 0),
        (State.STALLED, Side.HOST, True, 0),
        (State.STALLED, None, True, 0),
        (State.CRASHED, Side.DEVICE, True, 0),
    ],
)
def test_a_dump_follows_the_bundle_of_a_stall_on_the_devices_and_delays_a_restart(
    tmp_path, monkeypatch, state, side, is_saved, asks
):
    asked, ask = [], CoreDumpCollector.ask
    monkeypatch.setattr(CoreDumpCollector, "ask", lambda self, spared: asked.append(ask(self, spared)))
    monkeypatch.setattr(watching.Watcher, "start", lambda _: None)
    agent = OneServerAgent(Settings(pid=os.getpid(), state_dir=tmp_path, cuda_core_dump=True), io.StringIO())
    agent.turn(0.0)
    watcher = agent.shown.watcher
    monkeypatch.setattr(watcher.archive, "is_saved", lambda _: is_saved)
    incident = Incident(
        id="a",
        fingerprint="f",
        kind=Kind.ENGINE_STALL,
        phase=Phase.SERVING,
        summary="",
        side=side,
        confidence=Confidence.LIKELY,
    )
    before = watcher.loop.snapshot
    verdict = replace(before.verdict, state=state, incident=incident)
    watcher.loop.snapshot = replace(before, outcome=replace(before.outcome, verdict=verdict))
    for _ in range(2):
        assert watcher._is_evidence_safe("a") is (is_saved and not asks)
        watcher._gather_once_saved(watcher.loop.snapshot)
    assert len(asked) == asks
    monkeypatch.setattr("vllm_collectors.devices.core_dumps.PATIENCE_SECONDS", 0)
    assert watcher._is_evidence_safe("a") is is_saved

"""Real vLLM on real Ray."""

import pytest

from tests.real.judging import caught, resolves
from tests.real.ray import Ray
from tests.real.vllm import Vllm
from tests.support.private import in_private

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


@in_private
def test_a_stuck_actor_is_named_and_an_error_in_its_own_file_is_diagnosed(tmp_path, cleanup, watch):
    ray = cleanup(Ray(tmp_path))
    server = cleanup(Vllm(tmp_path / "vllm", "--distributed-executor-backend", "ray", env=ray.environ))
    watchdog = watch(server)
    server.wait_until_ready()
    workers = [each for each in watchdog.reaches("idle")["processes"] if each["role"] == "worker"]
    assert [each["rank"] for each in workers] == [0, 1]
    assert not {each["pid"] for each in workers} & {each.pid for each in server.descendants()}
    assert watchdog.incidents() == []

    with server.fault("rank1"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_stall", rank=1, pid=workers[1]["pid"], within=25)
    resolves(watchdog, incident)

    watchdog.reaches("idle")
    with server.fault("rank1", "raise"):
        server.send_and_forget()
        incident = caught(watchdog, "engine_exception", rank=1, within=5)
    assert "/logs/worker-" in incident["evidence"][0]["file"]
    assert "told this rank to fail" not in server.output()

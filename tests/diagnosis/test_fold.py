import random

import pytest

from tests.diagnosis.soak import live_healthily
from tests.diagnosis.world import World
from vllm_watchdog.codec import from_json, to_json
from vllm_watchdog.diagnosis.fold import step
from vllm_watchdog.diagnosis.memory import Inherited, Memory
from vllm_watchdog.evidence.capture import Tick


@pytest.mark.parametrize("seed", range(4))
def test_an_hour_of_healthy_life_opens_no_incident_and_the_memory_stays_small(seed):
    world = World(has_metrics=seed % 2 == 0).run(5)
    live_healthily(world, random.Random(seed), 3600)
    assert not world.incidents
    assert len(to_json(world.memory)) < 20_000


def test_a_stored_memory_and_tick_give_the_same_verdict_at_every_step_of_a_hang():
    world = World().run(5).decode().run(5).show("0.32-rank1-stuck")
    for _ in range(60):
        stored = to_json(world.memory)
        verdict = world.tick()
        tick = from_json(Tick, to_json(world.last_tick))
        assert step(from_json(Memory, stored), tick.seen, tick.now)[1] == verdict
    assert verdict.state == "stalled"


@pytest.mark.parametrize("still_hangs", [True, False])
def test_a_restarted_watcher_carries_on_or_closes_the_open_incident(still_hangs):
    world = World().run(10).show("0.32-rank1-stuck").run(30)
    incident = world.incident
    world.memory = Memory(inherited=Inherited(world.life, incident))
    (world if still_hangs else world.rest()).run(60)
    assert list(world.incidents) == [incident.id]
    assert (world.incident if still_hangs else world.memory.resolved).id == incident.id

import random

import pytest

from tests.diagnosis.soak import live_healthily
from tests.diagnosis.world import World
from vllm_watchdog.codec import to_json
from vllm_watchdog.diagnosis.inputs import Inherited


@pytest.mark.parametrize("seed", range(4))
def test_an_hour_of_healthy_life_opens_no_incident_and_the_memory_stays_small(seed):
    world = World(has_metrics=seed % 2 == 0).run(5)
    live_healthily(world, random.Random(seed), 3600)
    assert not world.incidents
    assert len(to_json(world.memory)) < 20_000


@pytest.mark.parametrize("still_hangs", [True, False])
def test_a_restarted_watcher_carries_on_or_closes_the_open_incident(still_hangs):
    world = World().run(10).show("0.32-rank1-stuck").run(30)
    incident = world.incident
    world.restart_watcher(Inherited(world.life, incident))
    (world if still_hangs else world.rest()).run(60)
    assert list(world.incidents) == [incident.id]
    assert (world.incident if still_hangs else world.memory.resolved).id == incident.id

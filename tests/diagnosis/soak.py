"""A healthy server's life, made up at random."""

from tests.diagnosis.stacks import COMPILING, IDLE_WORKER, IN_ALL_REDUCE, IN_FORWARD, IN_UTILITY_CALL, ON_DEVICE
from vllm_collectors.observations import Answer


def live_healthily(world, chance, seconds):
    until = world.now + seconds
    while world.now < until:
        chance.choices(_EPISODES, weights=[5, 5, 2, 3, 2, 1, 1, 0.5, 0.5])[0](world, chance)


def _idle(world, chance):
    world.rest().run(chance.expovariate(1 / 60))


def _decode(world, chance):
    world.decode()
    for _ in range(chance.randrange(1, 30)):
        for rank in range(world.launch.tensor_parallel):
            world.worker(rank).threads = chance.choice([IDLE_WORKER, IN_ALL_REDUCE, IN_FORWARD, ON_DEVICE])
        world.run(2)


def _long_prefill(world, chance):
    world.show("0.32-busy").gauges(running=1)
    world.prefilling.add(0)
    world.engine().writes_per_second = 3
    world.run(chance.uniform(5, 200))


def _slow_step(world, chance):
    """Up to the limit itself: one step that lasts longer is a stall by definition."""
    seconds = chance.choice([chance.uniform(1, 19), world.limits.stall_after - 1])
    world.decode().run(2).show("0.32-rank1-stuck").run(seconds).decode().run(3)


def _slow_compile(world, chance):
    world.decode().run(2).show("0.32-rank1-stuck").worker(1).threads = COMPILING
    world.worker(1).cpu_per_second = 1.0
    world.run(chance.uniform(20, 300)).worker(1).cpu_per_second = 0.0
    world.decode().run(3)


def _weight_update(world, chance):
    world.rest().run(2).engine().threads = IN_UTILITY_CALL
    world.run(chance.uniform(20, 400)).rest().run(4)


def _short_requests(world, chance):
    for _ in range(chance.randrange(20)):
        world.decode().run(1).rest().run(chance.uniform(0.5, 4))


def _slow_port(world, chance):
    world.decode().answer = Answer.TIMEOUT
    world.run(chance.uniform(1, 18)).answer = Answer.OK
    world.run(2)


def _watchdog_starved(world, chance):
    world.now += chance.uniform(4, 120)


_EPISODES = [
    _idle,
    _decode,
    _long_prefill,
    _slow_step,
    _short_requests,
    _slow_port,
    _watchdog_starved,
    _slow_compile,
    _weight_update,
]

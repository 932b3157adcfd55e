"""The kernels' part, played by the simulated device, so that all the rest runs without a GPU."""

from tests.gpu.kernels import DEADLINE_SECONDS, Kernels
from tests.support.device.driver import Driver, Work


class SimulatedKernels(Kernels):
    def __init__(self, rank):
        self._driver = Driver(rank)

    def step(self):
        self._driver.launch(Work.COMPUTE)

    def launch_small(self):
        self._driver.launch(Work.SPIN, 0)

    def spin(self):
        self._driver.launch(Work.SPIN, DEADLINE_SECONDS)

    def move_memory(self):
        self._driver.launch(Work.MOVE_MEMORY, DEADLINE_SECONDS)

    def write_astray(self):
        self._driver.launch(Work.STRAY_WRITE)

    def set_released(self, is_released):
        self._driver.set_released(is_released)

    def synchronize(self):
        self._driver.synchronize()

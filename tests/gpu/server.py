"""The demo's stand-in for vLLM, with workers that launch kernels: simulated ones if there is a board.

FAULTS/next/<N> names what that rank does in the next step, when the folder becomes FAULTS/orders.
Removing it from there releases the rank.
"""

import os
import sys
import threading
import time
from pathlib import Path

from vllm_watchdog.commands.demo import stand_in

READY = "The kernels are ready."
_MORE_THAN_A_QUEUE_HOLDS = 20_000


def load_kernels(rank):
    if "SIMULATED_BOARD" in os.environ:
        from tests.gpu.simulated_kernels import SimulatedKernels

        return SimulatedKernels(rank)
    from tests.gpu.cuda_kernels import CudaKernels

    return CudaKernels()


class Engine(stand_in.Engine):
    def __init__(self, size, api):
        super().__init__(size, api)
        self.faults = Path(sys.argv[sys.argv.index("--faults") + 1])

    def _process_engine_step(self):
        # Between two steps, so that every rank gets its order in the same one.
        if (self.faults / "next").exists():
            (self.faults / "next").rename(self.faults / "orders")
        super()._process_engine_step()


class Worker(stand_in.Worker):
    def __init__(self, rank, faults, channels):
        super().__init__(rank, faults, channels)
        self.order_file = faults / "orders" / str(rank)
        self.kernels = load_kernels(rank)
        stand_in.say(f"Worker_TP{rank}", READY)

    def forward(self):
        self.kernels.step()
        if order := self.take_order():
            order()
        self.kernels.synchronize()
        super().forward()

    def take_order(self):
        try:
            name = self.order_file.read_text()
        except FileNotFoundError:
            return None
        if name == "lock":
            return self.wait_on_a_lock
        self.kernels.set_released(False)
        threading.Thread(target=self.release_when_told, daemon=True).start()
        return {
            "spin": self.kernels.spin,
            "fill_queue": self.fill_queue,
            "move_memory": self.kernels.move_memory,
            "write_astray": self.kernels.write_astray,
        }[name]

    def release_when_told(self):
        while self.order_file.exists():
            time.sleep(0.1)
        self.kernels.set_released(True)

    def wait_on_a_lock(self):
        """With no thread to release it: a host that waits for another thread may be waiting for the device."""
        while self.order_file.exists():
            threading.Event().wait(1)

    def fill_queue(self):
        self.kernels.spin()
        for _ in range(_MORE_THAN_A_QUEUE_HOLDS):
            self.kernels.launch_small()


if __name__ == "__main__":
    # The stand-in starts its children from its own file and without site-packages. These need this file, and torch.
    stand_in.__file__, stand_in.Engine, stand_in.Worker = os.path.realpath(__file__), Engine, Worker
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[1:])
    stand_in.main()

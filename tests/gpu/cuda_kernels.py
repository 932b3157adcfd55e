"""The real kernels: the only part of these tests that needs a GPU. Each one ends by itself."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from tests.gpu.kernels import DEADLINE_SECONDS, Kernels

_NANOSECONDS = tl.constexpr(DEADLINE_SECONDS * 10**9)
_BLOCK = tl.constexpr(4096)
_SLICE = tl.constexpr(1 << 21)  # floats for each multiprocessor: together they far outgrow the cache


@triton.jit
def spin_until_deadline(released, turns):
    began = globaltimer()
    count = 0
    while (globaltimer() - began < _NANOSECONDS) & (tl.load(released, volatile=True) == 0):
        count += 1
    tl.store(turns, count)


@triton.jit
def move_memory_until_deadline(released, memory):
    began = globaltimer()
    own = memory + tl.program_id(0) * _SLICE + tl.arange(0, _BLOCK)
    while (globaltimer() - began < _NANOSECONDS) & (tl.load(released, volatile=True) == 0):
        for start in range(0, _SLICE, _BLOCK):
            tl.store(own + start, tl.load(own + start) + 1)


@triton.jit(do_not_specialize=["distance"])
def write_at_a_distance(memory, distance):
    tl.store(memory + (distance.to(tl.int64) << 40), 1)


class CudaKernels(Kernels):
    def __init__(self):
        # With one block for each multiprocessor all run at once, so their deadlines do not add up.
        self._blocks = torch.cuda.get_device_properties(0).multi_processor_count
        self._memory = torch.zeros(self._blocks * _SLICE.value, device="cuda")
        self._word = torch.zeros(1, dtype=torch.int32, device="cuda")
        # In the host's memory, so that setting it needs no launch.
        self._released = torch.ones(1, dtype=torch.int32).pin_memory()
        # Compiles and module loads happen now, not in the middle of a fault.
        for launch in (self.step, self.launch_small, self.spin, self.move_memory):
            launch()
        write_at_a_distance[(1,)](self._word, 0)
        self.synchronize()

    def step(self):
        for _ in range(30):
            self._memory.add_(1)

    def launch_small(self):
        self._word.add_(1)

    def spin(self):
        spin_until_deadline[(1,)](self._released, self._word, num_warps=1)

    def move_memory(self):
        move_memory_until_deadline[(self._blocks,)](self._released, self._memory)

    def write_astray(self):
        write_at_a_distance[(1,)](self._word, 1)

    def set_released(self, is_released):
        self._released[0] = int(is_released)

    def synchronize(self):
        torch.cuda.synchronize()

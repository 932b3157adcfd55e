"""What the stand-in asks of a device. All but `synchronize` return at once, unless the launch queue is full."""

import abc

DEADLINE_SECONDS = 45


class Kernels(abc.ABC):
    @abc.abstractmethod
    def step(self):
        """A healthy step's work, which shows as memory traffic."""

    @abc.abstractmethod
    def launch_small(self):
        """Takes one place in the launch queue."""

    @abc.abstractmethod
    def spin(self):
        """Runs until it is released or DEADLINE_SECONDS have passed, with no memory traffic."""

    @abc.abstractmethod
    def move_memory(self):
        """The same, with memory traffic."""

    @abc.abstractmethod
    def write_astray(self):
        """An illegal access: from then on, calls raise RuntimeError."""

    @abc.abstractmethod
    def set_released(self, is_released):
        """Any thread may call it, at any time."""

    @abc.abstractmethod
    def synchronize(self):
        """Waits for all that was launched."""

"""Sets up the supervisor's child: its logging, its settings and the descriptors that it inherits."""

import logging
import os
import sys
from typing import TypeVar

from vllm_watchdog.config.settings import Settings
from vllm_watchdog.supervisor.handover import SETTINGS_VARIABLE

Shape = TypeVar("Shape", bound=Settings)


def take_over(shape: type[Shape]) -> tuple[Shape, list[int]]:
    """The settings and the descriptors that the supervisor has handed over."""
    logging.basicConfig(level=logging.WARNING, format="vllm-watchdog: %(message)s")
    logging.getLogger("vllm_watchdog").setLevel(logging.INFO)
    descriptors = [int(number) for number in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return shape.model_validate_json(os.environ.pop(SETTINGS_VARIABLE)), descriptors

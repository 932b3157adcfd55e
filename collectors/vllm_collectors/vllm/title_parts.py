"""What one process title says. It reads only text, so it works on any system."""

import re

from vllm_collectors.launchers.ray import TITLE_PREFIX, is_ray_engine, is_ray_worker
from vllm_collectors.observations import Role

# VLLM_PROCESS_NAME_PREFIX can replace "VLLM" with any text.
_TITLE = re.compile(r".*::(APIServer|EngineCore|Worker|DPCoordinator)((?:_[A-Z]*\d{1,5})*)")
_ROLES = {"APIServer": Role.API, "EngineCore": Role.ENGINE, "Worker": Role.WORKER, "DPCoordinator": Role.OTHER}


def role_in(title: str) -> Role | None:
    if title.startswith(TITLE_PREFIX):  # anyone's actor may be of a class called Worker
        return Role.WORKER if is_ray_worker(title) else Role.ENGINE if is_ray_engine(title) else None
    match = _TITLE.fullmatch(title)
    return _ROLES[match[1]] if match else None


def engine_number_in(title: str) -> int | None:
    """EngineCore_DP1 and, in older releases, EngineCore_1. A lone engine has no number."""
    number = re.search(r"_(?:DP)?(\d+)", title.rpartition("::")[2])
    return int(number[1]) if number else None

"""Replays a bundle's observations through the diagnosis."""

from pathlib import Path

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.verdict import Verdict


def is_bundle(path: Path) -> bool:
    return path.name.endswith((".tar.gz", ".tgz"))


def replay_bundle(path: Path) -> Verdict:
    raise WatchdogError(f"{path} is a bundle, which this version cannot replay. Pass the logs inside it.")

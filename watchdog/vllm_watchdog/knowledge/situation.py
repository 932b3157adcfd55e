"""What advice must fit, and the conditions by which data files say when a piece of it applies."""

import re
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field

from vllm_watchdog.knowledge.data_files import TomlTable

Platform = Literal["cuda", "rocm", "xpu", "hpu", "npu", "tpu", "neuron", "cpu"]  # as vLLM names them
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(rc|\.dev)?")


class Trait(StrEnum):
    """A fact about the server or the fault that advice can depend on. It is present only where it is known."""

    LIVE = "live"  # the server was watched, not read about
    STACKS = "stacks"
    NO_LOG = "no_log"
    LOG_FROM_START = "log_from_start"
    CULPRIT = "culprit"
    STARTUP = "startup"
    ONE_RANK = "one_rank"
    ONE_NODE = "one_node"
    SEVERAL_NODES = "several_nodes"
    SPECULATES = "speculates"
    KUBERNETES = "kubernetes"
    DUMPS_CORES = "dumps_cores"


@dataclass(frozen=True, slots=True, kw_only=True)
class Situation:
    platform: str | None = None
    version: str | None = None
    traits: frozenset[Trait] = frozenset()
    settings: frozenset[str] = frozenset()  # options and variables as NAME=value, the value in lower case


class Conditions(TomlTable):
    """When a piece of advice applies. An unknown platform or version rules nothing out."""

    platforms: tuple[Platform, ...] = ()
    not_on: tuple[Platform, ...] = ()
    since: str | None = Field(default=None, pattern=r"^\d+\.\d+\.\d+$")  # a release of vLLM
    when: tuple[Trait, ...] = ()  # all of these
    unless: tuple[Trait, ...] = ()  # none of these
    if_set: tuple[str, ...] = ()  # any of these settings, with * and [] as in a shell
    unless_set: tuple[str, ...] = ()

    def hold_in(self, situation: Situation) -> bool:
        platform, traits = situation.platform, situation.traits
        running, needed = _release(situation.version), _release(self.since)
        return (
            (not self.platforms or platform is None or platform in self.platforms)
            and platform not in self.not_on
            and (running is None or needed is None or running >= needed)
            and traits.issuperset(self.when)
            and traits.isdisjoint(self.unless)
            and (not self.if_set or _is_set(self.if_set, situation))
            and not _is_set(self.unless_set, situation)
        )


def _is_set(patterns: tuple[str, ...], situation: Situation) -> bool:
    return any(fnmatchcase(setting, pattern) for pattern in patterns for setting in situation.settings)


def _release(version: str | None) -> tuple[int, int, int, bool] | None:
    """A version as numbers that compare. None for 0.1.dev1, as a build from a shallow clone calls itself."""
    found = _RELEASE.match(version or "")
    return (int(found[1]), int(found[2]), int(found[3]), found[4] is None) if found else None

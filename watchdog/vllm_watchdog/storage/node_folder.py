"""The node agent's state folder: a state folder for each server, kept within a bound after the server has gone."""

import contextlib
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_collectors.observations import Life
from vllm_watchdog.plumbing.codec import from_json, to_json
from vllm_watchdog.plumbing.whole_files import write_whole

MAX_DEPARTED = 200
SERVER_ID = re.compile(r"\w[\w.-]{0,239}", re.ASCII)
_OWNER = "server.json"


@dataclass(frozen=True, slots=True)
class _Owner:
    life: Life
    format_version: int = 1


@dataclass(frozen=True, slots=True)
class Departed:
    id: str
    last_incident_at: float
    incidents: int
    size: int


class NodeFolder:
    def __init__(self, state_dir: Path, max_bytes: int) -> None:
        self._folder = state_dir / "servers"
        self._max_bytes = max_bytes

    def of(self, server: str) -> Path:
        return self._folder / server

    def has_evidence(self, server: str) -> bool:
        return SERVER_ID.fullmatch(server) is not None and self._measure(server).incidents > 0

    def owner(self, server: str) -> Life | None:
        """The life that last had this id, so that twins keep theirs when the agent restarts."""
        try:
            return from_json(_Owner, (self.of(server) / _OWNER).read_bytes()).life
        except (OSError, ValueError):
            return None

    def claim(self, server: str, life: Life) -> None:
        with contextlib.suppress(OSError):  # the server's archive reports a folder that cannot be written
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self.of(server).mkdir(mode=0o700, exist_ok=True)
            write_whole(self.of(server) / _OWNER, to_json(_Owner(life)))

    def departed(self, present: Collection[str]) -> list[Departed]:
        """Those with evidence, the latest incident first."""
        return [each for each in self._absent(present) if each.incidents]

    def prune(self, present: Collection[str]) -> None:
        """The newest always stays."""
        total = 0
        for position, server in enumerate(self._absent(present)):
            total += server.size
            if not server.incidents or position >= MAX_DEPARTED or (position and total > self._max_bytes):
                shutil.rmtree(self.of(server.id), ignore_errors=True)

    def _absent(self, present: Collection[str]) -> list[Departed]:
        found = (self._measure(path.name) for path in self._folder.glob("*/") if path.name not in present)
        ours = (each for each in found if each.incidents or (self.of(each.id) / _OWNER).exists())
        return sorted(ours, key=lambda each: each.last_incident_at, reverse=True)

    def _measure(self, server: str) -> Departed:
        files = []
        for path in self.of(server).glob("incidents/*.tar.gz"):
            with contextlib.suppress(OSError):
                files.append(path.stat())
        latest = max((each.st_mtime for each in files), default=0.0)
        return Departed(server, latest, len(files), sum(each.st_size for each in files))

"""Files as the server sees them, which in a sidecar is not as the watchdog does."""

import glob
import os
import stat
import time

from vllm_collectors.observations import Life
from vllm_collectors.system import procfs

MAX_BYTES = 256 << 10


class ServerFiles:
    def __init__(self, life: Life) -> None:
        self._life = life
        self.started_at = time.time() - procfs.seconds_since(life.start_ticks) - 1

    def path(self, seen_by_server: str) -> str:
        base = f"/proc/{self._life.pid}/{'root' if os.path.isabs(seen_by_server) else 'cwd'}"
        is_reachable = procfs.is_alive(self._life) and os.path.isdir(base)
        return f"{base}/{seen_by_server.lstrip('/')}" if is_reachable else seen_by_server

    def is_newer(self, path: str, since: float) -> bool:
        """Whether it is a regular file written since then. Reading a pipe would steal from it, and a link may stray."""
        try:
            found = os.lstat(path)
        except OSError:
            return False
        return stat.S_ISREG(found.st_mode) and found.st_size > 0 and found.st_mtime >= since

    def of_this_life(self, pattern: str, limit: int) -> list[str]:
        return [path for path in sorted(glob.glob(self.path(pattern))) if self.is_newer(path, self.started_at)][:limit]

    def tail(self, path: str) -> str:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                start = file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_BYTES))
                data = file.read(MAX_BYTES)
        except OSError as error:
            return f"It could not be read: {error.strerror}"
        return (data.partition(b"\n")[2] if start else data).decode(errors="replace")

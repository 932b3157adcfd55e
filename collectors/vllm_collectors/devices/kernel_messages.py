"""Reads what the kernel logs from now on."""

import os
from collections.abc import Iterator

from vllm_collectors.observations import Absence

_MAX_RECORDS = 2000


class KernelMessages:
    def __init__(self, path: str = "/dev/kmsg") -> None:
        self._descriptor: int | None = None
        self.absence: Absence | None = None
        try:  # each reader has a position of its own, so nothing is taken from the system's logger
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._descriptor, 0, os.SEEK_END)
        except OSError as error:
            how = "For Xids and OOM kills from it, give the watchdog that device and the SYSLOG capability."
            self.absence = Absence(text=f"Optional. {path} cannot be read: {error.strerror}. {how}")

    def take(self) -> Iterator[str]:
        for _ in range(_MAX_RECORDS if self._descriptor is not None else 0):
            try:
                data = os.read(self._descriptor or 0, 8192)
            except BrokenPipeError:  # the ring has overwritten some
                continue
            except OSError:
                return
            if not data:
                return
            yield from (line.partition(";")[2] for line in data.decode(errors="replace").splitlines())

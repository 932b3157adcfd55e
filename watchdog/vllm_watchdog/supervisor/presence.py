"""Tells which of a state folder's watchdogs still run, on any host: each locks one byte of a file until it ends.

The supervisor holds the lock. In the watcher, an open file on a dead mount would keep py-spy from starting.
"""

import contextlib
import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length and pid


def announce(state_dir: str) -> int:
    """Returns the number under which this watchdog is known from now on."""
    number = 1 + int.from_bytes(os.urandom(4)) // 4
    with contextlib.suppress(OSError):  # a folder that cannot be written is reported where bundles are saved
        # Only for reading, so that the disk can still be remounted read-only.
        fcntl.lockf(
            os.open(f"{state_dir}/lock", os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, number
        )
    return number


def is_running(state_dir: str, number: int) -> bool:
    with contextlib.suppress(OSError), open(f"{state_dir}/lock", "rb") as file:
        answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, number, 1, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    return False

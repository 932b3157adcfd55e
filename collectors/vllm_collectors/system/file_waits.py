"""Reads a main thread's system call, to tell whether it waits for a file. Nothing here touches the file: it may hang.

Drivers and collective libraries wait in ioctl, poll, futex and sleep, and on devices, eventfds and sockets.
None of those counts.
"""

import ctypes
import os
import platform
import stat
import struct
from enum import Enum, auto
from typing import NamedTuple

from vllm_collectors.system import procfs


class _Takes(Enum):
    PATH = auto()
    FOLDER_AND_PATH = auto()
    DESCRIPTOR = auto()
    DESCRIPTOR_TO_WRITE = auto()


# What each call's first arguments are, and its number on x86-64 and on aarch64.
_CALLS = {
    "open": (_Takes.PATH, 2, None),
    "stat": (_Takes.PATH, 4, None),
    "lstat": (_Takes.PATH, 6, None),
    "access": (_Takes.PATH, 21, None),
    "rename": (_Takes.PATH, 82, None),
    "mkdir": (_Takes.PATH, 83, None),
    "unlink": (_Takes.PATH, 87, None),
    "readlink": (_Takes.PATH, 89, None),
    "statfs": (_Takes.PATH, 137, 43),
    "openat": (_Takes.FOLDER_AND_PATH, 257, 56),
    "mkdirat": (_Takes.FOLDER_AND_PATH, 258, 34),
    "newfstatat": (_Takes.FOLDER_AND_PATH, 262, 79),
    "unlinkat": (_Takes.FOLDER_AND_PATH, 263, 35),
    "renameat": (_Takes.FOLDER_AND_PATH, 264, 38),
    "readlinkat": (_Takes.FOLDER_AND_PATH, 267, 78),
    "faccessat": (_Takes.FOLDER_AND_PATH, 269, 48),
    "renameat2": (_Takes.FOLDER_AND_PATH, 316, 276),
    "statx": (_Takes.FOLDER_AND_PATH, 332, 291),
    "openat2": (_Takes.FOLDER_AND_PATH, 437, 437),
    "faccessat2": (_Takes.FOLDER_AND_PATH, 439, 439),
    "read": (_Takes.DESCRIPTOR, 0, 63),
    "fstat": (_Takes.DESCRIPTOR, 5, 80),
    "pread64": (_Takes.DESCRIPTOR, 17, 67),
    "pwrite64": (_Takes.DESCRIPTOR, 18, 68),
    "readv": (_Takes.DESCRIPTOR, 19, 65),
    "fcntl": (_Takes.DESCRIPTOR, 72, 25),
    "flock": (_Takes.DESCRIPTOR, 73, 32),
    "fsync": (_Takes.DESCRIPTOR, 74, 82),
    "fdatasync": (_Takes.DESCRIPTOR, 75, 83),
    "ftruncate": (_Takes.DESCRIPTOR, 77, 46),
    "getdents64": (_Takes.DESCRIPTOR, 217, 61),
    "fallocate": (_Takes.DESCRIPTOR, 285, 47),
    "write": (_Takes.DESCRIPTOR_TO_WRITE, 1, 64),
    "writev": (_Takes.DESCRIPTOR_TO_WRITE, 20, 66),
}
_MACHINE = platform.machine()
_NAMES = {{"x86_64": x86, "aarch64": arm}.get(_MACHINE): name for name, (_, x86, arm) in _CALLS.items()}
_NOT_IN_A_CALL = -1
_SERVED_BY_DRIVERS = ("/dev/", "/proc/", "/sys/")
_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE = -100, 0x4000, 0x1
_STATX = struct.Struct("28xH226x")  # only stx_mode
_LIBC = ctypes.CDLL(None)


class Call(NamedTuple):
    number: int
    arguments: tuple[int, ...]  # with the stack pointer and the program counter


def current_call(pid: int) -> Call | None:
    """The system call that the main thread is in. None while it runs."""
    words = (procfs.read(pid, f"task/{pid}/syscall") or b"").split()
    return Call(int(words[0]), tuple(int(word, 0) for word in words[1:])) if len(words) > 2 else None


def is_blocked_on_a_file(pid: int, call: Call | None) -> bool:
    """Whether an earlier `call` waits for a file and still lasts. One that returns at once is no wait."""
    return call is not None and _waits_for_a_file(pid, call) and current_call(pid) == call


def file_being_opened(pid: int) -> str | None:
    """The path that the main thread is stuck opening, as it spelled it."""
    call = current_call(pid)
    path = _path_at(pid, call.arguments[1]) if call and _NAMES.get(call.number) == "openat" else None
    # Had the call returned meanwhile, that memory could hold anything, a prompt included.
    return path if path and current_call(pid) == call else None


def _waits_for_a_file(pid: int, call: Call) -> bool:
    if call.number == _NOT_IN_A_CALL:  # a page fault, unless it is stopped
        found = procfs.stat(pid)
        return found is not None and found.state == "D"
    first, second, *_ = call.arguments
    descriptor = ctypes.c_int(first).value
    match _CALLS[_NAMES[call.number]][0] if call.number in _NAMES else None:
        case _Takes.PATH:
            return _is_plain_path(pid, _AT_FDCWD, first)
        case _Takes.FOLDER_AND_PATH:
            return _is_plain_path(pid, descriptor, second)
        case _Takes.DESCRIPTOR:
            return _kind(pid, descriptor) in (stat.S_IFREG, stat.S_IFDIR)
        case _Takes.DESCRIPTOR_TO_WRITE:
            return _kind(pid, descriptor) in (stat.S_IFREG, stat.S_IFIFO)
    return False


def _path_at(pid: int, address: int) -> str | None:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            path, terminator, _ = os.pread(memory.fileno(), 4096, address).partition(b"\0")
    except (OSError, OverflowError):
        return None
    return path.decode(errors="replace") if terminator else None


def _is_plain_path(pid: int, folder: int, address: int) -> bool:
    if (path := _path_at(pid, address)) is None:
        return False
    base = procfs.link(pid, "cwd" if folder == _AT_FDCWD else f"fd/{folder}") or ""
    whole = os.path.normpath(os.path.join(base, path))
    return whole.startswith("/") and not whole.startswith(_SERVED_BY_DRIVERS)


def _kind(pid: int, descriptor: int) -> int | None:
    """The file's type, from the kernel's cache: a plain stat would ask the file's server, and hang with the thread."""
    name = f"fd/{descriptor}"
    if (procfs.link(pid, name) or "").startswith((*_SERVED_BY_DRIVERS, "anon_inode:")) or not hasattr(_LIBC, "statx"):
        return None
    answer = ctypes.create_string_buffer(_STATX.size)
    if _LIBC.statx(_AT_FDCWD, f"/proc/{pid}/{name}".encode(), _AT_STATX_DONT_SYNC, _STATX_TYPE, answer):
        return None
    return stat.S_IFMT(_STATX.unpack(answer.raw)[0])

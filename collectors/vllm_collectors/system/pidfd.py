"""Process descriptors. Pythons built for an old libc, such as conda's, lack the functions and make the system call."""

import ctypes
import os
import signal

# The same on x86-64, Arm, POWER and IBM Z.
_SEND_SIGNAL, _OPEN = 424, 434


def open_process(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(_OPEN, pid, 0)


def send_signal(descriptor: int, number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(descriptor, number)
    else:
        _call(_SEND_SIGNAL, descriptor, number, 0, 0)


def _call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

"""Two system calls that a Python built against an old C library, such as conda's, leaves out of `os`."""

import ctypes
import os
import platform
import sys

# By machine, the numbers of `memfd_create` and `pidfd_open`.
_NUMBERS = {"x86_64": (319, 434), "aarch64": (279, 434), "ppc64le": (360, 434), "riscv64": (279, 434)}


def _call(which: int, *arguments: object) -> int | None:
    if sys.platform != "linux" or sys.maxsize < 2**32 or platform.machine() not in _NUMBERS:
        return None
    fd = ctypes.CDLL(None).syscall(ctypes.c_long(_NUMBERS[platform.machine()][which]), *arguments)
    return fd if fd >= 0 else None


def memfd_create(name: str) -> int | None:
    """A file in memory that `exec` closes, or None if the system has no such thing."""
    try:
        return os.memfd_create(name) if hasattr(os, "memfd_create") else _call(0, name.encode(), ctypes.c_long(1))
    except OSError:
        return None


def pidfd_open(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, or None if the system has no such thing."""
    try:
        return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(1, ctypes.c_long(pid), ctypes.c_long(0))
    except OSError:
        return None

"""Shared memory mappings that only the process which made them ever unmaps.

A forked child does not inherit rknpu's mappings. It has holes there, which its own allocations fill, and Python's
`mmap` objects would unmap those as the child drops them.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_WRITE = 1033, 8


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        weakref.finalize(self, _unmap, address, size, os.getpid()).atexit = False  # exit handlers may still invoke


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc.munmap(address, size)


def last_os_error() -> OSError:
    """Return the error of this thread's last failed call through ctypes."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def memory_file(name: bytes) -> int:
    """Create a file in memory. A Python built for an old glibc, as conda-forge's is, has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise last_os_error()
    return descriptor


def seal_unless_mapped(descriptor: int) -> bool:
    """Make a memory file read-only for good. Returns False, and does nothing, while any process maps it to write."""
    return bool(_libc.fcntl(descriptor, _ADD_SEALS, _SEAL_WRITE) == 0)


def map_descriptor(descriptor: int, offset: int, size: int) -> NDArray[np.uint8]:
    """Map part of a file. The mapping lasts as long as any view of it."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
    if address == _MAP_FAILED:
        raise last_os_error()
    return np.asarray(_Mapping(address, size))


def withhold_from_children(mapping: NDArray[np.uint8]) -> None:
    """Keep a mapping out of forked children, as rknpu does with its own."""
    _libc.madvise(mapping.ctypes.data, mapping.size, mmap.MADV_DONTFORK)

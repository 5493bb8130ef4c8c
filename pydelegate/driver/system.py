"""Defines what the driver asks of the operating system, and asks Linux. The simulator answers the same calls."""

import ctypes
import os
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.keeper import DescriptorKeeper
from pydelegate.host.mapping import last_os_error, map_descriptor
from pydelegate.npu.abi import RKNPU_HEAP_NODE

# Not `fcntl.ioctl`, which from Python 3.14 on repeats an interrupted call, and drops the results of one that fails.
_ioctl = ctypes.CDLL(None, use_errno=True).ioctl
_ioctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p]


class DeviceFile(Protocol):
    """An open device node. Calls fail with OSError."""

    def ioctl(self, request: int, argument: ctypes.Structure) -> None:
        """Make the call exactly once. What the kernel writes into `argument` stays there even if the call fails."""

    def mmap(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Map a buffer for as long as any view of it lasts. A forked child must not touch it."""

    def lock_descriptor(self) -> int:
        """Return the descriptor on which to take `fcntl` locks that the node's other users see."""

    def outlive_process(self, seconds: int) -> None:
        """Have the file stay open for this long after the process has ended, even if it is killed."""

    def last_error(self) -> str:
        """Say what the kernel logged about the last job that failed, or where to look for it."""

    def close(self) -> None: ...

    def retire(self) -> None:
        """Give up a file that holds no buffers, and that it may be unsafe to close."""


class System(Protocol):
    def nodes(self) -> list[str]:
        """List the paths that could be an NPU, likeliest first."""

    def read(self, path: str) -> bytes: ...

    def entries(self, folder: str) -> list[str]: ...

    def open(self, path: str) -> DeviceFile: ...


# Retired descriptors by process and path. They are used again, so there are never more than were once open together.
_retired: dict[tuple[int, str], list[int]] = {}
_keepers: dict[tuple[int, int], DescriptorKeeper] = {}  # by process and descriptor


class LinuxFile:
    def __init__(self, path: str) -> None:
        self._spares = _retired.setdefault((os.getpid(), path), [])
        try:
            self._descriptor = self._spares.pop()
        except IndexError:
            self._descriptor = os.open(path, os.O_RDWR)

    def ioctl(self, request: int, argument: ctypes.Structure) -> None:
        if _ioctl(self._descriptor, request, ctypes.addressof(argument)) < 0:
            raise last_os_error()

    def mmap(self, offset: int, size: int) -> NDArray[np.uint8]:
        return map_descriptor(self._descriptor, offset, size)

    def lock_descriptor(self) -> int:
        return self._descriptor

    def outlive_process(self, seconds: int) -> None:
        key = (os.getpid(), self._descriptor)
        if key not in _keepers:
            _keepers[key] = DescriptorKeeper(self._descriptor)
        _keepers[key].keep_for(seconds)

    def last_error(self) -> str:
        return "the kernel's log (dmesg) may say why"

    def close(self) -> None:
        os.close(self._descriptor)

    def retire(self) -> None:
        self._spares.append(self._descriptor)


class Linux:
    def nodes(self) -> list[str]:
        # Render nodes come before cards: opening a card can take the display from its owner.
        patterns = (("/dev/accel", "accel*"), ("/dev/dri", "renderD*"), ("/dev/dri", "card*"))
        paths = [str(path) for folder, pattern in patterns for path in sorted(Path(folder).glob(pattern))]
        return [*paths, RKNPU_HEAP_NODE] if Path(RKNPU_HEAP_NODE).exists() else paths

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def entries(self, folder: str) -> list[str]:
        return sorted(path.name for path in Path(folder).iterdir())

    def open(self, path: str) -> DeviceFile:
        return LinuxFile(path)

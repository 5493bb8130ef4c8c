"""A buffer as the kernel models hold it."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pydelegate.host.mapping import map_descriptor, memory_file
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer


class ModelBuffer:
    """The CPU and the NPU each have their own copy, as if every line were cached, and only a sync moves bytes.

    With `shared`, the CPU's copy is a file that `descriptor` names.
    """

    def __init__(self, machine: Machine, address: int, size: int, shared: bool) -> None:
        self.machine, self.size = machine, size
        self.cpu: NDArray[np.uint8]
        if shared:
            self.descriptor = memory_file(b"npu-buffer")
            self.close_descriptor = weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, size)
            self.cpu = map_descriptor(self.descriptor, 0, size)
        else:
            self.cpu = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.npu: Buffer = machine.allocate(address, size)
        self.handle = self.mapping_offset = 0
        self._snapshot = bytearray()

    def npu_bytes(self) -> NDArray[np.uint8]:
        return self.machine.read(self.npu, 0, self.size)

    def snapshot(self) -> bytearray:
        """The NPU's bytes, in the last snapshot's memory: faulting in fresh pages takes ten times as long as a copy."""
        self._snapshot = self._snapshot or bytearray(self.size)
        memoryview(self._snapshot)[:] = self.npu_bytes().data
        return self._snapshot

    def flush(self, offset: int, size: int) -> None:
        self.machine.write(self.npu, offset, self.cpu[offset : offset + size])

    def invalidate(self, offset: int, size: int) -> None:
        self.cpu[offset : offset + size] = self.machine.read(self.npu, offset, size)

    def touched(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """The parts of a range, as offset and size, whose pages a process has touched. The rest are holes."""
        stop = offset + size
        with suppress(OSError):  # ENXIO: only holes are left
            while (start := os.lseek(self.descriptor, offset, os.SEEK_DATA)) < stop:
                offset = min(os.lseek(self.descriptor, start, os.SEEK_HOLE), stop)
                yield start, offset - start

"""Models a buffer behind CPU caches, so that a missing sync shows."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pydelegate.host.mapping import map_descriptor, memory_file, seal_unless_mapped
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer


class ModelBuffer:
    """A buffer of which the CPU and the NPU each have a copy, as if every line were cached. Only a sync moves bytes.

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

    def release(self, mapped_elsewhere: bool) -> Callable[[], bool]:
        """Drop both copies, and return a test of whether this process, or else another, still maps the buffer."""
        mapping = weakref.ref(self.cpu)  # every view of it keeps it alive
        del self.cpu, self.npu, self._snapshot
        if mapped_elsewhere:
            return lambda: not seal_unless_mapped(self.descriptor)
        return lambda: mapping() is not None

    def npu_bytes(self) -> NDArray[np.uint8]:
        return self.machine.read(self.npu, 0, self.size)

    def snapshot(self) -> bytearray:
        """Copy the NPU's bytes over the last snapshot: faulting in fresh pages would take ten times as long."""
        self._snapshot = self._snapshot or bytearray(self.size)
        memoryview(self._snapshot)[:] = self.npu_bytes().data
        return self._snapshot

    def flush(self, offset: int, size: int) -> None:
        self.machine.write(self.npu, offset, self.cpu[offset : offset + size])

    def invalidate(self, offset: int, size: int) -> None:
        self.cpu[offset : offset + size] = self.machine.read(self.npu, offset, size)

    def touched(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each part of a range whose pages a process has touched."""
        stop = offset + size
        with suppress(OSError):  # ENXIO: only holes are left
            while (start := os.lseek(self.descriptor, offset, os.SEEK_DATA)) < stop:
                offset = min(os.lseek(self.descriptor, start, os.SEEK_HOLE), stop)
                yield start, offset - start

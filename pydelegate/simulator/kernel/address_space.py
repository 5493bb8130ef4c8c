"""Gives buffers their NPU addresses as each kernel does, and runs jobs among them."""

import bisect
import errno
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from pydelegate.errors import StreamError
from pydelegate.npu import abi
from pydelegate.npu.access import cubes_read
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.kernel.base import Environment, Streams, fail
from pydelegate.simulator.kernel.buffers import ModelBuffer
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer

ADDRESS_SPACE = 1 << 32


class _FreedBuffer(NamedTuple):
    start: int
    stop: int
    is_mapped: Callable[[], bool]


class AddressSpace:
    """Hands out the pages of [low, high).

    A buffer goes into the smallest gap that holds it, as on rocket, or with `from_top` as high as it can, as on rknpu.
    """

    def __init__(self, environment: Environment, low: int, high: int, from_top: bool) -> None:
        self.environment = environment
        self.machine = Machine(
            environment.engine, warn=None if environment.strict else environment.log, chip=environment.chip
        )
        self.lock = threading.RLock()
        self._gaps, self._from_top = [(low, high)], from_top  # the free ranges, in order
        self._freed: list[_FreedBuffer] = []  # each keeps its addresses for as long as a process maps it
        self.objects: dict[Buffer, ModelBuffer] = {}
        self._paddings: weakref.WeakKeyDictionary[DecodedJob, list[tuple[int, int]]] = weakref.WeakKeyDictionary()

    def allocate(self, size: int, shared: bool, aligned: bool = False) -> ModelBuffer:
        """Create a buffer. From the top, `aligned` puts it at a multiple of its size rounded up to a power of two."""
        if not size:
            fail(errno.EINVAL if self._from_top else errno.ENOSPC)
        if not self.environment.faults.take("allocations_left"):
            fail(errno.ENOMEM)
        self._reclaim()
        size = round_up(size, abi.PAGE_BYTES)
        index, address = self._highest_fit(size, aligned) if self._from_top else self._best_fit(size)
        try:
            buffer = ModelBuffer(self.machine, address, size, shared)
        except MemoryError:
            fail(errno.ENOMEM)
        start, stop = self._gaps[index]
        self._gaps[index : index + 1] = [gap for gap in ((start, address), (address + size, stop)) if gap[0] < gap[1]]
        self.objects[buffer.npu] = buffer
        return buffer

    def _best_fit(self, size: int) -> tuple[int, int]:
        fits = [(stop - start, index, start) for index, (start, stop) in enumerate(self._gaps) if stop - start >= size]
        return min(fits)[1:] if fits else fail(errno.ENOSPC)

    def _highest_fit(self, size: int, aligned: bool) -> tuple[int, int]:
        alignment = 1 << (size - 1).bit_length() if aligned else abi.PAGE_BYTES
        for index in reversed(range(len(self._gaps))):
            start, stop = self._gaps[index]
            if (address := (stop - size) // alignment * alignment) >= start:
                return index, address
        return fail(errno.ENOMEM)

    def free(self, buffer: ModelBuffer) -> None:
        """End the NPU's use of a buffer at once, which is sooner than a kernel would if the buffer is still mapped."""
        del self.objects[buffer.npu]
        self.machine.free(buffer.npu)
        start, stop = buffer.npu.address, buffer.npu.end
        is_mapped = buffer.release(mapped_elsewhere=self.environment.shared_memory)
        if is_mapped():
            self._freed.append(_FreedBuffer(start, stop, is_mapped))
        else:
            self._add_gap(start, stop)

    def _reclaim(self) -> None:
        freed, self._freed = self._freed, []
        for buffer in freed:
            if buffer.is_mapped():
                self._freed.append(buffer)
            else:
                self._add_gap(buffer.start, buffer.stop)

    def _add_gap(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))

    def close(self) -> None:
        self.objects.clear()
        self._freed.clear()
        self.machine.close()

    def job(self, streams: Streams) -> DecodedJob:
        """Decode and check a job. Raises StreamError if a core would hang on it."""
        started = time.perf_counter()
        job = self.machine.job(streams)
        self.environment.busy_seconds += time.perf_counter() - started  # a core decodes its own commands
        self._check_padding(job)
        return job

    def _check_padding(self, job: DecodedJob) -> None:
        """Refuse a packed image whose padding is not mapped, since a core fetches the last row whole."""
        if job not in self._paddings:
            self._paddings[job] = [
                (index, cube.surfaces[0] + cube.height * cube.line_stride - 1)
                for index, task in enumerate(job.tasks)
                for cube in cubes_read(task)
                if cube.pixel_bytes < ATOM_BYTES
            ]
        for index, last in self._paddings[job]:
            try:
                self.machine.memory.locate(last, 1)
            except StreamError:
                raise StreamError(
                    f"task {index}: the padding of its packed image's last row reaches {last:#x}, which is not mapped"
                ) from None

    def run(self, streams: Streams) -> None:
        started = time.perf_counter()
        try:
            if self.environment.faults.tasks or self.environment.faults.odd_ties:
                self.environment.faults.plant(self.machine, self.machine.job(streams))
            self.machine.run(streams)
        finally:
            self.environment.busy_seconds += time.perf_counter() - started

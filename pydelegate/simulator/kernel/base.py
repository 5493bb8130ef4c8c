"""What the kernel models share: faults, address spaces, and DRM's own ioctls."""

import bisect
import ctypes
import errno
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import StreamError
from pydelegate.npu import abi
from pydelegate.npu.access import cubes_read
from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import Stream
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.kernel.buffers import ModelBuffer
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer

ADDRESS_SPACE = 1 << 32
_FIRST_MAPPING_OFFSET = 1 << 32

Streams = tuple[Stream, ...]
Handler = Callable[[Any, "Caller"], None]


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


class Caller(Protocol):
    """The memory of the process that made an ioctl. A bad pointer fails with EFAULT."""

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: bytes) -> None: ...


class ThisProcess:
    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address or fail(errno.EFAULT), size) if size else b""

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address or fail(errno.EFAULT), data, len(data))


def _unwatched(machine: Machine, jobs: Sequence[Streams], cores: Sequence[int]) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Environment:
    """What all the files of one virtual board share."""

    engine: EngineChoice
    faults: Faults = field(default_factory=Faults)
    shared_memory: bool = False  # whether another process can map the buffers
    log: Callable[[str], None] = lambda line: None  # gets failed jobs, and misuse that silicon might forgive
    # Wraps each submit's run. It gets the jobs, and their cores if they start together.
    watch: Callable[[Machine, Sequence[Streams], Sequence[int]], AbstractContextManager[None]] = _unwatched
    strict: bool = True  # otherwise a register that a job never sets gets its likely value, and `log` a warning
    busy_seconds: float = 0.0
    jobs_by_core: Counter[int] = field(default_factory=Counter)  # how many each core has been given


class AddressSpace:
    """Hands out pages of [low, high), first fit from one end."""

    def __init__(self, environment: Environment, low: int, high: int, from_top: bool) -> None:
        self.environment = environment
        self.machine = Machine(environment.engine, warn=None if environment.strict else environment.log)
        self.lock = threading.RLock()
        self._gaps, self._from_top = [(low, high)], from_top  # the free ranges, in order
        self.objects: dict[Buffer, ModelBuffer] = {}
        self._paddings: weakref.WeakKeyDictionary[DecodedJob, list[tuple[int, int]]] = weakref.WeakKeyDictionary()

    def allocate(self, size: int, shared: bool) -> ModelBuffer:
        if not size:
            fail(errno.EINVAL)
        if not self.environment.faults.take("allocations_left"):
            fail(errno.ENOMEM)
        size, gaps = round_up(size, abi.PAGE_BYTES), self._gaps
        order = range(len(gaps))[:: -1 if self._from_top else 1]
        index = next((index for index in order if gaps[index][1] - gaps[index][0] >= size), None)
        if index is None:
            fail(errno.ENOMEM if self._from_top else errno.ENOSPC)
        start, stop = gaps[index]
        try:
            buffer = ModelBuffer(self.machine, stop - size if self._from_top else start, size, shared)
        except MemoryError:
            fail(errno.ENOMEM)
        rest = (start, stop - size) if self._from_top else (start + size, stop)
        gaps[index : index + 1] = [rest] if stop - start > size else []
        self.objects[buffer.npu] = buffer
        return buffer

    def free(self, buffer: ModelBuffer) -> None:
        del self.objects[buffer.npu]
        self.machine.free(buffer.npu)
        start, stop = buffer.npu.address, buffer.npu.end
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))

    def close(self) -> None:
        self.objects.clear()
        self.machine.close()

    def job(self, streams: Streams) -> DecodedJob:
        started = time.perf_counter()
        job = self.machine.job(streams)
        self.environment.busy_seconds += time.perf_counter() - started  # a core decodes its own commands
        self._check_padding(job)
        return job

    def _check_padding(self, job: DecodedJob) -> None:
        """A core fetches a packed image's last row whole, so even its unused end must lie in some buffer."""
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


class DrmFile:
    """An open node of a driver that answers only VERSION. The NPU's drivers add their requests to `handlers`."""

    mappings_are_inherited = True  # by a forked child

    def __init__(self, environment: Environment, name: str, version: abi.Release) -> None:
        self.environment, self.name, self.version = environment, name, version
        self.lock = threading.RLock()
        self.objects: dict[int, ModelBuffer] = {}  # by handle
        self.handlers: dict[int, tuple[type[ctypes.Structure], Handler]] = {
            abi.Drm.VERSION: (abi.Version, self._version)
        }
        self.closed = False
        self._caller = ThisProcess()
        self._next_offset = _FIRST_MAPPING_OFFSET
        self._handles: dict[int, int] = {}  # by mapping offset
        self._least_free = 1  # no lower handle is free
        self._error = ""

    def ioctl(self, request: int, argument: ctypes.Structure | bytearray, caller: Caller | None = None) -> None:
        """`argument` holds the struct, and gets the results."""
        if self.closed:
            fail(errno.EBADF)
        if request not in self.handlers:
            self.environment.log(f"ioctl {request:#010x} is not one that the {self.name} model knows")
            fail(errno.EINVAL)
        layout, handler = self.handlers[request]
        try:
            fields = layout.from_buffer(argument)
        except ValueError:
            fail(errno.EFAULT)
        if self.environment.faults.interruptions and self.environment.faults.take("interruptions"):
            self.interrupt(fields, caller or self._caller)
        self.handle(handler, fields, caller or self._caller)

    def interrupt(self, fields: ctypes.Structure, caller: Caller) -> NoReturn:
        fail(errno.EINTR)

    def handle(self, handler: Handler, fields: ctypes.Structure, caller: Caller) -> None:
        with self.lock:
            handler(fields, caller)

    def request_name(self, request: int) -> str:
        return next((getattr(known, "name", "") for known in self.handlers if known == request), "") or f"{request:#x}"

    def mapped_object(self, offset: int, size: int) -> ModelBuffer:
        with self.lock:
            buffer = self.objects.get(self._handles.get(offset, 0))
        return buffer if buffer and 0 < size <= buffer.size else fail(errno.EINVAL)

    def mmap(self, offset: int, size: int) -> NDArray[np.uint8]:
        return self.mapped_object(offset, size).cpu[:size]

    def last_error(self) -> str:
        error, self._error = self._error, ""
        return f"the simulator says: {error}" if error else "the simulator logged no error"

    def close(self) -> None:
        self.closed = True
        self.handlers.clear()

    def retire(self) -> None:
        self.close()

    def job_failed(self, why: str) -> None:
        self._error = why
        self.environment.log(why)

    def add_object(self, buffer: ModelBuffer, handle: int | None = None) -> None:
        """By default it gets the lowest handle that is free."""
        while self._least_free in self.objects:
            self._least_free += 1
        buffer.handle, buffer.mapping_offset = handle or self._least_free, self._next_offset
        self._next_offset += buffer.size
        self.objects[buffer.handle], self._handles[buffer.mapping_offset] = buffer, buffer.handle

    def pop_object(self, handle: int) -> ModelBuffer:
        self._least_free = min(self._least_free, handle)
        del self._handles[self.objects[handle].mapping_offset]
        return self.objects.pop(handle)

    def _version(self, fields: abi.Version, caller: Caller) -> None:
        fields.version_major, fields.version_minor, fields.version_patchlevel = self.version
        for member, text in (("name", self.name), ("date", "0"), ("desc", "pydelegate's virtual device")):
            address, room = getattr(fields, member), getattr(fields, f"{member}_len")
            if address and room:
                caller.write(address, text.encode()[:room])
            setattr(fields, f"{member}_len", len(text))

"""Holds what the two kernel models share: the board's settings, the caller's memory, and DRM's own ioctls."""

import ctypes
import errno
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu import abi
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import Stream
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.buffers import ModelBuffer
from pydelegate.simulator.machine import Machine

_FIRST_MAPPING_OFFSET = 1 << 32
_COMMAND_BITS = 0xFFFF  # of a request, without its size and direction
_CAPABILITIES = {0x5: 3, 0x6: 1, 0x13: 0, 0x14: 0}  # PRIME both ways, monotonic timestamps, and no sync objects

TWO_JOBS_AT_ONCE = "hazard 102: two jobs would run at once, and this chip's cores share one buffer"

Streams = tuple[Stream, ...]
Handler = Callable[[Any, "Caller"], None]
Watch = Callable[[Machine, Sequence[Streams], Sequence[int]], AbstractContextManager[None]]


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


class Caller(Protocol):
    """Gives a model access to the process that made an ioctl. A bad pointer fails with EFAULT."""

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: bytes) -> None: ...

    def receive(self, descriptor: int) -> int:
        """Give the process a copy of a descriptor, and return the number that it has there."""


class ThisProcess:
    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address or fail(errno.EFAULT), size) if size else b""

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address or fail(errno.EFAULT), data, len(data))

    def receive(self, descriptor: int) -> int:
        return os.dup(descriptor)


def _unwatched(machine: Machine, jobs: Sequence[Streams], cores: Sequence[int]) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Environment:
    """Holds the settings and the state that all the files of one virtual board share."""

    engine: EngineChoice
    faults: Faults = field(default_factory=Faults)
    chip: Chip = field(default=RK3588, kw_only=True)
    shared_memory: bool = False  # whether another process can map the buffers
    log: Callable[[str], None] = lambda line: None  # gets failed jobs, and misuse that silicon might forgive
    # Wraps each submit's run. It gets the jobs, and their cores if they start together.
    watch: Watch = _unwatched
    strict: bool = True  # otherwise a register that a job never sets gets its likely value, and `log` a warning
    timed_hangs: bool = False  # on rknpu, a hang lasts until its timeout while other files are open
    busy_seconds: float = 0.0
    jobs_by_core: Counter[int] = field(default_factory=Counter)  # how many each core has been given
    # Every live buffer, by the offset at which it is mapped.
    mappable: "weakref.WeakValueDictionary[int, ModelBuffer]" = field(default_factory=weakref.WeakValueDictionary)
    _next_offset: int = _FIRST_MAPPING_OFFSET
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def core_count(self) -> int:
        return 2 if self.faults.two_cores else self.chip.cores

    def assign_offset(self, buffer: ModelBuffer) -> None:
        with self._lock:
            buffer.mapping_offset = self._next_offset
            self._next_offset += buffer.size
            self.mappable[buffer.mapping_offset] = buffer


class DrmFile:
    """An open node that answers DRM's own requests. The NPU's drivers add theirs to `handlers`."""

    mappings_are_inherited = True  # by a forked child

    def __init__(self, environment: Environment, name: str, version: abi.Release) -> None:
        self.environment, self.name, self.version = environment, name, version
        self.lock = threading.RLock()
        self.objects: dict[int, ModelBuffer] = {}  # by handle
        self.handlers: dict[int, tuple[type[ctypes.Structure], Handler]] = {
            abi.Drm.VERSION: (abi.Version, self._version),
            abi.Drm.GET_CAP: (abi.GetCap, self._capability),
            abi.Drm.PRIME_HANDLE_TO_FD: (abi.PrimeHandle, self._export),
        }
        self.closed = False
        self._caller = ThisProcess()
        self._least_free = 1  # no lower handle is free
        self._error = ""

    def ioctl(self, request: int, argument: ctypes.Structure | bytearray, caller: Caller | None = None) -> None:
        """Answer one request. `argument` holds the struct, and gets the results."""
        if self.closed:
            fail(errno.EBADF)
        layout, handler = self.handlers.get(request) or self.handlers[self._known_request(request)]
        try:
            fields = layout.from_buffer(argument)
        except ValueError:
            fail(errno.EFAULT)
        if self.environment.faults.interruptions and self.environment.faults.take("interruptions"):
            self.interrupt(fields, caller or self._caller)
        self.handle(handler, fields, caller or self._caller)

    def _known_request(self, request: int) -> int:
        """Match a request by its command, as DRM does. Unlike DRM, refuse one that leaves out part of the struct."""
        if abi.Drm.VERSION in self.handlers and request & abi.TO_KERNEL:
            for known in self.handlers:
                same_command = known & _COMMAND_BITS == request & _COMMAND_BITS
                if same_command and abi.argument_size(known) <= abi.argument_size(request):
                    return known
        self.environment.log(f"ioctl {request:#010x} is not one that the {self.name} model knows")
        fail(errno.EINVAL)

    def interrupt(self, fields: ctypes.Structure, caller: Caller) -> NoReturn:
        fail(errno.EINTR)

    def handle(self, handler: Handler, fields: ctypes.Structure, caller: Caller) -> None:
        with self.lock:
            handler(fields, caller)

    def request_name(self, request: int) -> str:
        return next((getattr(known, "name", "") for known in self.handlers if known == request), "") or f"{request:#x}"

    def mapped_object(self, offset: int, size: int) -> ModelBuffer:
        with self.lock:
            buffer = self.environment.mappable.get(offset)
            if buffer is None or not 0 < size <= buffer.size:
                fail(errno.EINVAL)
            return buffer if self.objects.get(buffer.handle) is buffer else fail(errno.EACCES)

    def mmap(self, offset: int, size: int) -> NDArray[np.uint8]:
        return self.mapped_object(offset, size).cpu[:size]

    def lock_descriptor(self) -> int:
        fail(errno.ENOLCK)

    def outlive_process(self, seconds: int) -> None:
        """Do nothing: the models have no use-after-free to guard against."""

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
        """Give a buffer its mapping offset and a handle, which by default is the lowest that is free."""
        while self._least_free in self.objects:
            self._least_free += 1
        buffer.handle = handle or self._least_free
        self.objects[buffer.handle] = buffer
        self.environment.assign_offset(buffer)

    def pop_object(self, handle: int) -> ModelBuffer:
        self._least_free = min(self._least_free, handle)
        del self.environment.mappable[self.objects[handle].mapping_offset]
        return self.objects.pop(handle)

    def _capability(self, fields: abi.GetCap, caller: Caller) -> None:
        fields.value = _CAPABILITIES[fields.capability] if fields.capability in _CAPABILITIES else fail(errno.ENOTSUP)

    def _export(self, fields: abi.PrimeHandle, caller: Caller) -> None:
        """Hand out a descriptor that maps the CPU's copy of a buffer. It answers none of dma-buf's own requests."""
        buffer = self.objects.get(fields.handle) or fail(errno.ENOENT)
        if not self.environment.shared_memory:
            fail(errno.ENOSYS)
        fields.fd = caller.receive(buffer.descriptor)

    def _version(self, fields: abi.Version, caller: Caller) -> None:
        fields.version_major, fields.version_minor, fields.version_patchlevel = self.version
        for member, text in (("name", self.name), ("date", "0"), ("desc", "pydelegate's virtual device")):
            address, room = getattr(fields, member), getattr(fields, f"{member}_len")
            if address and room:
                caller.write(address, text.encode()[:room])
            setattr(fields, f"{member}_len", len(text))

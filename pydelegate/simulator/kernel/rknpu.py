"""Models rknpu, Rockchip's own kernel driver. All its files share one address space."""

import ctypes
import enum
import errno
import itertools
import os
from typing import NamedTuple, NoReturn

import numpy as np

from pydelegate.errors import StreamError
from pydelegate.host.mapping import memory_file, withhold_from_children
from pydelegate.npu import abi
from pydelegate.npu.abi import Action, JobFlag, MemoryFlag, Rknpu
from pydelegate.npu.commands import TRAILER_WORDS, Stream
from pydelegate.npu.description import PoolTask
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.kernel.address_space import ADDRESS_SPACE, AddressSpace
from pydelegate.simulator.kernel.base import TWO_JOBS_AT_ONCE, Caller, DrmFile, Environment, fail
from pydelegate.simulator.kernel.buffers import ModelBuffer
from pydelegate.simulator.kernel.chains import CoreStart, TaskChain, TaskChains
from pydelegate.simulator.kernel.timeouts import HungCores

CURRENT_RELEASE = (0, 9, 8)
_LOWEST_ADDRESS = 96 << 20
_FIRST_OBJECT_ADDRESS = 0xFFFF_FF81_0000_0000
_HARDWARE_VERSION = int.from_bytes(b"FIRE", "big")
_CLOCK_HZ = 1_000_000_000
_IOMMU_DOMAINS = 16
_TASK_BYTES = ctypes.sizeof(abi.RknpuTask)
# For each mask that starts anything, its cores and the task range that each reads.
_RANGES = {1: {0: 0}, 2: {1: 1}, 4: {2: 2}, 3: {0: 0, 1: 1}, 7: {0: 2, 1: 3, 2: 4}}


class RknpuBuild(enum.Enum):
    DRM = enum.auto()
    HEAP = enum.auto()  # Rockchip's without DRM, whose handles are descriptors of this process
    PORT = enum.auto()  # an unofficial one without DRM, which maps through the node


class _Allocation(NamedTuple):
    buffer: ModelBuffer
    flags: int


class RknpuKernel:
    def __init__(self, environment: Environment, release: abi.Release) -> None:
        self.space = AddressSpace(environment, _LOWEST_ADDRESS, ADDRESS_SPACE, from_top=True)
        self.chains = TaskChains(self.space)
        self.hung_cores = HungCores(self.space.lock, environment.log)
        self.release = release
        self.memories: dict[int, _Allocation] = {}  # by object address
        self.uncached: set[ModelBuffer] = set()
        self.never_synced: set[ModelBuffer] = set()
        self.never_filled: set[ModelBuffer] = set()  # tight ones that the CPU has not written whole and then synced
        self.object_addresses = itertools.count(_FIRST_OBJECT_ADDRESS, 0x400)
        self.files = 0
        self.lock_file = memory_file(b"npu-locks")  # stands for the device node in `fcntl` locks


class RknpuFile(DrmFile):
    mappings_are_inherited = False

    def __init__(self, environment: Environment, kernel: RknpuKernel, build: RknpuBuild = RknpuBuild.DRM) -> None:
        super().__init__(environment, "rknpu", kernel.release)
        self.kernel, self.space, self.lock, self._build = kernel, kernel.space, kernel.space.lock, build
        self._keys: dict[int, int] = {}  # object addresses by handle
        self.handlers |= {
            Rknpu.ACTION: (abi.RknpuAction, self._action),
            Rknpu.SUBMIT: (abi.RknpuSubmit, self._submit),
            Rknpu.MEM_CREATE: (abi.RknpuMemCreate, self._create),
            Rknpu.OLD_MEM_CREATE: (abi.RknpuOldMemCreate, self._create),
            Rknpu.MEM_MAP: (abi.RknpuMemMap, self._map),
            Rknpu.MEM_DESTROY: (abi.RknpuMemDestroy, self._destroy),
            Rknpu.MEM_SYNC: (abi.RknpuMemSync, self._sync),
        }
        if build == RknpuBuild.DRM:
            self.handlers[abi.Drm.GEM_CLOSE] = (abi.GemClose, self._destroy)
        else:
            # Without DRM, nothing pads or cuts a struct of the other size.
            other = Rknpu.OLD_MEM_CREATE if kernel.release >= abi.RKNPU_LONG_CREATE_SINCE else Rknpu.MEM_CREATE
            self.handlers = {abi.heap_request(known): self.handlers[known] for known in Rknpu if known != other}
        self._lock_descriptor = os.open(f"/proc/self/fd/{kernel.lock_file}", os.O_RDWR)
        kernel.files += 1

    def lock_descriptor(self) -> int:
        return self._lock_descriptor

    def interrupt(self, fields: ctypes.Structure, caller: Caller) -> NoReturn:
        if isinstance(fields, abi.RknpuSubmit):  # a signal ends only the wait: the cores carry on
            self.handle(self._submit, fields, caller)
        super().interrupt(fields, caller)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            super().close()
            for handle in list(self.objects):
                self._free(handle)
            os.close(self._lock_descriptor)
            self.kernel.files -= 1
            if not self.kernel.files:
                self.space.close()
                os.close(self.kernel.lock_file)

    def _action(self, fields: abi.RknpuAction, caller: Caller) -> None:
        major, minor, patch = self.kernel.release
        answers = {
            Action.HARDWARE_VERSION: _HARDWARE_VERSION,
            Action.DRIVER_VERSION: major * 10000 + minor * 100 + patch,
            Action.FREQUENCY: _CLOCK_HZ,
            Action.RESET: fields.value,
            Action.CLEAR_TRAFFIC: fields.value,
            Action.BYTES_WRITTEN: 0,
            Action.TOTAL_SRAM: 0,
            Action.FREE_SRAM: 0,
            Action.IOMMU_DOMAIN: 0,
            Action.IOMMU_ENABLED: int(self._build == RknpuBuild.DRM),
        }
        if fields.action not in answers:
            fail(errno.EINVAL)
        fields.value = answers[fields.action]

    def _create(self, fields: abi.RknpuOldMemCreate, caller: Caller) -> None:
        """Create a buffer, unless the caller passes the handle of a live one, and describe it."""
        if self._build != RknpuBuild.DRM and (fields.handle or fields.flags & MemoryFlag.NON_CONTIGUOUS):
            fail(errno.EINVAL)
        has_domain = isinstance(fields, abi.RknpuMemCreate) and self.kernel.release >= CURRENT_RELEASE
        if has_domain and fields.iommu_domain_id >= _IOMMU_DOMAINS:
            fail(errno.EINVAL)
        buffer = self.objects.get(fields.handle) or self._allocate(fields.size, fields.flags)
        fields.handle, fields.size = buffer.handle, buffer.size
        fields.obj_addr, fields.dma_addr = self._keys[buffer.handle], buffer.npu.address

    def _allocate(self, size: int, flags: int) -> ModelBuffer:
        tight = flags & MemoryFlag.TIGHT and self.kernel.release >= abi.RKNPU_TIGHT_SINCE
        buffer = self.space.allocate(size, shared=True, aligned=not tight)
        withhold_from_children(buffer.cpu)
        self.add_object(buffer, os.dup(buffer.descriptor) if self._build == RknpuBuild.HEAP else None)
        key = self._keys[buffer.handle] = next(self.kernel.object_addresses)
        self.kernel.memories[key] = _Allocation(buffer, flags)
        if not flags & MemoryFlag.CACHEABLE:
            self.kernel.uncached.add(buffer)
        elif tight:
            self.kernel.never_filled.add(buffer)
        else:
            self.kernel.never_synced.add(buffer)
        return buffer

    def _map(self, fields: abi.RknpuMemMap, caller: Caller) -> None:
        if self._build == RknpuBuild.HEAP:
            fail(errno.EINVAL)
        fields.offset = (self.objects.get(fields.handle) or fail(errno.ENOENT)).mapping_offset

    def _destroy(self, fields: abi.RknpuMemDestroy | abi.GemClose, caller: Caller) -> None:
        if fields.handle not in self.objects:
            fail(errno.EINVAL)
        if self._build != RknpuBuild.DRM and fields.obj_addr != self._keys[fields.handle]:  # DRM's build ignores it
            self._crash(f"obj_addr {fields.obj_addr:#x} is not handle {fields.handle}'s")
        self._free(fields.handle)

    def _free(self, handle: int) -> None:
        buffer = self.pop_object(handle)
        del self.kernel.memories[self._keys.pop(handle)]
        for group in (self.kernel.uncached, self.kernel.never_synced, self.kernel.never_filled):
            group.discard(buffer)
        self.space.free(buffer)

    def _crash(self, why: str) -> NoReturn:
        self.job_failed(f"{why}, which would crash a real kernel")
        fail(errno.EFAULT)

    def _memory(self, key: int) -> _Allocation:
        if not key:
            fail(errno.EINVAL)
        return self.kernel.memories.get(key) or self._crash(f"obj_addr {key:#x} is no live buffer's")

    def _sync(self, fields: abi.RknpuMemSync, caller: Caller) -> None:
        buffer, flags = self._memory(fields.obj_addr)
        offset, size = fields.offset, fields.size
        if not flags & MemoryFlag.CACHEABLE or offset + size > buffer.size:
            fail(errno.EINVAL)
        # As reported from boards, a tight buffer's page reads as zero until the CPU has touched it.
        spans = list(buffer.touched(offset, size)) if buffer in self.kernel.never_filled else [(offset, size)]
        for span in spans:
            if fields.flags & abi.SyncFlag.TO_DEVICE:
                buffer.flush(*span)
            if fields.flags & abi.SyncFlag.FROM_DEVICE:
                buffer.invalidate(*span)
        self.kernel.never_synced.discard(buffer)
        if fields.flags & abi.SyncFlag.TO_DEVICE and _covers_every_page(spans, buffer):
            self.kernel.never_filled.discard(buffer)
            if not self.environment.shared_memory:
                buffer.close_descriptor()  # nothing needs it now, and a model may have hundreds of buffers

    def _submit(self, fields: abi.RknpuSubmit, caller: Caller) -> None:
        flags = fields.flags
        usable = flags & JobFlag.COMMAND_STREAM and not flags & (JobFlag.FENCE_IN | JobFlag.FENCE_OUT)
        cores = self.environment.core_count
        if not usable or not fields.task_number or fields.core_mask >> cores:
            fail(errno.EINVAL)
        if fields.task_base_addr:
            self.job_failed("a real kernel accepts a task_base_addr, but what a core does with it is not modelled")
            fail(errno.EINVAL)
        if not fields.core_mask:
            self._choose_core(fields, cores)
        if fields.core_mask not in _RANGES:
            self.job_failed(f"core_mask {fields.core_mask} starts no core, so a real kernel waits until it gives up")
            fail(errno.EINVAL)
        if self.kernel.release < abi.RKNPU_STABLE_SINCE:
            self._crash("a release this old may read the task ranges in another layout")
        if flags & JobFlag.NON_BLOCKING:
            self.environment.log("a non-blocking SUBMIT can reset healthy jobs on a real kernel; here it blocks")
        for buffer in self.kernel.uncached:
            if not np.array_equal(buffer.cpu, buffer.npu_bytes()):
                buffer.flush(0, buffer.size)
        starts = self._starts(fields)
        self.kernel.hung_cores.start(_RANGES[fields.core_mask])
        fields.task_counter, busy_before = 0, self.environment.busy_seconds
        finished = self._run(starts, fields)
        for buffer in self.kernel.uncached:
            buffer.invalidate(0, buffer.size)
        if not finished:
            self._time_out(fields)
        if flags & JobFlag.NON_BLOCKING:
            fields.task_counter = 0
        else:
            fields.hw_elapse_time = round((self.environment.busy_seconds - busy_before) * 1e9)

    def _choose_core(self, fields: abi.RknpuSubmit, cores: int) -> None:
        if len({bytes(pair) for pair in fields.subcore_task[: abi.RKNPU_CORES]}) > 1:
            self.job_failed("with core_mask 0 any core may be chosen, so the first three task ranges must be alike")
            fail(errno.EINVAL)
        fields.core_mask = 1 << self.kernel.hung_cores.least_busy(cores)

    def _time_out(self, fields: abi.RknpuSubmit) -> NoReturn:
        if self.environment.timed_hangs and self.kernel.files > 1:  # a lone file could not tell
            self.kernel.hung_cores.hang(_RANGES[fields.core_mask], fields.timeout / 1000)
        fail(errno.ETIMEDOUT)

    def _starts(self, fields: abi.RknpuSubmit) -> list[CoreStart]:
        table, flags = self._memory(fields.task_obj_addr)
        if not flags & MemoryFlag.KERNEL_MAPPING:
            self._crash("the task buffer has no kernel mapping")
        pairs = [(pair.task_start, pair.task_number) for pair in fields.subcore_task]
        descriptors, starts = table.npu_bytes().data, []
        for core, pair in _RANGES[fields.core_mask].items():
            begin, count = pairs[pair]
            if not 0 < (begin + count) * _TASK_BYTES <= table.size:  # where its last descriptor ends
                self._crash(f"core {core}'s range of {count} tasks from {begin} ends outside the task buffer")
            if not count:
                self.job_failed(f"core {core}'s range of tasks is empty: a real kernel starts it anyway, and it hangs")
                fail(errno.ETIMEDOUT)
            for index in range(begin, begin + count, self.environment.chip.max_job_tasks):
                tasks = min(self.environment.chip.max_job_tasks, begin + count - index)
                first = abi.RknpuTask.from_buffer_copy(descriptors, index * _TASK_BYTES)
                last = abi.RknpuTask.from_buffer_copy(descriptors, (index + tasks - 1) * _TASK_BYTES)
                stream = Stream(first.regcmd_addr % ADDRESS_SPACE, first.regcfg_amount + TRAILER_WORDS)
                starts.append(CoreStart(core, stream, tasks, last.int_mask))
        return starts

    def _run(self, starts: list[CoreStart], fields: abi.RknpuSubmit) -> bool:
        """Run a submit's jobs. Returns False if a core never raises its interrupt."""
        try:
            if not self.environment.faults.take("silences"):
                self._run_chains(starts, fields)
        except StreamError as error:
            self.job_failed(str(error))
            return False
        fields.task_counter = fields.task_number
        return True

    def _run_chains(self, starts: list[CoreStart], fields: abi.RknpuSubmit) -> None:
        if starts[0].core != starts[-1].core and not self.environment.chip.runs_jobs_at_once:
            raise StreamError(TWO_JOBS_AT_ONCE)
        chains = [self.kernel.chains.follow(start) for start in starts]
        cores = [start.core for start in starts]
        together = cores if tuple(cores) in abi.RKNPU_CORE_GROUPS else ()
        with self.environment.watch(self.space.machine, [chain.streams for chain in chains], together):
            if cores[0] != cores[-1]:
                self.kernel.chains.check_races(starts, chains)
            for start, chain in zip(starts, chains, strict=True):
                self._run_chain(start, chain, fields)

    def _run_chain(self, start: CoreStart, chain: TaskChain, fields: abi.RknpuSubmit) -> None:
        self.environment.jobs_by_core[start.core] += 1
        if start.core in self.environment.faults.dead_cores:
            raise StreamError(f"core {start.core} is dead (injected)")
        self.space.machine.use_core(start.core)
        streams = chain.streams
        job, hangs = self.space.job(streams), self.environment.faults.take("hangs")
        if fields.flags & JobFlag.PING_PONG:
            chain.check_ping_pong()
        if self.kernel.never_synced or self.kernel.never_filled:
            self._log_unready_buffers(job)
        if done := streams[: len(streams) // 2] if hangs else streams:
            self.space.run(done)
        if not start.core or fields.core_mask == 1 << start.core:  # of several cores, only the first is counted
            fields.task_counter += len(done)
        if hangs:
            raise StreamError("the core hung (injected)")
        if len(streams) < start.tasks:
            raise StreamError(f"task {len(streams) - 1}: hazard 26: it has no link to the job's next task")
        raised = abi.Interrupt.PPU if isinstance(job.tasks[-1], PoolTask) else abi.Interrupt.DPU
        if start.interrupt != raised:
            raise StreamError(f"the last task raises {raised:#x}, and its int_mask is {start.interrupt:#x}")

    def _log_unready_buffers(self, job: DecodedJob) -> None:
        used = {self.space.objects[buffer] for buffer in job.buffers}
        for unready, what in (
            (self.kernel.never_synced, "has never had a MEM_SYNC"),
            (self.kernel.never_filled, "has flag 0x400, and pages that the CPU has never written and then synced"),
        ):
            for handle in sorted(buffer.handle for buffer in used & unready):
                self.environment.log(f"a job uses handle {handle}, which {what}")


def _covers_every_page(spans: list[tuple[int, int]], buffer: ModelBuffer) -> bool:
    return len(spans) == 1 and spans[0][0] == 0 and spans[0][1] > buffer.size - abi.PAGE_BYTES

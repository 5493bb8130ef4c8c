"""Talks to rknpu, Rockchip's own kernel driver."""

import ctypes
import errno
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.base import (
    SLACK_BYTES,
    BufferObject,
    Dispatch,
    Driver,
    IoctlError,
    RefusedJobError,
    Submission,
    UnfinishedJobError,
    call,
)
from pydelegate.driver.leases import TIMEOUT_MS, WHOLE_NPU, CoreLeases
from pydelegate.driver.signals import signals_blocked
from pydelegate.driver.system import DeviceFile
from pydelegate.errors import DeviceError
from pydelegate.host.mapping import map_descriptor
from pydelegate.npu import abi
from pydelegate.npu.abi import JobFlag, MemoryFlag, Rknpu
from pydelegate.npu.alignment import round_up
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import TRAILER_WORDS, Enable
from pydelegate.program import Job, Program, Region, Task

MAX_RESTARTS = 50  # the kernel sleeps for 0.1 s after each interruption, so an endless series ends in 5 s
_OPTIONAL_CORE = 2  # some chips lack it, which only a refused submit tells


class RknpuDriver(Driver):
    # The set that is proven on boards. DRM pads or cuts the struct, so one MEM_CREATE serves every release.
    _memory_flags = (
        MemoryFlag.NON_CONTIGUOUS | MemoryFlag.CACHEABLE | MemoryFlag.IOMMU | MemoryFlag.ZEROED | MemoryFlag.TIGHT
    )

    def __init__(self, file: DeviceFile, chip: Chip) -> None:
        super().__init__(file, chip)
        action = abi.RknpuAction(abi.Action.DRIVER_VERSION)
        self.call(Rknpu.ACTION, action)
        self._release = (action.value // 10000, action.value // 100 % 100, action.value % 100)
        self.version = abi.release_text(self._release)
        if self._release < abi.RKNPU_STABLE_SINCE:
            raise DeviceError(
                f"the kernel's rknpu driver is release {self.version}, and some releases that old describe jobs in "
                f"another way; install a kernel with rknpu {abi.release_text(abi.RKNPU_STABLE_SINCE)} or later"
            )
        self.is_interruptible = self._release < abi.RKNPU_UNINTERRUPTIBLE_SINCE
        self.leases = CoreLeases(file.lock_descriptor())

    def number(self, request: Rknpu) -> int:
        return request

    def call(self, request: Rknpu, argument: ctypes.Structure) -> None:
        call(self.file, request, argument, self.number(request))

    def allocate(self, size: int, extra_flags: int = 0) -> BufferObject:
        pages = round_up(size + SLACK_BYTES, abi.PAGE_BYTES)
        created = self._create(pages, self._memory_flags | extra_flags)
        whole = BufferObject(created.handle, created.dma_addr, pages, created.obj_addr)
        try:
            # On boards, results read as zero unless the CPU has written every page and then synced it.
            self.map(whole).fill(0)
            self._sync(whole, abi.SyncFlag.TO_DEVICE)
        except BaseException:
            self.free(whole)
            raise
        return replace(whole, size=size)

    def _create(self, size: int, flags: int) -> abi.RknpuOldMemCreate:
        created = abi.RknpuMemCreate(flags=flags, size=size)
        self.call(Rknpu.MEM_CREATE, created)
        return created

    def map(self, buffer: BufferObject) -> NDArray[np.uint8]:
        mapping = abi.RknpuMemMap(buffer.handle)
        self.call(Rknpu.MEM_MAP, mapping)
        return self.file.mmap(mapping.offset, buffer.size)

    def free(self, buffer: BufferObject) -> None:
        self.call(Rknpu.MEM_DESTROY, abi.RknpuMemDestroy(buffer.handle, 0, buffer.key))

    def _sync(self, buffer: BufferObject, direction: abi.SyncFlag) -> None:
        self.call(Rknpu.MEM_SYNC, abi.RknpuMemSync(direction, 0, buffer.key, 0, buffer.size))

    def begin_write(self, buffer: BufferObject) -> None:
        """Do nothing, since the NPU never writes a buffer that the CPU writes."""

    def end_write(self, buffer: BufferObject) -> None:
        self._sync(buffer, abi.SyncFlag.TO_DEVICE)

    def begin_read(self, buffer: BufferObject, jobs: int) -> None:
        self._sync(buffer, abi.SyncFlag.FROM_DEVICE)

    def end_read(self, buffer: BufferObject) -> None:
        """Do nothing, since reading leaves no dirty cache line."""

    def describe(self, program: Program, buffers: Mapping[Region, BufferObject], dispatch: Dispatch) -> Submission:
        return _RknpuSubmission(self, program, buffers[Region.COMMANDS].address, dispatch)

    def close(self) -> None:
        self.file.close()


class RknpuHeapDriver(RknpuDriver):
    """Talks to the build without DRM, which has other request numbers, and contiguous memory only.

    Rockchip's own refuses MEM_MAP, and its handles are descriptors to map. Ports to newer kernels map through the node.
    """

    _memory_flags = MemoryFlag.CACHEABLE | MemoryFlag.ZEROED
    _handles_are_descriptors = False  # until MEM_MAP is refused, which is within the first `allocate`

    def number(self, request: Rknpu) -> int:
        return abi.heap_request(request)

    def _create(self, size: int, flags: int) -> abi.RknpuOldMemCreate:
        if self._release >= abi.RKNPU_LONG_CREATE_SINCE:
            return super()._create(size, flags)
        created = abi.RknpuOldMemCreate(flags=flags, size=size)
        self.call(Rknpu.OLD_MEM_CREATE, created)
        return created

    def map(self, buffer: BufferObject) -> NDArray[np.uint8]:
        if not self._handles_are_descriptors:
            try:
                return super().map(buffer)
            except IoctlError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTTY):
                    raise
            self._handles_are_descriptors = True
        return map_descriptor(buffer.handle, 0, buffer.size)

    def free(self, buffer: BufferObject) -> None:
        try:
            super().free(buffer)
        finally:
            if self._handles_are_descriptors:
                os.close(buffer.handle)


def may_ping_pong(job: Job) -> bool:
    """Tell whether a core may fetch each task's registers while the task before it runs.

    There is one lookup table, and a task that uses it has one group of registers, so the next task would overwrite
    them. Rockchip's runtime never allows it either.
    """
    return not any(task.table for task in job.tasks)


def _cores_in(mask: int) -> tuple[int, ...]:
    return tuple(core for core in range(abi.RKNPU_CORES) if mask >> core & 1)


def _descriptor(task: Task, base: int) -> abi.RknpuTask:
    return abi.RknpuTask(
        enable_mask=task.enable,
        int_mask=abi.Interrupt.PPU if task.enable == Enable.POOLING else abi.Interrupt.DPU,
        int_clear=abi.Interrupt.ALL,
        regcfg_amount=task.words - TRAILER_WORDS,
        regcmd_addr=base + task.offset,
    )


class _RknpuSubmission(Submission):
    def __init__(self, driver: RknpuDriver, program: Program, base: int, dispatch: Dispatch) -> None:
        self._driver, self._dispatch = driver, dispatch
        table = np.frombuffer(b"".join(bytes(_descriptor(task, base)) for task in program.tasks), np.uint8)
        # Without a kernel mapping of the table, the kernel dereferences a null pointer.
        self._table = driver.allocate(table.size, MemoryFlag.KERNEL_MAPPING)
        try:
            driver.upload(self._table, table)
        except BaseException:
            self.close()
            raise
        self._arguments, start = [], 0
        self._abandoned: list[abi.RknpuSubmit] = []  # a submit for several cores, which may still be running
        most = len(dispatch.cores) or abi.RKNPU_CORES
        for together in program.submits:
            for first in range(0, len(together), most):
                self._arguments.append(self._argument(together[first : first + most], start))
                start += self._arguments[-1].task_number
        self._request = driver.number(Rknpu.SUBMIT)
        # The cores to lease. Where some submits name theirs, those include core 0, which serves for the others.
        named = {core for argument in self._arguments for core in _cores_in(argument.core_mask)}
        self._cores = tuple(sorted(named))
        self._leased = self._cores if driver.chip.runs_jobs_at_once else WHOLE_NPU

    def _argument(self, jobs: Sequence[Job], start: int) -> abi.RknpuSubmit:
        ping_pong = not self._dispatch.plain and all(map(may_ping_pong, jobs))  # the cores share the flag
        counts = [len(job.tasks) for job in jobs]
        ranges = list(zip(itertools.accumulate(counts, initial=start), counts, strict=False))
        if len(jobs) == 1:
            cores, ranges = self._dispatch.cores[:1], ranges * abi.RKNPU_CORES
        else:
            cores = tuple(range(len(jobs)))
            ranges = [(0, 0)] * abi.RKNPU_CORE_GROUPS[cores] + ranges
        # Blocking, since the kernel's non-blocking mode resets healthy jobs. A zero mask lets it choose the core.
        return abi.RknpuSubmit(
            flags=JobFlag.COMMAND_STREAM | (JobFlag.PING_PONG if ping_pong else 0),
            timeout=TIMEOUT_MS,
            task_start=start,
            task_number=sum(counts),
            task_obj_addr=self._table.key,
            core_mask=sum(1 << core for core in cores),
            fence_fd=-1,
            subcore_task=tuple(ranges),
        )

    def submit(self) -> None:
        """Run the jobs, and wait for them.

        A signal would end an older driver's wait but not its job, which may overwrite its own inputs in the scratch
        memory, so signals are held back there. If a wait is cut short all the same, all the jobs start again.
        """
        if self._driver.is_interruptible:
            with signals_blocked():
                self._run_to_the_end()
        else:
            self._run_to_the_end()

    def _run_to_the_end(self) -> None:
        for _ in range(MAX_RESTARTS):
            try:
                if self._run_jobs():
                    return
            finally:
                self._driver.leases.release()
        raise DeviceError(f"the kernel's SUBMIT call was interrupted {MAX_RESTARTS} times in a row")

    def _run_jobs(self) -> bool:
        """Make each submit in turn. Returns False if they must start again."""
        file, leases = self._driver.file, self._driver.leases
        core = leases.take(self._leased)
        # Each core has its own queue. Only a job for the same cores waits for all of an abandoned one.
        for index, template in enumerate(self._abandoned + self._arguments):
            if index and leases.need_renewal:
                leases.release()
                core = leases.take(self._leased)
            argument = abi.RknpuSubmit.from_buffer_copy(template)  # the kernel writes its results into this
            # Left to choose, the kernel prefers core 0, and moves off it only for programs that take no lease.
            if core and not self._cores:
                argument.core_mask = 1 << core
            self._abandoned = [template] if template.core_mask.bit_count() > 1 else []
            try:
                file.ioctl(self._request, argument)
            except InterruptedError:
                return False
            except OSError as error:
                self._abandoned = []
                if error.errno == errno.EINVAL and core == _OPTIONAL_CORE and not self._cores:
                    leases.choices.remove(core)
                    return False
                raise self._failure(error, argument) from None
        self._abandoned = []
        return True

    def _failure(self, error: OSError, argument: abi.RknpuSubmit) -> DeviceError:
        cores = _cores_in(argument.core_mask)
        group, log = abi.RKNPU_CORE_GROUPS.get(cores), self._driver.file.last_error()
        job = f"a job on core{'s' * (len(cores) > 1)} {','.join(map(str, cores))}" if cores else "a job"
        if error.errno == errno.ETIMEDOUT:
            progress = f"{argument.task_counter} of {argument.subcore_task[group or 0].task_number} tasks"
            progress += "" if group is None else " on core 0"
            return UnfinishedJobError(f"the NPU did not finish {job}: it timed out after {progress}; {log}")
        if error.errno == errno.EINVAL:
            missing = "the chip has only cores 0 and 1, when " if _OPTIONAL_CORE in cores else ""
            return RefusedJobError(
                f"the NPU did not finish {job}: the kernel refused it, as it does when {missing}another job's hang "
                f"resets the cores, or when other processes keep the NPU for too long; {log}"
            )
        return IoctlError(Rknpu.SUBMIT, error)

    def close(self) -> None:
        self._driver.free(self._table)

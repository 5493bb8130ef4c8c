"""Talks to rocket, the mainline kernel's driver."""

import ctypes
import errno
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.base import (
    SLACK_BYTES,
    BufferObject,
    Dispatch,
    Driver,
    IoctlError,
    Submission,
    UnservedJobError,
    call,
)
from pydelegate.driver.leases import WHOLE_NPU, CoreLeases
from pydelegate.driver.system import DeviceFile
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.chip import Chip
from pydelegate.program import Job, Program, Region

QUEUE_SECONDS = 4  # for other processes' jobs, which may be ahead of ours
_MAX_BUFFER_BYTES = 0xFFFF_FFFF - SLACK_BYTES


class RocketDriver(Driver):
    """Drives one rocket file. With `guards_kills`, the file outlives a killed process until its jobs are over."""

    def __init__(self, file: DeviceFile, chip: Chip, guards_kills: bool = False) -> None:
        super().__init__(file, chip)
        self._guards_kills = guards_kills
        self._most_jobs = 0  # in any program that has been loaded
        self._address_zero_is_taken = False

    def allocate(self, size: int) -> BufferObject:
        if size > _MAX_BUFFER_BYTES:
            raise DeviceError("the NPU has 32-bit addresses")
        if not self._address_zero_is_taken:
            self._take_address_zero()
        return self._create(size)

    def _take_address_zero(self) -> None:
        """Keep commands off address 0, where a file's first buffer lies: one project reports that they fail there.

        The placeholder is never freed, so on a file that is used again the address is taken already.
        """
        placeholder = self._create(0)
        if placeholder.address:
            self.free(placeholder)
        self._address_zero_is_taken = True

    def _create(self, size: int) -> BufferObject:
        created = abi.RocketCreateBo(size=size + SLACK_BYTES)
        call(self.file, abi.Rocket.CREATE_BO, created)
        return BufferObject(created.handle, created.dma_address, size, created.offset)

    def map(self, buffer: BufferObject) -> NDArray[np.uint8]:
        return self.file.mmap(buffer.key, buffer.size)

    def free(self, buffer: BufferObject) -> None:
        call(self.file, abi.Drm.GEM_CLOSE, abi.GemClose(buffer.handle))

    def begin_write(self, buffer: BufferObject) -> None:
        self.begin_read(buffer, jobs=0)

    def end_write(self, buffer: BufferObject) -> None:
        call(self.file, abi.Rocket.FINI_BO, abi.RocketFiniBo(buffer.handle))

    def begin_read(self, buffer: BufferObject, jobs: int) -> None:
        seconds = QUEUE_SECONDS + jobs * abi.ROCKET_JOB_SECONDS
        deadline = time.monotonic_ns() + int(seconds * 1e9)
        try:
            call(self.file, abi.Rocket.PREP_BO, abi.RocketPrepBo(buffer.handle, 0, deadline))
        except IoctlError as error:
            if error.errno in (errno.ETIMEDOUT, errno.EBUSY):
                # The kernel would have ended a hung job by now.
                raise UnservedJobError(f"the NPU is still busy after {seconds:g} s; {self.file.last_error()}") from None
            raise

    def end_read(self, buffer: BufferObject) -> None:
        self.end_write(buffer)

    def describe(self, program: Program, buffers: Mapping[Region, BufferObject], dispatch: Dispatch) -> Submission:
        """Describe the jobs. `dispatch` has no say: the kernel chooses the core, and starts each task by itself."""
        reads = [buffers[region] for region in (Region.COMMANDS, Region.CONSTANTS, Region.INPUT)]
        writes = [buffers[region] for region in (Region.SCRATCH, Region.OUTPUT)]
        return self.describe_jobs(program.jobs, buffers[Region.COMMANDS], reads, writes)

    def describe_jobs(
        self, jobs: Sequence[Job], commands: BufferObject, reads: Sequence[BufferObject], writes: Sequence[BufferObject]
    ) -> Submission:
        """Describe jobs that use these buffers. One that is in both lists would have the kernel drop the job."""
        if len(jobs) > self._most_jobs:
            self._guard_jobs(len(jobs))
        handles = [[buffer.handle for buffer in buffers] for buffers in (reads, writes)]
        if self.chip.runs_jobs_at_once:
            return _RocketSubmission(self.file, jobs, commands.address, *handles)
        return _ExclusiveSubmission(self, jobs, commands.address, *handles)

    def close(self) -> None:
        if self._most_jobs > 1:
            self._guard_jobs(1)
        # Closing the file just after a job can hit a use-after-free in the kernel.
        self.file.retire()

    def _guard_jobs(self, jobs: int) -> None:
        """Have the file outlive a kill for as long as this many jobs can take, each behind one job of another file."""
        self._most_jobs = jobs
        if self._guards_kills:
            self.file.outlive_process(math.ceil(2 * jobs * abi.ROCKET_JOB_SECONDS) + 1)


class _RocketSubmission(Submission):
    """Owns the arrays that describe the jobs, which the kernel reads through pointers."""

    def __init__(self, file: DeviceFile, jobs: Sequence[Job], base: int, reads: list[int], writes: list[int]) -> None:
        self._file = file
        self._reads, self._writes = (ctypes.c_uint32 * len(reads))(*reads), (ctypes.c_uint32 * len(writes))(*writes)
        self._tasks = [
            (abi.RocketTask * len(job.tasks))(*(abi.RocketTask(base + task.offset, task.words) for task in job.tasks))
            for job in jobs
        ]
        self._jobs = (abi.RocketJob * len(self._tasks))(*(self._job(tasks) for tasks in self._tasks))
        self._argument = abi.RocketSubmit(ctypes.addressof(self._jobs), len(self._jobs), ctypes.sizeof(abi.RocketJob))

    def _job(self, tasks: "ctypes.Array[abi.RocketTask]") -> abi.RocketJob:
        return abi.RocketJob(
            tasks=ctypes.addressof(tasks),
            task_count=len(tasks),
            task_struct_size=ctypes.sizeof(abi.RocketTask),
            in_bo_handles=ctypes.addressof(self._reads),
            in_bo_handle_count=len(self._reads),
            out_bo_handles=ctypes.addressof(self._writes),
            out_bo_handle_count=len(self._writes),
        )

    def submit(self) -> None:
        call(self._file, abi.Rocket.SUBMIT, self._argument)


class _ExclusiveSubmission(Submission):
    """Runs each job while no other does, in any process. The kernel itself would start one on each core."""

    def __init__(
        self, driver: RocketDriver, jobs: Sequence[Job], base: int, reads: list[int], writes: list[int]
    ) -> None:
        self._driver, self._leases = driver, CoreLeases(driver.file.lock_descriptor())
        self._fence = driver.allocate(1)  # every job lists it as an output, so that waiting syncs next to nothing
        self._jobs = [_RocketSubmission(driver.file, [job], base, reads, [*writes, self._fence.handle]) for job in jobs]

    def submit(self) -> None:
        for job in self._jobs:
            self._leases.take(WHOLE_NPU)
            job.submit()
            # If this raises, the job may still be running. The lease is then kept, and lapses by itself.
            self._driver.begin_read(self._fence, jobs=1)
            self._leases.release()
            self._driver.end_read(self._fence)

    def close(self) -> None:
        self._driver.free(self._fence)

"""Models rocket, the mainline kernel's driver.

A submitted job runs only when something waits or polls for it. That is the latest that silicon could run it, so a
program that forgets to wait reads stale data.
"""

import ctypes
import errno
import os
import struct
import threading
import time
from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pydelegate.errors import PydelegateError, StreamError
from pydelegate.npu import abi
from pydelegate.npu.commands import Stream
from pydelegate.simulator.kernel.address_space import ADDRESS_SPACE, AddressSpace
from pydelegate.simulator.kernel.base import TWO_JOBS_AT_ONCE, Caller, DrmFile, Environment, Handler, Streams, fail
from pydelegate.simulator.kernel.buffers import ModelBuffer
from pydelegate.simulator.kernel.scheduler import CoreScheduler

MAX_LIST_BYTES = 1 << 22  # what one kernel allocation holds
MAX_TASK_WORDS = 1 << 17  # what PC's amount field can count
_COMMAND_ALIGNMENT = 16
_POLL_SECONDS = 0.02  # too short for a caller to mind, and a loop of polls then leaves the simulator the interpreter
_JOB_BYTES, _TASK_BYTES = ctypes.sizeof(abi.RocketJob), ctypes.sizeof(abi.RocketTask)
_JOB_CYCLES = abi.ROCKET_JOB_SECONDS * abi.ROCKET_CLOCK_HZ


class _QueuedJob(NamedTuple):
    streams: Streams
    writes: tuple[int, ...]  # handles
    core: int


class _Dropped(Exception):
    """A job's own error, which SUBMIT does not pass on."""


@lru_cache(maxsize=256)
def _streams(table: bytes, stride: int) -> Streams:
    tasks = [abi.RocketTask.from_buffer_copy(table, offset) for offset in range(0, len(table), stride)]
    for task in tasks:
        if not 0 < task.regcmd_count <= MAX_TASK_WORDS:
            raise _Dropped(f"a task's regcmd_count is {task.regcmd_count}, and must be from 1 to {MAX_TASK_WORDS}")
        if task.regcmd % _COMMAND_ALIGNMENT:
            raise _Dropped(f"a task's commands lie at {task.regcmd:#x}, which is no multiple of {_COMMAND_ALIGNMENT}")
    return tuple(Stream(task.regcmd, task.regcmd_count) for task in tasks)


def _read_list(caller: Caller, address: int, count: int, stride: int) -> bytes:
    if count * stride > MAX_LIST_BYTES:
        fail(errno.ENOMEM)
    return caller.read(address, count * stride)


class RocketFile(DrmFile):
    def __init__(self, environment: Environment, scheduler: CoreScheduler) -> None:
        super().__init__(environment, "rocket", (0, 0, 0))
        self._scheduler = scheduler
        self._lock_descriptor: int | None = None
        self.space = AddressSpace(environment, 0, ADDRESS_SPACE, from_top=False)
        self._queue: deque[list[_QueuedJob]] = deque()  # one entry for each SUBMIT
        self._held_by_cpu: set[int] = set()  # handles between PREP_BO and FINI_BO
        # What the NPU's copy held at the last sync, for each buffer in which it may have changed since.
        self._last_synced: dict[ModelBuffer, bytes | bytearray] = {}
        self._background: threading.Thread | None = None  # runs the queue for a caller that polls
        self.handlers |= {
            abi.Rocket.CREATE_BO: (abi.RocketCreateBo, self._create),
            abi.Rocket.SUBMIT: (abi.RocketSubmit, self._submit),
            abi.Rocket.PREP_BO: (abi.RocketPrepBo, self._prepare),
            abi.Rocket.FINI_BO: (abi.RocketFiniBo, self._finish),
            abi.Drm.GEM_CLOSE: (abi.GemClose, self._close_object),
        }

    def lock_descriptor(self) -> int:
        with self.lock:
            if self._lock_descriptor is None:
                self._lock_descriptor = os.open(f"/proc/self/fd/{self._scheduler.lock_file}", os.O_RDWR)
            return self._lock_descriptor

    def close(self) -> None:
        with self.lock:
            if self._queue:
                self.environment.log("the file was closed with jobs that nothing had waited for")
                self._drain()
            super().close()
            self._scheduler.remove_file(self)
            if self._lock_descriptor is not None:
                os.close(self._lock_descriptor)
                self._lock_descriptor = None
            self.objects.clear()
            self._last_synced.clear()
            self.space.close()

    def _create(self, fields: abi.RocketCreateBo, caller: Caller) -> None:
        buffer = self.space.allocate(fields.size, self.environment.shared_memory)
        self.add_object(buffer)
        self._last_synced[buffer] = bytes(buffer.size)  # unlike a copy, this takes no memory
        fields.handle, fields.dma_address, fields.offset = buffer.handle, buffer.npu.address, buffer.mapping_offset

    def _close_object(self, fields: abi.GemClose, caller: Caller) -> None:
        if fields.handle not in self.objects:
            fail(errno.EINVAL)
        self._drain()  # a job keeps its buffers alive
        self._held_by_cpu.discard(fields.handle)
        buffer = self.pop_object(fields.handle)
        self._last_synced.pop(buffer, None)
        self.space.free(buffer)

    def _object(self, fields: abi.RocketPrepBo | abi.RocketFiniBo) -> ModelBuffer:
        if fields.reserved:
            fail(errno.EINVAL)
        return self.objects.get(fields.handle) or fail(errno.ENOENT)

    def handle(self, handler: Handler, fields: ctypes.Structure, caller: Caller) -> None:
        if isinstance(fields, abi.RocketPrepBo) and fields.timeout_ns <= time.monotonic_ns():
            self._poll(self._object(fields))
        super().handle(handler, fields, caller)

    def _poll(self, buffer: ModelBuffer) -> None:
        """Answer a wait whose deadline has already passed, and start the jobs so that polling comes to an end."""
        if not self._is_being_written(buffer):
            return
        if self._background and self._background.is_alive():
            self._background.join(_POLL_SECONDS)
            if not self._is_being_written(buffer):
                return
        elif not self._stalls():
            self._background = threading.Thread(target=self._drain_in_background, daemon=True)
            self._background.start()
        fail(errno.EBUSY)

    def _drain_in_background(self) -> None:
        with self.lock:
            try:
                self._drain()
            except PydelegateError as error:
                self.job_failed(str(error))

    def _stalls(self) -> bool:
        if stalled := self.environment.faults.take("stalls"):
            self.job_failed("the job is still waiting for a core (injected)")
        return stalled

    def _prepare(self, fields: abi.RocketPrepBo, caller: Caller) -> None:
        buffer = self._object(fields)
        if self._is_being_written(buffer) and self._stalls():
            fail(errno.ETIMEDOUT)
        # The simulator may be far slower than a board, so the deadline is held against the least that a board needs.
        seconds_left = (fields.timeout_ns - time.monotonic_ns()) / 1e9
        while self._is_being_written(buffer):
            seconds_left -= self._run_next()
            if seconds_left < 0:
                fail(errno.ETIMEDOUT)
        # Bytes that the CPU has written since the last sync stay, as on boards. The NPU sees them only after FINI_BO.
        if (before := self._last_synced.pop(buffer, None)) is not None:
            if before.startswith(buffer.cpu.data):  # a memcmp, which == on a memoryview is not
                buffer.invalidate(0, buffer.size)
            else:
                np.copyto(buffer.cpu, buffer.npu_bytes(), where=buffer.cpu == np.frombuffer(before, np.uint8))
        if buffer.handle in self._held_by_cpu and not np.array_equal(buffer.cpu, buffer.npu_bytes()):
            self.environment.log(f"handle {buffer.handle} was written between two PREP_BOs, with no FINI_BO after it")
        self._held_by_cpu.add(buffer.handle)

    def _is_being_written(self, buffer: ModelBuffer) -> bool:
        return bool(self._queue) and any(buffer.handle in job.writes for jobs in self._queue.copy() for job in jobs)

    def _finish(self, fields: abi.RocketFiniBo, caller: Caller) -> None:
        buffer = self._object(fields)
        if buffer.handle not in self._held_by_cpu:
            self.environment.log(f"FINI_BO on handle {buffer.handle} without a PREP_BO before it")
        self._held_by_cpu.discard(buffer.handle)
        self._last_synced.pop(buffer, None)
        buffer.flush(0, buffer.size)

    def _submit(self, fields: abi.RocketSubmit, caller: Caller) -> None:
        if not fields.job_count:
            return
        stride = fields.job_struct_size
        if stride < _JOB_BYTES or fields.reserved:
            fail(errno.EINVAL)
        table, jobs = _read_list(caller, fields.jobs, fields.job_count, stride), []
        for offset in range(0, len(table), stride):
            try:
                jobs.append(self._read_job(abi.RocketJob.from_buffer_copy(table, offset), caller))
            except (_Dropped, OSError) as error:
                self.job_failed(f"job {offset // stride} was dropped without an error: {error}")
        if jobs:
            self._queue.append(jobs)
        if not all(job.writes for job in jobs):  # nothing can wait for such a job
            self._drain()

    def _read_job(self, job: abi.RocketJob, caller: Caller) -> _QueuedJob:
        if not job.task_count or job.task_struct_size < _TASK_BYTES:
            raise _Dropped("it has no tasks, or too small a task_struct_size")
        streams = _streams(_read_list(caller, job.tasks, job.task_count, job.task_struct_size), job.task_struct_size)
        lists = _read_list(caller, job.in_bo_handles, job.in_bo_handle_count, 4)
        lists += _read_list(caller, job.out_bo_handles, job.out_bo_handle_count, 4)
        handles = struct.unpack(f"<{len(lists) // 4}I", lists)
        distinct = set(handles)
        if len(distinct) < len(handles):
            raise _Dropped("it lists a handle twice")
        if unknown := distinct.difference(self.objects):
            raise _Dropped(f"there is no handle {min(unknown)}")
        if held := distinct & self._held_by_cpu:
            self.environment.log(f"a job lists handle {min(held)}, which has had a PREP_BO and no FINI_BO")
        if not self.environment.chip.runs_jobs_at_once and self._scheduler.others_are_busy(self):
            raise _Dropped(TWO_JOBS_AT_ONCE)
        return _QueuedJob(streams, handles[job.in_bo_handle_count :], self._scheduler.add_job(self))

    def _drain(self) -> None:
        while self._queue:
            self._run_next()

    def _run_next(self) -> float:
        """Run the jobs of the oldest SUBMIT, and return the least time that a board would need, in seconds."""
        jobs, seconds = self._queue[0], 0.0
        try:
            with self.environment.watch(self.space.machine, [job.streams for job in jobs], ()):
                for job in jobs:
                    try:
                        seconds += self._run(job.streams, job.core)
                    except StreamError as error:
                        seconds += abi.ROCKET_JOB_SECONDS
                        self.job_failed(str(error))
        finally:
            self._scheduler.end_jobs(self, len(jobs))
            self._queue.popleft()  # only now, since a poll looks at the queue without the lock
        return seconds

    def _run(self, streams: Streams, core: int) -> float:
        """Run one job, and return its least time. A StreamError stands for a timeout, which no caller hears of."""
        self.environment.jobs_by_core[core] += 1
        if core in self.environment.faults.dead_cores:
            raise StreamError(f"core {core} is dead (injected), so the job timed out and the core was reset")
        if self.environment.faults.take("silences"):
            return 0
        job = self.space.job(streams)
        for buffer in map(self.space.objects.__getitem__, job.written):
            if buffer not in self._last_synced:
                self._last_synced[buffer] = buffer.snapshot()
        count, why = len(streams), ""
        if job.first_pool is not None:
            count = job.first_pool + 1
            why = f"task {job.first_pool}: hazard 29: rocket never hears that a pooling task has ended"
        elif job.least_cycles > _JOB_CYCLES:
            count, why = count // 2, f"it needs at least {job.least_cycles / abi.ROCKET_CLOCK_HZ:.2f} s at 200 MHz"
        elif self.environment.faults.take("hangs"):
            count, why = count // 2, "the core hung (injected)"
        if count:
            self.space.run(streams[:count])
        if why:
            raise StreamError(f"{why}, so the job timed out and the core was reset")
        return job.least_cycles / abi.ROCKET_CLOCK_HZ

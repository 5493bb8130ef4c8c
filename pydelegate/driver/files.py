"""Runs one program on several cores of rocket, which takes a file for each, and the host to copy between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.base import SLACK_BYTES, BufferObject, Dispatch, Driver, Submission
from pydelegate.driver.rocket import RocketDriver
from pydelegate.errors import DeviceError
from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.npu.alignment import round_up
from pydelegate.npu.cores import submits
from pydelegate.program import HOST, TOKEN_BYTES, Exchange, FileBuffer, HostCopy, Program, Region, Section, buffer_bytes

Bytes = NDArray[np.uint8]
_WRITTEN = (Region.SCRATCH, Region.OUTPUT)


class _OpenBuffer(NamedTuple):
    driver: RocketDriver
    buffer: BufferObject


class _Handover(NamedTuple):
    """Copies that are ready to be made."""

    buffers: list[_OpenBuffer]  # that the CPU must hold meanwhile
    views: list[tuple[Bytes, Bytes]]  # each destination and its source


class _ReadyJob(NamedTuple):
    submission: Submission
    awaited: _OpenBuffer  # the one with its receipt
    receipt: Bytes  # in the host's OUTPUT


class FileGroup(Driver):
    """Stands for one program's files as if they were one, so that a program is loaded and run in the usual way.

    The buffers that it hands out are the host's own memory, which needs no sync. A submit copies the inputs from there
    into the files, runs every stage, and copies the outputs back.
    """

    def __init__(self, drivers: Sequence[RocketDriver], program: Program, clock: Callable[[], float]) -> None:
        super().__init__(drivers[0].file, drivers[0].chip)
        assert program.exchange
        self._program, self._clock = program, clock
        self._exchange: Exchange = program.exchange
        self._host: dict[BufferObject, Bytes] = {}
        self._regions: Mapping[Region, BufferObject] = {}
        self._next_address = PAGE_BYTES
        self._buffers: dict[FileBuffer, _OpenBuffer] = {}
        self._mappings: dict[Section, Bytes] = {}
        self._inputs = _Handover([], [])
        self._stages: list[tuple[list[_ReadyJob], _Handover]] = []
        # These two outlast a run that is cut short.
        self._running: list[_ReadyJob] = []
        self._held: list[_OpenBuffer] = []
        with ExitStack() as cleanup:
            try:
                for file, driver in enumerate(drivers):
                    self._load(file, driver, cleanup)
            finally:
                cleanup.callback(self._unmap)
            self._cleanup = cleanup.pop_all()

    def _load(self, file: int, driver: RocketDriver, cleanup: ExitStack) -> None:
        """Give a file its buffers, the constants, and commands for the addresses that its sections get."""
        addresses = {}
        for sections in (each for each in self._exchange.buffers if each[0].file == file):
            try:
                buffer = driver.allocate(size := buffer_bytes(sections))
            except DeviceError as error:
                raise DeviceError(f"cannot get {size} bytes of NPU memory for core {file}: {error}") from None
            cleanup.callback(driver.free, buffer)
            self._buffers[sections], mapping, offset = _OpenBuffer(driver, buffer), driver.map(buffer), 0
            for section in sections:
                addresses[section], self._mappings[section] = buffer.address + offset, mapping[offset:][: section.size]
                offset += section.size
        for section in addresses:
            if section.region is Region.COMMANDS:
                driver.upload(self._holder(section).buffer, self._program.commands_among(addresses).view(np.uint8))
            elif section.region is Region.CONSTANTS:
                driver.upload(self._holder(section).buffer, self._program.constants)

    def _holder(self, section: Section) -> _OpenBuffer:
        return self._buffers[self._exchange.buffer_of[section]]

    def allocate(self, size: int) -> BufferObject:
        buffer = BufferObject(0, self._next_address, size, 0)  # only a capture uses the address
        self._next_address += round_up(size + SLACK_BYTES, PAGE_BYTES)
        self._host[buffer] = np.zeros(size, np.uint8)
        return buffer

    def map(self, buffer: BufferObject) -> Bytes:
        return self._host[buffer]

    def free(self, buffer: BufferObject) -> None:
        del self._host[buffer]

    def upload(self, buffer: BufferObject, data: Bytes) -> None:
        """Do nothing, since each file has its own commands and constants."""

    def begin_write(self, buffer: BufferObject) -> None:
        pass

    def end_write(self, buffer: BufferObject) -> None:
        pass

    def begin_read(self, buffer: BufferObject, jobs: int) -> None:
        """Wait for what an abandoned run has left going. Only the check reads the scratch, which is fetched for it."""
        self._settle()
        if buffer is self._regions[Region.SCRATCH]:
            self._hand_over(self._prepared(self._exchange.scratch))

    def end_read(self, buffer: BufferObject) -> None:
        pass

    def describe(self, program: Program, buffers: Mapping[Region, BufferObject], dispatch: Dispatch) -> Submission:
        exchange, self._regions = self._exchange, buffers
        assert program.jobs == self._program.jobs, "the copies are for these jobs alone"
        self._inputs, *after = map(self._prepared, exchange.handovers)
        jobs = ([self._ready(index) for index in submit] for submit in submits(program.job_cores))
        self._stages = list(zip(jobs, after, strict=True))
        # A run copies only what tasks read, which leaves out the padding between a packed image's rows.
        inputs = (section for section in self._mappings if section.region is Region.INPUT)
        whole = [HostCopy(each._replace(file=HOST), each, each.start, each.size, 1, 0) for each in inputs]
        self._hand_over(self._prepared(whole))
        return _Stages(self)

    def _ready(self, index: int) -> _ReadyJob:
        job, used = self._program.jobs[index], self._exchange.used[index]
        writes = {self._holder(section).buffer: None for section in used if section.region in _WRITTEN}
        reads = {buffer: None for section in used if (buffer := self._holder(section).buffer) not in writes}
        driver, commands = self._holder(used[0])
        (receipt,) = (each for each in used if (each.region, each.start) == (Region.OUTPUT, job.receipt_offset))
        return _ReadyJob(
            driver.describe_jobs([job], commands, list(reads), list(writes)),
            self._holder(receipt),
            self._memory(receipt._replace(file=HOST), receipt.start)[:TOKEN_BYTES],
        )

    def _prepared(self, copies: Sequence[HostCopy]) -> _Handover:
        def view(section: Section, copy: HostCopy) -> Bytes:
            memory = self._memory(section, copy.offset).data
            return np.ndarray((copy.runs, copy.size), np.uint8, memory, strides=(copy.stride, 1))

        views = [(view(copy.destination, copy), view(copy.source, copy)) for copy in copies]
        return _Handover([self._buffers[each] for each in self._exchange.synced_for(copies)], views)

    def _memory(self, section: Section, offset: int) -> Bytes:
        """Return a section's bytes from this offset into its region on."""
        if section.file == HOST:
            return self._host[self._regions[section.region]][offset:]
        return self._mappings[section][offset - section.start :]

    def run(self) -> float:
        """Run the stages, and return the seconds spent on copies.

        It stops after a stage with a stale receipt, which the caller then finds. A dead core would hang in each stage.
        """
        self._settle()
        token = self._host[self._regions[Region.INPUT]][self._program.token_offset :][:TOKEN_BYTES].tobytes()
        seconds = self._hand_over(self._inputs)
        for jobs, handover in self._stages:
            self._running = jobs
            for job in jobs:  # with nothing in between, so that each finds the earlier ones' cores busy
                job.submission.submit()
            self._wait()
            seconds += self._hand_over(handover)
            for job in jobs:
                if job.receipt.tobytes() != token:
                    self.file = job.awaited.driver.file  # which knows why
                    return seconds
        return seconds

    def _settle(self) -> None:
        self._wait()
        self._release()

    def _wait(self) -> None:
        """Wait for the jobs that have been submitted. The buffers with their receipts are then held."""
        self._hold(job.awaited for job in self._running)
        self._running = []

    def _hand_over(self, handover: _Handover) -> float:
        started = self._clock()
        self._hold(handover.buffers)
        for destination, source in handover.views:
            destination[:] = source
        self._release()
        return self._clock() - started

    def _hold(self, buffers: Iterable[_OpenBuffer]) -> None:
        for each in buffers:
            if each not in self._held:
                each.driver.begin_read(each.buffer, jobs=1)
                self._held.append(each)

    def _release(self) -> None:
        while self._held:
            self._held[-1].driver.end_write(self._held[-1].buffer)
            self._held.pop()

    def _unmap(self) -> None:
        """Drop every view, since a buffer keeps its address for as long as it is mapped."""
        self._inputs, self._stages, self._mappings = _Handover([], []), [], {}

    def close(self) -> None:
        """Free the program's buffers. The files stay open."""
        self._cleanup.close()


class _Stages(Submission):
    def __init__(self, group: FileGroup) -> None:
        self._group = group

    def submit(self) -> None:
        self.copying_seconds = self._group.run()

"""Reaches into a loaded program: runs other jobs from its commands, and reads and writes its memory between them."""

import struct
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Binding
from pydelegate.driver.base import Dispatch, Submission, UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.packing import Port
from pydelegate.program import TOKEN_BYTES, Job, Program, Region

_TOKEN = struct.Struct("<8sq")


class Probe:
    def __init__(self, device: Device, program: Program, dispatch: Dispatch) -> None:
        self.loaded = device.load(program, cores=dispatch.cores, plain=dispatch.plain)
        self._driver, self._program, self._runs = self.loaded.driver, program, 0
        self._buffers = self.loaded.buffers
        self._mappings: dict[Region, NDArray[np.uint8]] = {}
        self.addresses = {region: buffer.address for region, buffer in self._buffers.items()}

    def read(self, region: Region, into: NDArray[np.uint8]) -> None:
        self._driver.begin_read(self._buffers[region], jobs=1)
        into[:] = self._mapping(region)
        self._driver.end_read(self._buffers[region])

    def holds(self, region: Region, data: NDArray[np.uint8]) -> bool:
        """Tell whether a region holds these very bytes, without copying it. Regions are whole cache lines."""
        self._driver.begin_read(self._buffers[region], jobs=1)
        is_equal = np.array_equal(self._mapping(region).view(np.uint64), data.view(np.uint64))
        self._driver.end_read(self._buffers[region])
        return is_equal

    def write(self, region: Region, data: NDArray[np.uint8], offset: int = 0) -> None:
        """Copy bytes into a region.

        One that the NPU writes must be written whole, since the CPU's copy may be stale.
        """
        self._driver.begin_write(self._buffers[region])
        self._mapping(region)[offset : offset + data.size] = data
        self._driver.end_write(self._buffers[region])

    def write_inputs(self, inputs: Sequence[NDArray[Any]]) -> None:
        """Lay the host's tensors out for the NPU, without running a job."""
        self._driver.begin_write(self._buffers[Region.INPUT])
        self._transfer(self._program.inputs, inputs, Region.INPUT)
        self._driver.end_write(self._buffers[Region.INPUT])

    def read_outputs(self, outputs: Sequence[NDArray[Any]]) -> None:
        """Fill the host's tensors from what the output buffer holds now."""
        self._driver.begin_read(self._buffers[Region.OUTPUT], jobs=1)
        self._transfer(self._program.outputs, outputs, Region.OUTPUT)
        self._driver.end_read(self._buffers[Region.OUTPUT])

    def run_jobs(self, jobs: Sequence[Job], dispatch: Dispatch) -> None:
        """Submit the jobs and wait for them. Raises UnfinishedJobError."""
        with closing(self.prepare(jobs, dispatch)) as submission:
            submission.submit()
            self.wait(jobs)

    def time_jobs(self, jobs: Sequence[Job], dispatch: Dispatch, clock: Callable[[], float]) -> float:
        """Run the jobs, and return the milliseconds from the submit to the end of the wait."""
        with closing(self.prepare(jobs, dispatch)) as submission:
            started = clock()
            submission.submit()
            self._driver.begin_read(self._buffers[Region.OUTPUT], len(jobs))
            ended = clock()
            self._check_receipts(jobs)
        return 1000 * (ended - started)

    def prepare(self, jobs: Sequence[Job], dispatch: Dispatch) -> Submission:
        """Write a new token, and describe the jobs to the kernel."""
        self._runs += 1
        self.write(Region.INPUT, self._token, self._program.token_offset)
        return self._driver.describe(replace(self._program, jobs=tuple(jobs)), self._buffers, dispatch)

    def wait(self, jobs: Sequence[Job]) -> None:
        """Wait for the jobs that were last prepared and submitted. Raises UnfinishedJobError."""
        self._driver.begin_read(self._buffers[Region.OUTPUT], len(jobs))
        self._check_receipts(jobs)

    def _check_receipts(self, jobs: Sequence[Job]) -> None:
        """End the read of the output that the caller has begun."""
        receipts = (self._mapping(Region.OUTPUT)[job.receipt_offset :][:TOKEN_BYTES] for job in jobs)
        finished = all(np.array_equal(receipt, self._token) for receipt in receipts)
        self._driver.end_read(self._buffers[Region.OUTPUT])
        if not finished:
            raise UnfinishedJobError(f"the NPU did not finish a job; {self._driver.file.last_error()}")

    def close(self) -> None:
        self._mappings.clear()
        self.loaded.close()

    @property
    def _token(self) -> NDArray[np.uint8]:
        return np.frombuffer(_TOKEN.pack(b"probe", self._runs), np.uint8)

    def _transfer(self, bindings: Sequence[Binding], tensors: Sequence[NDArray[Any]], region: Region) -> None:
        for binding, tensor in zip(bindings, tensors, strict=True):
            port = Port(binding, self._mapping(region), storing=region is Region.INPUT)
            port.attach(tensor)
            port.copy()

    def _mapping(self, region: Region) -> NDArray[np.uint8]:
        if region not in self._mappings:
            self._mappings[region] = self._driver.map(self._buffers[region])
        return self._mappings[region]

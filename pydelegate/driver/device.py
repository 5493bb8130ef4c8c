"""Opens the NPU, loads programs onto it, and runs them."""

import os
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.base import BufferObject, Dispatch, Driver, UnfinishedJobError, check_cores
from pydelegate.driver.chip import rocket_cores
from pydelegate.driver.discovery import find_npu
from pydelegate.driver.files import FileGroup
from pydelegate.driver.packing import Port, fill_gaps
from pydelegate.driver.packing.head import Unpacker
from pydelegate.driver.rocket import RocketDriver
from pydelegate.driver.system import System
from pydelegate.errors import DeviceError, InputError
from pydelegate.host.memory import available_bytes
from pydelegate.program import TOKEN_BYTES, Program, Region

_TOKEN = struct.Struct("<qq")
_MEMORY_MARGIN = 1.125  # for page tables, and because the kernel's figure is an estimate


def require_free_memory(user: str, size: int) -> None:
    """Raise DeviceError unless this many bytes are free, within a container's limit too."""
    needed, available = int(size * _MEMORY_MARGIN), available_bytes()
    if available is not None and needed > available:
        raise DeviceError(f"{user} needs {needed / 1e6:.1f} MB of memory, and {available / 1e6:.1f} MB is free")


class Device:
    """One open file, which on rocket opens more if several cores share a run. Any thread may use it; calls take turns.

    `clock` times the wait for the NPU. The simulator's own runs only while it computes. `cores` is where programs
    run, unless `load` says otherwise; none leaves the choice to the kernel.
    """

    def __init__(
        self, system: System, clock: Callable[[], float] = time.perf_counter, cores: tuple[int, ...] = ()
    ) -> None:
        npu = find_npu(system)
        self.node, self.target, self.simulated = npu.node, npu.target, npu.simulated
        self.chip, self.compatible = npu.chip, npu.compatible
        self.in_process = False  # it is this process's own simulator, which there is no point in checking
        self.system, self.driver, self.clock, self.cores = system, npu.driver, clock, cores
        self.lock = threading.RLock()
        self.programs: set[LoadedProgram] = set()
        self._process = os.getpid()
        self._closed = False
        self._further_files: list[Device] = []
        try:
            check_cores(cores, self.target, self.chip)
            if cores and not self.target.shares_buffers and len(cores) > (count := rocket_cores(system)):
                raise InputError(f"option cores names {len(cores)} cores, and on this board rocket has {count}")
        except InputError:
            self.close()
            raise

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, where the file is still the parent's and the lock may be held for good."""
        return os.getpid() != self._process

    def check_usable(self) -> None:
        if self.inherited:
            raise DeviceError("the NPU was opened before this process was forked; create the interpreter in the child")
        if self._closed:
            raise DeviceError("the NPU has been closed")

    def files(self, count: int | None = None) -> list["Device"]:
        """Return this and further files of rocket, by default one for each core. They are closed with this one."""
        count = count or rocket_cores(self.system)
        with self.lock:
            while len(self._further_files) < count - 1:
                self._further_files.append(Device(self.system, self.clock))
            return [self, *self._further_files[: count - 1]]

    def load(self, program: Program, *, cores: tuple[int, ...] = (), plain: bool = False) -> "LoadedProgram":
        """Copy a program into the NPU's memory. `plain` submits it most cautiously: on rknpu, without ping-pong."""
        self.check_usable()
        check_cores(cores, self.target, self.chip)
        if program.chip.name != self.chip.name:
            raise DeviceError(f"the program is compiled for the {program.chip}, and this is an {self.chip}")
        if program.target != self.target:
            raise DeviceError(f"the program is compiled for {program.target}, and this kernel has {self.target}")
        self._check_room(program)
        with self.lock:
            loaded = self._create(program, Dispatch(cores or self.cores, plain))
            self.programs.add(loaded)
        return loaded

    def _check_room(self, program: Program) -> None:
        """Refuse a program that does not fit the free memory. rknpu would try, and wake the OOM killer."""
        copies = 2 if self.simulated else 1  # the simulator has one for the CPU and one for the NPU
        require_free_memory("the program", program.memory_bytes * copies)

    def _create(self, program: Program, dispatch: Dispatch) -> "LoadedProgram":
        return LoadedProgram(self, program, dispatch)

    def close(self) -> None:
        if self.inherited:
            return
        with self.lock, ExitStack() as cleanup:
            if not self._closed:
                self._closed = True
                cleanup.callback(self.driver.close)
                for file in self._further_files:
                    cleanup.callback(file.close)
                for program in self.programs:
                    cleanup.callback(program.close)


class LoadedProgram:
    def __init__(self, device: Device, program: Program, dispatch: Dispatch) -> None:
        self.device_seconds = 0.0
        self.met_extremes = False  # a float16 of the last run was NaN, or at or past the end of its range
        self._device, self._driver = device, device.driver
        self._runs = 0
        self._unsettled = False  # a run was cut short, so its jobs may still be going
        self._job_count = len(program.jobs)
        with ExitStack() as cleanup:
            try:
                if program.exchange:
                    drivers = [cast(RocketDriver, file.driver) for file in device.files(program.files)]
                    self._driver = cleanup.enter_context(closing(FileGroup(drivers, program, device.clock)))
                self._buffers = {region: self._allocate(region, program.sizes[region], cleanup) for region in Region}
                self._input, self._output = self._buffers[Region.INPUT], self._buffers[Region.OUTPUT]
                self._fill(program)
                self._submission = self._driver.describe(program, self._buffers, dispatch)
            except OSError as error:
                raise DeviceError(f"cannot map an NPU buffer: {error.strerror}") from None
            cleanup.callback(self._submission.close)
            self._cleanup = cleanup.pop_all()

    def _allocate(self, region: Region, size: int, cleanup: ExitStack) -> BufferObject:
        try:
            buffer = self._driver.allocate(size)
        except DeviceError as error:
            raise DeviceError(f"cannot get {size} bytes of NPU memory ({region.value}): {error}") from None
        cleanup.callback(self._driver.free, buffer)
        return buffer

    def _fill(self, program: Program) -> None:
        addresses = {region: buffer.address for region, buffer in self._buffers.items()}
        self._driver.upload(self._buffers[Region.COMMANDS], program.linked_commands(addresses).view(np.uint8))
        if program.constants.size:
            self._driver.upload(self._buffers[Region.CONSTANTS], program.constants)
        inputs, outputs = self._driver.map(self._input), self._driver.map(self._output)
        self._driver.begin_write(self._input)
        fill_gaps(program.inputs, program.token_offset, inputs)
        self._driver.end_write(self._input)
        self._inputs = [Port(binding, inputs, storing=True) for binding in program.inputs]
        self._outputs = Unpacker(program.outputs, program.head, outputs)
        self._alarms = [Port(binding, outputs, storing=False) for binding in program.alarms]
        for port in self._alarms:
            port.attach(np.empty(port.binding.size, np.float32))
        self._results = outputs
        self._token = inputs[program.token_offset :][:TOKEN_BYTES].data
        self._receipts = [outputs[job.receipt_offset :][:TOKEN_BYTES].data for job in program.jobs]

    @property
    def driver(self) -> Driver:
        """What `buffers` belong to."""
        return self._driver

    @property
    def buffers(self) -> Mapping[Region, BufferObject]:
        return self._buffers

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        """Fill `outputs` in place, or raise and leave them as they were. Both lists are in the program's order."""
        self._device.check_usable()
        with self._device.lock:
            self._attach(inputs, outputs)
            if self._unsettled:
                self._settle()
            self._unsettled = True
            token = self._send()
            started = self._device.clock()
            self._submission.submit()
            self._driver.begin_read(self._output, self._job_count)
            self.device_seconds += self._device.clock() - started - self._submission.copying_seconds
            unfinished = [index for index, receipt in enumerate(self._receipts) if receipt != token]
            if not unfinished:
                self._fetch()
            self._driver.end_read(self._output)
            self._unsettled = False
            if unfinished:
                raise UnfinishedJobError(
                    f"the NPU did not finish job {unfinished[0] + 1} of {self._job_count}, though the kernel reported "
                    f"success; {self._driver.file.last_error()}"
                )

    def _attach(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        if self not in self._device.programs:
            raise DeviceError("the program has been unloaded")
        if (len(inputs), len(outputs)) != (len(self._inputs), len(self._outputs.ports)):
            raise InputError(f"the program has {len(self._inputs)} inputs and {len(self._outputs.ports)} outputs")
        for port, host in zip(self._inputs + self._outputs.ports, (*inputs, *outputs), strict=True):
            port.attach(host)

    def _send(self) -> bytes:
        """Write the inputs, and a token that no earlier run has had."""
        self._driver.begin_write(self._input)
        self._runs += 1
        token = self._token[:] = _TOKEN.pack(self._runs, ~self._runs)
        self.met_extremes = False
        for port in self._inputs:
            self.met_extremes |= port.copy()
        self._driver.end_write(self._input)
        return token

    def _fetch(self) -> None:
        self.met_extremes |= self._outputs.fetch()
        for port in self._alarms:
            self.met_extremes |= port.copy()

    def _settle(self) -> None:
        """Wait for abandoned jobs: they would otherwise pick up the next run's token."""
        self._driver.begin_read(self._output, self._job_count)
        self._driver.end_read(self._output)

    def close(self) -> None:
        if self._device.inherited:
            return
        with self._device.lock:
            if self not in self._device.programs:
                return
            self._device.programs.remove(self)
            with self._cleanup:
                if self._unsettled:
                    with suppress(DeviceError):  # the kernel keeps a stuck job's buffers alive by itself
                        self._settle()
                # Mappings go with their last view.
                del self._inputs, self._outputs, self._alarms, self._results, self._token, self._receipts

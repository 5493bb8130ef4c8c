"""Keeps a copy of memory on the device, and turns a job into a list of launches with their arguments bound."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from pydelegate.host.opencl import OpenClDevice, build_program, context_of, device_errors
from pydelegate.npu.access import cubes_read, cubes_written, overwrites_input, waves, writes_twice
from pydelegate.npu.description import Cube, Description, is_unusual
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.engines.base import Engine, JobRunner
from pydelegate.simulator.engines.opencl.records import Records
from pydelegate.simulator.engines.opencl.source import GROUP_ITEMS, KernelName, has_kernel, kernel_for, program_source
from pydelegate.simulator.memory import Buffer, Memory

DeviceCall = Callable[[], object]


@dataclass(eq=False)
class _DeviceCopy:
    """Device memory that stands for the NPU addresses from `origin` on. It is never older than the host's copy."""

    origin: int
    data: cl.Buffer
    written: bool = False  # some task writes here, so the host's copy may be stale


@dataclass
class _Launch:
    """Tasks that depend on nothing of each other's, and use one kernel and the same buffers."""

    kernel: KernelName
    buffers: tuple[_DeviceCopy, ...]  # features, element-wise operand, output
    first_tile: int = 0
    tiles: int = 0
    tasks: list[Description] = field(default_factory=list)


class OpenClEngine(Engine):
    def __init__(self, memory: Memory, threads: int, device: OpenClDevice) -> None:
        super().__init__(memory, threads)
        self.device = device
        self._copies: dict[Buffer, _DeviceCopy] = {}
        with device_errors():
            self._context = context_of(device)
            self._queue = cl.CommandQueue(self._context)

    def accepts(self, task: Description) -> bool:
        if is_unusual(task) or not has_kernel(task) or writes_twice(task):
            return False
        return len({self.memory.locate_cube(cube) for cube in cubes_written(task)}) == 1  # a launch has one output

    def prepare_accepted(self, tasks: Sequence[Description]) -> JobRunner:
        # A launch costs more than a small layer does, so the tasks of a wave share launches.
        with device_errors():
            steps, arguments = self._bind([step for wave in waves(tasks) for step in self._plan(wave)])
        return functools.partial(self._run, steps, arguments)

    def host_wrote(self, buffer: Buffer, start: int, stop: int) -> None:
        if (device_copy := self._copies.get(buffer)) and start < stop:
            offset = buffer.address + start - device_copy.origin
            with device_errors():
                cl.enqueue_copy(self._queue, device_copy.data, buffer.data[start:stop], dst_offset=offset)

    def host_will_read(self, buffer: Buffer, start: int, stop: int) -> None:
        if (device_copy := self._copies.get(buffer)) and device_copy.written and start < stop:
            offset = buffer.address + start - device_copy.origin
            with device_errors():
                cl.enqueue_copy(self._queue, buffer.data[start:stop], device_copy.data, src_offset=offset)

    def buffer_freed(self, buffer: Buffer) -> None:
        self._copies.pop(buffer, None)

    def close(self) -> None:
        self._copies.clear()

    def _run(self, steps: list[DeviceCall], _arguments: object) -> None:
        """Make a job's calls.

        A kernel does not own its arguments, so the runner passes them here to keep them alive.
        """
        with device_errors():
            for step in steps:
                step()
            self._queue.finish()

    def _plan(self, wave: list[Description]) -> list[DeviceCall | _Launch]:
        steps: list[DeviceCall | _Launch] = []
        launches: dict[tuple[KernelName, tuple[_DeviceCopy, ...]], _Launch] = {}
        for task in wave:
            output = self._device_copy(task.output)
            output.written = True
            inputs = [
                self._snapshot(cube, steps) if overwrites_input(task, index) else self._device_copy(cube)
                for index, cube in enumerate(cubes_read(task))
            ]
            key = kernel_for(task), (inputs[0], inputs[-1], output)
            launches.setdefault(key, _Launch(*key)).tasks.append(task)
        return [*steps, *launches.values()]

    def _bind(self, plan: list[DeviceCall | _Launch]) -> tuple[list[DeviceCall], object]:
        launches = [step for step in plan if isinstance(step, _Launch)]
        records = Records(self.memory, self.device.handle.max_mem_alloc_size)
        for launch in launches:
            origins = [device_copy.origin for device_copy in launch.buffers]
            tiles = np.concatenate([records.add_task(task, *origins) for task in launch.tasks])
            launch.first_tile, launch.tiles = records.add(tiles), len(tiles)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        constants = cl.Buffer(self._context, flags, hostbuf=records.joined())
        steps = [self._enqueuer(step, constants) if isinstance(step, _Launch) else step for step in plan]
        return steps, (constants, [launch.buffers for launch in launches])

    def _enqueuer(self, launch: _Launch, constants: cl.Buffer) -> DeviceCall:
        name, types = launch.kernel
        kernel = cl.Kernel(build_program(self.device, program_source(self.device, types)), name)
        kernel.set_args(constants, np.uint32(launch.first_tile), *(device_copy.data for device_copy in launch.buffers))
        sizes = (launch.tiles * GROUP_ITEMS,), (GROUP_ITEMS,)
        return functools.partial(cl.enqueue_nd_range_kernel, self._queue, kernel, *sizes)

    def _device_copy(self, cube: Cube) -> _DeviceCopy:
        buffer = self.memory.locate_cube(cube)
        if buffer not in self._copies:
            self._copies[buffer] = self._allocate(buffer.address, buffer.end)
            self.host_wrote(buffer, 0, buffer.data.size)
        return self._copies[buffer]

    def _allocate(self, start: int, stop: int) -> _DeviceCopy:
        origin = start - start % ATOM_BYTES  # atoms stay aligned, wherever a buffer starts
        return _DeviceCopy(origin, cl.Buffer(self._context, cl.mem_flags.READ_WRITE, stop - origin))

    def _snapshot(self, cube: Cube, steps: list[DeviceCall | _Launch]) -> _DeviceCopy:
        """Copy a cube on the device before the task that writes over it starts."""
        source, copy = self._device_copy(cube), self._allocate(cube.start, cube.stop)
        places = {"byte_count": cube.stop - copy.origin, "src_offset": copy.origin - source.origin}
        steps.append(functools.partial(cl.enqueue_copy, self._queue, copy.data, source.data, **places))
        return copy

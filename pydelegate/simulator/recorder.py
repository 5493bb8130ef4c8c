"""Records what reaches a kernel model as captures, whichever program submitted it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import StreamError
from pydelegate.npu.access import ByteSet, constants_read, cubes_read, cubes_written
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import KernelDriver, Stream
from pydelegate.npu.description import Cube, Description, DpuTask, MoveTask, PoolTask
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, FLOAT32
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer
from pydelegate.streams.capture import Capture, CapturedBuffer, CaptureFolder, ExpectedOutput, recorded_output


@dataclass
class Recorder:
    """One capture for each submit, but none for jobs whose commands and weights have been recorded already."""

    folder: CaptureFolder
    producer: str
    target: KernelDriver
    _recorded: "weakref.WeakSet[DecodedJob]" = field(default_factory=weakref.WeakSet)
    _refused: set[str] = field(default_factory=set)

    @contextmanager
    def watch(
        self, machine: Machine, submitted: Sequence[tuple[Stream, ...]], cores: Sequence[int] = ()
    ) -> Iterator[None]:
        try:
            jobs = [machine.job(streams) for streams in submitted]
        except StreamError as error:
            if str(error) not in self._refused:
                self._refused.add(str(error))
                self._save(
                    machine.chip, _snapshot(machine, machine.memory.buffers), submitted, cores, (), f"refused: {error}"
                )
            jobs = []
        if all(job in self._recorded for job in jobs):
            yield
            return
        self._recorded.update(jobs)
        before = _snapshot(machine, [b for b in machine.memory.buffers if any(b in job.buffers for job in jobs)])
        runs = [job.runs for job in jobs]
        outputs: tuple[ExpectedOutput, ...] = ()
        try:
            yield
            if all(job.runs > count for job, count in zip(jobs, runs, strict=True)):
                outputs = recorded_outputs(partial(_read, machine), [task for job in jobs for task in job.tasks])
        finally:
            self._save(machine.chip, before, submitted, cores, outputs, "" if outputs else "a job did not finish")

    def _save(
        self,
        chip: Chip,
        buffers: tuple[CapturedBuffer, ...],
        jobs: Sequence[tuple[Stream, ...]],
        cores: Sequence[int],
        outputs: tuple[ExpectedOutput, ...],
        problem: str,
    ) -> None:
        note = problem or "the expected outputs are the simulator's own: whatever no later task reads"
        source = "simulator" if outputs else "nothing"
        self.folder.add(
            Capture(self.producer, "", note, source, buffers, tuple(jobs), outputs, self.target, tuple(cores), chip)
        )


def _snapshot(machine: Machine, buffers: Sequence[Buffer]) -> tuple[CapturedBuffer, ...]:
    return tuple(
        CapturedBuffer(f"buffer{index}", buffer.address, machine.read(buffer, 0, buffer.data.size).copy())
        for index, buffer in enumerate(buffers)
    )


def _results(tasks: Sequence[Description]) -> list[Description]:
    """Select the tasks that write something which no later one reads or replaces."""
    used, results = ByteSet.of([]), []
    for task in reversed(tasks):
        if (used | ByteSet.of([task.output])).size > used.size:
            results.append(task)
        used |= ByteSet.of(cubes_read(task) + constants_read(task) + cubes_written(task))
    return results[::-1]


def _recorded_type(task: Description) -> type[np.generic]:
    """Choose an output's type in the capture.

    Floats stay floats, to get a tolerance; the rest must be the same bytes.
    """
    element = task.types.output if isinstance(task, DpuTask) else task.element if isinstance(task, PoolTask) else None
    return element.dtype.type if element and element in (FLOAT16, FLOAT32) else np.int8


def _read(machine: Machine, address: int, size: int) -> NDArray[np.uint8]:
    return machine.read(*machine.memory.locate(address, size), size)


def recorded_outputs(
    read: Callable[[int, int], NDArray[np.uint8]], tasks: Sequence[Description]
) -> tuple[ExpectedOutput, ...]:
    """Describe the tasks' results as expected outputs. `read` gives the bytes at an address after they have run."""
    outputs: list[ExpectedOutput] = []
    for task in _results(tasks):
        cube, dtype = task.output, _recorded_type(task)
        if isinstance(task, MoveTask):  # its surfaces may be thousands of interleaved rows
            cube = Cube((cube.start,), 1, (cube.stop - cube.start) // ATOM_BYTES, 0)
        # Where pixels are not back to back, the bytes between them are expected too.
        dense = cube.surface_span == cube.height * cube.width * ATOM_BYTES
        shape = (cube.height, cube.width, -1) if dense else (1, cube.surface_span // ATOM_BYTES, -1)
        steps = set(np.diff(cube.surfaces).tolist())
        even = len(steps) == 1 and min(steps) > 0
        for surfaces in [cube.surfaces] if even else [(surface,) for surface in cube.surfaces]:
            spans = [read(at, cube.surface_span) for at in surfaces]
            values = np.concatenate([span.view(dtype).reshape(shape) for span in spans], 2)
            stride = min(steps) if even else cube.surface_span
            outputs.append(recorded_output(f"output{len(outputs)}", surfaces[0], stride, values))
    return tuple(outputs)

"""The shadow memory: the simulator's copy of a program that is loaded on a board, at the same addresses.

A layer runs here first, and then on the board. `download` reads the board, `judge` compares the two, and `adopt` takes
the board's results as the next layer's inputs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.device import require_free_memory
from pydelegate.driver.probe import Probe
from pydelegate.npu.access import constants_read, cubes_read, cubes_written
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.commands import Stream
from pydelegate.npu.description import Convolution, Cube, Description, DpuTask, output_element
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, INT8
from pydelegate.program import TOKEN_BYTES, Program, Region
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.engines.reference import run_task
from pydelegate.simulator.engines.reference.numbers import Ties, rounding
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.memory import Buffer, Memory
from pydelegate.tensor_error import absolute_errors, error_in_steps
from pydelegate.verify.layers import LayerJob
from pydelegate.verify.values import (
    NOISE_LEVELS,
    LaneValues,
    defined_bytes,
    noise_for,
    values_of,
    variety,
    within_range,
)

WRITTEN = (Region.SCRATCH, Region.OUTPUT)
# Below this share of varied results, a layer is also tried on noise of its own. A healthy ReLU layer has 0.2 to 0.5.
ENOUGH_VARIETY = 0.05

Snapshot = list[tuple[Buffer, int, NDArray[np.uint8]]]


class LayerDifference(NamedTuple):
    task: int = 0  # the worst of the layer's
    steps: float = 0.0
    differing: int = 0
    values: int = 0

    def __str__(self) -> str:
        return f"{self.differing} of {self.values} values differ, by up to {self.steps:.3g} steps"


@dataclass(frozen=True)
class ShadowRun:
    """One run of a layer in the shadow memory."""

    tasks: Sequence[Description]
    before: Snapshot  # what it wrote over

    @property
    def values(self) -> int:
        return sum(task.output.atoms * output_element(task).lanes for task in self.tasks)


class ShadowMemory:
    """`engine` must work on the buffers' own data, as all but OpenCL do."""

    def __init__(self, probe: Probe, program: Program, engine: EngineChoice) -> None:
        # Besides the program, it holds three more copies of what the NPU writes, and often a fourth as a snapshot.
        require_free_memory("the check", sum(program.sizes.values()) + 4 * sum(map(program.sizes.__getitem__, WRITTEN)))
        self._probe, self._program, self.machine = probe, program, Machine(engine, chip=program.chip)
        self.memory, self._receipt = self.machine.memory, program.jobs[0].receipt_offset
        self.buffers = {
            region: self.machine.allocate(probe.addresses[region], program.sizes[region]) for region in Region
        }
        self.buffers[Region.COMMANDS].data[:] = program.linked_commands(probe.addresses).view(np.uint8)
        self.buffers[Region.CONSTANTS].data[: program.constants.size] = program.constants
        probe.read(Region.INPUT, self.buffers[Region.INPUT].data)
        self.board = self._blank()  # what the board held when it was last read
        self._downloaded: tuple[Region, ...] = ()
        self._marks = self._blank()  # for one judgement at a time
        self._sums = self._blank()  # marks what a convolution was the last to write, with the size of its values
        self.has_floats = False  # in any layer so far

    def close(self) -> None:
        self.machine.close()

    def streams(self, layer: LayerJob) -> tuple[Stream, ...]:
        return tuple(Stream(self.buffers[Region.COMMANDS].address + task.offset, task.words) for task in layer.tasks)

    def describe(self, layer: LayerJob) -> Sequence[Description]:
        """Decode the layer's tasks. Raises StreamError if the simulator refuses them."""
        return self.machine.describe(self.streams(layer))

    def run(self, layer: LayerJob) -> ShadowRun:
        tasks = self.describe(layer)
        before = self.snapshot(cube for task in tasks for cube in cubes_written(task))
        self.machine.run(self.streams(layer))
        return ShadowRun(tasks, before)

    def finish(self, layer: LayerJob) -> None:
        """Note where the layer's results lie, and free what the simulator prepared for it. It will not run again."""
        job = self.machine.job(self.streams(layer))
        job.runner = None  # it holds a copy of the weights
        for task in job.tasks:
            for cube in cubes_written(task):
                is_sum = cube is task.output and isinstance(task, DpuTask) and isinstance(task.source, Convolution)
                _mark(self._sums, cube, output_element(task).bytes if is_sum else 0)
            self.has_floats |= output_element(task).is_float

    def snapshot(self, cubes: Iterable[Cube]) -> Snapshot:
        spans: dict[Buffer, tuple[int, int]] = {}
        for cube in cubes:
            start, stop = spans.get(buffer := self.memory.locate_cube(cube), (cube.start, cube.stop))
            spans[buffer] = min(start, cube.start), max(stop, cube.stop)
        return [
            (b, start - b.address, self.memory.view(start, stop - start).copy()) for b, (start, stop) in spans.items()
        ]

    def restore(self, snapshot: Snapshot) -> None:
        for buffer, offset, data in snapshot:
            self.machine.write(buffer, offset, data)

    def upload(self) -> None:
        """Overwrite the board's memory with the shadow's."""
        for region in (Region.INPUT, *WRITTEN):
            self._probe.write(region, self.buffers[region].data)

    def download(self, run: ShadowRun) -> bool:
        """Read the board after a layer, and say whether it holds the very bytes that the shadow does.

        `board` is sure to be current only if it does not.
        """
        writes_output = any(buffer is self.buffers[Region.OUTPUT] for buffer, _, _ in run.before)
        if not writes_output and self._probe.holds(Region.SCRATCH, self.buffers[Region.SCRATCH].data):
            return True
        self._downloaded = WRITTEN if writes_output else (Region.SCRATCH,)
        for region in self._downloaded:
            self._probe.read(region, self._on_board(region))
        self._on_board(Region.OUTPUT)[self._receipt :][:TOKEN_BYTES] = 0
        return all(np.array_equal(_wide(self._on_board(r)), _wide(self.buffers[r].data)) for r in self._downloaded)

    def adopt(self) -> None:
        """Go on from what the board wrote, so that differences do not add up."""
        for region in self._downloaded:
            self.machine.write(self.buffers[region], 0, self._on_board(region))

    def judge(self, run: ShadowRun) -> LayerDifference:
        """Measure how far the board's results are from the shadow's. It may overwrite the latter."""
        for task in run.tasks:
            for cube in cubes_written(task):
                _mark(self._marks, cube, False)
            self._marks.scatter(task.output, defined_bytes(task, self.memory.gather(task.output)).view(np.uint8))
        expected = [values_of(self.memory, task) for task in run.tasks]
        plain = self._difference(run.tasks, expected, expected)
        if plain.steps <= 1:
            return plain
        # A table or a second scale may turn an earlier post-op's tie into several steps, so both ways are allowed.
        down, up = (self._rounded(run, ties) for ties in (Ties.DOWN, Ties.UP))
        ranges = list(zip(expected, down, up, strict=True))
        wide = self._difference(run.tasks, [np.min(each, 0) for each in ranges], [np.max(each, 0) for each in ranges])
        return wide._replace(differing=plain.differing)

    def board_overwrote_needed_bytes(self, run: ShadowRun, later: Sequence[LayerJob]) -> bool:
        """Whether the board wrote outside the layer's output, over bytes that a later layer or the host reads."""
        strays = self._marks
        for region in WRITTEN:
            marks = strays.locate(self.buffers[region].address, 1)[0].data
            np.not_equal(self._on_board(region), self.buffers[region].data, marks.view(bool))
            marks *= region in self._downloaded
        for cube in (cube for task in run.tasks for cube in cubes_written(task)):
            _mark(strays, cube, False)
        if not any(_wide(buffer.data).any() for buffer in strays.buffers):
            return False
        for task in (task for layer in later for task in self.describe(layer)):
            if any(strays.gather(cube).any() for cube in cubes_read(task) + constants_read(task) if self._varies(cube)):
                return True
            for cube in cubes_written(task):
                _mark(strays, cube, False)
        return any(strays.gather(cube).any() for cube in self._output_cubes())

    def _output_cubes(self) -> Iterator[Cube]:
        for place in (place for binding in self._program.outputs + self._program.alarms for place in binding.features):
            start = self.buffers[Region.OUTPUT].address + place.offset
            surfaces = range(ceil_div(place.channels, place.element.lanes))
            starts = tuple(start + index * place.surface_stride for index in surfaces)
            yield Cube(starts, place.rows, place.columns, place.columns * ATOM_BYTES)

    def sums_in(self, scratch: NDArray[np.uint8]) -> list[LaneValues]:
        """Pick the convolutions' results out of a scratch region: each atom's first, as other lanes may be junk."""
        marks = self._sums.locate(self.buffers[Region.SCRATCH].address, 1)[0].data
        return [scratch.view(each.dtype)[:: each.lanes][marks[::ATOM_BYTES] == each.bytes] for each in (INT8, FLOAT16)]

    def inputs(self, tasks: Sequence[Description]) -> list[Cube]:
        return [cube for task in tasks for cube in cubes_read(task) if not self._is_in(cube, Region.CONSTANTS)]

    def variety(self, tasks: Sequence[Description]) -> float:
        return variety(self.memory, max(tasks, key=lambda task: task.output.atoms))

    def find_noise(self, layer: LayerJob, to_beat: float) -> bool:
        """Give the layer the inputs that leave its results most varied, and say whether any were good enough."""
        tasks, scores = self.describe(layer), []
        for level in range(len(NOISE_LEVELS)):
            self._feed(tasks, level)
            run = self.run(layer)
            scores.append(self.variety(tasks))
            self.restore(run.before)
            if scores[-1] >= ENOUGH_VARIETY:
                return True
        self._feed(tasks, int(np.argmax(scores)))
        return max(scores) > to_beat

    def _feed(self, tasks: Sequence[Description], level: int) -> None:
        random = np.random.default_rng(level)
        for cube, noise in (each for task in tasks for each in noise_for(task, level, random)):
            if not self._is_in(cube, Region.CONSTANTS):
                self.memory.scatter(cube, noise)
        self.restore(self.snapshot(self.inputs(tasks)))  # tells the machine, in case they serve as weights too

    def _rounded(self, run: ShadowRun, ties: Ties) -> list[LaneValues]:
        """Run the layer again with every tie rounded one way, and return each task's results."""
        self.restore(run.before)
        with rounding(ties):
            for task in run.tasks:
                run_task(self.memory, task)
        return [values_of(self.memory, task) for task in run.tasks]

    def _difference(
        self,
        tasks: Sequence[Description],
        lowest: Sequence[LaneValues],
        highest: Sequence[LaneValues],
    ) -> LayerDifference:
        largest, differing, count = [], 0, 0
        for task, low, high in zip(tasks, lowest, highest, strict=True):
            defined = self._marks.gather(task.output)[..., :: output_element(task).bytes].view(bool)
            measured = within_range(task, values_of(self.board, task), low, high)
            found, allowed, steps = (each[defined] for each in measured)
            largest.append(error_in_steps(found, allowed, steps).max)
            differing += int(np.count_nonzero(absolute_errors(found, allowed)))
            count += found.size
        return LayerDifference(int(np.argmax(largest)), max(largest), differing, count)

    def _blank(self) -> Memory:
        memory = Memory()
        for region in WRITTEN:
            memory.add(Buffer(self.buffers[region].address, np.zeros(self.buffers[region].data.size, np.uint8)))
        return memory

    def _on_board(self, region: Region) -> NDArray[np.uint8]:
        return self.board.locate(self.buffers[region].address, 1)[0].data

    def _is_in(self, cube: Cube, region: Region) -> bool:
        return self.memory.locate_cube(cube) is self.buffers[region]

    def _varies(self, cube: Cube) -> bool:
        return any(self._is_in(cube, region) for region in WRITTEN)


def _mark(marks: Memory, cube: Cube, value: int) -> None:
    marks.scatter(cube, np.full(cube.atoms * cube.pixel_bytes, value, np.uint8))


def _wide(data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """View a region as words, which compare faster. Regions are whole cache lines."""
    return data.view(np.uint64)

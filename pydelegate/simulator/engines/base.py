"""Defines what the simulator asks of an engine."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pydelegate.npu.access import constants_read, cubes_read, cubes_written
from pydelegate.npu.description import Cube, Description, DpuTask
from pydelegate.simulator.engines.reference import run_task
from pydelegate.simulator.memory import Buffer, Memory

JobRunner = Callable[[], None]


class Engine(abc.ABC):
    """Runs decoded tasks on one address space, from one thread at a time.

    An engine says which tasks its kernels take. The others run on the reference engine, each in its turn.
    """

    def __init__(self, memory: Memory, threads: int) -> None:
        self.memory = memory
        self.threads = threads

    @abc.abstractmethod
    def accepts(self, task: Description) -> bool: ...

    @abc.abstractmethod
    def prepare_accepted(self, tasks: Sequence[Description]) -> JobRunner:
        """Prepare tasks that `accepts` has passed, as `prepare` does. Their constants are current in `Buffer.data`."""

    def prepare(self, tasks: Sequence[Description]) -> JobRunner:
        """Return a call that runs the tasks in order, as often as it is called.

        Every cube and constant is known to lie inside a buffer. The runner is dropped before a buffer that it uses is
        freed, and before any weights or per-channel operands change but those of tasks with `computed_constants`.
        A task may write over what it reads; the result is as if it had read everything first.
        """
        steps: list[JobRunner] = []
        for accepted, group in itertools.groupby(tasks, self.accepts):
            stretch = list(group)
            if accepted:
                self._fetch(cube for task in stretch for cube in constants_read(task))
                steps.append(self.prepare_accepted(stretch))
            else:
                steps += map(self.fallback, stretch)
        return functools.partial(run_in_turn, steps)

    def run_on_reference(self, task: Description) -> None:
        self._fetch(constants_read(task) + cubes_read(task) + cubes_written(task))  # a written cube may have gaps
        run_task(self.memory, task)
        for cube in cubes_written(task):
            self.host_wrote(*self._span(cube))

    def fallback(self, task: Description) -> JobRunner:
        """Prepare a task that `accepts` has refused.

        If only its computed weights were the reason, it is prepared for every run.
        """
        if isinstance(task, DpuTask) and task.computed_constants:
            for_one_run = replace(task, computed_constants=False)
            if self.accepts(for_one_run):
                return lambda: self.prepare([for_one_run])()
        return functools.partial(self.run_on_reference, task)

    def _fetch(self, cubes: Iterable[Cube]) -> None:
        for cube in cubes:
            self.host_will_read(*self._span(cube))

    def _span(self, cube: Cube) -> tuple[Buffer, int, int]:
        buffer = self.memory.locate_cube(cube)
        return buffer, cube.start - buffer.address, cube.stop - buffer.address

    # The hooks below serve an engine that keeps its own copy of memory.

    def host_wrote(self, buffer: Buffer, start: int, stop: int) -> None:  # noqa: B027
        """Take note that `buffer.data[start:stop]` has new contents."""

    def host_will_read(self, buffer: Buffer, start: int, stop: int) -> None:  # noqa: B027
        """Bring `buffer.data[start:stop]` up to date with what tasks wrote."""

    def buffer_freed(self, buffer: Buffer) -> None:  # noqa: B027
        """Take note that no task will use the buffer again."""

    def close(self) -> None:  # noqa: B027
        """Give back threads and device memory."""


class ReferenceEngine(Engine):
    """The engine with no kernels of its own, which runs every task in NumPy."""

    def accepts(self, task: Description) -> bool:
        return False

    def prepare_accepted(self, tasks: Sequence[Description]) -> JobRunner:
        return self.prepare(tasks)


def run_in_turn(steps: Sequence[JobRunner]) -> None:
    for step in steps:
        step()

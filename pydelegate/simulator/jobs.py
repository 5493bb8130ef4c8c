"""Keeps decoded jobs, each until its commands or constants change."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydelegate.errors import StreamError
from pydelegate.npu.access import ByteSet, arrays_read, constants_read, cubes_read, cubes_written
from pydelegate.npu.commands import WORD_BYTES, Stream
from pydelegate.npu.description import Cube, Description, DpuTask, PoolTask
from pydelegate.npu.leniency import Tables
from pydelegate.simulator.engines.base import JobRunner
from pydelegate.simulator.limits import MAX_CACHED_JOBS, check_work, multiplications
from pydelegate.simulator.memory import Buffer, Memory

PEAK_MACS_PER_CYCLE = 1024  # of one core, in 8 bits

_WHAT_IS_WHERE = (
    (constants_read, "its weights or per-channel operands (CNA.DCOMP_ADDR0, DPU_RDMA.BS_BASE_ADDR, BN_BASE_ADDR)"),
    (cubes_read, "its input (CNA.FEATURE_DATA_ADDR, SRC_BASE_ADDR, DPU_RDMA.EW_BASE_ADDR)"),
    (cubes_written, "its output (DST_BASE_ADDR)"),
)


@dataclass(eq=False)
class DecodedJob:
    """Holds a job's checked tasks, and the memory that they use."""

    streams: tuple[Stream, ...]
    tasks: list[Description]
    buffers: set[Buffer]
    fixed: dict[Buffer, ByteSet]  # its commands, and the constants that an engine may keep a copy of
    written: dict[Buffer, ByteSet]
    runner: JobRunner | None = None
    runs: int = 0  # to the end
    tables: Tables = (None, None)  # those that it leaves loaded
    races_with_none: "weakref.WeakSet[DecodedJob]" = field(default_factory=weakref.WeakSet)  # of these, on other cores

    @cached_property
    def first_pool(self) -> int | None:
        return next((index for index, task in enumerate(self.tasks) if isinstance(task, PoolTask)), None)

    @cached_property
    def least_cycles(self) -> int:
        """What a core needs for the multiplications alone, at its peak rate."""
        return sum(multiplications(task) for task in self.tasks) // PEAK_MACS_PER_CYCLE


class JobCache:
    """Keeps decoded jobs, indexed by their buffers so that no step takes longer for the jobs in other buffers."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._jobs: dict[tuple[Stream, ...], DecodedJob] = {}
        self._users: defaultdict[Buffer, set[DecodedJob]] = defaultdict(set)
        self._fixed_in: defaultdict[Buffer, set[DecodedJob]] = defaultdict(set)
        self._computed: dict[Buffer, ByteSet] = {}  # all that any job has been seen to write

    def get(self, streams: tuple[Stream, ...]) -> DecodedJob | None:
        return self._jobs.get(streams)

    def add(self, streams: tuple[Stream, ...], tasks: Sequence[Description]) -> DecodedJob:
        """Checks that all the memory which the tasks use lies in buffers, and marks those with computed constants."""
        commands = [Cube.of_bytes(stream.address, stream.words * WORD_BYTES) for stream in streams]
        buffers = {*map(self._memory.locate_cube, commands), *self._buffers_of(tasks)}
        check_work(tasks)
        written = self._by_buffer(cube for task in tasks for cube in cubes_written(task))
        if self._meet(commands, written):
            raise StreamError("the job writes over its own commands")
        scalars = [cube for task in tasks if isinstance(task, DpuTask) for cube in task.scalars]
        if self._meet(scalars, written):
            raise StreamError("the job writes over its own scalar operands, which is not modelled")
        for buffer, new in written.items():
            self._computed[buffer] = self._computed[buffer] | new if buffer in self._computed else new
        marked: list[Description] = []
        fixed = commands + scalars
        for task in tasks:
            if isinstance(task, DpuTask) and self._meet(arrays_read(task), self._computed):
                marked.append(replace(task, computed_constants=True))
            else:
                marked.append(task)
                fixed += arrays_read(task)
        return self._keep(DecodedJob(streams, marked, buffers, self._by_buffer(fixed), written))

    def watches(self, buffer: Buffer) -> bool:
        """Whether a write to the buffer might outdate a job."""
        return bool(self._fixed_in.get(buffer))

    def overwritten(self, buffer: Buffer, changed: ByteSet) -> None:
        for job in [job for job in self._fixed_in.get(buffer, ()) if job.fixed[buffer].meets(changed)]:
            self.drop(job)

    def buffer_freed(self, buffer: Buffer) -> None:
        for job in list(self._users[buffer]):
            self.drop(job)
        for index in (self._users, self._fixed_in, self._computed):
            index.pop(buffer, None)

    def drop(self, job: DecodedJob) -> None:
        del self._jobs[job.streams]
        for buffer in job.buffers:
            self._users[buffer].discard(job)
            self._fixed_in[buffer].discard(job)

    def _keep(self, job: DecodedJob) -> DecodedJob:
        if len(self._jobs) >= MAX_CACHED_JOBS:
            self.drop(next(iter(self._jobs.values())))
        self._jobs[job.streams] = job
        for buffer in job.buffers:
            self._users[buffer].add(job)
        for buffer in job.fixed:
            self._fixed_in[buffer].add(job)
        return job

    def _buffers_of(self, tasks: Sequence[Description]) -> set[Buffer]:
        buffers: set[Buffer] = set()
        for index, task in enumerate(tasks):
            for cubes, what in _WHAT_IS_WHERE:
                try:
                    buffers.update(map(self._memory.locate_cube, cubes(task)))
                except StreamError as error:
                    raise StreamError(f"task {index}: {what}: {error}") from None
        return buffers

    def _by_buffer(self, cubes: Iterable[Cube]) -> dict[Buffer, ByteSet]:
        found = defaultdict(list)
        for cube in cubes:
            found[self._memory.locate_cube(cube)].append(cube)
        return {buffer: ByteSet.of(cubes) for buffer, cubes in found.items()}

    def _meet(self, cubes: Iterable[Cube], sets: dict[Buffer, ByteSet]) -> bool:
        near = self._by_buffer(cube for cube in cubes if self._memory.locate_cube(cube) in sets)
        return any(found.meets(sets[buffer]) for buffer, found in near.items())

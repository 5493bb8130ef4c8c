"""Runs jobs in one address space. The kernel models and `replay` are built on this."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.access import ByteSet
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import WORD_BYTES, Stream
from pydelegate.npu.decode import CoreState, decode_job
from pydelegate.npu.description import Cube, Description, DpuTask, PoolTask
from pydelegate.npu.leniency import Leniency, Tables
from pydelegate.simulator.engines import EngineChoice, create_engine
from pydelegate.simulator.jobs import DecodedJob, JobCache
from pydelegate.simulator.limits import check_job_size
from pydelegate.simulator.memory import Buffer, Memory

_BUFFER_ALIGNMENT = 64  # a cache line


class Machine:
    """A job is decoded and prepared once, and again only after its commands or constants have changed."""

    def __init__(
        self,
        engine: EngineChoice,
        spoils_unused_lanes: bool = True,
        warn: Callable[[str], None] | None = None,
        chip: Chip = RK3588,
    ) -> None:
        """Start with no buffers.

        Without `spoils_unused_lanes`, lanes that silicon may fill with anything hold what is computed for them.

        With `warn`, state that a job relies on and never sets gets its likely value and a warning, not an error.
        """
        self.chip = chip
        self._spoils_unused_lanes = spoils_unused_lanes
        self._leniency = Leniency(warn) if warn else None
        self._borrowers: set[tuple[Stream, ...]] = set()  # jobs decoded with the tables that an earlier one left
        self._core = 0
        self._idle_tables: dict[int, Tables] = {}  # what the other cores hold
        self.memory = Memory()
        self.engine = create_engine(engine, self.memory)
        self._jobs = JobCache(self.memory)

    def allocate(self, address: int, size: int) -> Buffer:
        """Add a zeroed buffer at this NPU address."""
        block = np.zeros(size + _BUFFER_ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _BUFFER_ALIGNMENT
        buffer = Buffer(address, block[start : start + size])
        self.memory.add(buffer)
        return buffer

    def free(self, buffer: Buffer) -> None:
        self._jobs.buffer_freed(buffer)
        self.memory.remove(buffer)
        self.engine.buffer_freed(buffer)

    def write(self, buffer: Buffer, offset: int, data: NDArray[np.uint8]) -> None:
        """Make bytes visible to the NPU, as a cache flush does."""
        stop = offset + data.size
        buffer.data[offset:stop] = data
        self.engine.host_wrote(buffer, offset, stop)
        if data.size and self._jobs.watches(buffer):
            self._jobs.overwritten(buffer, ByteSet.of([Cube.of_bytes(buffer.address + offset, data.size)]))

    def read(self, buffer: Buffer, offset: int, size: int) -> NDArray[np.uint8]:
        """Return a view of what the NPU holds there now, which is good until the next run."""
        self.engine.host_will_read(buffer, offset, offset + size)
        return buffer.data[offset : offset + size]

    def words(self, stream: Stream) -> list[int]:
        """Read a task's commands."""
        size = stream.words * WORD_BYTES
        words: list[int] = self.read(*self.memory.locate(stream.address, size), size).view("<u8").tolist()
        return words

    def describe(self, streams: Sequence[Stream]) -> Sequence[Description]:
        """Decode and check a job without running it."""
        return self.job(tuple(streams)).tasks

    def use_core(self, core: int) -> None:
        """Decode and run the next jobs on this core. A lookup table is all that a core keeps between jobs."""
        if self._leniency and core != self._core:
            self._idle_tables[self._core] = self._leniency.tables
            self._hold_tables(self._leniency, self._idle_tables.pop(core, (None, None)))
        self._core = core

    def run(self, streams: Sequence[Stream]) -> None:
        """Run each listed task once, in order. Links between them are not followed."""
        job = self.job(tuple(streams))
        job.runner = job.runner or self.engine.prepare(job.tasks)
        for buffer, written in job.written.items():
            self._jobs.overwritten(buffer, written)
        job.runner()
        job.runs += 1
        if self._leniency:
            self._hold_tables(self._leniency, self._leniency.tables_after(job.tables))

    def close(self) -> None:
        self._jobs = JobCache(self.memory)
        self.memory.buffers.clear()
        self.engine.close()

    def is_current(self, key: tuple[Stream, ...], job: DecodedJob) -> bool:
        """Whether these commands are still the ones that `job` was decoded from."""
        return self._jobs.get(key) is job

    def job(self, key: tuple[Stream, ...]) -> DecodedJob:
        return self._jobs.get(key) or self._decode(key)

    def _decode(self, streams: tuple[Stream, ...]) -> DecodedJob:
        check_job_size(streams)
        core, loans = CoreState(self._leniency, self.chip), self._leniency and self._leniency.loans
        tasks = decode_job([self.words(stream) for stream in streams], core, self._bytes_at)
        job = self._jobs.add(streams, tasks if self._spoils_unused_lanes else list(map(_with_computed_lanes, tasks)))
        job.tables = core.loaded_tables
        if self._leniency and self._leniency.loans != loans:
            self._borrowers.add(streams)
        return job

    def _bytes_at(self, address: int, size: int) -> bytes:
        return self.read(*self.memory.locate(address, size), size).tobytes()

    def _hold_tables(self, leniency: Leniency, tables: Tables) -> None:
        if tables != leniency.tables:
            leniency.tables = tables
            for borrower in filter(None, map(self._jobs.get, self._borrowers)):
                self._jobs.drop(borrower)
            self._borrowers.clear()


def _with_computed_lanes(task: Description) -> Description:
    if isinstance(task, DpuTask | PoolTask) and task.fill and not task.fill.proven:
        return replace(task, fill=None)
    return task

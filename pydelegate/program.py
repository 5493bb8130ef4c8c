"""What the compiler hands to the driver: register streams and constants, not yet given addresses."""

import enum
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Binding
from pydelegate.head import HostHead
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import VALUE_SHIFT, Enable, KernelDriver
from pydelegate.npu.cores import submits
from pydelegate.npu.timing import Workload

TOKEN_BYTES = 16
HOST = -1  # in place of a file's number


class Region(enum.Enum):
    """The five buffers of a loaded program. Only INPUT and OUTPUT are touched by the host on each run."""

    COMMANDS = "commands"
    CONSTANTS = "constants"
    SCRATCH = "scratch"
    INPUT = "input"
    OUTPUT = "output"


class TaskBody(NamedTuple):
    """A task's commands as they were emitted, before any link."""

    words: "array[int]"
    relocations: Sequence[tuple[int, Region]]  # the positions of the words whose value is an offset into a region
    enable: Enable


@dataclass(frozen=True)
class Task:
    offset: int  # bytes into COMMANDS
    words: int  # with the trailer
    body: TaskBody = field(repr=False, compare=False)
    nodes: tuple[int, ...]  # the graph nodes that it computes, the main one first; none for a token copy
    table: bool = False  # it loads a lookup table, or looks values up in one
    strategies: frozenset[str] = frozenset()  # the names of those that made it
    layer: int = -1  # the same number for all the tasks that one layer was split into
    loads_table: bool = False  # it computes nothing, and its table serves the job's tasks up to the next such one
    workload: Workload = Workload()  # as the compiler reckons it
    # The first of the neighbouring layers that each write a part of one tensor in the same way, as heads do.
    first_sibling: int = -1

    @property
    def enable(self) -> Enable:
        return self.body.enable


@dataclass(frozen=True)
class Job:
    """Tasks that run in order on one core. For rknpu they are chained through their trailers.

    The last task copies TOKEN_BYTES from `Program.token_offset` in INPUT to `receipt_offset` in OUTPUT. A driver
    writes a new token for each run, so a job that was cut short leaves a stale receipt.

    A job on core 0 opens a submit, and those after it on cores 1 and 2 join it. None of them touches a byte that
    another writes, so they may also run one after another, on any core.
    """

    tasks: tuple[Task, ...]
    receipt_offset: int
    core: int = 0
    shared_by: str = ""  # for reports: "rows", "channels" or "branches", where its submit has other jobs
    file: int = 0  # in a program with an Exchange, the one that submits it. No two jobs of a submit have the same


class Section(NamedTuple):
    """A part of a region that one file holds in one piece."""

    file: int  # or HOST
    region: Region
    start: int
    size: int


class HostCopy(NamedTuple):
    """Evenly spaced runs of bytes that the host copies, to the same place in another file's memory or in its own."""

    source: Section
    destination: Section
    offset: int  # into the region
    size: int  # of each run
    runs: int
    stride: int


FileBuffer = tuple[Section, ...]  # of one file, back to back. rocket syncs only whole buffers


def buffer_bytes(buffer: FileBuffer) -> int:
    return sum(section.size for section in buffer)


@dataclass(frozen=True, eq=False)
class Exchange:
    """What lets cores that have a file each, and so a memory each, compute as if they had one."""

    buffers: tuple[FileBuffer, ...]
    used: tuple[tuple[Section, ...], ...]  # by each job: its commands first
    # The copies before each submit, and after the last. They include the receipts of the submit before.
    handovers: tuple[tuple[HostCopy, ...], ...]
    scratch: tuple[HostCopy, ...]  # what the check fetches after a run

    @cached_property
    def buffer_of(self) -> dict[Section, FileBuffer]:
        return {section: buffer for buffer in self.buffers for section in buffer}

    def synced_for(self, copies: Iterable[HostCopy]) -> list[FileBuffer]:
        """List the buffers that the host must sync before these copies, and again after them."""
        ends = (section for copy in copies for section in (copy.source, copy.destination))
        return list(dict.fromkeys(self.buffer_of[section] for section in ends if section.file != HOST))


@dataclass(frozen=True, eq=False)
class Program:
    target: KernelDriver
    commands: NDArray[np.uint64]
    relocations: Mapping[Region, NDArray[np.intp]]  # commands whose value is an offset into that region
    constants: NDArray[np.uint8]
    sizes: Mapping[Region, int]  # bytes; none is zero
    jobs: tuple[Job, ...]
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    token_offset: int
    alarms: tuple[Binding, ...] = ()  # further outputs, which are not finite if half precision overflowed
    sharing_failure: str = ""  # why it has one core, if several would have gained
    chip: Chip = RK3588
    head: HostHead | None = None  # what the host computes from the NPU's results
    exchange: Exchange | None = None  # only where several cores share it on rocket

    @property
    def without_head(self) -> "Program":
        """The same work for the NPU, whose raw results are the outputs. A head may show little of a wrong one."""
        return replace(self, outputs=self.head.sources, head=None) if self.head else self

    @property
    def tasks(self) -> list[Task]:
        return [task for job in self.jobs for task in job.tasks]

    @property
    def nodes(self) -> tuple[int, ...]:
        return tuple(sorted({node for task in self.tasks for node in task.nodes}))

    @property
    def job_cores(self) -> tuple[int, ...]:
        return tuple(job.core for job in self.jobs)

    @property
    def submits(self) -> list[tuple[Job, ...]]:
        """The jobs that may start together."""
        return [self.jobs[submit.start : submit.stop] for submit in submits(self.job_cores)]

    @property
    def files(self) -> int:
        return 1 + max(job.file for job in self.jobs)

    @property
    def in_one_file(self) -> "Program":
        """The same program, with its jobs one after another in one memory. It gives the same bytes."""
        return replace(self, exchange=None)

    @property
    def memory_bytes(self) -> int:
        """What it takes when it is loaded."""
        if not self.exchange:
            return sum(self.sizes.values())
        in_files = sum(map(buffer_bytes, self.exchange.buffers))
        return in_files + self.sizes[Region.INPUT] + self.sizes[Region.OUTPUT]

    def commands_among(self, addresses: Mapping[Section, int]) -> NDArray[np.uint64]:
        """Return the commands for a file whose sections lie at these addresses. Other files' tasks stay unusable."""
        linked = self.commands.copy()
        for region, indices in self.relocations.items():
            offsets = (self.commands[indices] >> np.uint64(VALUE_SHIFT)).astype(np.uint32)
            for section, address in addresses.items():
                if section.region is region:
                    inside = indices[(offsets >= section.start) & (offsets < section.start + section.size)]
                    linked[inside] -= np.uint64(section.start << VALUE_SHIFT)
                    linked[inside] += np.uint64(address << VALUE_SHIFT)
        return linked

    def linked_commands(self, addresses: Mapping[Region, int]) -> NDArray[np.uint64]:
        """Return the commands as the NPU must see them when the regions lie at these addresses."""
        linked = self.commands.copy()
        for region, indices in self.relocations.items():
            linked[indices] += np.uint64(addresses[region] << VALUE_SHIFT)
        return linked

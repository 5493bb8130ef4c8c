"""What the compiler hands to the driver: register streams and constants, not yet given addresses."""

import enum
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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

    def linked_commands(self, addresses: Mapping[Region, int]) -> NDArray[np.uint64]:
        """Return the commands as the NPU must see them when the regions lie at these addresses."""
        linked = self.commands.copy()
        for region, indices in self.relocations.items():
            linked[indices] += np.uint64(addresses[region] << VALUE_SHIFT)
        return linked

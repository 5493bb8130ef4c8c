"""Follows the links from task to task, as a core does once rknpu has started it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydelegate.errors import StreamError
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import TRAILER_WORDS, Command, Stream, task_length
from pydelegate.npu.registers import DPU, PC
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.kernel.address_space import AddressSpace
from pydelegate.simulator.kernel.base import Streams
from pydelegate.simulator.limits import MAX_CACHED_JOBS, check_job_size
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.races import check_races


class CoreStart(NamedTuple):
    """One start of a core: all that the kernel reads of a run of task descriptors."""

    core: int
    first: Stream
    tasks: int
    interrupt: int


@dataclass
class TaskChain:
    """The tasks that PC fetches, which are fewer than were asked for if a link is missing."""

    machine: Machine
    streams: Streams

    @cached_property
    def first_table(self) -> int | None:
        """The first task that loads a lookup table, or turns one on."""
        tasks = (map(Command.decode, _task_words(self.machine, stream)) for stream in self.streams)
        return next(
            (
                index
                for index, commands in enumerate(tasks)
                if any(_involves_table(command, self.machine.chip) for command in commands)
            ),
            None,
        )

    def check_ping_pong(self) -> None:
        if len(self.streams) > 1 and self.first_table is not None:
            raise StreamError(
                f"task {self.first_table}: it loads or uses a lookup table in a job with the ping-pong flag, so one "
                "task's commands would overwrite the table or the registers of another that is still running"
            )


def _task_words(machine: Machine, stream: Stream) -> list[int]:
    words = machine.words(stream)
    return words[: task_length(words)]


def _involves_table(command: Command, chip: Chip) -> bool:
    if command.address == DPU.LUT_ACCESS_CFG.address:
        return bool(DPU.LUT_ACCESS_CFG.unpack(command.value).lut_access_type)
    if command.address == (register := chip.registers.by_name[DPU.EW_CFG.name]).address:
        config = register.unpack(command.value)
        return not (config.ew_bypass or config.ew_lut_bypass)
    return False


class TaskChains:
    """Remembers the chains that have been followed, each until its commands change."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._known: dict[CoreStart, tuple[TaskChain, DecodedJob]] = {}

    def follow(self, start: CoreStart) -> TaskChain:
        machine = self._space.machine
        machine.use_core(start.core)
        if (known := self._known.get(start)) and machine.is_current(known[0].streams, known[1]):
            return known[0]
        streams = [start.first]
        while len(streams) < start.tasks and (following := self._link(streams[-1])):
            streams.append(following)
        if len(self._known) >= MAX_CACHED_JOBS:
            self._known.clear()
        chain = TaskChain(machine, tuple(streams))
        with suppress(StreamError):  # it is raised again when the chain is run
            self._known[start] = (chain, self._space.job(chain.streams))
        return chain

    def check_races(self, starts: Sequence[CoreStart], chains: Sequence[TaskChain]) -> None:
        work: dict[int, list[DecodedJob]] = {}
        for start, chain in zip(starts, chains, strict=True):
            self._space.machine.use_core(start.core)
            work.setdefault(start.core, []).append(self._space.job(chain.streams))
        check_races(work)

    def _link(self, stream: Stream) -> Stream | None:
        check_job_size([stream])
        words = _task_words(self._space.machine, stream)
        if len(words) < TRAILER_WORDS:
            return None
        link, amount = map(Command.decode, words[-TRAILER_WORDS:][:2])
        if (link.target, link.address, amount.address) != (
            PC.target,
            PC.BASE_ADDRESS.address,
            PC.REGISTER_AMOUNTS.address,
        ):
            return None
        pairs = PC.REGISTER_AMOUNTS.unpack(amount.value).pc_data_amount + 1
        return Stream(link.value, 2 * pairs) if link.value else None

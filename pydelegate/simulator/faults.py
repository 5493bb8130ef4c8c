"""Defines the failures that a virtual board can be given, and plants those that belong to tasks."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from pydelegate.errors import InputError, StreamError
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.decode import CoreState, TaskRegisters, load_job
from pydelegate.npu.description import Description, output_element
from pydelegate.npu.fields import FieldOverflowError, Register
from pydelegate.npu.leniency import Leniency
from pydelegate.npu.registers import PC
from pydelegate.simulator.engines.base import JobRunner, run_in_turn
from pydelegate.simulator.engines.reference.numbers import Ties, narrow, rounding, widen
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.machine import Machine

# Added to the values in turn. No two are alike, so that neither a softmax nor a second faulty task cancels them.
_ERRORS = np.array([37, 58, 21, 90, 49, 73, 11])


class Setting(NamedTuple):
    register: Register
    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.register}.{self.name}={self.value}"

    def is_in(self, task: TaskRegisters) -> bool:
        held = task.values.get(self.register)
        return held is not None and self.register.fields[self.name].read(held) == self.value


@dataclass(frozen=True)
class TaskFault:
    """A task with all these settings hangs, or else writes wrong values."""

    hangs: bool
    settings: tuple[Setting, ...]


@dataclass
class Faults:
    """Holds the failures to inject. Each number is a count of those still to come, and math.inf is for ever."""

    hangs: float = 0  # jobs that stop half way, so that the kernel resets the core
    silences: float = 0  # jobs that are accepted, complete, and write nothing
    stalls: float = 0  # waits on rocket that reach their deadline
    interruptions: float = 0  # ioctls that fail with EINTR
    allocations_left: float = float("inf")  # after these, ENOMEM
    dead_cores: tuple[int, ...] = ()  # they finish no job
    two_cores: bool = False  # core 2 is fused off
    tasks: list[TaskFault] = field(default_factory=list)
    odd_ties: bool = False  # no failure: every tie rounds the other way, as boards are reported to do with some
    # These change only the times on a board's virtual clock.
    slow_tasks: list[tuple[Setting, ...]] = field(default_factory=list)  # each task with all of some settings
    noisy: bool = False
    busy: bool = False  # each submit waits for another program's job
    sleeping_governor: bool = False  # the clock is low until there has been work for a while

    def take(self, name: str) -> bool:
        """Use up one of a kind, if any is left."""
        left: float = getattr(self, name)
        if left > 0:
            setattr(self, name, left - 1)
        return left > 0

    def plant(self, machine: Machine, job: DecodedJob) -> None:
        """Give a job that has not run yet the faults that its tasks ask for."""
        if job.runner:
            return
        tasks = registers_of(machine, job)
        found = [[fault for fault in self.tasks if all(s.is_in(task) for s in fault.settings)] for task in tasks]
        if any(found) or self.odd_ties:
            steps = map(partial(_step, machine, self.odd_ties), range(len(found)), job.tasks, found)
            job.runner = partial(run_in_turn, list(steps))


def registers_of(machine: Machine, job: DecodedJob) -> list[TaskRegisters]:
    core = CoreState(Leniency(lambda warning: None), machine.chip)  # the job has passed the machine's own rules
    return list(load_job(map(machine.words, job.streams), core))


def parse_task_fault(text: str, chip: Chip = RK3588) -> TaskFault:
    """Parse wrong:FIELD=VALUE or hang:FIELD=VALUE. Further settings may follow, after commas."""
    kind, _, settings = text.partition(":")
    if kind not in ("wrong", "hang"):
        raise InputError(f"fault {text!r} is neither wrong:FIELD=VALUE nor hang:FIELD=VALUE")
    return TaskFault(kind == "hang", parse_settings(settings, chip))


def parse_settings(text: str, chip: Chip = RK3588) -> tuple[Setting, ...]:
    return tuple(_parse_setting(each, chip) for each in text.split(","))


def _parse_setting(text: str, chip: Chip) -> Setting:
    registers = (register for register in chip.registers.by_address.values() if register.target != PC.target)
    fields = {f"{register}.{name}".lower(): (register, name) for register in registers for name in register.fields}
    spelled, _, number = (part.strip() for part in text.partition("="))
    if spelled.lower() not in fields:
        near = difflib.get_close_matches(spelled.lower(), fields, 1, 0.4) or ["cna.conv_con3.conv_x_stride"]
        example = ".".join(map(str, fields[near[0]]))
        raise InputError(f"no task has a field {spelled!r}; name one as disasm does, such as {example}")
    register, name = fields[spelled.lower()]
    try:
        value = int(number) if number.isdecimal() else int(number, 0)
        register.pack(**{name: value})
    except FieldOverflowError as error:
        raise InputError(str(error)) from None
    except ValueError:
        raise InputError(f"give {register}.{name} a whole number, as in {register}.{name}=1") from None
    return Setting(register, name, value)


def _step(machine: Machine, odd_ties: bool, index: int, task: Description, faults: Sequence[TaskFault]) -> JobRunner:
    if hanging := next((fault for fault in faults if fault.hangs), None):
        return partial(_hang, f"task {index}: the core hung on {', '.join(map(str, hanging.settings))} (injected)")
    run = partial(_run_with_odd_ties, machine, task) if odd_ties else machine.engine.prepare([task])
    return partial(run_in_turn, [run, partial(_spoil, machine, task)]) if faults else run


def _run_with_odd_ties(machine: Machine, task: Description) -> None:
    with rounding(Ties.ODD):
        machine.engine.run_on_reference(task)


def _hang(why: str) -> None:
    raise StreamError(why)


def _spoil(machine: Machine, task: Description) -> None:
    """Make every value of a task's output wrong. Floats stay finite, or the delegate would see an overflow."""
    cube, element = task.output, output_element(task)
    buffer = machine.memory.locate_cube(cube)
    span = (buffer, cube.start - buffer.address, cube.stop - buffer.address)
    machine.engine.host_will_read(*span)
    values = machine.memory.gather(cube).view(element.dtype)
    errors = np.resize(_ERRORS, values.shape)
    with np.errstate(all="ignore"):
        if element.is_float:
            values = narrow(widen(values, element) / 2 + errors / 64, element)
        else:
            values += errors.astype(values.dtype) << element.bits - 8
    machine.memory.scatter(cube, values.view(np.uint8))
    machine.engine.host_wrote(*span)

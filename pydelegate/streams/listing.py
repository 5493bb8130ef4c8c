"""Turns command words into a listing. Whatever the words are, every one of them is shown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pydelegate.errors import HazardError, StreamError
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import MARKER_TARGET, NO_OPS, START_TARGET, Command, Enable, KernelDriver, write
from pydelegate.npu.decode import CoreState, TaskRegisters, decode_task
from pydelegate.npu.hazards import Standing, find_hazards
from pydelegate.npu.latency import decoded_workload, uploads_table
from pydelegate.npu.registers import PC
from pydelegate.npu.timing import stock_timing
from pydelegate.streams.summary import summarize, summarize_registers

RESERVED = "reserved"  # the field that holds a register's unnamed bits, in place
UNKNOWN = "UNKNOWN"  # the name of a command that is neither a register nor one of the three others
_UNREADABLE = "unreadable task"


@dataclass(frozen=True)
class ListedCommand:
    name: str  # a register such as "CNA.CONV_CON1", or "NOP", "MARKER", "START" or "UNKNOWN"
    target: int
    address: int
    value: int
    fields: Mapping[str, int]

    def encode(self, chip: Chip = RK3588) -> int:
        """Return the command word. A register's is built from its name and fields alone."""
        register = chip.registers.by_name.get(self.name)
        if register is None:
            return Command(self.target, self.address, self.value).encode()
        fields = dict(self.fields)
        reserved = fields.pop(RESERVED, 0)
        return Command(register.target, register.address, register.pack(**fields) | reserved).encode()


@dataclass(frozen=True)
class ListedTask:
    index: int  # counts through the whole file
    node: str  # the operations that it belongs to, where the file says
    outline: str  # its kind and shapes
    summary: str  # that, and its post-ops
    hazards: tuple[str, ...]
    undecoded: str | None  # why the simulator would refuse it
    estimated_ms: float | None
    commands: tuple[ListedCommand, ...]
    inherited: tuple[ListedCommand, ...]  # registers that it leaves as an earlier task set them
    warnings: tuple[str, ...]  # hazards that the simulator tolerates


@lru_cache(maxsize=16384)
def decode_command(word: int, chip: Chip = RK3588) -> ListedCommand:
    command = Command.decode(word)
    register = chip.registers.by_address.get(command.address)
    if register is not None and register.target == command.target:
        name, fields = register.name, {name: field.read(command.value) for name, field in register.fields.items()}
        if reserved := command.value & ~register.defined_bits:
            fields[RESERVED] = reserved
    elif (command.target, command.address) == (START_TARGET, PC.OPERATION_ENABLE.address):
        name = "START"
        blocks = {name: block for name, block in Enable.__members__.items() if block.bit_count() == 1}
        fields = {name.lower(): int(bool(command.value & block)) for name, block in blocks.items()}
    else:
        name, fields = "MARKER" if command.target == MARKER_TARGET else "NOP" if word in NO_OPS else UNKNOWN, {}
    return ListedCommand(name, *command, fields)


def list_job(
    streams: Sequence[Sequence[int]],
    nodes: Sequence[str],
    target: KernelDriver,
    first_index: int = 0,
    chip: Chip = RK3588,
) -> tuple[ListedTask, ...]:
    """List one job's tasks. `nodes` has a label for each."""
    tasks = zip(streams, nodes, _states(streams, chip), strict=True)
    return tuple(_list_task(index, *task, target, chip) for index, task in enumerate(tasks, first_index))


def _list_task(
    index: int, words: Sequence[int], node: str, state: TaskRegisters | StreamError, target: KernelDriver, chip: Chip
) -> ListedTask:
    commands = tuple(decode_command(word, chip) for word in words)
    if isinstance(state, StreamError):
        return ListedTask(index, node, _UNREADABLE, _UNREADABLE, _as_hazard(state), str(state), None, commands, (), ())
    try:
        task, refusal = decode_task(state), None
        phrases, ms = summarize(task), stock_timing(target, chip).estimate_task(decoded_workload(task, words)).ms
    except StreamError as error:
        phrases, ms, refusal = [summarize_registers(state)], None, error
    if uploads_table(words):
        phrases.append("with a table upload")
    inherited = tuple(
        decode_command(write(register, value), chip)
        for register, value in state.values.items()
        if register not in state.written
    )
    refused = _hazards(state, target, Standing.REFUSED)
    warnings = tuple(hazard for hazard in _hazards(state, target, Standing.TOLERATED) if hazard not in refused)
    hazards = (*refused, *_as_hazard(refusal))
    undecoded = str(refusal) if refusal else None
    return ListedTask(
        index, node, phrases[0], ", ".join(phrases), hazards, undecoded, ms, commands, inherited, warnings
    )


def _as_hazard(refusal: StreamError | None) -> tuple[str, ...]:
    """List the decoder's refusal if it is a hazard, as a task without its trailer is."""
    return (str(refusal),) if isinstance(refusal, HazardError) else ()


def _states(streams: Sequence[Sequence[int]], chip: Chip) -> Iterator[TaskRegisters | StreamError]:
    """Yield each task's registers, or why they cannot be known. After such a task, nothing earlier is assumed."""
    core = CoreState(chip=chip)
    for words in streams:
        try:
            yield core.load(words)
        except StreamError as error:
            core = CoreState(chip=chip)
            yield error


def _hazards(state: TaskRegisters, target: KernelDriver, down_to: Standing) -> list[str]:
    found = []
    if target == KernelDriver.ROCKET and state.enable == Enable.POOLING:
        found.append("hazard 29: stock rocket never hears of a pooling task's end, and drops the rest of the job")
    try:
        for hazard in find_hazards(state, down_to):
            found.append(str(hazard))
    except StreamError as error:  # a rule needs a register that is never set, which is a hazard of its own
        found.append(str(error))
    return found

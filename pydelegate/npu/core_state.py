"""Plays a job's commands into the register banks, to learn what each task starts with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NoReturn

from pydelegate.errors import HazardError, StreamError
from pydelegate.npu.chip import CHIPS, RK3588, Chip
from pydelegate.npu.commands import MARKER_TARGET, NO_OPS, Command, Enable, task_length
from pydelegate.npu.description import TABLE_ENTRIES
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.fields import Block, Fields, Register, bits
from pydelegate.npu.leniency import Leniency, Tables
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA, PC, PPU, PPU_RDMA

_BLOCKS: dict[type[Block], Enable] = {
    CNA: Enable.CNA,
    CORE: Enable.CORE,
    DPU: Enable.DPU,
    DPU_RDMA: Enable.DPU_RDMA,
    PPU: Enable.PPU,
    PPU_RDMA: Enable.PPU_RDMA,
}
_MASKS = (Enable.CONVOLUTION, Enable.CONVOLUTION & ~Enable.DPU_RDMA, Enable.DPU_ALONE, Enable.POOLING)
_POINTERS = {CNA.S_POINTER, CORE.S_POINTER, DPU.S_POINTER, DPU_RDMA.S_POINTER, PPU.S_POINTER, PPU_RDMA.S_POINTER}

# Fields that select a mode which no capture or description explains. None means the whole register.
_UNMODELLED: dict[Register, tuple[str, ...] | None] = {
    CNA.CONV_CON2: ("cmd_fifo_srst", "csc_do_en", "csc_wo_en", "kernel_group"),
    CNA.DATA_SIZE3: ("surf_mode",),
    CNA.FC_CON0: None,
    CNA.FC_CON1: None,
    CNA.FC_CON2: None,
    CNA.DCOMP_CTRL: None,
    CNA.DCOMP_REGNUM: None,
    CORE.CLIP_TRUNCATE: ("round_type",),
    DPU.DATA_FORMAT: ("mc_surf_out", "ew_truncate_neg"),
    DPU.BS_MUL_CFG: ("bs_truncate_src",),
    DPU.BS_OW_CFG: ("rgp_cnter",),
    DPU.BN_MUL_CFG: ("bn_truncate_src",),
    DPU.EW_CFG: ("ew_mul_prelu", "ew_relux_en", "ew_binary_en", "ew_equal_en", "ew_cvt_round"),
    DPU.EW_CVT_SCALE_VALUE: ("ew_truncate",),
    DPU_RDMA.ERDMA_CFG: ("erdma_nonalign", "erdma_surf_mode"),
    DPU_RDMA.SRC_DMA_CFG: ("pooling_method",),
    DPU_RDMA.PAD_CFG: None,
    PPU.OPERATION_MODE_CFG: ("use_cnt", "index_en"),
    PPU.DATA_FORMAT: ("dpu_flyin",),
    PPU.MISC_CTRL: ("nonalign", "mc_surf_out", "surf_len"),
}


# Programs that pass on boards set these reserved bits. That of CONV_CON2 is the carry of 1024 FEATURE_GRAINS.
_IGNORED_BITS = {
    CNA.CONV_CON2: bits(14),
    CNA.DMA_CON2: bits(28, 31),
    DPU_RDMA.DATA_CUBE_CHANNEL: bits(16, 28),
    PPU.DST_SURF_STRIDE: bits(0, 3),
}


def _forbidden_bits(register: Register) -> int:
    names = _UNMODELLED.get(register, ())
    fields = [register.fields[name] for name in (register.fields if names is None else names)]
    ignored = _IGNORED_BITS.get(register)
    allowed = register.defined_bits | (ignored.mask << ignored.low if ignored else 0)
    return ~allowed | sum(field.mask << field.low for field in fields)


_FORBIDDEN_BITS = {
    register: _forbidden_bits(register) for chip in CHIPS.values() for register in chip.registers.by_address.values()
}


@lru_cache(maxsize=4096)
def _unpack(register: Register, value: int) -> Fields:
    return register.unpack(value)


@dataclass(frozen=True)
class TaskRegisters:
    """The state that one task starts with."""

    enable: Enable
    values: dict[Register, int]  # every register of the enabled blocks that this job has set
    written: frozenset[Register]  # those that the task's own commands set
    tables: Tables  # those that this job has loaded
    buffered: dict[Register, int] | None  # the registers of this job's previous convolution, whose data CBUF holds
    leniency: Leniency | None = None
    chip: Chip = RK3588

    def __getitem__(self, register: Register) -> Fields:
        try:
            return _unpack(register, self.values[register])
        except KeyError:
            if self.leniency is None:
                raise StreamError(
                    f"{register} is never set in this job's register bank, so it holds whatever an earlier job left"
                ) from None
        self.values[register] = self.leniency.assume(register, self.__getitem__)
        return self[register]

    def has(self, blocks: Enable) -> bool:
        return blocks in self.enable

    def show(self, register: Register) -> str:
        return f"{register} = {self.values[register]:#x}"

    def refuse(self, register: Register, why: str) -> NoReturn:
        raise StreamError(f"{self.show(register)}: {why}")

    def refuse_hazard(self, number: int, register: Register, effect: str) -> NoReturn:
        """Refuse a hazard that only shows once addresses are worked out."""
        raise HazardError(f"{self.show(register)}: hazard {number}: {effect}")

    def require(self, condition: object, register: Register, why: str) -> None:
        if not condition:
            self.refuse(register, why)

    def require_fields(self, register: Register, **values: int) -> None:
        """Require these values in fields that follow from the rest of the task."""
        fields = self[register]
        for name, value in values.items():
            if getattr(fields, name) != value:
                self.refuse(register, f"this task is modelled only with {name.upper()} = {int(value)}")

    def only_field(self, register: Register) -> int:
        value: int = getattr(self[register], next(iter(register.fields)))
        return value

    def atom_address(self, register: Register) -> int:
        address = self.only_field(register)
        self.require(address % ATOM_BYTES == 0, register, "the address is not a multiple of 16")
        return address

    def check_modelled(self) -> None:
        for register, value in self.values.items():
            if stray := value & _FORBIDDEN_BITS[register]:
                names = [name.upper() for name, field in register.fields.items() if field.read(stray)]
                self.refuse(register, f"{names[0] if names else 'a reserved bit'} is not modelled")


@dataclass
class _Banks:
    """A block's two register groups. With ping-pong on, each run moves to the other."""

    groups: tuple[dict[Register, int], dict[Register, int]] = field(default_factory=lambda: ({}, {}))
    current: int = 0
    ping_pong: bool = True


class CoreState:
    """A core's registers and tables. All start unknown, since another process may have used the core in between."""

    def __init__(self, leniency: Leniency | None = None, chip: Chip = RK3588) -> None:
        self.leniency, self.chip = leniency, chip
        self.banks = {block.target: _Banks() for block in _BLOCKS}
        self.tables: list[dict[int, int]] = [{}, {}]
        self.table_cursor: tuple[int, int] | None = None
        self.buffered: dict[Register, int] | None = None
        self.tables_changed = False
        self.loaded_tables: Tables = (None, None)

    def load(self, words: Sequence[int]) -> TaskRegisters:
        length = task_length(words)
        if length is None:
            raise HazardError(
                "hazard 3: no command starts the task, so nothing runs; the count must include the trailer"
            )
        start = Command.decode(words[length - 1])
        if start.value not in _MASKS:
            raise StreamError(f"{PC.OPERATION_ENABLE} = {start.value:#x}: this set of blocks is not modelled")
        written = frozenset(
            self.apply(word) for word in words[: length - 1] if word not in NO_OPS and word >> 48 != MARKER_TARGET
        )
        if self.tables_changed:
            self._note_tables()
        values: dict[Register, int] = {}
        enable = Enable(start.value)
        for block, bit in _BLOCKS.items():
            if bit in enable:
                banks = self.banks[block.target]
                values.update(banks.groups[banks.current])
                banks.current ^= banks.ping_pong
        task = TaskRegisters(enable, values, written, self.loaded_tables, self.buffered, self.leniency, self.chip)
        if Enable.CNA in enable:
            self.buffered = values
        return task

    def apply(self, word: int) -> Register:
        """Carry out one register write, from a stream or from the kernel, and return its register."""
        target, address, value = word >> 48, word & 0xFFFF, (word >> 16) & 0xFFFF_FFFF
        register = self.chip.registers.by_address.get(address)
        if register is None or register.target != target:
            raise StreamError(f"command {word:#018x} writes no known register of the {self.chip}")
        if target == PC.target:
            return register
        banks = self.banks[target]
        if register in _POINTERS:
            pointer = _unpack(register, value)
            banks.ping_pong = bool(pointer.pointer_pp_en)
            if pointer.pointer_pp_clear or not banks.ping_pong:
                banks.current = pointer.pointer
        elif register is DPU.LUT_ACCESS_CFG:
            access = _unpack(register, value)
            self.table_cursor = (access.lut_table_id, access.lut_addr) if access.lut_access_type else None
        elif register is DPU.LUT_ACCESS_DATA and self.table_cursor:
            table, position = self.table_cursor
            if position >= TABLE_ENTRIES:
                raise StreamError(f"{register} = {value:#x}: entry {position} lies past the end of table {table}")
            self.tables[table][position] = register.fields["lut_access_data"].read(value)
            self.table_cursor = (table, position + 1)
            self.tables_changed = True
            return register
        elif register is DPU.LUT_ACCESS_DATA:
            return register
        banks.groups[banks.current][register] = value
        return register

    def _note_tables(self) -> None:
        self.tables_changed = False
        self.loaded_tables = tuple(
            tuple(table[position] for position in range(TABLE_ENTRIES)) if len(table) == TABLE_ENTRIES else None
            for table in self.tables
        )


def load_job(streams: Iterable[Sequence[int]], core: CoreState | None = None) -> Iterator[TaskRegisters]:
    """Yield the registers of each task in turn, given each task's command words. `core` also says which chip it is."""
    core = core or CoreState()
    for index, words in enumerate(streams):
        try:
            task = core.load(words)
        except StreamError as error:
            raise StreamError(f"task {index}: {error}") from None
        yield task

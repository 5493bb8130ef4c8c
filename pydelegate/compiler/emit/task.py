"""One task's commands, written by field name."""

from array import array
from collections.abc import Sequence
from functools import lru_cache

from pydelegate.compiler.passes.allocate import Address
from pydelegate.npu.commands import Enable, write
from pydelegate.npu.fields import Block, Register
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA, PPU, PPU_RDMA
from pydelegate.program import Region


class CommandOrder:
    """The registers that one kind of task writes, in their order."""

    def __init__(self, enable: Enable, registers: Sequence[Register]) -> None:
        self.enable = enable
        self.blank = array("Q", [write(register, 0) for register in registers])
        self.positions = {each: [index for index, other in enumerate(registers) if other is each] for each in registers}


def _settings(block: type[Block], *without: Register) -> list[Register]:
    """Return a block's registers, without S_POINTER and OPERATION_ENABLE, which the kernel or the trailer own."""
    return [register for register in block.registers[2:] if register not in without]


# Every task writes every register, in the order that both Mesa and the vendor use: an unwritten one would keep
# what it held two tasks ago, perhaps in another process.
_DPU_POINTERS = [DPU.S_POINTER, DPU_RDMA.S_POINTER]
_DPU_SETTINGS = _settings(DPU) + _settings(DPU_RDMA)
CONVOLUTION_TASK = CommandOrder(
    Enable.CONVOLUTION,
    [CNA.CBUF_CON0, CNA.DCOMP_REGNUM, CNA.DCOMP_CTRL, CNA.CONV_CON1, *_DPU_POINTERS]
    + _settings(CNA, CNA.CLK_GATE)
    + _settings(CORE, CORE.MAC_GATING)
    + _DPU_SETTINGS,
)
DPU_TASK = CommandOrder(Enable.DPU_ALONE, _DPU_POINTERS + _DPU_SETTINGS)
POOLING_TASK = CommandOrder(Enable.POOLING, [PPU.S_POINTER, PPU_RDMA.S_POINTER, *_settings(PPU), *_settings(PPU_RDMA)])


@lru_cache(4096)  # most registers take few values, and packing them was half the time of emission
def _command(register: Register, **fields: int) -> int:
    return write(register, register.pack(**fields))


class TaskWriter:
    """Collects one task's commands, without the trailer. A register that is not written is zero."""

    def __init__(self, order: CommandOrder) -> None:
        self.enable = order.enable
        self.table = False  # it loads a lookup table, or uses one
        self.loads_table = False
        self.words = order.blank[:]
        self.relocations: list[tuple[int, Region]] = []
        self._positions = order.positions

    def write(self, register: Register, **fields: int) -> None:
        """Set a register. Raises FieldOverflowError if a value does not fit its field."""
        word = _command(register, **fields)
        for position in self._positions[register]:
            self.words[position] = word

    def write_whole(self, register: Register, value: int) -> None:
        """Set a register to a value from a table of known settings."""
        for position in self._positions[register]:
            self.words[position] = write(register, value)

    def write_address(self, register: Register, address: Address) -> None:
        (position,) = self._positions[register]
        self.words[position] = write(register, address.offset)
        self.relocations.append((position, address.region))

    def ping_pong(self, *pointers: Register) -> None:
        for pointer in pointers:
            self.write(pointer, pointer_pp_en=1, executer_pp_en=1, pointer_pp_mode=1)

"""Command words, and the trailer that ends every task."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from pydelegate.npu.fields import Register
from pydelegate.npu.registers import PC, PPU_RDMA

WORD_BYTES = 8
TRAILER_WORDS = 4
TASK_ALIGNMENT = 64
VALUE_SHIFT = 16
_VALUE_BITS = 0xFFFF_FFFF << VALUE_SHIFT
MARKER_TARGET = 0x0041
START_TARGET = 0x0081


class KernelDriver(str, enum.Enum):
    """The kernel driver that a program is compiled for."""

    ROCKET = "rocket"
    RKNPU = "rknpu"

    def __str__(self) -> str:
        return self.value

    @property
    def chains_tasks(self) -> bool:
        """Whether the NPU follows links from task to task. Otherwise the kernel starts each."""
        return self is KernelDriver.RKNPU

    @property
    def shares_buffers(self) -> bool:
        """Whether cores that run at once can use the same buffer. Otherwise each needs a file, with its own memory."""
        return self is KernelDriver.RKNPU

    @property
    def runs_pools(self) -> bool:
        """Whether the kernel hears that the pooling unit has finished (hazard 29)."""
        return self is KernelDriver.RKNPU


class Enable(enum.IntFlag):
    """The blocks that a task's last command starts."""

    CNA = 1 << 0
    CORE = 1 << 2
    DPU = 1 << 3
    DPU_RDMA = 1 << 4
    PPU = 1 << 5
    PPU_RDMA = 1 << 6

    CONVOLUTION = CNA | CORE | DPU | DPU_RDMA
    DPU_ALONE = DPU | DPU_RDMA
    POOLING = PPU | PPU_RDMA


class Command(NamedTuple):
    target: int
    address: int
    value: int

    @classmethod
    def decode(cls, word: int) -> "Command":
        return cls(word >> 48, word & 0xFFFF, (word >> VALUE_SHIFT) & 0xFFFF_FFFF)

    def encode(self) -> int:
        return self.target << 48 | self.value << VALUE_SHIFT | self.address


# Besides zero, programs that pass on boards have a filler, and a write past PPU_RDMA's last register.
NO_OPS = frozenset({0, Command(1, 0, 0).encode(), Command(PPU_RDMA.target, 0x7038, 1).encode()})
_MARKER = Command(MARKER_TARGET, 0, 0).encode()
_START = Command(START_TARGET, PC.OPERATION_ENABLE.address, 0).encode()  # its value names the units


class Stream(NamedTuple):
    """Where one task's commands lie in NPU memory. `words` counts the trailer."""

    address: int
    words: int


def write(register: Register, value: int) -> int:
    """Return the command word that sets a register."""
    return register.target << 48 | value << VALUE_SHIFT | register.address


def task_length(words: Sequence[int]) -> int | None:
    """Return the words up to the first start command, where a task ends even if its word count runs on."""
    return next((count for count, word in enumerate(words, 1) if word & ~_VALUE_BITS == _START), None)


def link_amount(words: int) -> int:
    """Return how PC is told the length of a task: it fetches pairs of words, and counts from zero."""
    return (words + 1) // 2 - 1


def trailer(enable: Enable, following: Stream | None = None) -> list[int]:
    """Return a task's last four words. With `following`, PC goes on to that task by itself."""
    link, amount = 0, 0
    if following is not None:
        link = write(PC.BASE_ADDRESS, following.address)
        amount = PC.REGISTER_AMOUNTS.pack(pc_data_amount=link_amount(following.words))
    return [link, write(PC.REGISTER_AMOUNTS, amount), _MARKER, _START | int(enable) << VALUE_SHIFT]

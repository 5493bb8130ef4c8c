"""A chip's limits, as data. The compiler gets them through its `Target`, and never imports them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from pydelegate.npu.abi import RKNPU_CORES, RKNPU_TASKS_PER_START
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.fields import RegisterMap
from pydelegate.npu.registers import CNA, DPU, REGISTERS
from pydelegate.npu.rk3576 import registers as rk3576


@dataclass(frozen=True, eq=False, repr=False)
class Chip:
    name: str  # as the option `chip` and captures spell it
    cores: int
    registers: RegisterMap
    rocket_kernels: str  # those whose `rocket` drives it
    is_experimental: bool

    # What it can do.
    runs_jobs_at_once: bool  # it is known to be safe for its cores to run at the same time
    half_precision_risk: str  # why half precision stays off; empty where it may be used
    adds_first_in_bn: bool  # BN computes (x + a)·m as BS does, and not x·m + a
    max_interleaved_channels: int | None  # of a task that writes every n-th pixel, where fewer than a group are shown

    # The convolution buffer, whose banks are shared between a task's input rows and its weights.
    banks: int
    bank_bytes: int
    bank_entries: int
    min_data_banks: int
    packed_bank_pixels: int
    grey_bank_pixels: int  # of a packed image with one channel; both halve in float16

    # What the register fields hold.
    max_stride: int
    max_dilation: int
    max_kernel: int
    max_padding: int
    max_depth: int
    max_notch: int  # the gap after each row that the DPU reads or writes, in pixels
    max_job_tasks: int

    # Hazards 7 and 8: sizes past these come out wrong or hang, though the fields hold more.
    max_input_rows: int
    max_input_columns: int
    max_entry_offset: int
    max_dpu_size: int
    max_table_columns: int
    max_pool_kernel: int
    # Hazards 35 and 36: the strides that a transposed convolution obeys, each with its largest leading pad.
    transposed_pads: Mapping[int, int]

    # Our own limits for one task.
    max_task_channels: int
    max_task_atoms: int
    max_task_cycles: int

    def __repr__(self) -> str:
        return self.name.upper()

    @property
    def compatible(self) -> str:
        """How the device tree's names for the chip and its NPU begin."""
        return f"rockchip,{self.name}"

    @property
    def buffer_bytes(self) -> int:
        return self.banks * self.bank_bytes

    def row_entries(self, width: int, atoms: int) -> int:
        """Return the entries that one input row takes. An entry has four atoms, and three left over fill one."""
        return width * (atoms // 4) + (0, ceil_div(width, 4), ceil_div(width, 2), width)[atoms % 4]

    def entry_offset(self, width: int, atoms: int) -> int:
        """Return the entry at which a row's last group of channels starts."""
        return (ceil_div(atoms, 4) - 1) * width

    def holds_rows(self, rows: int, width: int, atoms: int) -> bool:
        """Tell whether half of the buffer holds so many whole rows, which leaves the other half to the weights."""
        narrow = width <= self.max_input_columns and self.entry_offset(width, atoms) <= self.max_entry_offset
        return narrow and rows * self.row_entries(width, atoms) <= self.banks // 2 * self.bank_entries

    def streaming_banks(self, group_bytes: int, spare: bool) -> int:
        """Return the banks through which weights can stream, given the size of 32 kernels (hazard 9).

        8-bit weights need one bank to spare.
        """
        return max(ceil_div(group_bytes, self.bank_bytes) + spare, 2)

    def weight_banks(self, total_bytes: int, group_bytes: int, depthwise: bool, spare: bool) -> list[int]:
        """Return the choices of banks for a task's weights: enough to hold them, and the fewest to stream through."""
        resident, streaming = ceil_div(total_bytes, self.bank_bytes), self.streaming_banks(group_bytes, spare)
        return [
            banks for banks in ([resident, streaming] if streaming < resident else [resident]) if banks < self.banks
        ]

    def is_too_deep(self, kernel: tuple[int, int], channels: int) -> bool:
        """Tell whether a large kernel on so many channels is reported to hang (hazard 11)."""
        return (min(kernel) >= 7 and channels >= 224) or (min(kernel) >= 11 and channels > 64)

    def widest_pool(self, kernel: tuple[int, int], stride: tuple[int, int]) -> int:
        """Return the widest output that a pool may have. The more its windows overlap, the narrower (hazard 27)."""
        overlap = ceil_div(kernel[0], stride[0])
        return 128 if kernel == stride == (2, 2) else 64 if overlap <= 2 else 32 if overlap <= 4 else 16


class SharedBufferChip(Chip):
    """A chip whose cores share one buffer. A task takes a window of it, which boards have divided in only two ways."""

    # By the banks for weights: the most bytes in a lone group of 32 kernels, and in one that others follow. The last
    # figure is not measured: it leaves a whole bank to spare, where three quarters are known to do with three banks.
    GROUP_LIMITS: ClassVar = {2: (125 << 10, 64 << 10), 3: (175 << 10, 144 << 10)}

    def holds_group(self, banks: int, group_bytes: int, others_follow: bool) -> bool:
        return banks in self.GROUP_LIMITS and group_bytes <= self.GROUP_LIMITS[banks][others_follow]

    def weight_banks(self, total_bytes: int, group_bytes: int, depthwise: bool, spare: bool) -> list[int]:
        if depthwise:  # each weight takes two bytes, and nobody has shown that they can stream
            total_bytes = group_bytes = 2 * total_bytes
        return [banks for banks in self.GROUP_LIMITS if self.holds_group(banks, group_bytes, total_bytes > group_bytes)]

    def is_too_deep(self, kernel: tuple[int, int], channels: int) -> bool:
        return False


RK3588 = Chip(
    name="rk3588",
    cores=RKNPU_CORES,
    registers=REGISTERS,
    rocket_kernels="Linux 6.18 or later",
    is_experimental=False,
    runs_jobs_at_once=True,
    half_precision_risk="",
    adds_first_in_bn=False,
    max_interleaved_channels=None,
    banks=12,
    bank_bytes=32768,
    bank_entries=512,
    min_data_banks=1,
    packed_bank_pixels=2048,
    grey_bank_pixels=8192,
    max_stride=CNA.CONV_CON3.fields["conv_x_stride"].maximum,
    max_dilation=CNA.CONV_CON3.fields["atrous_x_dilation"].maximum + 1,
    max_kernel=CNA.WEIGHT_SIZE2.fields["weight_width"].maximum,
    max_padding=CNA.PAD_CON0.fields["pad_top"].maximum,
    max_depth=CNA.DATA_SIZE1.fields["datain_channel"].maximum,
    max_notch=DPU.DATA_CUBE_NOTCH_ADDR.fields["notch_addr_0"].maximum,
    max_job_tasks=RKNPU_TASKS_PER_START,
    max_input_rows=1022,
    max_input_columns=2047,
    max_entry_offset=2047,
    max_dpu_size=8190,
    max_table_columns=8176,
    max_pool_kernel=8,
    transposed_pads={1: 15, 2: 11, 4: 15, 8: 15},
    max_task_channels=4096,  # the largest power of two below hazard 8's limit
    max_task_atoms=1 << 20,  # 16 MiB, or some 20 ms at rocket's clock
    max_task_cycles=10_000_000,  # 50 ms at rocket's clock, so that jobs can be cut well inside its timeout
)

# Where nobody has measured a limit on this chip, it is the RK3588's.
RK3576 = replace(
    SharedBufferChip(**vars(RK3588)),
    name="rk3576",
    cores=2,
    registers=rk3576.REGISTERS,
    rocket_kernels="a patched kernel, such as Armbian's edge kernel,",
    is_experimental=True,
    runs_jobs_at_once=False,
    half_precision_risk="a mistake in it spoils every later job of every process, until the NPU powers down",
    adds_first_in_bn=True,
    max_interleaved_channels=16,
    banks=7,
    bank_bytes=65536,
    bank_entries=1024,
    min_data_banks=4,
    max_depth=8192,
    max_job_tasks=65535,
    max_pool_kernel=7,
    transposed_pads={1: 15, 2: 3},
)

CHIPS = {chip.name: chip for chip in (RK3588, RK3576)}


def chip_among(names: Iterable[str]) -> Chip | None:
    """Return the chip that a device tree's names stand for. The RK3588S, RK3588J and RK3582 have the RK3588's NPU."""
    return next((chip for name in names for chip in CHIPS.values() if name.startswith(chip.compatible)), None)

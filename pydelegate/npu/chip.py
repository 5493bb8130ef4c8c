"""A chip's limits, as data. The compiler gets them through its `Target`, and never imports them."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydelegate.npu.abi import RKNPU_TASKS_PER_START
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.registers import CNA, DPU


@dataclass(frozen=True, eq=False)
class Chip:
    # The convolution buffer, whose banks are shared between a task's input rows and its weights.
    banks: int
    bank_bytes: int
    bank_entries: int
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

    def is_too_deep(self, kernel: tuple[int, int], channels: int) -> bool:
        """Tell whether a large kernel on so many channels is reported to hang (hazard 11)."""
        return (min(kernel) >= 7 and channels >= 224) or (min(kernel) >= 11 and channels > 64)

    def widest_pool(self, kernel: tuple[int, int], stride: tuple[int, int]) -> int:
        """Return the widest output that a pool may have. The more its windows overlap, the narrower (hazard 27)."""
        overlap = ceil_div(kernel[0], stride[0])
        return 128 if kernel == stride == (2, 2) else 64 if overlap <= 2 else 32 if overlap <= 4 else 16


RK3588 = Chip(
    banks=12,
    bank_bytes=32768,
    bank_entries=512,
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

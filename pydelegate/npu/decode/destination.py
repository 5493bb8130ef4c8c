"""Decodes where the DPU writes."""

from typing import NamedTuple

from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Cube
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.registers import DPU


class Destination(NamedTuple):
    """Where the DPU writes: blocks of rows and columns, each with a group of surfaces.

    The atom of block i, surface j, row r and column c goes to
    address + i·block_stride + j·surface_stride + r·line_stride + 16·c.
    """

    address: int
    group: int
    rows: int
    columns: int
    block_stride: int
    surface_stride: int
    line_stride: int

    def surfaces(self, count: int) -> tuple[int, ...]:
        """Return where the surfaces start, if each fills a block."""
        starts = (divmod(index, self.group) for index in range(count))
        return tuple(self.address + i * self.block_stride + j * self.surface_stride for i, j in starts)

    def in_stream_order(self, blocks: int) -> Cube:
        """Return the places of atoms that go to each surface of the group in turn."""
        if self.group == 1:
            return Cube(self.surfaces(blocks), self.rows, self.columns, self.line_stride)
        starts = (divmod(index, self.rows) for index in range(blocks * self.rows))
        rows = tuple(self.address + i * self.block_stride + r * self.line_stride for i, r in starts)
        return Cube(rows, self.columns, self.group, ATOM_BYTES, self.surface_stride)


def decode_destination(task: TaskRegisters) -> Destination:
    size, notches = task[DPU.WDMA_SIZE_1], task[DPU.DATA_CUBE_NOTCH_ADDR]
    task.require(notches.notch_addr_0 == notches.notch_addr_1, DPU.DATA_CUBE_NOTCH_ADDR, "the two notches differ")
    return Destination(
        address=task.atom_address(DPU.DST_BASE_ADDR),
        group=task[DPU.BS_OW_CFG].size_e_0 + 1,
        rows=size.height_wdma + 1,
        columns=size.width_wdma + 1,
        block_stride=task[DPU.SURFACE_ADD].surf_add * ATOM_BYTES,
        surface_stride=task[DPU.DST_SURF_STRIDE].dst_surf_stride * ATOM_BYTES,
        line_stride=(size.width_wdma + 1 + notches.notch_addr_0) * ATOM_BYTES,
    )


def writes_rows_as_columns(task: TaskRegisters, to: Destination, width: int, surfaces: int) -> bool:
    """Whether each row is a block of one column, with a gap after each pixel, so that tasks can interleave pixels."""
    return (to.rows, to.columns) == (width, 1) and surfaces <= to.group and not task[DPU.WDMA_SIZE_0].size_c_wdma

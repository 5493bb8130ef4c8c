"""Emits a pooling task."""

import numpy as np

from pydelegate.compiler.emit.task import POOLING_TASK, TaskWriter
from pydelegate.compiler.ir.layers import MaxPool
from pydelegate.compiler.passes.allocate import MemoryMap
from pydelegate.npu.description import Pooling
from pydelegate.npu.modes import POOL_BURST, WIDTHS
from pydelegate.npu.registers import PPU, PPU_RDMA

_LOWEST_PAD = (1 << 19) - 128  # -128 in the 19 bits that the unit compares, as board experiments write it
_LOWEST_FLOAT16 = int(np.float16(-np.inf).view(np.uint16))


def emit_max_pool(pool: MaxPool, memory: MemoryMap) -> TaskWriter:
    task, element = TaskWriter(POOLING_TASK), pool.source.element
    emit_windows(task, pool, memory)
    task.write(PPU.OPERATION_MODE_CFG, pooling_method=Pooling.MAX.value, flying_mode=1)
    task.write(PPU.PADDING_VALUE_1_CFG, pad_value_0=_LOWEST_FLOAT16 if element.is_float else _LOWEST_PAD)
    task.write(PPU.MISC_CTRL, burst_len=POOL_BURST)
    task.write(PPU_RDMA.DATA_FORMAT, in_precision=WIDTHS[element.bits])
    return task


def emit_windows(task: TaskWriter, pool: MaxPool, memory: MemoryMap) -> None:
    """Write a pool's sizes and addresses, whose registers are the same on both chips."""
    source, output = pool.source, pool.output
    channels = source.atoms * source.lanes
    task.ping_pong(PPU.S_POINTER, PPU_RDMA.S_POINTER)
    for width, height, depth in (
        (PPU.DATA_CUBE_IN_WIDTH, PPU.DATA_CUBE_IN_HEIGHT, PPU.DATA_CUBE_IN_CHANNEL),
        (PPU_RDMA.CUBE_IN_WIDTH, PPU_RDMA.CUBE_IN_HEIGHT, PPU_RDMA.CUBE_IN_CHANNEL),
    ):
        task.write(width, cube_in_width=source.width - 1)
        task.write(height, cube_in_height=source.height - 1)
        task.write(depth, cube_in_channel=channels - 1)
    task.write(PPU.DATA_CUBE_OUT_WIDTH, cube_out_width=output.width - 1)
    task.write(PPU.DATA_CUBE_OUT_HEIGHT, cube_out_height=output.height - 1)
    task.write(PPU.DATA_CUBE_OUT_CHANNEL, cube_out_channel=channels - 1)
    task.write(
        PPU.POOLING_KERNEL_CFG,
        kernel_height=pool.kernel[0] - 1,
        kernel_width=pool.kernel[1] - 1,
        kernel_stride_height=pool.stride[0] - 1,
        kernel_stride_width=pool.stride[1] - 1,
    )
    task.write(
        PPU.POOLING_PADDING_CFG,
        pad_top=pool.padding[0],
        pad_left=pool.padding[1],
        pad_bottom=pool.trailing_padding[0],
        pad_right=pool.trailing_padding[1],
    )
    task.write_address(PPU.DST_BASE_ADDR, memory.address(output))
    task.write(PPU.DST_SURF_STRIDE, dst_surf_stride=output.surface)
    task.write(PPU.DATA_FORMAT, index_add=output.surface, proc_precision=source.element.precision)
    task.write_address(PPU_RDMA.SRC_BASE_ADDR, memory.address(source))
    task.write(PPU_RDMA.SRC_LINE_STRIDE, src_line_stride=source.line)
    task.write(PPU_RDMA.SRC_SURF_STRIDE, src_surf_stride=source.surface)

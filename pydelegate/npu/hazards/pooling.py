"""Finds the hazards of a pooling task."""

from collections.abc import Iterator

from pydelegate.npu.chip import RK3588
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Pooling
from pydelegate.npu.hazards.table import Match, Standing
from pydelegate.npu.registers import PPU


def pool(task: TaskRegisters) -> Iterator[Match]:
    mode, window, pads = task[PPU.OPERATION_MODE_CFG], task[PPU.POOLING_KERNEL_CFG], task[PPU.POOLING_PADDING_CFG]
    height, width = window.kernel_height + 1, window.kernel_width + 1
    out_height = task[PPU.DATA_CUBE_OUT_HEIGHT].cube_out_height + 1
    one_window = out_height == 1 and task[PPU.DATA_CUBE_OUT_WIDTH].cube_out_width == 0
    if max(height, width) > RK3588.max_pool_kernel:
        effect = f"windows past {RK3588.max_pool_kernel} come out wrong or hang"
        yield Match(27, PPU.POOLING_KERNEL_CFG, effect, Standing.TOLERATED if one_window else Standing.REFUSED)
    stride = (window.kernel_stride_height + 1, window.kernel_stride_width + 1)
    if stride[0] > height or stride[1] > width:
        standing = Standing.TOLERATED if mode.pooling_method == Pooling.AVERAGE.value else Standing.REFUSED
        yield Match(27, PPU.POOLING_KERNEL_CFG, "a stride past the window comes out wrong or hangs", standing)
    if task[PPU.DATA_CUBE_OUT_WIDTH].cube_out_width >= (widest := RK3588.widest_pool((height, width), stride)):
        yield Match(27, PPU.DATA_CUBE_OUT_WIDTH, f"the output is over {widest} wide", Standing.TOLERATED)
    if mode.notch_addr:
        yield Match(28, PPU.OPERATION_MODE_CFG, "the output has a notch", Standing.TOLERATED)
    if max(pads.pad_top, pads.pad_bottom) >= height or max(pads.pad_left, pads.pad_right) >= width:
        yield Match(28, PPU.POOLING_PADDING_CFG, "padding as large as the window hangs the core")
    covered = (out_height - 1) * stride[0] + height - pads.pad_top
    if covered <= task[PPU.DATA_CUBE_IN_HEIGHT].cube_in_height:
        effect = "the last input row is never read, which may hang a later job"
        yield Match(28, PPU.DATA_CUBE_IN_HEIGHT, effect, Standing.TOLERATED)

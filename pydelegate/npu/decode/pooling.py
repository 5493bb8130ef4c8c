"""Decodes a pooling task: PPU and PPU_RDMA."""

from dataclasses import replace

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Cube, LaneFill, Pooling, PoolTask
from pydelegate.npu.elements import ATOM_BYTES, BY_PRECISION, FLOAT16, INT8, Element
from pydelegate.npu.fields import Register
from pydelegate.npu.modes import WIDTHS
from pydelegate.npu.registers import PPU, PPU_RDMA

_FLOAT16_INFINITY = 0x7C00
_SAME_SIZES = (
    (PPU_RDMA.CUBE_IN_WIDTH, PPU.DATA_CUBE_IN_WIDTH),
    (PPU_RDMA.CUBE_IN_HEIGHT, PPU.DATA_CUBE_IN_HEIGHT),
    (PPU_RDMA.CUBE_IN_CHANNEL, PPU.DATA_CUBE_IN_CHANNEL),
    (PPU.DATA_CUBE_OUT_CHANNEL, PPU.DATA_CUBE_IN_CHANNEL),
)


def decode_pool(task: TaskRegisters) -> PoolTask:
    element = _element(task)
    pool = decode_windows(task, PPU.OPERATION_MODE_CFG, element)
    if pool.method == Pooling.AVERAGE and is_padded(task):
        pool = replace(pool, pad_value=task[PPU.PADDING_VALUE_1_CFG].pad_value_0)
        task.require(-128 <= pool.pad_value <= 127, PPU.PADDING_VALUE_1_CFG, "the pad value is not an 8-bit number")
        task.require(not (element.is_float and pool.pad_value), PPU.PADDING_VALUE_1_CFG, "float16 padding must be zero")
    if element.is_float and pool.method == Pooling.AVERAGE:
        task.require(min(pool.kernel) > 1, PPU.POOLING_KERNEL_CFG, "float16 has no reciprocal for a window of 1")
        task.require(pool.reciprocals[0] < _FLOAT16_INFINITY, PPU.RECIP_KERNEL_HEIGHT, "this is no positive float16")
        task.require(pool.reciprocals[1] < _FLOAT16_INFINITY, PPU.RECIP_KERNEL_WIDTH, "this is no positive float16")
    return pool


def is_padded(task: TaskRegisters) -> bool:
    return any(vars(task[PPU.POOLING_PADDING_CFG]).values())


def decode_windows(task: TaskRegisters, mode_register: Register, element: Element) -> PoolTask:
    """Decode all but the pad value. The registers for this are the same on both chips, apart from the mode's."""
    mode, window, pads = task[mode_register], task[PPU.POOLING_KERNEL_CFG], task[PPU.POOLING_PADDING_CFG]
    task.require(mode.flying_mode, mode_register, "pooling straight from the DPU is not modelled")
    task.require(mode.pooling_method < len(Pooling), mode_register, "this POOLING_METHOD is not modelled")
    for register, other in _SAME_SIZES:
        agree = task[register] and task[other] and task.values[register] == task.values[other]
        task.require(agree, register, f"{other} differs")
    channels = task[PPU.DATA_CUBE_IN_CHANNEL].cube_in_channel + 1
    count = ceil_div(channels, element.lanes)

    source, pitch = task.atom_address(PPU_RDMA.SRC_BASE_ADDR), task[PPU_RDMA.SRC_SURF_STRIDE].src_surf_stride
    features = Cube(
        tuple(source + index * pitch * ATOM_BYTES for index in range(count)),
        task[PPU.DATA_CUBE_IN_HEIGHT].cube_in_height + 1,
        task[PPU.DATA_CUBE_IN_WIDTH].cube_in_width + 1,
        task[PPU_RDMA.SRC_LINE_STRIDE].src_line_stride * ATOM_BYTES,
    )
    destination, pitch = task[PPU.DST_BASE_ADDR].dst_base_addr, task[PPU.DST_SURF_STRIDE].dst_surf_stride
    if count > 1:
        task.require_fields(PPU.DATA_FORMAT, index_add=pitch)
    width = task[PPU.DATA_CUBE_OUT_WIDTH].cube_out_width + 1
    output = Cube(
        tuple((destination + index * pitch) * ATOM_BYTES for index in range(count)),
        task[PPU.DATA_CUBE_OUT_HEIGHT].cube_out_height + 1,
        width,
        (width + mode.notch_addr) * ATOM_BYTES,
    )

    kernel = (window.kernel_height + 1, window.kernel_width + 1)
    stride = (window.kernel_stride_height + 1, window.kernel_stride_width + 1)
    padded = (features.height + pads.pad_top + pads.pad_bottom, features.width + pads.pad_left + pads.pad_right)
    for axis, register in enumerate((PPU.DATA_CUBE_OUT_HEIGHT, PPU.DATA_CUBE_OUT_WIDTH)):
        covered = ((output.height, output.width)[axis] - 1) * stride[axis] + kernel[axis]
        task.require(covered <= padded[axis], register, "the last window lies outside the padded input")
    reciprocals = (task[PPU.RECIP_KERNEL_HEIGHT].recip_kernel_height, task[PPU.RECIP_KERNEL_WIDTH].recip_kernel_width)
    method, padding = Pooling(mode.pooling_method), (pads.pad_top, pads.pad_left)
    fill = LaneFill.unknown(channels, count * element.lanes, element)
    return PoolTask(method, features, kernel, stride, padding, 0, reciprocals, output, element, fill)


def _element(task: TaskRegisters) -> Element:
    element = BY_PRECISION[task[PPU.DATA_FORMAT].proc_precision]
    task.require(element in (INT8, FLOAT16), PPU.DATA_FORMAT, "only 8-bit and float16 pooling are modelled")
    task.require_fields(PPU_RDMA.DATA_FORMAT, in_precision=WIDTHS[element.bits])
    return element

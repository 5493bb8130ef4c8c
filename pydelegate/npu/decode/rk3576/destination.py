"""Decodes where the RK3576's DPU writes. It cuts the pixels of each group of surfaces into blocks of one size."""

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.destination import Destination
from pydelegate.npu.decode.rk3576.post_ops import require_idle
from pydelegate.npu.description import Cube, Move, MoveTask
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.rk3576.registers import DPU, DPU_RDMA


def unpools(task: TaskRegisters) -> bool:
    return task.enable == Enable.DPU_ALONE and bool(task[DPU_RDMA.FEATURE_MODE_CFG].unpooling)


def decode_destination(task: TaskRegisters) -> Destination:
    size, notch = task[DPU.WDMA_SIZE_1], task[DPU.DATA_CUBE_NOTCH_ADDR].notch_addr_0
    rows, columns = size.height_wdma + 1, size.width_wdma + 1
    block_atoms = (rows - 1) * (columns + notch) + columns
    return Destination(
        address=task.atom_address(DPU.DST_BASE_ADDR),
        group=task[DPU.BS_CFG_2].size_e_0 + 1,
        rows=rows,
        columns=columns,
        block_stride=(block_atoms + task[DPU.SURFACE_ADD].group_notch) * ATOM_BYTES,
        surface_stride=task[DPU.DST_SURF_STRIDE].dst_surf_stride * ATOM_BYTES,
        line_stride=(columns + notch) * ATOM_BYTES,
    )


def decode_output(task: TaskRegisters, to: Destination, height: int, width: int, count: int) -> Cube:
    """Place so many surfaces, where a block holds either all their rows or one."""
    declared = task[DPU.WDMA_SIZE_0].channel_wdma + 1
    if (to.rows, to.columns) == (height, width):
        agrees = ceil_div(declared, INT8.lanes) == count or unpools(task)
        task.require(agrees, DPU.WDMA_SIZE_0, "the DPU's channel count differs")
        return Cube(to.surfaces(count), height, width, to.line_stride)
    by_rows = _holds_a_row(to, width) and to.block_stride >= 0
    task.require(by_rows, DPU.WDMA_SIZE_1, f"writing {height}x{width} pixels in blocks of this size is not modelled")
    channels = task[DPU.DATA_CUBE_CHANNEL].channel + 1
    task.require(declared >= channels * height, DPU.WDMA_SIZE_0, "each row counts as channels of its own")
    # A block of one column leaves a gap after each pixel, so that tasks can interleave their pixels.
    pixel_stride = to.line_stride if to.columns == 1 else ATOM_BYTES
    surfaces = to._replace(block_stride=height * to.block_stride).surfaces(count)
    return Cube(surfaces, height, width, to.block_stride, pixel_stride)


def reshapes(task: TaskRegisters, to: Destination, features: Cube) -> bool:
    """Tell whether a DPU that runs alone writes its atoms in another shape than it reads."""
    in_shape = (to.rows, to.columns) == (features.height, features.width)
    # Where each row is a block and counts as channels, the task may also compute.
    declared, channels = task[DPU.WDMA_SIZE_0].channel_wdma + 1, task[DPU.DATA_CUBE_CHANNEL].channel + 1
    by_rows = _holds_a_row(to, features.width) and declared >= channels * features.height
    return to.group == 1 and not (in_shape or by_rows or unpools(task))


def decode_reshape(task: TaskRegisters, to: Destination, features: Cube) -> MoveTask:
    require_idle(task, "a reshaping copy")
    blocks, rest = divmod(features.atoms, to.rows * to.columns)
    task.require(not rest, DPU.WDMA_SIZE_1, f"the {features.atoms} atoms do not fill whole blocks of this size")
    return MoveTask(Move.RESHAPE, INT8, features, to.in_stream_order(blocks))


def _holds_a_row(to: Destination, width: int) -> bool:
    return (to.rows, to.columns) in ((width, 1), (1, width))

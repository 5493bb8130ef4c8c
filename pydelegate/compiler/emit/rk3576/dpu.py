"""Emits the modes and the addressing of the RK3576's DPU, for convolutions and for tasks of its own."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.dpu import append_table, line_notch, surface_notch
from pydelegate.compiler.emit.rk3576.arithmetic import emit_post_ops, without_minimum
from pydelegate.compiler.emit.rk3576.task import DPU_TASK
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.layers import Conv, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.views import View
from pydelegate.npu.fields import Register
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS
from pydelegate.npu.modes import OUTPUT_TO_MEMORY, Width
from pydelegate.npu.rk3576.modes import ALL_LANES, TABLE_UPLOAD
from pydelegate.npu.rk3576.registers import DPU, DPU_RDMA

# Nobody knows what these bits mean. Each value is the one that known streams have for that kind of task.
_WRITER_ALONE, _WRITER_DENSE, _WRITER_DEPTHWISE, _WRITER_INTERLEAVING = 0xF00, 0x710, 0x310, 0x300  # in WDMA_SIZE_0
_ALONE_40C0, _CONVOLUTION_40C0 = 0x04440000, 0x04440100
_LONE_TABLE_40CC = 0x10


def emit_elementwise(layer: Elementwise, constants: Constants) -> TaskWriter:
    task = TaskWriter(DPU_TASK)
    layer = replace(layer, post=without_minimum(layer.post))
    emit_dpu(task, layer, constants)
    task.write_address(DPU_RDMA.SRC_BASE_ADDR, constants.memory.address(layer.source))
    task.write(DPU_RDMA.LINE_NOTCH, line_notch_addr=line_notch(layer.source))
    task.write(DPU_RDMA.SURF_NOTCH, surf_notch_addr=surface_notch(layer.source))
    task.write(DPU.UNKNOWN_40CC, value=0 if layer.post.table is None else _LONE_TABLE_40CC)
    return task


def emit_table_upload(idle: View, table: NDArray[np.int16], constants: Constants) -> TaskWriter:
    """Let a task that copies an atom onto itself carry the table."""
    task = emit_elementwise(Elementwise.copy(idle, idle), constants)
    task.write(DPU.LUT_CFG, lut_cfg=TABLE_UPLOAD)
    append_table(task, table)
    return task


def set_pointers(task: TaskWriter, post: PostOps, *pointers: Register) -> None:
    """Let each block alternate between its two groups of registers, or keep to one while a table is in use."""
    if post.table is None:
        task.ping_pong(*pointers)
        return
    task.table = True
    for pointer in pointers:
        task.write(pointer, pointer_pp_clear=1, executer_pp_clear=1)


def emit_dpu(task: TaskWriter, layer: Conv | Elementwise, constants: Constants) -> None:
    output, second = layer.output, layer.post.second
    alone, depthwise = isinstance(layer, Elementwise), isinstance(layer, Conv) and layer.depthwise
    channels = output.atoms * output.lanes if alone else output.channels
    set_pointers(task, layer.post, DPU.S_POINTER, DPU_RDMA.S_POINTER)
    task.write(
        DPU.FEATURE_MODE_CFG, flying_mode=alone, output_mode=OUTPUT_TO_MEMORY, depthwise=depthwise, unknown_30=not alone
    )
    task.write(
        DPU_RDMA.FEATURE_MODE_CFG,
        flying_mode=alone,
        depthwise=depthwise,
        unknown_3=alone or second is not None,
        mrdma_disable=not alone,
        unknown_30=not alone and not skips_pixels(output),
    )
    task.write(DPU.UNKNOWN_40C0, value=_ALONE_40C0 if alone else _CONVOLUTION_40C0)
    task.write(DPU.UNKNOWN_40D0, value=ALL_LANES)
    for block in (DPU, DPU_RDMA):
        task.write(block.DATA_CUBE_WIDTH, width=output.width - 1)
        task.write(block.DATA_CUBE_HEIGHT, height=output.height - 1)
        task.write(block.DATA_CUBE_CHANNEL, channel=channels - 1)
    if second:
        _operand(task, second, alone, constants)
    else:
        task.write(DPU_RDMA.ERDMA_CFG, erdma_disable=1, unknown_6=layer.post.bs is not None or not alone)

    group = 1 if alone else DEPTHWISE_GROUP_ATOMS if depthwise else DENSE_GROUP_ATOMS
    last = group - 1 if skips_pixels(output) else (output.atoms - 1) % group
    sizes = DPU.BS_CFG_2.pack(size_e_0=group - 1, size_e_1=group - 1, size_e_last=last, size_e_3=group - 1)
    emit_post_ops(task, layer, sizes, constants)
    task.write_address(DPU.DST_BASE_ADDR, constants.memory.address(output))
    _destination(
        task, output, channels, group, _WRITER_ALONE if alone else _WRITER_DEPTHWISE if depthwise else _WRITER_DENSE
    )


def skips_pixels(output: View) -> bool:
    return output.column_pitch > 1 and output.width > 1


def _operand(task: TaskWriter, second: SecondInput, alone: bool, constants: Constants) -> None:
    view, by_pixel = second.view, not second.broadcast
    task.write(
        DPU_RDMA.ERDMA_CFG, erdma_data_size=Width.BITS_8, unknown_6=1, after_conv=not alone, erdma_data_mode=by_pixel
    )
    task.write_address(DPU_RDMA.EW_BASE_ADDR, constants.memory.address(view))
    task.write(DPU_RDMA.EW_SURF_STRIDE, ew_surf_stride=view.surface if by_pixel else 1)
    if not alone:  # one base serves all surfaces, but both notches still lead over a pair of them
        task.write(DPU_RDMA.SURF_NOTCH, surf_notch_addr=surface_notch(view, 2))
    if by_pixel:
        task.write(DPU_RDMA.EW_SURF_NOTCH, ew_surf_notch=surface_notch(view, 1 if alone else 2))


def _destination(task: TaskWriter, output: View, channels: int, group: int, writer: int) -> None:
    if not skips_pixels(output):
        rows, columns, notch, block_pitch = output.height, output.width, line_notch(output), group * output.surface
    else:
        # To skip pixels, each row is written as a column with a notch, and counts as a group of surfaces.
        rows, columns, notch, block_pitch = output.width, 1, output.column_pitch - 1, output.line
        channels, writer = output.atoms * output.lanes * output.height, _WRITER_INTERLEAVING
    task.write(DPU.DST_SURF_STRIDE, dst_surf_stride=output.surface)
    task.write(DPU.WDMA_SIZE_0, channel_wdma=channels - 1, unknown_11_0=writer)
    task.write(DPU.WDMA_SIZE_1, height_wdma=rows - 1, width_wdma=columns - 1)
    task.write(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=notch)
    task.write(DPU.SURFACE_ADD, group_notch=block_pitch - (rows - 1) * (columns + notch) - columns)

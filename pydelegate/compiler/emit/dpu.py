"""Emits the DPU's modes and addressing, for convolutions and for tasks of its own."""

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.arithmetic import emit_post_ops, has_channel_scales, negative_shift
from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.task import DPU_TASK, TaskWriter
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Unpool
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.ir.weights import real_channels
from pydelegate.npu.commands import VALUE_SHIFT, write
from pydelegate.npu.description import TABLE_ENTRIES, Combine
from pydelegate.npu.elements import INT8, INT16
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS
from pydelegate.npu.modes import (
    LONGEST_BURST,
    OUTPUT_TO_MEMORY,
    TRANSPOSE_GROUP,
    TWO_OPERAND_ENGINES,
    TWO_SOURCE_ENGINES,
    WIDTHS,
    ConvMode,
)
from pydelegate.npu.registers import DPU, DPU_RDMA

_TABLE_DATA = np.uint64(write(DPU.LUT_ACCESS_DATA, 0))


def line_notch(view: View) -> int:
    return view.line - view.width if view.height > 1 else 0


def surface_notch(view: View, surfaces: int = 1) -> int:
    """Return the atoms from the end of the view's last row to its start, so many surfaces on."""
    return surfaces * view.surface - (view.height - 1) * view.line - view.width


def emit_elementwise(layer: Elementwise, constants: Constants) -> TaskWriter:
    task = TaskWriter(DPU_TASK)
    emit_dpu(task, layer, constants)
    task.write_address(DPU_RDMA.SRC_BASE_ADDR, constants.memory.address(layer.source))
    task.write(DPU_RDMA.SRC_DMA_CFG, line_notch_addr=line_notch(layer.source))
    task.write(DPU_RDMA.SURF_NOTCH, surf_notch_addr=surface_notch(layer.source))
    if layer.output.element.bits < layer.source.element.bits:
        _in_pairs(task, layer.source, constants)
        task.write(DPU_RDMA.ERDMA_CFG, erdma_data_size=WIDTHS[layer.source.element.bits], erdma_data_mode=1)
        task.write(DPU_RDMA.EW_SURF_STRIDE, ew_surf_stride=2 * layer.source.surface)
    return task


def emit_transpose(layer: BlockTranspose, constants: Constants) -> TaskWriter:
    """Emit a transpose. The DPU scatters the result to eight surfaces an atom apart, two such rows to a block."""
    source, output = layer.source.as_type(INT16), layer.output.as_type(INT16)
    is_16_bits = layer.source.lanes == TRANSPOSE_GROUP
    task = emit_elementwise(Elementwise.copy(source, output), constants)
    atoms, sizes = source.atoms * source.width, dict.fromkeys(("size_e_0", "size_e_1", "size_e_2"), TRANSPOSE_GROUP - 1)
    task.write(
        DPU.FEATURE_MODE_CFG, flying_mode=1, output_mode=OUTPUT_TO_MEMORY, burst_len=LONGEST_BURST, surf_len=atoms
    )
    task.write(DPU.BS_OW_CFG, od_bypass=1, tp_org_en=1, **sizes)
    task.write(
        DPU.WDMA_SIZE_0,
        channel_wdma=source.channels - 1,
        size_c_wdma=atoms // (2 * TRANSPOSE_GROUP) - 1,
        tp_precision=is_16_bits,
    )
    task.write(DPU.WDMA_SIZE_1, height_wdma=1)
    task.write(DPU.DST_SURF_STRIDE, dst_surf_stride=1)
    # A block is one square of bytes, or two of float16.
    notch = (output.surface if is_16_bits else TRANSPOSE_GROUP) - 1
    task.write(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=notch, notch_addr_1=notch)
    task.write(DPU.SURFACE_ADD, surf_add=output.surface * (2 if is_16_bits else 1))
    return task


def emit_table_upload(idle: View, table: NDArray[np.int16], constants: Constants) -> TaskWriter:
    """As the vendor does, let a task that copies an atom onto itself carry the table."""
    task = emit_elementwise(Elementwise.copy(idle, idle), constants)
    append_table(task, table)
    return task


def emit_unpool(layer: Unpool, constants: Constants) -> TaskWriter:
    """Emit a doubling of one surface. The two copies of each row leave the DPU as two surfaces, a row apart."""
    source, output = layer.source.as_type(INT8), layer.output.as_type(INT8)
    even_rows = output.every_nth_row(0, layer.FACTOR)._replace(surface=output.line)
    task, repeats = emit_elementwise(Elementwise.copy(source, even_rows), constants), layer.FACTOR - 1
    # As in the vendor's streams, an atom is fetched as eight 16-bit channels.
    task.write(DPU.DATA_FORMAT, in_precision=INT16.precision)
    task.write(DPU_RDMA.FEATURE_MODE_CFG, flying_mode=1, burst_len=LONGEST_BURST, in_precision=INT16.precision)
    task.write(DPU_RDMA.DATA_CUBE_CHANNEL, channel=INT16.lanes - 1)
    task.write(DPU_RDMA.DATA_CUBE_WIDTH, width=source.width - 1)
    window = dict.fromkeys(("kernel_width", "kernel_height", "kernel_stride_width", "kernel_stride_height"), repeats)
    task.write(DPU_RDMA.SRC_DMA_CFG, unpooling_en=1, **window)
    task.write(DPU_RDMA.SURF_NOTCH)
    task.write(DPU.BS_OW_CFG, od_bypass=1, size_e_0=repeats, size_e_1=repeats, size_e_2=repeats)
    task.write(DPU.SURFACE_ADD, surf_add=output.pixels)
    return task


def append_table(task: TaskWriter, table: NDArray[np.int16]) -> None:
    """Append the commands that upload a lookup table."""
    task.table = task.loads_table = True
    for half, entries in enumerate((table[:TABLE_ENTRIES], table[-TABLE_ENTRIES:])):
        task.words.append(write(DPU.LUT_ACCESS_CFG, DPU.LUT_ACCESS_CFG.pack(lut_table_id=half, lut_access_type=1)))
        task.words.extend((entries.view(np.uint16).astype(np.uint64) << np.uint64(VALUE_SHIFT) | _TABLE_DATA).tolist())


def emit_dpu(task: TaskWriter, layer: Conv | Elementwise, constants: Constants) -> None:
    output, post = layer.output, layer.post
    if isinstance(layer, Conv):
        mode = ConvMode.DEPTHWISE if layer.depthwise else ConvMode.DENSE
        group = DEPTHWISE_GROUP_ATOMS if layer.depthwise else DENSE_GROUP_ATOMS
        channels, real = layer.written_atoms * output.lanes, real_channels(layer, output.channels)
        task.write(DPU.BS_OW_OP, ow_op=-layer.weights.zero)
    else:
        mode, group = ConvMode.DENSE, 1
        channels = real = output.atoms * output.lanes
    alone, widening = isinstance(layer, Elementwise), output.element.bits // layer.source.element.bits
    group, narrows = group * max(widening, 1), not widening
    divides = post.second is not None and post.second.combine == Combine.DIVIDE

    if post.table is None:
        task.ping_pong(DPU.S_POINTER, DPU_RDMA.S_POINTER)
    else:
        task.table = True
        for pointer in (DPU.S_POINTER, DPU_RDMA.S_POINTER):
            task.write(pointer, pointer_pp_clear=1, executer_pp_clear=1)
    task.write(
        DPU.FEATURE_MODE_CFG,
        flying_mode=alone,
        output_mode=OUTPUT_TO_MEMORY,
        conv_mode=mode,
        burst_len=LONGEST_BURST,
        comb_use=narrows,
    )
    task.write(
        DPU.DATA_FORMAT,
        in_precision=layer.source.element.precision,
        proc_precision=post.working.precision,
        out_precision=output.element.precision,
        bs_mul_shift_value_neg=negative_shift(post.bs),
        bn_mul_shift_value_neg=negative_shift(post.bn),
    )
    task.write(
        DPU.BS_OW_CFG,
        ow_src=has_channel_scales(layer),
        od_bypass=alone or post.working.is_float or widening > 1,
        size_e_0=group - 1,
        size_e_1=group - 1,
        size_e_2=group - 1,
    )
    task.write(
        DPU_RDMA.FEATURE_MODE_CFG,
        flying_mode=alone,
        conv_mode=mode,
        mrdma_fp16tofp32_en=alone and post.working.is_float and not divides,
        mrdma_disable=not (alone or post.second),
        comb_use=TWO_SOURCE_ENGINES if narrows else TWO_OPERAND_ENGINES if post.second and not alone else 0,
        burst_len=LONGEST_BURST,
        in_precision=layer.source.element.precision,
        proc_precision=post.working.precision,
    )
    task.write(DPU_RDMA.WEIGHT, m_weight=1, b_weight=1, n_weight=1, e_weight=1)
    task.write(DPU.DATA_CUBE_WIDTH, width=output.width - 1)
    task.write(DPU.DATA_CUBE_HEIGHT, height=output.height - 1)
    task.write(DPU.DATA_CUBE_CHANNEL, channel=channels - 1, orig_channel=real - 1)
    task.write(DPU_RDMA.DATA_CUBE_WIDTH, width=output.width - 1)
    task.write(DPU_RDMA.DATA_CUBE_HEIGHT, height=output.height - 1)
    task.write(DPU_RDMA.DATA_CUBE_CHANNEL, channel=channels - 1)
    emit_post_ops(task, layer, channels, constants)
    if post.second:
        _operand(task, post.second.view, post.second.broadcast, alone, constants)
    _destination(task, output, channels, group, constants)


def _operand(task: TaskWriter, view: View, broadcast: bool, alone: bool, constants: Constants) -> None:
    task.write(DPU_RDMA.EW_SURF_STRIDE, ew_surf_stride=1 if broadcast else view.surface)
    if alone:
        task.write_address(DPU_RDMA.EW_BASE_ADDR, constants.memory.address(view))
        task.write(DPU_RDMA.EW_SURF_NOTCH, ew_surf_notch=0 if broadcast else surface_notch(view))
        return
    _in_pairs(task, view, constants)


def _in_pairs(task: TaskWriter, view: View, constants: Constants) -> None:
    """Have two engines fetch a view: one the even surfaces, and one the odd."""
    task.write_address(DPU_RDMA.SRC_BASE_ADDR, constants.memory.address(view))
    task.write_address(DPU_RDMA.EW_BASE_ADDR, constants.memory.address(view.channel_range(view.lanes, view.lanes)))
    task.write(DPU_RDMA.SURF_NOTCH, surf_notch_addr=surface_notch(view, 2))
    task.write(DPU_RDMA.EW_SURF_NOTCH, ew_surf_notch=surface_notch(view, 2))


def _destination(task: TaskWriter, output: View, channels: int, group: int, constants: Constants) -> None:
    task.write_address(DPU.DST_BASE_ADDR, constants.memory.address(output))
    task.write(DPU.DST_SURF_STRIDE, dst_surf_stride=output.surface)
    if output.column_pitch == 1:
        notch = line_notch(output)
        task.write(DPU.WDMA_SIZE_0, channel_wdma=channels - 1)
        task.write(DPU.WDMA_SIZE_1, height_wdma=output.height - 1, width_wdma=output.width - 1)
        task.write(DPU.SURFACE_ADD, surf_add=group * output.surface)
    else:
        # To skip pixels, each row is written as a column with a notch, and counts as a group of surfaces.
        notch = output.column_pitch - 1
        task.write(DPU.WDMA_SIZE_0, channel_wdma=channels * output.height - 1)
        task.write(DPU.WDMA_SIZE_1, height_wdma=output.width - 1)
        task.write(DPU.SURFACE_ADD, surf_add=output.line)
    task.write(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=notch, notch_addr_1=notch)

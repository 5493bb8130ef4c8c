"""Emits the RK3576's convolution front end: CNA and CORE. Its counts of channels and kernels are the real ones."""

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.rk3576.dpu import emit_dpu, set_pointers, skips_pixels
from pydelegate.compiler.emit.rk3576.task import CONVOLUTION_TASK
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.emit.weights import pack_padded
from pydelegate.compiler.ir.layers import Conv
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN
from pydelegate.compiler.target import Chip
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.groups import KERNEL_GROUP
from pydelegate.npu.modes import LONGEST_BURST
from pydelegate.npu.rk3576.registers import CNA, CORE


def emit_convolution(conv: Conv, constants: Constants, chip: Chip) -> TaskWriter:
    task, output = TaskWriter(CONVOLUTION_TASK), conv.output
    set_pointers(task, conv.post, CNA.S_POINTER, CORE.S_POINTER)
    _features(task, conv, constants)
    _buffer(task, conv, chip)
    _kernels(task, conv, constants)
    task.write(CNA.DATA_SIZE3, dataout_atomics_m1=output.pixels - 1)
    task.write(
        CORE.MISC_CFG,
        qd_en=not conv.depthwise,
        dw_en=conv.depthwise,
        dw_en_2=conv.depthwise,
        unknown_28=not skips_pixels(output),
    )
    task.write(CORE.DATAOUT_SIZE_0, dataout_height=output.height - 1, dataout_width=output.width - 1)
    task.write(CORE.DATAOUT_SIZE_1, dataout_channel=output.channels - 1)
    emit_dpu(task, conv, constants)
    return task


def _features(task: TaskWriter, conv: Conv, constants: Constants) -> None:
    source = conv.source
    windowed = source.line != source.width
    task.write(CNA.CONV_CON1, depthwise=conv.depthwise, group_line_off=windowed)
    task.write(CNA.CONV_CON2, unknown_11_0=0xFFF)
    task.write(CNA.DATA_SIZE0, datain_height_m1=source.height - 1, datain_width_m1=source.width - 1)
    task.write(CNA.DMA_SIZE0, dma_height_m1=source.height - 1, dma_width_m1=source.width - 1)
    task.write(CNA.DMA_SIZE1, dma_channel_m1=source.channels - 1)
    task.write(CNA.DMA_SIZE2, width_a_m1=source.width - 1, width_b_m1=source.width - 1)
    task.write_address(CNA.FEATURE_DATA_ADDR, constants.memory.address(source))
    task.write(CNA.DMA_CON0, data_burst_len=LONGEST_BURST, weight_burst_len=LONGEST_BURST)
    task.write(CNA.DMA_CON1, line_stride=source.line if windowed else 4 * source.width)
    task.write(CNA.DMA_CON2, surf_stride=source.surface)
    task.write(CNA.DMA_CON3, fetched_atoms=round_up(source.pixels, 4) if source.pixels > 1 else 1)
    task.write(CNA.CVT_CON0, cvt_bypass=1, cvt_type=1, data_sign=1)
    for scales in (CNA.CVT_SCALE_01, CNA.CVT_SCALE_23):
        task.write(scales, **dict.fromkeys(scales.fields, 1))
    top, left = conv.padding
    task.write(
        CNA.PAD_CON0, pad_top=top, pad_left=left, pad_bottom=_trailing_pad(conv, 0), pad_right=_trailing_pad(conv, 1)
    )
    task.write(CNA.PAD_CON1, pad_value=conv.pad_value)


def _trailing_pad(conv: Conv, axis: int) -> int:
    """Return how far the last window reaches past the input."""
    covered = (conv.output.extent(axis) - 1) * conv.stride[axis] + conv.receptive_field[axis]
    return max(covered - conv.padding[axis] - (conv.source.extent(axis) - 1) * conv.upsampling[axis] - 1, 0)


def _buffer(task: TaskWriter, conv: Conv, chip: Chip) -> None:
    """Take the first window of the shared buffer. The driver lets no other job run meanwhile."""
    source, banks = conv.source, conv.data_banks
    entries = chip.row_entries(source.width, source.atoms)
    task.write(CNA.DATA_SIZE1, datain_channel_m1=source.channels - 1, fetched_entries=entries * source.height)
    task.write(CNA.CBUF_SPLIT, first_weight_bank=banks, data_banks=banks, unknown_30=1)
    task.write(CNA.CBUF_WEIGHTS, end_weight_bank=chip.banks)
    task.write(CNA.CBUF_CON0, data_end=banks * chip.bank_entries)
    task.write(CNA.CBUF_CON1, data_entries=entries)
    task.write(CNA.CBUF_CON2, row_entries=entries, row_width=source.width)


def _kernels(task: TaskWriter, conv: Conv, constants: Constants) -> None:
    rows, columns = conv.kernel
    size = rows * columns * conv.source.atoms * ATOM_BYTES
    # A depthwise task counts the two bytes of each weight as two kernels, which are its only group.
    count, group = (2, 2) if conv.depthwise else (conv.output.channels, KERNEL_GROUP)
    task.write(
        CNA.CONV_CON3,
        conv_y_stride=conv.stride[0],
        conv_x_stride=conv.stride[1],
        deconv_y_stride=conv.upsampling[0] - 1,
        deconv_x_stride=conv.upsampling[1] - 1,
        atrous_y_dilation=conv.dilation[0] - 1,
        atrous_x_dilation=conv.dilation[1] - 1,
    )
    task.write(CNA.WEIGHT_SIZE0, weight_bytes=size * count)
    task.write(CNA.WEIGHT_SIZE1, weight_bytes_per_kernel=size)
    task.write(CNA.WEIGHT_SIZE2, weight_kernels_m1=count - 1, weight_height_m1=rows - 1, weight_width_m1=columns - 1)
    task.write(CNA.DATA_SIZE2, dataout_width_m1=conv.output.width - 1, weight_group_atoms=group * size // ATOM_BYTES)
    task.write_address(CNA.DCOMP_ADDR0, constants.weights(conv, _pack_weights))


def _pack_weights(conv: Conv) -> NDArray[np.uint8]:
    if not conv.depthwise:
        return pack_padded(conv, conv.output.channels, conv.source.atoms)
    # There is no OW stage, so two bytes add up to each weight less its zero point. The second is 128, which is stored
    # as -128 and which no board has run, only where the weight needs it.
    whole = pack_padded(conv, 1, conv.source.atoms).view(np.int8).astype(np.int16).reshape(-1, 2) - conv.weights.zero
    first = whole.clip(INT8_MIN, INT8_MAX)
    return np.concatenate([first, whole - first], axis=1).astype(np.uint8).ravel()

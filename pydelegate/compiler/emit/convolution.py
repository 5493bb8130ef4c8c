"""Emits the convolution front end: CNA and CORE."""

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.dpu import emit_dpu
from pydelegate.compiler.emit.task import CONVOLUTION_TASK, TaskWriter
from pydelegate.compiler.ir.layers import Conv
from pydelegate.compiler.ir.weights import kernel_bytes, stored_kernels
from pydelegate.compiler.target import Chip
from pydelegate.npu.groups import DEPTHWISE_GROUP_ATOMS
from pydelegate.npu.modes import LONGEST_BURST, PACKED_CHANNELS_BASE, ConvMode
from pydelegate.npu.registers import CNA, CORE

_MAX_GRAINS = CNA.CONV_CON2.fields["feature_grains"].maximum
_CONVERTERS = {
    CNA.CVT_CON1: "cvt_scale0",
    CNA.CVT_CON2: "cvt_scale1",
    CNA.CVT_CON3: "cvt_scale2",
    CNA.CVT_CON4: "cvt_scale3",
}


def emit_convolution(conv: Conv, constants: Constants, chip: Chip) -> TaskWriter:
    task = TaskWriter(CONVOLUTION_TASK)
    _features(task, conv, constants, chip)
    _kernels(task, conv, constants)
    output, element = conv.output, conv.source.element
    task.write(CNA.DATA_SIZE2, dataout_width=output.width)
    task.write(CNA.DATA_SIZE3, dataout_atomics=output.height * output.width)
    task.write(CORE.MISC_CFG, qd_en=not element.is_float, dw_en=conv.depthwise, proc_precision=element.precision)
    task.write(CORE.DATAOUT_SIZE_0, dataout_height=output.height - 1, dataout_width=output.width - 1)
    task.write(CORE.DATAOUT_SIZE_1, dataout_channel=conv.written_atoms * output.lanes - 1)
    emit_dpu(task, conv, constants)
    return task


def _features(task: TaskWriter, conv: Conv, constants: Constants, chip: Chip) -> None:
    source = conv.source
    windowed = source.packed or source.line != source.width
    channels = source.atoms * source.lanes
    task.write(
        CNA.CONV_CON1,
        conv_mode=ConvMode.DEPTHWISE if conv.depthwise else ConvMode.DENSE,
        in_precision=source.element.precision,
        proc_precision=source.element.precision,
        argb_in=PACKED_CHANNELS_BASE + source.channels if source.packed else 0,
        deconv=conv.upsampling != (1, 1),
        group_line_off=windowed,
        nonalign_dma=source.packed,
    )
    grains = source.height + conv.padding[0] + conv.receptive_field[0]
    task.write(CNA.CONV_CON2, feature_grains=min(grains, _MAX_GRAINS))
    task.write(CNA.DATA_SIZE0, datain_height=source.height, datain_width=source.width)
    real_in_last_entry = (source.channels - 1) % (DEPTHWISE_GROUP_ATOMS * source.lanes)
    task.write(CNA.DATA_SIZE1, datain_channel=channels, datain_channel_real=real_in_last_entry)
    task.write(CNA.FC_DATA_SIZE0, dma_height=source.height, dma_width=source.width)
    task.write(CNA.FC_DATA_SIZE1, dma_channel=channels)
    task.write(
        CNA.CBUF_CON0,
        data_bank=conv.data_banks,
        weight_bank=chip.banks - conv.data_banks,
        weight_reuse=conv.keeps_weights,
    )
    entries = source.width * source.height if source.packed else chip.row_entries(source.width, source.atoms)
    task.write(CNA.CBUF_CON1, data_entries=entries)

    task.write_address(CNA.FEATURE_DATA_ADDR, constants.memory.address(source))
    task.write(CNA.DMA_CON0, data_burst_len=LONGEST_BURST, weight_burst_len=LONGEST_BURST)
    # Outside window mode the line stride counts four rows, and the surface stride is what remains after them.
    line_stride, passed = (source.line, source.width) if windowed else (4 * source.width, 4 * source.width)
    task.write(CNA.DMA_CON1, line_stride=line_stride)
    task.write(CNA.DMA_CON2, surf_stride=source.surface - passed)
    task.write(CNA.CVT_CON0, cvt_bypass=1, cvt_type=1, data_sign=1)
    for register, scale in _CONVERTERS.items():
        task.write(register, **{scale: 1})
    task.write(CNA.PAD_CON0, pad_top=conv.padding[0], pad_left=conv.padding[1])
    # Depthwise reads the pad value from two bytes.
    task.write(CNA.PAD_CON1, pad_value=conv.pad_value << 8 | conv.pad_value % 256 if conv.depthwise else conv.pad_value)


def _kernels(task: TaskWriter, conv: Conv, constants: Constants) -> None:
    size, count = kernel_bytes(conv, conv.output.channels), stored_kernels(conv, conv.output.channels)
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
    task.write(CNA.WEIGHT_SIZE2, weight_kernels=count, weight_height=conv.kernel[0], weight_width=conv.kernel[1])
    task.write_address(CNA.DCOMP_ADDR0, constants.weights(conv))

"""Decodes the RK3576's convolution front end: CNA and CORE."""

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.convolution import surfaces_overlap
from pydelegate.npu.description import Convolution, Cube, InputConverter, LanePads, Operand, WeightLayout
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.fields import Register, signed
from pydelegate.npu.modes import PACKED_CHANNELS_BASE
from pydelegate.npu.rk3576.registers import CNA, CORE

_PACKED_LANES = 4  # each pixel of a packed image is widened to so many
_LOW_BYTE = signed(0, 7)
_CONVERTER_OFFSETS = (CNA.CVT_OFFSET0, CNA.CVT_OFFSET1, CNA.CVT_OFFSET2)


def decode_convolution(task: TaskRegisters, weight_offset: Operand) -> Convolution:
    """Describe the sums. `weight_offset` is what BS adds to each weight, which a depthwise task does by itself."""
    mode, strides, shape = task[CNA.CONV_CON1], task[CNA.CONV_CON3], task[CNA.WEIGHT_SIZE2]
    task.require_fields(CNA.CONV_CON1, in_precision=INT8.precision, proc_precision=INT8.precision, float_en=0)
    task.require_fields(
        CORE.MISC_CFG,
        qd_en=not mode.depthwise,
        dw_en=mode.depthwise,
        dw_en_2=mode.depthwise,
        packed=mode.packed,
        proc_precision=INT8.precision,
    )
    task.require_fields(CNA.CONV_CON3, nn_mode=0)
    stride = (strides.conv_y_stride, strides.conv_x_stride)
    upsampling = (strides.deconv_y_stride + 1, strides.deconv_x_stride + 1)
    task.require(all(stride), CNA.CONV_CON3, "a stride of zero is not modelled")
    task.require((1, 1) in (stride, upsampling), CNA.CONV_CON3, "a strided transposed convolution is not modelled")

    features = _packed_image(task) if mode.packed else _features(task)
    layout, weight_channels, kernels = _weights(task, features)
    if mode.depthwise:
        task.require(weight_offset == 0, CNA.CONV_CON1, "a depthwise task has no sum for OW to multiply")
        weight_offset = _depthwise_offset(task, layout)
    pads, converter = task[CNA.PAD_CON0], _converter(task, features)
    pad_value, lane_pads = _padding(task, features, converter)
    conv = Convolution(
        features=features,
        converter=converter,
        depthwise=bool(mode.depthwise),
        weights_address=task.atom_address(CNA.DCOMP_ADDR0),
        weight_channels=weight_channels,
        kernels=kernels,
        kernel=(shape.weight_height_m1 + 1, shape.weight_width_m1 + 1),
        stride=stride,
        dilation=(strides.atrous_y_dilation + 1, strides.atrous_x_dilation + 1),
        upsampling=upsampling,
        padding=(pads.pad_top, pads.pad_left),
        pad_values=(pad_value, pad_value),
        truncate=task[CORE.CLIP_TRUNCATE].clip_truncate,
        weight_offset=weight_offset,
        weight_bytes=task[CNA.WEIGHT_SIZE0].weight_bytes,
        keeps_weights=bool(task[CNA.CBUF_WEIGHTS].weight_reuse),
        keeps_features=False,
        kept_rows=_kept_rows(task),
        layout=layout,
        lane_pads=lane_pads,
    )
    _check_trailing_pads(task, conv)
    return conv


def output_size(task: TaskRegisters) -> tuple[int, int]:
    size = task[CORE.DATAOUT_SIZE_0]
    height, width = size.dataout_height + 1, size.dataout_width + 1
    task.require_fields(CNA.DATA_SIZE2, dataout_width_m1=width - 1)
    task.require_fields(CNA.DATA_SIZE3, dataout_atomics_m1=height * width - 1)
    return height, width


def _input_size(task: TaskRegisters) -> tuple[int, int]:
    size = task[CNA.DATA_SIZE0]
    return size.datain_height_m1 + 1, size.datain_width_m1 + 1


def _kept_rows(task: TaskRegisters) -> int:
    """Count the rows that the task before has left in the buffer. They lie just before those that are fetched."""
    kept = task[CNA.DATA_SIZE0].datain_height_m1 - task[CNA.DMA_SIZE0].dma_height_m1
    task.require(kept >= 0, CNA.DMA_SIZE0, "it fetches more rows than it has")
    task.require(not kept or task[CNA.CBUF_SPLIT].keep_rows, CNA.DMA_SIZE0, "it neither fetches nor keeps some rows")
    return kept


def _features(task: TaskRegisters) -> Cube:
    (height, width), channels = _input_size(task), task[CNA.DATA_SIZE1].datain_channel_m1 + 1
    task.require_fields(CNA.CONV_CON1, fold_columns=0, argb_in=0)
    task.require_fields(CNA.DMA_SIZE0, dma_width_m1=width - 1)
    task.require_fields(CNA.DMA_SIZE1, dma_channel_m1=channels - 1)
    row_atoms, surface_atoms = task[CNA.DMA_CON1].line_stride, task[CNA.DMA_CON2].surf_stride
    if not task[CNA.CONV_CON1].group_line_off:
        task.require(row_atoms % 4 == 0, CNA.DMA_CON1, "LINE_STRIDE counts four rows")
        row_atoms //= 4
    task.require(row_atoms >= width, CNA.DMA_CON1, "rows overlap")
    count = ceil_div(channels, INT8.lanes)
    overlap = surfaces_overlap(count, surface_atoms, row_atoms, height, width)
    task.require(not overlap, CNA.DMA_CON2, "the input's surfaces overlap")
    start = task.atom_address(CNA.FEATURE_DATA_ADDR) - _kept_rows(task) * row_atoms * ATOM_BYTES
    surfaces = tuple(start + index * surface_atoms * ATOM_BYTES for index in range(count))
    return Cube(surfaces, height, width, row_atoms * ATOM_BYTES)


def _packed_image(task: TaskRegisters) -> Cube:
    mode, (height, width) = task[CNA.CONV_CON1], _input_size(task)
    channels, line = mode.argb_in - PACKED_CHANNELS_BASE, task[CNA.DMA_CON1].line_stride * ATOM_BYTES
    known = 1 <= channels <= _PACKED_LANES and mode.group_line_off and not mode.depthwise
    task.require(known, CNA.CONV_CON1, "this packing is not modelled")
    task.require_fields(CNA.CONV_CON3, deconv_y_stride=0, deconv_x_stride=0)
    task.require_fields(CNA.DMA_SIZE1, dma_channel_m1=channels - 1)
    task.require(line >= width * channels, CNA.DMA_CON1, "rows overlap")
    start = task.atom_address(CNA.FEATURE_DATA_ADDR) - _kept_rows(task) * line
    return Cube((start,), height, width, line, channels, channels)


def _weights(task: TaskRegisters, features: Cube) -> tuple[WeightLayout, int, int]:
    """Return the weights' layout, the channels that are stored for each tap, and the kernels."""
    mode, shape = task[CNA.CONV_CON1], task[CNA.WEIGHT_SIZE2]
    rows, columns, count = shape.weight_height_m1 + 1, shape.weight_width_m1 + 1, shape.weight_kernels_m1 + 1
    channels = _PACKED_LANES if mode.packed else len(features.surfaces) * INT8.lanes
    layout, row_bytes = WeightLayout.CHUNKED, columns * channels
    if mode.fold_columns:
        task.require_fields(CNA.CONV_CON3, atrous_x_dilation=0)
        task.require_fields(CNA.DATA_SIZE1, datain_channel_m1=row_bytes - 1)
        layout, row_bytes = WeightLayout.FOLDED, round_up(row_bytes, ATOM_BYTES)
    task.require_fields(CNA.WEIGHT_SIZE1, weight_bytes_per_kernel=rows * row_bytes)
    task.require_fields(CNA.WEIGHT_SIZE0, weight_bytes=count * rows * row_bytes)
    if not mode.depthwise:
        return layout, channels, count
    task.require(count <= 2, CNA.WEIGHT_SIZE2, "a depthwise weight has one byte or two")
    return WeightLayout.PAIRED if count == 2 else layout, channels, 1


def _depthwise_offset(task: TaskRegisters, layout: WeightLayout) -> int:
    offset = task[CNA.DW_WEIGHT_OFFSET].offset_0
    task.require_fields(CNA.DW_WEIGHT_OFFSET, offset_1=offset)
    task.require(layout is WeightLayout.CHUNKED or not offset, CNA.DW_WEIGHT_OFFSET, "two offsets are not modelled")
    return 128 if offset == -128 else offset


def _padding(task: TaskRegisters, features: Cube, converter: InputConverter | None) -> tuple[int, LanePads | None]:
    """Return the value of all the padding, or else each of a packed image's."""
    if not task[CNA.CONV_CON1].packed:
        return _LOW_BYTE.read(task[CNA.PAD_CON1].pad_value), None

    def lanes(register: Register) -> tuple[int, ...]:
        return tuple(_LOW_BYTE.read(task.only_field(register) >> 8 * lane) for lane in range(features.pixel_bytes))

    # A packed image has a pad byte for each lane, and its columns have others than its rows.
    pads, rows, columns = task[CNA.PAD_CON0], lanes(CNA.PAD_CON1), lanes(CNA.PACKED_COLUMN_PAD)
    if converter:  # the vendor's two pads agree only if that of the columns is converted
        settings = zip(columns, converter.offsets, converter.scales, converter.shifts, strict=True)
        columns = tuple((pad % 256 + offset) * scale >> shift for pad, offset, scale, shift in settings)
    values = set(rows if pads.pad_top or pads.pad_bottom else ())
    values.update(columns if pads.pad_left or pads.pad_right else ())
    task.require(all(-128 <= value <= 127 for value in values), CNA.PACKED_COLUMN_PAD, "it converts to no 8-bit number")
    if len(values) > 1:
        return 0, LanePads(rows, columns)
    return values.pop() if values else 0, None


def _converter(task: TaskRegisters, features: Cube) -> InputConverter | None:
    control = task[CNA.CVT_CON0]
    if control.cvt_bypass:
        task.require(control.data_sign, CNA.CVT_CON0, "unsigned input without the converter is not modelled")
        return None
    task.require(task[CNA.CONV_CON1].packed, CNA.CVT_CON0, "the input converter is modelled only on packed images")
    task.require_fields(CNA.CVT_CON0, cvt_type=0, round_type=0, data_sign=0)
    lanes = range(features.pixel_bytes)
    scales = (*vars(task[CNA.CVT_SCALE_01]).values(), *vars(task[CNA.CVT_SCALE_23]).values())[: len(lanes)]
    shifts = tuple(getattr(control, f"cvt_truncate_{lane}") for lane in lanes)
    offsets = tuple(map(task.only_field, _CONVERTER_OFFSETS))[: len(lanes)]
    if not any(offsets):  # the bytes are then signed
        unchanged = all(scale == 1 << shift for scale, shift in zip(scales, shifts, strict=True))
        task.require(unchanged, CNA.CVT_SCALE_01, "rescaling signed bytes is not modelled")
        return None
    task.require(len(offsets) == len(lanes), CNA.CVT_OFFSET0, "the fourth channel's offset is not known")
    task.require(max(map(abs, offsets)) < 1 << 15, CNA.CVT_OFFSET0, "an offset past 16 bits is not modelled")
    return InputConverter(offsets, scales, shifts)


def _check_trailing_pads(task: TaskRegisters, conv: Convolution) -> None:
    pads, sizes = task[CNA.PAD_CON0], zip(_input_size(task), output_size(task), strict=True)
    for axis, ((inputs, outputs), trailing) in enumerate(zip(sizes, (pads.pad_bottom, pads.pad_right), strict=True)):
        covered = (outputs - 1) * conv.stride[axis] + (conv.kernel[axis] - 1) * conv.dilation[axis] + 1
        padded = conv.padding[axis] + (inputs - 1) * conv.upsampling[axis] + 1 + trailing
        task.require(covered <= padded, CNA.PAD_CON0, "the last window lies outside the padded input")

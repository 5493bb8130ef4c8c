"""Decodes the convolution front end: CNA and CORE."""

import itertools
from dataclasses import replace

from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Convolution, Cube, InputConverter, Operand, Types
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, INT8, INT16, Element
from pydelegate.npu.fields import signed
from pydelegate.npu.modes import PACKED_CHANNELS_BASE, ConvMode
from pydelegate.npu.registers import CNA, CORE

_STRIDE_MODULUS = 1 << 28
_CONVERTERS = (CNA.CVT_CON1, CNA.CVT_CON2, CNA.CVT_CON3, CNA.CVT_CON4)
_EVERY_LANE = 0xFFFF  # for PER_CHANNEL_CVT_EN
_PAD_BYTES, _PAD_WORD = (signed(0, 7), signed(8, 15)), signed(0, 15)
_DEPTHWISE = (INT8, INT16, FLOAT16)
_PACKED_CHANNELS = {INT8: (1, 3, 4), FLOAT16: (1, 2, 3, 4)}


def decode_convolution(task: TaskRegisters, types: Types, weight_offset: Operand) -> Convolution:
    mode, strides, core, element = task[CNA.CONV_CON1], task[CNA.CONV_CON3], task[CORE.MISC_CFG], types.input
    task.require(mode.conv_mode in tuple(ConvMode), CNA.CONV_CON1, "this CONV_MODE is not modelled")
    depthwise = mode.conv_mode == ConvMode.DEPTHWISE
    task.require(not depthwise or element in _DEPTHWISE, CNA.CONV_CON1, f"depthwise {element} is not modelled")
    task.require(core.dw_en == depthwise, CORE.MISC_CFG, "DW_EN disagrees with CNA's CONV_MODE")
    task.require(core.qd_en or types.output is not INT8, CORE.MISC_CFG, "8-bit output without QD_EN is not modelled")
    upsampling = (strides.deconv_y_stride + 1, strides.deconv_x_stride + 1) if mode.deconv else (1, 1)
    stride = (strides.conv_y_stride, strides.conv_x_stride)
    task.require(not mode.deconv or stride == (1, 1), CNA.CONV_CON3, "a strided DECONV is not modelled")
    truncate = task[CORE.CLIP_TRUNCATE].clip_truncate
    task.require(not (element.is_float and truncate), CORE.CLIP_TRUNCATE, "truncating float sums is not modelled")

    features = _features(task, element, depthwise)
    if not all(stride):
        features, stride = _broadcast(task, features), (1, 1)
    weights, pads = task[CNA.WEIGHT_SIZE2], task[CNA.PAD_CON0]
    cbuf = task[CNA.CBUF_CON0]
    return Convolution(
        features=features,
        converter=_converter(task, element, features),
        depthwise=depthwise,
        weights_address=task.atom_address(CNA.DCOMP_ADDR0),
        weight_channels=_weight_channels(task, element, depthwise),
        kernels=weights.weight_kernels,
        kernel=(weights.weight_height, weights.weight_width),
        stride=stride,
        dilation=(strides.atrous_y_dilation + 1, strides.atrous_x_dilation + 1),
        upsampling=upsampling,
        padding=(pads.pad_top, pads.pad_left),
        pad_values=_pad_values(task, element, depthwise),
        truncate=truncate,
        weight_offset=weight_offset,
        weight_bytes=task[CNA.WEIGHT_SIZE0].weight_bytes,
        keeps_weights=bool(cbuf.weight_reuse),
        keeps_features=bool(cbuf.data_reuse),
    )


def output_size(task: TaskRegisters) -> tuple[int, int]:
    size = task[CORE.DATAOUT_SIZE_0]
    height, width = size.dataout_height + 1, size.dataout_width + 1
    task.require(task[CNA.DATA_SIZE2].dataout_width == width, CNA.DATA_SIZE2, f"CORE's output is {width} wide")
    pixels = task[CNA.DATA_SIZE3].dataout_atomics
    task.require(pixels == height * width, CNA.DATA_SIZE3, f"CORE's output has {height * width} pixels")
    return height, width


def _receptive_field(task: TaskRegisters) -> tuple[int, int]:
    """Return the rows and columns that the windows cover, padding included."""
    size, kernel, strides = output_size(task), task[CNA.WEIGHT_SIZE2], task[CNA.CONV_CON3]
    rows = (size[0] - 1) * strides.conv_y_stride + (kernel.weight_height - 1) * (strides.atrous_y_dilation + 1) + 1
    columns = (size[1] - 1) * strides.conv_x_stride + (kernel.weight_width - 1) * (strides.atrous_x_dilation + 1) + 1
    return rows, columns


def _features(task: TaskRegisters, element: Element, depthwise: bool) -> Cube:
    mode, size, fetched = task[CNA.CONV_CON1], task[CNA.DATA_SIZE0], task[CNA.FC_DATA_SIZE0]
    height, width = size.datain_height, size.datain_width
    channels, lanes = task[CNA.DATA_SIZE1].datain_channel, element.lanes
    task.require(height and width, CNA.DATA_SIZE0, "the input is empty")
    task.require(channels and channels % lanes == 0, CNA.DATA_SIZE1, "channels must fill whole atoms")
    if 0 < fetched.dma_width < width and _receptive_field(task)[1] - task[CNA.PAD_CON0].pad_left <= fetched.dma_width:
        width = fetched.dma_width  # Mesa declares some narrow inputs 16 wide, which is moot if no window goes there
    same_size = (fetched.dma_height, fetched.dma_width) == (height, width)
    task.require(same_size, CNA.FC_DATA_SIZE0, "fetching another size than DATA_SIZE0's is not modelled")
    task.require(task[CNA.FC_DATA_SIZE1].dma_channel == channels, CNA.FC_DATA_SIZE1, "DATA_SIZE1's channels differ")
    address = task[CNA.FEATURE_DATA_ADDR].feature_base_addr
    line, rest = task[CNA.DMA_CON1].line_stride, task[CNA.DMA_CON2].surf_stride

    if mode.argb_in or mode.nonalign_dma:
        pixel = mode.argb_in - PACKED_CHANNELS_BASE
        known = mode.nonalign_dma and mode.group_line_off and pixel in _PACKED_CHANNELS.get(element, ())
        task.require(known and not (depthwise or mode.deconv), CNA.CONV_CON1, "this packing is not modelled")
        task.require(channels == lanes, CNA.DATA_SIZE1, "a packed image is declared as one atom")
        pixel *= element.bytes
        return Cube((address,), height, width, line * pixel, pixel, pixel)

    task.require(address % ATOM_BYTES == 0, CNA.FEATURE_DATA_ADDR, "the address is not a multiple of 16")
    if mode.group_line_off:
        row_atoms, surface_atoms = line, width + rest
    else:
        task.require(line % 4 == 0, CNA.DMA_CON1, "LINE_STRIDE counts four rows")
        row_atoms, surface_atoms = line // 4, (line + rest) % _STRIDE_MODULUS
    task.require(row_atoms >= width, CNA.DMA_CON1, "rows overlap")
    count = channels // lanes
    if surfaces_overlap(count, surface_atoms, row_atoms, height, width):
        task.refuse_hazard(5, CNA.DMA_CON2, "the input's surfaces overlap")
    surfaces = tuple(itertools.islice(itertools.count(address, surface_atoms * ATOM_BYTES), count))
    return Cube(surfaces, height, width, row_atoms * ATOM_BYTES)


def surfaces_overlap(count: int, surface_atoms: int, row_atoms: int, height: int, width: int) -> bool:
    """Whether any two of so many evenly spaced surfaces share an atom."""
    if abs(surface_atoms) >= (height - 1) * row_atoms + width:
        return False
    return any(_lands_on_a_row(index * surface_atoms, row_atoms, height, width) for index in range(1, count))


def _lands_on_a_row(distance: int, row_atoms: int, height: int, width: int) -> bool:
    """Whether two surfaces this many atoms apart share one. They may be interleaved without that."""
    row, column = divmod(abs(distance), row_atoms)
    return (row < height and column < width) or (row + 1 < height and row_atoms - column < width)


def _broadcast(task: TaskRegisters, features: Cube) -> Cube:
    """Decode a stride of zero, which repeats the input's only row or column."""
    strides, shape, pads = task[CNA.CONV_CON3], task[CNA.WEIGHT_SIZE2], task[CNA.PAD_CON0]
    pointwise = (shape.weight_height, shape.weight_width, pads.pad_top, pads.pad_left) == (1, 1, 0, 0)
    known = pointwise and task[CNA.CONV_CON1].conv_mode == ConvMode.DEPTHWISE
    known = known and max(strides.conv_y_stride, strides.conv_x_stride) <= 1
    task.require(known, CNA.CONV_CON3, "a stride of zero is modelled only in a depthwise broadcast")
    height, width = output_size(task)
    if not strides.conv_y_stride:
        features = replace(features, height=height, line_stride=0)
    if not strides.conv_x_stride:
        features = replace(features, width=width, pixel_stride=0)
    return features


def _weight_channels(task: TaskRegisters, element: Element, depthwise: bool) -> int:
    shape, per_kernel = task[CNA.WEIGHT_SIZE2], task[CNA.WEIGHT_SIZE1].weight_bytes_per_kernel
    taps = shape.weight_height * shape.weight_width
    task.require(taps and shape.weight_kernels, CNA.WEIGHT_SIZE2, "there are no weights")
    task.require(not depthwise or shape.weight_kernels == 1, CNA.WEIGHT_SIZE2, "a depthwise task has one kernel")
    total = task[CNA.WEIGHT_SIZE0].weight_bytes
    task.require(total == per_kernel * shape.weight_kernels, CNA.WEIGHT_SIZE0, "this is not the kernels' total size")
    atoms = task[CNA.DATA_SIZE1].datain_channel // element.lanes
    # Where a group of channels is four atoms, a last one of three is padded.
    stored = (atoms, atoms + 1) if atoms % 4 == 3 and (element.bits > 8 or depthwise) else (atoms,)
    fits = per_kernel in [count * ATOM_BYTES * taps for count in stored]
    task.require(fits, CNA.WEIGHT_SIZE1, f"a kernel has {taps} taps of {atoms} atoms")
    return per_kernel // (taps * ATOM_BYTES) * element.lanes


def _pad_values(task: TaskRegisters, element: Element, depthwise: bool) -> tuple[int, int]:
    value = task[CNA.PAD_CON1].pad_value
    if element is INT16:
        return _PAD_WORD.read(value), _PAD_WORD.read(value)
    task.require(element is INT8 or not value, CNA.PAD_CON1, f"{element} padding other than zero is not modelled")
    low, high = (field.read(value) for field in _PAD_BYTES)
    return low, high if depthwise else low


def _converter(task: TaskRegisters, element: Element, features: Cube) -> InputConverter | None:
    control = task[CNA.CVT_CON0]
    if control.cvt_bypass:
        signed_input = control.data_sign or element.bits > 8  # wider types ignore the bit
        task.require(signed_input, CNA.CVT_CON0, "unsigned input without the converter is not modelled")
        return None
    task.require(element is INT8, CNA.CVT_CON0, "the input converter is modelled only in 8 bits")
    # Mesa converts unsigned packed images, and the vendor signed atoms.
    in_atoms = features.pixel_bytes == ATOM_BYTES
    task.require_fields(CNA.CVT_CON0, data_sign=in_atoms, cvt_type=in_atoms, round_type=0)
    pads, (rows, columns) = task[CNA.PAD_CON0], _receptive_field(task)
    padded = pads.pad_top or pads.pad_left or rows > features.height or columns > features.width
    padded = padded or task[CNA.CONV_CON1].deconv
    task.require(not padded, CNA.CVT_CON0, "how the input converter treats padding is unknown")
    settings = [
        (
            getattr(task[register], f"cvt_offset{channel}"),
            getattr(task[register], f"cvt_scale{channel}"),
            getattr(control, f"cvt_truncate_{channel}"),
        )
        for channel, register in enumerate(_CONVERTERS[: features.pixel_bytes])
    ]
    if in_atoms:
        task.require(len(set(settings)) == 1, CNA.CVT_CON1, "four converters that differ are not modelled on atoms")
        task.require_fields(CNA.CVT_CON5, per_channel_cvt_en=_EVERY_LANE)
    offsets, scales, shifts = zip(*settings[: 1 if in_atoms else None], strict=True)
    return InputConverter(offsets, scales, shifts, signed=in_atoms)

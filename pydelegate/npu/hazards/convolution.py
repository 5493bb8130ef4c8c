"""Finds the hazards of a task that convolves."""

from collections.abc import Iterator

from pydelegate.npu.chip import RK3588
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.elements import ATOM_BYTES, BY_PRECISION, FLOAT16, INT8
from pydelegate.npu.groups import DEPTHWISE_GROUP_ATOMS, KERNEL_GROUP, kernel_group
from pydelegate.npu.hazards.table import Match, Standing
from pydelegate.npu.modes import PACKED_CHANNELS_BASE, ConvMode, Precision
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA


def kernel_owned(task: TaskRegisters) -> Iterator[Match]:
    for register in (CNA.S_POINTER, CORE.S_POINTER):
        if register in task.written:
            yield Match(2, register, "the kernel sets this register; a stream that does hangs the core")
    if CORE.MAC_GATING in task.written and not task.values.get(CORE.MAC_GATING, 0) >> 24 & 1:
        yield Match(4, CORE.MAC_GATING, "clearing bit 24 hangs the core")


def input_buffer(task: TaskRegisters) -> Iterator[Match]:
    mode, size, banks = task[CNA.CONV_CON1], task[CNA.DATA_SIZE0], task[CNA.CBUF_CON0]
    height, entries = size.datain_height, task[CNA.CBUF_CON1].data_entries
    width = min(size.datain_width, task[CNA.FC_DATA_SIZE0].dma_width)  # only what is fetched takes room
    element = BY_PRECISION[mode.in_precision]
    atoms = task[CNA.DATA_SIZE1].datain_channel // element.lanes
    grains = CNA.CONV_CON2.fields["feature_grains"]
    if height > RK3588.max_input_rows and task[CNA.CONV_CON2].feature_grains == (height + 1) & grains.mask:
        yield Match(8, CNA.CONV_CON2, f"FEATURE_GRAINS has wrapped, as it does past {RK3588.max_input_rows} rows")
    elif height > RK3588.max_input_rows:
        yield Match(8, CNA.DATA_SIZE0, f"the input has over {RK3588.max_input_rows} rows", Standing.TOLERATED)
    if banks.data_bank + banks.weight_bank > RK3588.banks:
        yield Match(6, CNA.CBUF_CON0, f"there are only {RK3588.banks} banks")
    if mode.argb_in:
        pixels = RK3588.grey_bank_pixels if mode.argb_in == PACKED_CHANNELS_BASE + 1 else RK3588.packed_bank_pixels
        needed, room, used = width * height, banks.data_bank * pixels // element.bytes, entries
        if element is INT8 and mode.argb_in == PACKED_CHANNELS_BASE + 4 and task[CNA.DMA_CON1].line_stride % 16:
            yield Match(31, CNA.DMA_CON1, "a four-channel packed image's rows must lie a multiple of 16 pixels apart")
    else:
        needed, room, used = RK3588.row_entries(width, atoms), banks.data_bank * RK3588.bank_entries, entries * height
        if RK3588.entry_offset(width, atoms) > RK3588.max_entry_offset:
            yield Match(7, CNA.DATA_SIZE0, "rows this wide and this deep come out wrong")
    # The vendor declares no entries for the one row that a vertical stride of zero repeats.
    if entries < needed and task[CNA.CONV_CON3].conv_y_stride:
        yield Match(6, CNA.CBUF_CON1, f"the input needs {needed} entries")
    if used > room:
        yield Match(6, CNA.CBUF_CON0, f"the input takes {used} entries and its banks hold {room}")
    if banks.fc_data_bank:
        yield Match(12, CNA.CBUF_CON0, "FC_DATA_BANK gives wrong results or hangs")


def reuse(task: TaskRegisters) -> Iterator[Match]:
    banks = task[CNA.CBUF_CON0]
    for kept, source in ((banks.weight_reuse, CNA.DCOMP_ADDR0), (banks.data_reuse, CNA.FEATURE_DATA_ADDR)):
        if kept and task.buffered is None:
            yield Match(26, CNA.CBUF_CON0, "the convolution buffer does not keep its contents between jobs")
        elif kept and task.buffered and task.buffered.get(source) != task.values.get(source):
            yield Match(
                26, CNA.CBUF_CON0, f"it reuses the buffer, which the last convolution filled from another {source}"
            )


def weight_buffer(task: TaskRegisters) -> Iterator[Match]:
    mode, shape, banks = task[CNA.CONV_CON1], task[CNA.WEIGHT_SIZE2], task[CNA.CBUF_CON0]
    room, per_kernel = banks.weight_bank * RK3588.bank_bytes, task[CNA.WEIGHT_SIZE1].weight_bytes_per_kernel
    if task[CNA.WEIGHT_SIZE0].weight_bytes <= room:
        return
    if mode.conv_mode == ConvMode.DEPTHWISE:
        held = reported = shape.weight_height * shape.weight_width * DEPTHWISE_GROUP_ATOMS * ATOM_BYTES
    else:
        held = per_kernel * min(shape.weight_kernels, kernel_group(BY_PRECISION[mode.in_precision]))
        reported = per_kernel * KERNEL_GROUP
    if held > room:
        yield Match(9, CNA.CBUF_CON0, f"the weight banks cannot hold one group of kernels, {held} bytes")
    elif banks.weight_bank < (needed := RK3588.streaming_banks(reported, mode.in_precision == Precision.INT8)):
        yield Match(9, CNA.CBUF_CON0, f"streamed weights are reported to need {needed} banks", Standing.TOLERATED)
    if banks.weight_reuse:
        yield Match(10, CNA.CBUF_CON0, "weights that stream through their banks cannot be reused")
    elif task[CNA.CONV_CON2].feature_grains <= task[CNA.DATA_SIZE0].datain_height:
        yield Match(10, CNA.CONV_CON2, "weights stream before all rows are fetched", Standing.TOLERATED)


def large_kernels(task: TaskRegisters) -> Iterator[Match]:
    mode, shape = task[CNA.CONV_CON1], task[CNA.WEIGHT_SIZE2]
    kernel = (shape.weight_height, shape.weight_width)
    if not RK3588.is_too_deep(kernel, task[CNA.DATA_SIZE1].datain_channel):
        return
    effect = f"{kernel[0]}x{kernel[1]} kernels fail on so many channels"
    if mode.conv_mode == ConvMode.DEPTHWISE:
        yield Match(11, CNA.WEIGHT_SIZE2, effect, Standing.SHOWN if kernel == (7, 7) else Standing.TOLERATED)
        return
    group = task[CNA.WEIGHT_SIZE1].weight_bytes_per_kernel * kernel_group(BY_PRECISION[mode.in_precision])
    fits = group <= task[CNA.CBUF_CON0].weight_bank * RK3588.bank_bytes
    yield Match(11, CNA.WEIGHT_SIZE2, effect, Standing.TOLERATED if fits else Standing.REFUSED)


def spreading(task: TaskRegisters) -> Iterator[Match]:
    if not task[CNA.CONV_CON1].deconv:
        return
    strides, pads = task[CNA.CONV_CON3], task[CNA.PAD_CON0]
    for stride, pad in ((strides.deconv_y_stride + 1, pads.pad_top), (strides.deconv_x_stride + 1, pads.pad_left)):
        if stride not in RK3588.transposed_pads:
            yield Match(35, CNA.CONV_CON3, f"a transposed stride of {stride} is ignored")
        elif pad > RK3588.transposed_pads[stride]:
            yield Match(36, CNA.PAD_CON0, f"a pad of {pad} comes out wrong at a transposed stride of {stride}")


def convolution_output(task: TaskRegisters) -> Iterator[Match]:
    mode, sizes = task[CNA.CONV_CON1], task[DPU.BS_OW_CFG]
    read, written = BY_PRECISION[mode.in_precision], BY_PRECISION[task[DPU.DATA_FORMAT].out_precision]
    depthwise = mode.conv_mode == ConvMode.DEPTHWISE
    channels = kernel_group(read) * (2 if depthwise else 1)
    if written is INT8 and (task[CORE.DATAOUT_SIZE_1].dataout_channel + 1) % channels:
        yield Match(14 if depthwise else 13, CORE.DATAOUT_SIZE_1, f"channels must be padded to {channels}")
    if read is INT8 and written.bits == 32:
        if depthwise:
            yield Match(16, DPU.DATA_FORMAT, "an 8-bit depthwise task gives wrong 32-bit output")
        elif not sizes.od_bypass and (sizes.ow_src or task[DPU.BS_OW_OP].ow_op):
            yield Match(18, DPU.BS_OW_CFG, "the weight offset is wrong with 32-bit output")
    if read is INT8 and written is FLOAT16:
        yield Match(37, DPU.DATA_FORMAT, "8-bit sums reach float16 only in small tasks", Standing.TOLERATED)
    group = channels // written.lanes  # the atoms that one group of kernels makes
    if {sizes.size_e_0, sizes.size_e_1, sizes.size_e_2} != {group - 1}:
        yield Match(15, DPU.BS_OW_CFG, f"each SIZE_E must be {group - 1}, or the core hangs")
    several = task[DPU.DATA_CUBE_CHANNEL].channel >= channels
    if several and task[DPU.SURFACE_ADD].surf_add < task[DPU.DATA_CUBE_WIDTH].width + 1:
        yield Match(15, DPU.SURFACE_ADD, "groups of surfaces overlap")
    elif several and task[DPU.SURFACE_ADD].surf_add != group * task[DPU.DST_SURF_STRIDE].dst_surf_stride:
        yield Match(15, DPU.SURFACE_ADD, f"SURF_ADD is not {group} surfaces", Standing.TOLERATED)


def convolution_operands(task: TaskRegisters) -> Iterator[Match]:
    fetch = task[DPU_RDMA.FEATURE_MODE_CFG]
    if not fetch.mrdma_disable and not fetch.comb_use:
        yield Match(1, DPU_RDMA.FEATURE_MODE_CFG, "MRDMA is on with nothing to fetch, which hangs the core")

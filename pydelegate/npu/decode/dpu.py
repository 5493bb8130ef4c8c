"""Decodes a task that ends in the DPU, by putting its source, its post-ops and its destination together."""

from dataclasses import replace

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode import post_ops
from pydelegate.npu.decode.convolution import decode_convolution, output_size
from pydelegate.npu.decode.destination import Destination, decode_destination, writes_rows_as_columns
from pydelegate.npu.decode.fetch import decode_fetch
from pydelegate.npu.decode.moves import decode_channel_max, decode_move, find_move
from pydelegate.npu.decode.types import decode_types, unpools
from pydelegate.npu.description import Convolution, Cube, Description, DpuTask, Fetch, LaneFill, Types
from pydelegate.npu.elements import FLOAT32, INT8, INT16
from pydelegate.npu.groups import kernel_group
from pydelegate.npu.modes import OUTPUT_TO_MEMORY, ConvMode
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA


def decode_dpu(task: TaskRegisters) -> Description:
    mode, types, alone = task[DPU.FEATURE_MODE_CFG], decode_types(task), not task.has(Enable.CNA)
    task.require(mode.output_mode == OUTPUT_TO_MEMORY, DPU.FEATURE_MODE_CFG, "only output to memory is modelled")
    task.require(mode.flying_mode == alone, DPU.FEATURE_MODE_CFG, "FLYING_MODE disagrees with the enabled blocks")
    task.require_fields(DPU.FEATURE_MODE_CFG, comb_use=alone and types.narrows)
    reduces = alone and bool(task[DPU.DATA_CUBE_HEIGHT].minmax_ctl)
    task.require_fields(DPU.OUT_CVT_SHIFT, cvt_round=reduces)
    # These three leave 16-bit floats as they are, where every other task widens them and narrows its result.
    converts = not (reduces or unpools(task) or post_ops.divides(task))
    if types.output is not FLOAT32:
        task.require_fields(
            DPU.OUT_CVT_SCALE, fp32tofp16_en=converts and (types.working.is_float or types.output.is_float)
        )
    return _alone(task, types, converts, reduces) if alone else _after_convolution(task, types)


def _alone(task: TaskRegisters, types: Types, converts: bool, reduces: bool) -> Description:
    source, to = decode_fetch(task, types, converts), decode_destination(task)
    features = source.features
    if reduces:
        post_ops.require_idle(task, types, "the maximum over channels")
        return decode_channel_max(task, types, features, to)
    if not unpools(task) and (move := find_move(task, features, to)):
        post_ops.require_idle(task, types, f"a {move.value}")
        return decode_move(task, move, types, features, to)
    if unpools(task) and types.working.is_float:
        post_ops.require_idle(task, types, "float unpooling")
    if types.output.bits > types.input.bits:
        task.require_fields(DPU.BS_OW_CFG, size_e_0=1, size_e_1=1, size_e_2=1)  # each surface becomes two
    count = len(features.surfaces) * types.output.bits // types.input.bits
    output = _cube(task, types, to, features.height, features.width * source.repeat, count)
    described = _with_post_ops(task, types, source, output)
    stable = types.output is not FLOAT32 or described.table
    task.require(stable, DPU.DATA_FORMAT, "a lone DPU's float32 output is modelled only after a table")
    if unpools(task):
        return described
    channels, bits = task[DPU.DATA_CUBE_CHANNEL], task[DPU.OFFSET_PEND].offset_pend
    first = min(channels.orig_channel, channels.channel) + 1
    if first == described.channels:
        return described
    task.require(types.output.bits <= 16 or not bits, DPU.OFFSET_PEND, "a 32-bit fill other than 0 is not modelled")
    return replace(described, fill=LaneFill(first, bits % (1 << types.output.bits)))


def _after_convolution(task: TaskRegisters, types: Types) -> DpuTask:
    task.require_fields(DPU.OFFSET_PEND, offset_pend=0)
    source = decode_convolution(task, types, post_ops.decode_weight_offset(task, types))
    height, width = output_size(task)
    made = len(source.features.surfaces) * types.input.lanes if source.depthwise else source.kernels
    channels, lanes = task[DPU.DATA_CUBE_CHANNEL], types.output.lanes
    real, programmed = ceil_div(made, lanes), ceil_div(channels.channel + 1, lanes)
    _check_agreement(task, types, source, height, width)
    task.require(real <= programmed, DPU.DATA_CUBE_CHANNEL, "the convolution makes more channels")
    written = _cube(task, types, decode_destination(task), height, width, programmed)
    described = _with_post_ops(task, types, source, replace(written, surfaces=written.surfaces[:real]))
    has_spare = programmed > real and not _is_half_group(task, source)
    return replace(
        described,
        spare=replace(written, surfaces=written.surfaces[real:]) if has_spare else None,
        fill=LaneFill.unknown(min(made, channels.orig_channel + 1), described.channels, types.output),
    )


def _with_post_ops(task: TaskRegisters, types: Types, source: Convolution | Fetch, output: Cube) -> DpuTask:
    table, elementwise = post_ops.decode_table(task), task[DPU.EW_CFG]
    scale, shift, offset, minus_exp = post_ops.decode_output_converter(task, types, table is not None)
    return DpuTask(
        types=types,
        source=source,
        bs=post_ops.decode_affine_op(task, post_ops.BS, types),
        bn=post_ops.decode_affine_op(task, post_ops.BN, types),
        table=table,
        elementwise=post_ops.decode_elementwise(task, types, output),
        relu=not (elementwise.ew_bypass or elementwise.ew_relu_bypass),
        out_scale=scale,
        out_shift=shift,
        out_offset=offset,
        output=output,
        minus_exp=minus_exp,
    )


def _is_half_group(task: TaskRegisters, source: Convolution) -> bool:
    """Whether only 16 kernels fit the banks, so that the task writes one surface, as the vendor's streams assume."""
    if source.kernels != kernel_group(INT8) // 2:
        return False
    return 2 * source.weight_bytes > task[CNA.CBUF_CON0].weight_bank * RK3588.bank_bytes


def _check_agreement(task: TaskRegisters, types: Types, source: Convolution, height: int, width: int) -> None:
    """Require that every block of the pipeline is told the same shape and mode."""
    conv_mode = ConvMode.DEPTHWISE if source.depthwise else ConvMode.DENSE
    channel = task[DPU.DATA_CUBE_CHANNEL].channel
    task.require_fields(CORE.DATAOUT_SIZE_1, dataout_channel=channel)
    task.require_fields(DPU.FEATURE_MODE_CFG, conv_mode=conv_mode)
    task.require_fields(DPU.DATA_CUBE_WIDTH, width=width - 1)
    task.require_fields(DPU.DATA_CUBE_HEIGHT, height=height - 1)
    if not task.has(Enable.DPU_RDMA):
        return
    task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, conv_mode=conv_mode, flying_mode=0)
    task.require_fields(DPU_RDMA.DATA_CUBE_WIDTH, width=width - 1)
    task.require_fields(DPU_RDMA.DATA_CUBE_HEIGHT, height=height - 1)
    task.require_fields(DPU_RDMA.DATA_CUBE_CHANNEL, channel=channel)
    if post_ops.fetches_operands(task):
        task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, proc_precision=types.working.precision)


def _cube(task: TaskRegisters, types: Types, to: Destination, height: int, width: int, count: int) -> Cube:
    """Return where a task writes, if it keeps its source's rows and columns."""
    task.require_fields(DPU.FEATURE_MODE_CFG, surf_len=0, nonalign=0, rgp_type=0, tp_en=0)
    task.require_fields(DPU.DATA_CUBE_HEIGHT, minmax_ctl=0)
    task.require_fields(DPU.BS_OW_CFG, tp_org_en=0)
    task.require_fields(DPU.WDMA_SIZE_0, tp_precision=0)
    sizes = task[DPU.WDMA_SIZE_0]
    if (to.rows, to.columns) == (height, width):
        blocks, line_stride, pixel_stride = 1, to.line_stride, Cube.pixel_stride
        # The vendor's raw copies hold a count of channels here, and its reshaping copies one of blocks.
        if task.has(Enable.CNA) or (types.output is not INT16 and sizes.size_c_wdma != count - 1):
            task.require_fields(DPU.WDMA_SIZE_0, size_c_wdma=0)
    elif writes_rows_as_columns(task, to, width, count):
        blocks, line_stride, pixel_stride = height, to.block_stride, to.line_stride
    else:
        task.refuse(DPU.WDMA_SIZE_1, f"writing {height}x{width} pixels in blocks of this size is not modelled")
    if not unpools(task):
        lanes = max(types.output.lanes, 0 if task.has(Enable.CNA) else types.input.lanes)
        declared = ceil_div(sizes.channel_wdma + 1, lanes) * lanes // types.output.lanes
        task.require(declared == count * blocks, DPU.WDMA_SIZE_0, "the DPU's channel count differs")
    return Cube(to.surfaces(count), height, width, line_stride, pixel_stride)

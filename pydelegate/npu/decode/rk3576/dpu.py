"""Decodes a task of the RK3576 that ends in the DPU: its source, its operand and its modes."""

from dataclasses import replace

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.post_ops import MAX_SHIFT
from pydelegate.npu.decode.rk3576 import post_ops
from pydelegate.npu.decode.rk3576.convolution import decode_convolution, output_size
from pydelegate.npu.decode.rk3576.destination import (
    decode_destination,
    decode_output,
    decode_reshape,
    reshapes,
    unpools,
)
from pydelegate.npu.description import Convolution, Cube, DpuTask, Fetch, LaneFill, MoveTask, ReadMemory, Types
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.modes import OUTPUT_TO_MEMORY, Width
from pydelegate.npu.rk3576.modes import NO_CLAMP, EwMode
from pydelegate.npu.rk3576.registers import CORE, DPU, DPU_RDMA


def decode_dpu(task: TaskRegisters, read: ReadMemory) -> DpuTask | MoveTask:
    _check_modes(task)
    for_bs = post_ops.FetchedOperands(task, DPU_RDMA.BRDMA_CFG, DPU_RDMA.BS_BASE_ADDR, DPU_RDMA.BS_SCALAR_ADDR, read)
    for_bn = post_ops.FetchedOperands(task, DPU_RDMA.NRDMA_CFG, DPU_RDMA.BN_BASE_ADDR, DPU_RDMA.BN_SCALAR_ADDR, read)
    channels, to = task[DPU.DATA_CUBE_CHANNEL].channel + 1, decode_destination(task)
    source: Convolution | Fetch
    if task.has(Enable.CNA):
        source = decode_convolution(task, post_ops.decode_weight_offset(task, for_bs))
        (height, width), count = output_size(task), ceil_div(channels, INT8.lanes)
        _check_agreement(task, source, height, width, channels)
    else:
        source = _fetch(task, channels)
        if reshapes(task, to, source.features):
            return decode_reshape(task, to, source.features)
        height, width, count = (
            source.features.height,
            source.features.width * source.repeat,
            len(source.features.surfaces),
        )
    output, mode = decode_output(task, to, height, width, count), post_ops.decode_elementwise_mode(task)
    combines = mode not in (EwMode.OFF, EwMode.TABLE)
    if task.has(Enable.DPU_RDMA):
        task.require_fields(DPU_RDMA.ERDMA_CFG, erdma_disable=not combines)
    else:
        task.require(not combines, DPU.EW_CFG, "an operand needs DPU_RDMA")
    bs, bn = post_ops.decode_bs(task, for_bs), post_ops.decode_bn(task, for_bn)
    bounds = post_ops.decode_clamp(task, "EW", mode == EwMode.OFF)
    relu = bounds == (0, NO_CLAMP[1])
    described = DpuTask(
        types=Types.of(INT8),
        source=source,
        bs=bs,
        bn=bn,
        table=post_ops.decode_table(task) if mode == EwMode.TABLE else None,
        elementwise=post_ops.decode_elementwise(task, mode, _operand(task, output)) if combines else None,
        relu=relu,
        out_scale=task[DPU.OUT_CVT_SCALE].out_cvt_scale,
        out_shift=task[DPU.OUT_CVT_SHIFT].out_cvt_shift,
        out_offset=task[DPU.OUT_CVT_OFFSET].out_cvt_offset,
        output=output,
        scalars=(*for_bs.scalars_read, *for_bn.scalars_read),
        bounds=None if relu or bounds == NO_CLAMP else bounds,
    )
    if unpools(task):
        return described
    return replace(described, fill=LaneFill.unknown(channels, described.channels, INT8))


def _check_modes(task: TaskRegisters) -> None:
    alone = not task.has(Enable.CNA)
    in_8_bits = not any(vars(task[DPU.DATA_FORMAT]).values())
    task.require(in_8_bits, DPU.DATA_FORMAT, "only 8-bit tasks are modelled on the RK3576")
    task.require_fields(DPU.FEATURE_MODE_CFG, flying_mode=alone, output_mode=OUTPUT_TO_MEMORY)
    if task.has(Enable.DPU_RDMA):
        task.require_fields(
            DPU_RDMA.FEATURE_MODE_CFG,
            flying_mode=alone,
            mrdma_disable=not alone,
            comb_use=0,
            in_precision=INT8.precision,
            proc_precision=INT8.precision,
        )
        task.require_fields(DPU_RDMA.PAD_CFG, pad_left=0, pad_top=0, pad_value=0)
    task.require_fields(DPU.OFFSET_PEND, offset_pend=0)
    task.require_fields(DPU.OUT_CVT_SHIFT, minus_exp=0, cvt_round=0, cvt_type=0)
    fits = task[DPU.OUT_CVT_SHIFT].out_cvt_shift <= MAX_SHIFT
    task.require(fits, DPU.OUT_CVT_SHIFT, f"shifts past {MAX_SHIFT} are not modelled")


def _check_agreement(task: TaskRegisters, source: Convolution, height: int, width: int, channels: int) -> None:
    """Require that every block of the pipeline is told the same shape and mode."""
    made = len(source.features.surfaces) * INT8.lanes if source.depthwise else source.kernels
    same = channels <= made <= ceil_div(channels, INT8.lanes) * INT8.lanes
    task.require(same, DPU.DATA_CUBE_CHANNEL, f"the convolution makes {made} channels")
    task.require_fields(CORE.DATAOUT_SIZE_1, dataout_channel=channels - 1)
    task.require_fields(DPU.FEATURE_MODE_CFG, depthwise=source.depthwise)
    task.require_fields(DPU.DATA_CUBE_WIDTH, width=width - 1)
    task.require_fields(DPU.DATA_CUBE_HEIGHT, height=height - 1)
    if not task.has(Enable.DPU_RDMA):
        return
    task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, depthwise=source.depthwise, unpooling=0)
    task.require_fields(DPU_RDMA.DATA_CUBE_WIDTH, width=width - 1)
    task.require_fields(DPU_RDMA.DATA_CUBE_HEIGHT, height=height - 1)
    if not task[DPU.BS_CFG].bs_alu_bypass:  # the vendor's dummy convolutions fetch nothing by channel, and count none
        _check_fetched_channels(task, channels)


def _check_fetched_channels(task: TaskRegisters, channels: int) -> None:
    """Require that DPU_RDMA counts the real channels, or rounds them up to whole atoms as the vendor sometimes does."""
    agrees = task[DPU_RDMA.DATA_CUBE_CHANNEL].channel + 1 in (channels, round_up(channels, INT8.lanes))
    task.require(agrees, DPU_RDMA.DATA_CUBE_CHANNEL, f"the DPU has {channels} channels")


def _fetch(task: TaskRegisters, channels: int) -> Fetch:
    """Decode the input of a DPU that runs alone."""
    task.require_fields(DPU.BS_CFG, ow_bypass=1)
    task.require_fields(DPU.FEATURE_MODE_CFG, depthwise=0)
    height, width = task[DPU_RDMA.DATA_CUBE_HEIGHT].height + 1, task[DPU_RDMA.DATA_CUBE_WIDTH].width + 1
    address, row = task.atom_address(DPU_RDMA.SRC_BASE_ADDR), width + task[DPU_RDMA.LINE_NOTCH].line_notch_addr
    shape = task[DPU_RDMA.SRC_DMA_CFG]
    kernel, stride = (shape.kernel_height, shape.kernel_width), (shape.kernel_stride_height, shape.kernel_stride_width)
    task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, unpooling=shape.unpooling_en)
    if shape.unpooling_en:
        task.require(kernel == stride, DPU_RDMA.SRC_DMA_CFG, "unpooling with gaps or overlaps is not modelled")
        task.require(channels <= INT8.lanes, DPU.DATA_CUBE_CHANNEL, "unpooling takes one surface")
        # The copies of a row come out as surfaces.
        return Fetch(Cube((address,) * (kernel[0] + 1), height, width, row * ATOM_BYTES), kernel[1] + 1)
    task.require(kernel == stride == (0, 0), DPU_RDMA.SRC_DMA_CFG, "a kernel without unpooling is not modelled")
    _check_fetched_channels(task, channels)
    pitch = ((height - 1) * row + width + task[DPU_RDMA.SURF_NOTCH].surf_notch_addr) * ATOM_BYTES
    surfaces = tuple(address + index * pitch for index in range(ceil_div(channels, INT8.lanes)))
    return Fetch(Cube(surfaces, height, width, row * ATOM_BYTES))


def _operand(task: TaskRegisters, output: Cube) -> Cube:
    """Decode the element-wise operand, which has the output's shape."""
    (height, width), count = (output.height, output.width), len(output.surfaces)
    base, stride = task.atom_address(DPU_RDMA.EW_BASE_ADDR), task[DPU_RDMA.EW_SURF_STRIDE].ew_surf_stride
    task.require_fields(DPU_RDMA.ERDMA_CFG, erdma_data_size=Width.BITS_8)
    mode = task[DPU_RDMA.ERDMA_CFG].erdma_data_mode
    task.require(mode <= 1, DPU_RDMA.ERDMA_CFG, "this ERDMA_DATA_MODE is not modelled")
    if not mode:
        return Cube(tuple(base + index * ATOM_BYTES for index in range(count)), height, width, 0, 0)
    task.require_fields(DPU_RDMA.ERDMA_CFG, after_conv=task.has(Enable.CNA))
    row = width + task[DPU_RDMA.EW_LINE_NOTCH].ew_line_notch_addr
    pitch = (height - 1) * row + width + task[DPU_RDMA.EW_SURF_NOTCH].ew_surf_notch
    skipped = 2 if task.has(Enable.CNA) else 1  # after a convolution the notch leads over a pair of surfaces
    task.require(count <= skipped or pitch == skipped * stride, DPU_RDMA.EW_SURF_STRIDE, "EW_SURF_NOTCH disagrees")
    return Cube(tuple(base + index * stride * ATOM_BYTES for index in range(count)), height, width, row * ATOM_BYTES)

"""Finds the hazards of the DPU and of what it fetches."""

import math
from collections.abc import Iterator

from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.elements import ATOM_BYTES, BY_PRECISION
from pydelegate.npu.hazards.table import Match, Standing
from pydelegate.npu.modes import TWO_OPERAND_ENGINES, Alu, DataUse, Precision
from pydelegate.npu.registers import DPU, DPU_RDMA


def dpu(task: TaskRegisters) -> Iterator[Match]:
    data, elementwise = task[DPU.DATA_FORMAT], task[DPU.EW_CFG]
    width = task[DPU.DATA_CUBE_WIDTH].width + 1
    if width > RK3588.max_dpu_size:
        yield Match(8, DPU.DATA_CUBE_WIDTH, f"rows past {RK3588.max_dpu_size} come out wrong or hang")
    if not (elementwise.ew_bypass or elementwise.ew_lut_bypass) and width > RK3588.max_table_columns:
        yield Match(8, DPU.DATA_CUBE_WIDTH, f"a table fails on rows past {RK3588.max_table_columns}")
    for register, name in ((DPU.DATA_CUBE_HEIGHT, "height"), (DPU.DATA_CUBE_CHANNEL, "channel")):
        if getattr(task[register], name) >= RK3588.max_dpu_size:
            yield Match(8, register, f"a size is over {RK3588.max_dpu_size}", Standing.TOLERATED)
    if task[DPU.OUT_CVT_SCALE].out_cvt_scale < 0:
        standing = Standing.REFUSED if task.has(Enable.CNA) else Standing.TOLERATED
        yield Match(19, DPU.OUT_CVT_SCALE, "bit 15 is a sign, so the output is negated", standing)
    bs, bn = task[DPU.BS_CFG], task[DPU.BN_CFG]
    leaky = not (bn.bn_bypass or bn.bn_mul_bypass) and bn.bn_mul_prelu
    multiplies = not (bs.bs_bypass or bs.bs_mul_bypass)
    if multiplies and task[DPU.BS_MUL_CFG].bs_mul_shift_value != data.bs_mul_shift_value_neg:
        effect = "BS shifts negative values by another amount than positive ones"
        yield Match(20, DPU.DATA_FORMAT, effect, Standing.SHOWN if leaky else Standing.REFUSED)


def table_spike(task: TaskRegisters) -> Iterator[Match]:
    """Find a table that can give 0. Interpolation gives every integer between two entries, and a slope all beyond."""
    config, (negative, positive) = task[DPU.EW_CFG], task.tables
    if config.ew_bypass or config.ew_lut_bypass or not (negative and positive and task[DPU.OUT_CVT_SHIFT].minus_exp):
        return
    slopes = (
        -task[DPU.LUT_LE_SLOPE_SCALE].lut_le_slope_uflow_scale,
        task[DPU.LUT_LO_SLOPE_SCALE].lut_lo_slope_oflow_scale,
    )
    reached = [*negative, *positive, *(math.copysign(math.inf, slope) for slope in slopes if slope)]
    floor = -math.inf if config.ew_op_bypass and config.ew_relu_bypass else 0
    if max(min(reached), floor) <= -task[DPU.OUT_CVT_OFFSET].out_cvt_offset <= max(*reached, floor):
        effect = "the table plus its offset can be 0, which MINUS_EXP turns into a spike"
        yield Match(30, DPU.OUT_CVT_SHIFT, effect, Standing.TOLERATED)


def dpu_operands(task: TaskRegisters) -> Iterator[Match]:
    multiplies_from_memory = not task[DPU.BN_CFG].bn_bypass and task[DPU.BN_MUL_CFG].bn_mul_src
    if multiplies_from_memory and task[DPU_RDMA.NRDMA_CFG].nrdma_data_use == sum(DataUse):
        yield Match(21, DPU_RDMA.NRDMA_CFG, "fetching all three arrays for BN hangs the core")
    if task[DPU_RDMA.BRDMA_CFG].brdma_data_use and task[DPU.BS_CFG].bs_bypass:
        yield Match(22, DPU_RDMA.BRDMA_CFG, "operands are fetched for a bypassed BS, which hangs the next job")
    fetch, elementwise = task[DPU_RDMA.ERDMA_CFG], task[DPU.EW_CFG]
    if not fetch.erdma_disable:
        if fetch.erdma_data_mode >= 2:
            yield Match(25, DPU_RDMA.ERDMA_CFG, "this ERDMA_DATA_MODE gives wrong results")
        # With two engines this address is the operand's second surface, which a narrow operand lacks.
        lanes, channels = BY_PRECISION[task[DPU.DATA_FORMAT].proc_precision].lanes, task[DPU.DATA_CUBE_CHANNEL]
        two_engines = task[DPU_RDMA.FEATURE_MODE_CFG].comb_use == TWO_OPERAND_ENGINES
        in_use = not two_engines or channels.orig_channel >= lanes
        if in_use and task[DPU_RDMA.EW_BASE_ADDR].ew_base_addr == task[DPU.DST_BASE_ADDR].dst_base_addr:
            one_row = not (task.has(Enable.CNA) or task[DPU_RDMA.DATA_CUBE_HEIGHT].height) and channels.channel < lanes
            standing = Standing.SHOWN if one_row else Standing.REFUSED
            yield Match(25, DPU_RDMA.EW_BASE_ADDR, "writing over the operand gives wrong results", standing)
    if task.enable != Enable.DPU_ALONE:
        return
    channels = task[DPU.DATA_CUBE_CHANNEL]
    fetch = task[DPU_RDMA.FEATURE_MODE_CFG]
    if fetch.comb_use & 1:
        standing = Standing.SHOWN if task[DPU.FEATURE_MODE_CFG].comb_use else Standing.REFUSED
        yield Match(23, DPU_RDMA.FEATURE_MODE_CFG, "COMB_USE hangs a DPU that runs alone", standing)
    if channels.orig_channel // ATOM_BYTES != channels.channel // ATOM_BYTES:
        yield Match(23, DPU.DATA_CUBE_CHANNEL, "ORIG_CHANNEL must round up to CHANNEL when the DPU runs alone")
    elif channels.orig_channel != channels.channel:
        lanes = max(BY_PRECISION[code].lanes for code in (fetch.in_precision, task[DPU.DATA_FORMAT].out_precision))
        in_last_atom = channels.channel // lanes * lanes <= channels.orig_channel < channels.channel
        standing = Standing.SHOWN if in_last_atom else Standing.TOLERATED
        yield Match(23, DPU.DATA_CUBE_CHANNEL, "ORIG_CHANNEL differs from CHANNEL", standing)
    combines = not (elementwise.ew_bypass or elementwise.ew_op_bypass) and elementwise.ew_op_src
    in_float16 = task[DPU.DATA_FORMAT].proc_precision == Precision.FLOAT16
    reported = elementwise.ew_op_type or elementwise.ew_alu_algo == Alu.ADD
    if in_float16 and combines and reported and elementwise.ew_op_cvt_bypass != elementwise.ew_op_type:
        yield Match(24, DPU.EW_CFG, "a float16 multiply must bypass the operand converter, and an add must not")

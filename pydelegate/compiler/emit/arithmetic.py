"""Emits the DPU's arithmetic: BS, BN, the table, the element-wise post-op and the output converter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, PostOps
from pydelegate.compiler.ir.views import View
from pydelegate.npu.description import TABLE_LIMIT, TABLE_STEP_BITS, Combine
from pydelegate.npu.elements import Element
from pydelegate.npu.modes import WIDTHS, Alu, DataUse
from pydelegate.npu.registers import DPU, DPU_RDMA

# By field prefix: configuration, addend, multiplier, upper limit, what to fetch, and from where.
_AFFINE_REGISTERS = {
    "bs": (
        DPU.BS_CFG,
        DPU.BS_ALU_CFG,
        DPU.BS_MUL_CFG,
        DPU.BS_RELUX_CMP_VALUE,
        DPU_RDMA.BRDMA_CFG,
        DPU_RDMA.BS_BASE_ADDR,
    ),
    "bn": (
        DPU.BN_CFG,
        DPU.BN_ALU_CFG,
        DPU.BN_MUL_CFG,
        DPU.BN_RELUX_CMP_VALUE,
        DPU_RDMA.NRDMA_CFG,
        DPU_RDMA.BN_BASE_ADDR,
    ),
}
_BYPASSED = {
    prefix: {f"{prefix}_{name}": 1 for name in ("bypass", "alu_bypass", "mul_bypass", "relu_bypass")}
    for prefix in _AFFINE_REGISTERS
}
_ALU = {
    Combine.MAX: Alu.MAX,
    Combine.MIN: Alu.MIN,
    Combine.ADD: Alu.ADD,
    Combine.DIVIDE: Alu.DIVIDE,
    Combine.SUBTRACT: Alu.SUBTRACT,
}


def has_channel_scales(layer: Conv | Elementwise) -> bool:
    """Tell whether a convolution has a multiplier for each channel. It then fetches its weight offsets too."""
    return isinstance(layer, Conv) and layer.post.bs is not None and isinstance(layer.post.bs.multiplier, np.ndarray)


def negative_shift(affine: Affine | None) -> int:
    return 0 if affine is None else affine.shift if affine.negative_shift is None else affine.negative_shift


def emit_post_ops(task: TaskWriter, layer: Conv | Elementwise, channels: int, constants: Constants) -> None:
    post = layer.post
    for prefix, affine in (("bs", post.bs), ("bn", post.bn)):
        arrays = _emit_affine(task, prefix, affine, post.working)
        arrays = {kind: values[layer.first_channel :][: layer.output.channels] for kind, values in arrays.items()}
        if prefix == "bs" and isinstance(layer, Conv) and has_channel_scales(layer):
            arrays[DataUse.WEIGHT_OFFSETS] = np.full(layer.output.channels, -layer.weights.zero)
        *_, fetch, address = _AFFINE_REGISTERS[prefix]
        if affine and isinstance(affine.addend, View):
            task.write(fetch, **dict.fromkeys(fetch.fields, DataUse.ADDENDS))
            task.write_address(
                address, constants.memory.address(affine.addend.channel_range(layer.first_channel, channels))
            )
        elif arrays:
            task.write(fetch, **dict.fromkeys(fetch.fields, sum(arrays)))
            task.write_address(address, constants.operands(arrays, channels))
    _emit_second_input(task, post)
    task.write(DPU.OUT_CVT_OFFSET, out_cvt_offset=post.offset)
    divides = post.second is not None and post.second.combine == Combine.DIVIDE
    from_float32 = (post.working.is_float or layer.output.element.is_float) and not divides
    task.write(DPU.OUT_CVT_SCALE, out_cvt_scale=post.scale.multiplier, fp32tofp16_en=from_float32)
    task.write(DPU.OUT_CVT_SHIFT, out_cvt_shift=post.scale.shift, minus_exp=post.minus_exp)


def _emit_affine(task: TaskWriter, prefix: str, affine: Affine | None, working: Element) -> dict[DataUse, NDArray[Any]]:
    """Write the registers of BS or BN, and return the operands that it reads from memory."""
    config, addend, multiplier, limit, *_ = _AFFINE_REGISTERS[prefix]

    def write(register: Any, **fields: int) -> None:
        task.write(register, **{f"{prefix}_{name}": value for name, value in fields.items()})

    def bits(number: float) -> int:
        return int(np.float32(number).view(np.int32)) if working.is_float else int(number)

    if affine is None:
        task.write(config, **_BYPASSED[prefix])
        return {}
    arrays = {}
    if isinstance(affine.addend, np.ndarray):
        arrays[DataUse.ADDENDS] = affine.addend
    elif affine.addend is not None and not isinstance(affine.addend, View):
        write(addend, alu_operand=bits(affine.addend))
    if isinstance(affine.multiplier, np.ndarray):
        arrays[DataUse.MULTIPLIERS] = _multipliers(affine.multiplier, working)
        write(multiplier, mul_src=1, mul_shift_value=affine.shift)
    elif affine.multiplier is not None:
        write(
            multiplier,
            mul_operand=int(_multipliers(np.array(affine.multiplier), working)),
            mul_shift_value=affine.shift,
        )
    if affine.limit is not None:
        write(limit, relux_cmp_dat=bits(affine.limit))
    write(
        config,
        alu_bypass=affine.addend is None,
        alu_algo=0 if affine.addend is None else Alu.ADD,
        alu_src=isinstance(affine.addend, np.ndarray | View),
        mul_bypass=affine.multiplier is None,
        mul_prelu=affine.prelu,
        relu_bypass=not affine.relu,
        relux_en=affine.limit is not None,
    )
    return arrays


def _multipliers(values: NDArray[Any], working: Element) -> NDArray[Any]:
    return working.encode(values).view(np.int16) if working.is_float else values


def _emit_second_input(task: TaskWriter, post: PostOps) -> None:
    operand = post.second
    if operand is None:
        task.write(
            DPU.EW_CFG,
            ew_bypass=post.table is None,
            ew_op_bypass=1,
            ew_lut_bypass=post.table is None,
            ew_op_cvt_bypass=1,
            ew_relu_bypass=1,
        )
        task.write(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=1)
        task.write(DPU_RDMA.ERDMA_CFG, erdma_disable=1)
    else:
        width = WIDTHS[post.working.bits]
        task.write(
            DPU.EW_CFG,
            ew_op_type=operand.combine == Combine.MULTIPLY,
            ew_alu_algo=_ALU.get(operand.combine, 0),
            ew_op_src=1,
            ew_lut_bypass=post.table is None,
            ew_relu_bypass=not post.relu,
            edata_size=width,
            ew_data_mode=not operand.broadcast,
            ew_cvt_type=not post.working.is_float,
            ew_op_cvt_bypass=post.working.is_float
            and operand.combine in (Combine.MULTIPLY, Combine.DIVIDE),  # hazard 24
        )
        task.write(DPU.EW_CVT_OFFSET_VALUE, ew_op_cvt_offset=operand.offset)
        task.write(
            DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=operand.scale.multiplier, ew_op_cvt_shift=operand.scale.shift
        )
        task.write(DPU_RDMA.ERDMA_CFG, erdma_data_size=width, erdma_data_mode=not operand.broadcast)
    if post.table is not None:
        task.write(DPU.LUT_CFG, lut_lo_le_mux=2, lut_oflow_priority=1, lut_hybrid_priority=1)
        task.write(DPU.LUT_INFO, lut_le_index_select=TABLE_STEP_BITS, lut_lo_index_select=TABLE_STEP_BITS)
        task.write(DPU.LUT_LE_START, lut_le_start=-TABLE_LIMIT)
        task.write(DPU.LUT_LO_END, lut_lo_end=TABLE_LIMIT)

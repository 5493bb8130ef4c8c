"""Decodes the post-ops, which are the DPU's arithmetic: BS, BN, EW, the lookup table and the output converter."""

from typing import NamedTuple

from pydelegate.errors import StreamError
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.fetch import decode_operand
from pydelegate.npu.description import (
    OPERAND_BLOCK,
    TABLE_LIMIT,
    TABLE_STEP_BITS,
    AffineOp,
    Combine,
    Cube,
    ElementwiseOp,
    Operand,
    PerChannel,
    Table,
    Types,
)
from pydelegate.npu.elements import FLOAT16, FLOAT32, INT8
from pydelegate.npu.fields import Register
from pydelegate.npu.modes import MAX_MINUS_EXP, OPERAND_BYTES, Alu, DataUse
from pydelegate.npu.registers import DPU, DPU_RDMA

MAX_SHIFT = 47  # a 32-bit value times a 16-bit multiplier has no more bits
_COMBINE = {
    Alu.MAX: Combine.MAX,
    Alu.MIN: Combine.MIN,
    Alu.ADD: Combine.ADD,
    Alu.DIVIDE: Combine.DIVIDE,
    Alu.SUBTRACT: Combine.SUBTRACT,
}
_FLOAT32_SIGN = -(1 << 31)  # as a signed register holds it
_OPERAND_REGISTERS = [register for register in DPU.registers if register.name.startswith("DPU.EW_OP_VALUE_")]


class AffineRegisters(NamedTuple):
    """The registers of BS or BN, which are alike but for a prefix on each field."""

    prefix: str
    config: Register
    addend: Register
    multiplier: Register
    limit: Register
    fetch: Register
    address: Register


BS = AffineRegisters(
    "bs", DPU.BS_CFG, DPU.BS_ALU_CFG, DPU.BS_MUL_CFG, DPU.BS_RELUX_CMP_VALUE, DPU_RDMA.BRDMA_CFG, DPU_RDMA.BS_BASE_ADDR
)
BN = AffineRegisters(
    "bn", DPU.BN_CFG, DPU.BN_ALU_CFG, DPU.BN_MUL_CFG, DPU.BN_RELUX_CMP_VALUE, DPU_RDMA.NRDMA_CFG, DPU_RDMA.BN_BASE_ADDR
)


def fetches_operands(task: TaskRegisters) -> bool:
    per_channel = task.only_field(BS.fetch) or task.only_field(BN.fetch)
    return bool(per_channel or not task[DPU_RDMA.ERDMA_CFG].erdma_disable)


def divides(task: TaskRegisters) -> bool:
    config = task[DPU.EW_CFG]
    return not (config.ew_bypass or config.ew_op_bypass or config.ew_op_type) and config.ew_alu_algo == Alu.DIVIDE


def require_idle(task: TaskRegisters, types: Types, mode: str) -> None:
    """Require that every post-op is bypassed, in a mode that no known stream combines with arithmetic."""
    why = f"{mode} with arithmetic is not modelled"
    _require_bypassed(task, why)
    task.require(task[DPU.EW_CFG].ew_bypass, DPU.EW_CFG, why)
    task.require(decode_output_converter(task, types, after_table=False) == (1, 0, 0, 0), DPU.OUT_CVT_SCALE, why)


def _require_bypassed(task: TaskRegisters, why: str) -> None:
    task.require(task[DPU.BS_CFG].bs_bypass, DPU.BS_CFG, why)
    task.require(task[DPU.BN_CFG].bn_bypass, DPU.BN_CFG, why)


def _per_channel(task: TaskRegisters, unit: AffineRegisters, wanted: DataUse) -> PerChannel:
    task.require(task.has(Enable.DPU_RDMA), unit.config, "an operand comes from memory, but DPU_RDMA is off")
    use = task.only_field(unit.fetch)
    task.require(use <= sum(DataUse), unit.fetch, "this DATA_USE is not modelled")
    task.require(use & wanted, unit.fetch, f"the unit reads {wanted.name} that are not fetched")
    sizes = {kind: size * OPERAND_BLOCK for kind, size in OPERAND_BYTES.items() if use & kind}
    address = task.atom_address(unit.address)
    before = sum(size for kind, size in sizes.items() if kind < wanted)
    return PerChannel(address + before, sum(sizes.values()), OPERAND_BYTES[wanted])


def decode_weight_offset(task: TaskRegisters, types: Types) -> Operand:
    config = task[DPU.BS_OW_CFG]
    if config.od_bypass or types.working.is_float:
        return 0
    return _per_channel(task, BS, DataUse.WEIGHT_OFFSETS) if config.ow_src else task[DPU.BS_OW_OP].ow_op


def decode_affine_op(task: TaskRegisters, unit: AffineRegisters, types: Types) -> AffineOp | None:
    def field(register: Register, name: str) -> int:
        value: int = getattr(task[register], f"{unit.prefix}_{name}")
        return value

    if field(unit.config, "bypass"):
        return None
    addend: Operand | None = None
    if not field(unit.config, "alu_bypass"):
        from_memory = field(unit.config, "alu_src")
        addend = _per_channel(task, unit, DataUse.ADDENDS) if from_memory else field(unit.addend, "alu_operand")
        algorithm = field(unit.config, "alu_algo")
        if algorithm == Alu.SUBTRACT and unit is BS and types.working.is_float and isinstance(addend, int):
            addend ^= _FLOAT32_SIGN
        else:
            task.require(algorithm == Alu.ADD, unit.config, "only addition is modelled here")
    multiplier: Operand | None = None
    shifts, prelu = (0, 0), False
    if not field(unit.config, "mul_bypass"):
        if field(unit.multiplier, "mul_src"):
            multiplier = _per_channel(task, unit, DataUse.MULTIPLIERS)
        else:
            multiplier = field(unit.multiplier, "mul_operand")
        shifts = field(unit.multiplier, "mul_shift_value"), field(DPU.DATA_FORMAT, "mul_shift_value_neg")
        prelu = bool(field(unit.config, "mul_prelu"))
        task.require(shifts[0] <= MAX_SHIFT, unit.multiplier, f"shifts past {MAX_SHIFT} are not modelled")
        task.require(shifts[1] <= MAX_SHIFT, DPU.DATA_FORMAT, f"shifts past {MAX_SHIFT} are not modelled")
        task.require(not (any(shifts) and types.working.is_float), unit.multiplier, "a float shift is not modelled")
        task.require(not prelu or addend is None, unit.config, "PReLU with an addend is not modelled")
    relu = not field(unit.config, "relu_bypass")
    limit = field(unit.limit, "relux_cmp_dat") if relu and field(unit.config, "relux_en") else None
    return AffineOp(addend, multiplier, *shifts, prelu, relu, limit)


def decode_table(task: TaskRegisters) -> Table | None:
    config = task[DPU.EW_CFG]
    if config.ew_bypass or config.ew_lut_bypass:
        return None
    expected = {
        DPU.LUT_CFG: DPU.LUT_CFG.pack(lut_lo_le_mux=2, lut_oflow_priority=1, lut_hybrid_priority=1),
        DPU.LUT_INFO: DPU.LUT_INFO.pack(lut_le_index_select=TABLE_STEP_BITS, lut_lo_index_select=TABLE_STEP_BITS),
        DPU.LUT_LE_START: DPU.LUT_LE_START.pack(lut_le_start=-TABLE_LIMIT),
        DPU.LUT_LE_END: 0,
        DPU.LUT_LO_START: 0,
        DPU.LUT_LO_END: TABLE_LIMIT,
    }
    for register, value in expected.items():
        task.require(task[register] and task.values[register] == value, register, f"only {value:#x} is modelled")
    negative, positive = task.leniency.lend_tables(task.tables) if task.leniency else task.tables
    if negative is None or positive is None:
        raise StreamError(f"{task.show(DPU.EW_CFG)}: this job has not loaded both lookup tables")
    return Table(
        negative,
        positive,
        (task[DPU.LUT_LE_SLOPE_SCALE].lut_le_slope_uflow_scale, task[DPU.LUT_LE_SLOPE_SHIFT].lut_le_slope_uflow_shift),
        (task[DPU.LUT_LO_SLOPE_SCALE].lut_lo_slope_oflow_scale, task[DPU.LUT_LO_SLOPE_SHIFT].lut_lo_slope_oflow_shift),
    )


def decode_elementwise(task: TaskRegisters, types: Types, output: Cube) -> ElementwiseOp | None:
    config = task[DPU.EW_CFG]
    if config.ew_bypass or config.ew_op_bypass:
        return None
    if config.ew_op_type:
        combine = Combine.MULTIPLY
    else:
        task.require(config.ew_alu_algo in _COMBINE, DPU.EW_CFG, "this EW_ALU_ALGO is not modelled")
        combine = _COMBINE[Alu(config.ew_alu_algo)]
    if combine == Combine.DIVIDE:
        known = types == Types.of(FLOAT16) and not task.has(Enable.CNA)
        task.require(known, DPU.EW_CFG, "division is modelled only in float16, by a DPU that runs alone")
        _require_bypassed(task, "a division after other arithmetic is not modelled")
    # The vendor's tables leave the operation on, as a maximum with zero.
    clamps_table = combine == Combine.MAX and not config.ew_op_src
    # Boards show that this maximum follows the table. So does an addition, then, where no float has to be converted.
    adds_to_table = combine == Combine.ADD and config.ew_op_src and types == Types.of(INT8) and task.has(Enable.CNA)
    is_modelled = config.ew_lut_bypass or clamps_table or adds_to_table
    task.require(is_modelled, DPU.EW_CFG, "a table with this operation is not modelled")
    operand: Cube | int
    if config.ew_op_src:
        task.require(not types.narrows, DPU.EW_CFG, "both engines fetch the source, so there can be no operand")
        task.require(types.working.bits > 4, DPU.EW_CFG, "an int4 operand is not modelled")
        channels = len(output.surfaces) * types.output.lanes
        operand = decode_operand(task, types.working, channels, output.height, output.width)
    else:
        values = {task.only_field(register) for register in _OPERAND_REGISTERS}
        task.require(len(values) == 1, DPU.EW_OP_VALUE_0, "operand registers that differ are not modelled")
        operand = values.pop()
        known = not (operand and types.working.is_float)
        task.require(known, DPU.EW_OP_VALUE_0, "a float operand from registers is modelled only as zero")
    offset, scale, shift = 0, 1, 0
    if not config.ew_op_cvt_bypass:
        offset, pair = task[DPU.EW_CVT_OFFSET_VALUE].ew_op_cvt_offset, task[DPU.EW_CVT_SCALE_VALUE]
        scale, shift = pair.ew_op_cvt_scale, pair.ew_op_cvt_shift
        task.require(config.ew_cvt_type or not offset, DPU.EW_CFG, "an offset after the scale is not modelled")
        task.require(shift <= MAX_SHIFT, DPU.EW_CVT_SCALE_VALUE, f"shifts past {MAX_SHIFT} are not modelled")
        known = (offset, scale, shift) == (0, 1, 0) or not types.working.is_float
        task.require(known, DPU.EW_CVT_SCALE_VALUE, "converting a float operand is not modelled")
    return ElementwiseOp(combine, operand, offset, scale, shift)


def decode_output_converter(task: TaskRegisters, types: Types, after_table: bool) -> tuple[int, int, int, int]:
    """Return the output converter's scale, shift, offset and MINUS_EXP."""
    control, offset = task[DPU.OUT_CVT_SHIFT], task[DPU.OUT_CVT_OFFSET].out_cvt_offset
    scale, shift = task[DPU.OUT_CVT_SCALE].out_cvt_scale, control.out_cvt_shift
    task.require(shift <= MAX_SHIFT, DPU.OUT_CVT_SHIFT, f"shifts past {MAX_SHIFT} are not modelled")
    if types.working.is_float:
        scale = 1 if scale == 0 and types.output is FLOAT32 else scale
        task.require((scale, shift) == (1, 0), DPU.OUT_CVT_SCALE, "rescaling a float result is not modelled")
        task.require(after_table or not offset, DPU.OUT_CVT_OFFSET, "a float result's offset needs a table")
    # CVT_TYPE adds the offset before the scale. It is known only where that makes no difference.
    either_order = not offset or (scale, shift) == (1, 0)
    task.require(either_order or not control.cvt_type, DPU.OUT_CVT_SHIFT, "an offset before a scale is not modelled")
    most = MAX_MINUS_EXP if after_table and types.output is FLOAT16 else 0
    task.require(control.minus_exp <= most, DPU.OUT_CVT_SHIFT, f"a MINUS_EXP over {most} is not modelled in this task")
    return scale, shift, offset, control.minus_exp

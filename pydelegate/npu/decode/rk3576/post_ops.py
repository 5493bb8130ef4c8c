"""Decodes the arithmetic of the RK3576's DPU. BS and BN have no operand registers, and read everything from memory."""

import struct

from pydelegate.errors import StreamError
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.post_ops import MAX_SHIFT
from pydelegate.npu.description import (
    OPERAND_BLOCK,
    TABLE_ENTRIES,
    TABLE_LIMIT,
    TABLE_STEP_BITS,
    AffineOp,
    Combine,
    Cube,
    ElementwiseOp,
    Operand,
    PerChannel,
    ReadMemory,
    Table,
    TableSpan,
)
from pydelegate.npu.fields import Register
from pydelegate.npu.rk3576.modes import NO_CLAMP, SCALAR_BYTES, TABLE_IN_USE, EwMode
from pydelegate.npu.rk3576.registers import DPU, DPU_RDMA

_ARRAY_ITEM_BYTES = {"channel_alu": 4, "channel_ow": 2, "channel_mul": 2}  # in their order within a block
_SCALAR_FORMATS = {"scalar_alu": "<i12xi", "scalar_ow": "<i", "scalar_mul": "<h", "scalar_shift": "<BB"}
_COMBINE = {
    EwMode.MAX: Combine.MAX,
    EwMode.MIN: Combine.MIN,
    EwMode.ADD: Combine.ADD,
    EwMode.MULTIPLY: Combine.MULTIPLY,
}
_LARGEST_STEP_BITS = 16


class FetchedOperands:
    """What DPU_RDMA fetches for BS or for BN."""

    def __init__(self, task: TaskRegisters, selector: Register, arrays: Register, scalars: Register, read: ReadMemory):
        self._task, self._selector, self._arrays, self._scalars, self._read = task, selector, arrays, scalars, read
        self.scalars_read: list[Cube] = []

    def operand(self, kind: str, per_channel: int) -> Operand:
        """Return the operand of the ALU, of OW or of the multiplier."""
        if per_channel:
            before, size = self._place(f"channel_{kind}", _ARRAY_ITEM_BYTES)
            address = self._task.atom_address(self._arrays) + before * OPERAND_BLOCK
            return PerChannel(address, size * OPERAND_BLOCK, _ARRAY_ITEM_BYTES[f"channel_{kind}"])
        first, *copies = self.scalar(f"scalar_{kind}")
        self._task.require(copies in ([], [first]), self._scalars, "the two copies of the addend differ")
        return first

    def shifts(self) -> tuple[int, int]:
        positive, negative = self.scalar("scalar_shift")
        fits = max(positive, negative) <= MAX_SHIFT
        self._task.require(fits, self._scalars, f"shifts past {MAX_SHIFT} are not modelled")
        return positive, negative

    def scalar(self, name: str) -> tuple[int, ...]:
        before, _ = self._place(name, SCALAR_BYTES)
        address = self._task.atom_address(self._scalars) + before
        self.scalars_read.append(Cube.of_bytes(address, SCALAR_BYTES[name]))
        try:
            return struct.unpack_from(_SCALAR_FORMATS[name], self._read(address, SCALAR_BYTES[name]))
        except StreamError as error:
            self._task.refuse(self._scalars, str(error))

    def _place(self, name: str, sizes: dict[str, int]) -> tuple[int, int]:
        """Return the size of what is fetched before this item, and of all that is fetched with it."""
        self._task.require(self._task.has(Enable.DPU_RDMA), DPU.FEATURE_MODE_CFG, "an operand needs DPU_RDMA")
        chosen = vars(self._task[self._selector])
        self._task.require(chosen.get(name), self._selector, f"the unit reads {name.upper()}, which is not fetched")
        fetched = [other for other in sizes if chosen.get(other)]
        return sum(sizes[other] for other in fetched[: fetched.index(name)]), sum(sizes[other] for other in fetched)


def require_idle(task: TaskRegisters, mode: str) -> None:
    """Require that no stage changes a value, in a mode that no known stream combines with arithmetic."""
    why = f"{mode} with arithmetic is not modelled"
    task.require(task[DPU.BS_CFG].bs_bypass, DPU.BS_CFG, why)
    task.require(task[DPU.BN_CFG].bn_bypass, DPU.BN_CFG, why)
    task.require(decode_elementwise_mode(task) == EwMode.OFF, DPU.EW_CFG, why)
    for unit in ("BS", "BN", "EW"):
        decode_clamp(task, unit, bypassed=True)
    unscaled = task[DPU.OUT_CVT_SCALE].out_cvt_scale == 1 << task[DPU.OUT_CVT_SHIFT].out_cvt_shift
    task.require(unscaled, DPU.OUT_CVT_SCALE, why)
    task.require(not task[DPU.OUT_CVT_OFFSET].out_cvt_offset, DPU.OUT_CVT_OFFSET, why)


def decode_weight_offset(task: TaskRegisters, fetched: FetchedOperands) -> Operand:
    config = task[DPU.BS_CFG]
    task.require_fields(DPU.BS_CFG_2, ow_en=not config.ow_bypass)
    if config.bs_bypass or config.ow_bypass:
        return 0
    offset = fetched.operand("ow", task[DPU.BS_CFG_1].ow_src)
    fits = isinstance(offset, PerChannel) or abs(offset) < 1 << 15
    task.require(fits, DPU_RDMA.BS_SCALAR_ADDR, "a weight offset past 16 bits is not modelled")
    return offset


def decode_bs(task: TaskRegisters, fetched: FetchedOperands) -> AffineOp | None:
    config, shifting, multiplying = task[DPU.BS_CFG], task[DPU.BS_CFG_1], task[DPU.BS_CFG_2]
    bounds = decode_clamp(task, "BS", config.bs_bypass)
    if config.bs_bypass:
        return None
    addend = None if config.bs_alu_bypass else fetched.operand("alu", config.bs_alu_src)
    multiplier = None if multiplying.bs_mul_bypass else fetched.operand("mul", multiplying.bs_mul_src)
    shifts = (0, 0) if shifting.bs_shift_bypass else fetched.shifts()
    task.require(not shifting.bs_mul_prelu or addend is None, DPU.BS_CFG_1, "PReLU with an addend is not modelled")
    return _affine(addend, multiplier, shifts, bool(shifting.bs_mul_prelu), bounds)


def decode_bn(task: TaskRegisters, fetched: FetchedOperands) -> AffineOp | None:
    config = task[DPU.BN_CFG]
    bounds = decode_clamp(task, "BN", config.bn_bypass)
    if config.bn_bypass:
        return None
    task.require_fields(DPU.BN_CFG, bn_alu_add=not config.bn_alu_bypass)
    addend = None if config.bn_alu_bypass else fetched.operand("alu", config.bn_alu_src)
    multiplier = None if config.bn_mul_bypass else fetched.operand("mul", config.bn_mul_src)
    shifts = (0, 0) if config.bn_shift_bypass else fetched.shifts()
    task.require(not config.bn_mul_prelu or addend is None, DPU.BN_CFG, "PReLU with an addend is not modelled")
    # This BN adds first. A description's multiplies first, which comes to the same if the addend is scaled too.
    adds_first = bool(addend) and multiplier is not None
    if isinstance(addend, int) and isinstance(multiplier, int) and abs(addend * multiplier) <= NO_CLAMP[1]:
        addend, adds_first = addend * multiplier, False
    return _affine(addend, multiplier, shifts, bool(config.bn_mul_prelu), bounds, adds_first)


def _affine(
    addend: Operand | None,
    multiplier: Operand | None,
    shifts: tuple[int, int],
    prelu: bool,
    bounds: tuple[int, int],
    adds_first: bool = False,
) -> AffineOp:
    if multiplier is None and any(shifts):
        multiplier = 1
    low, high = bounds
    floor = None if low in (0, NO_CLAMP[0]) else low
    return AffineOp(
        addend, multiplier, *shifts, prelu, low == 0, None if high == NO_CLAMP[1] else high, floor, adds_first
    )


def decode_clamp(task: TaskRegisters, unit: str, bypassed: int) -> tuple[int, int]:
    """Return the bounds with which BS, BN or EW ends. Each is written twice."""
    bounds = []
    for end, unset in zip(("MIN", "MAX"), NO_CLAMP, strict=True):
        first, second = (getattr(DPU, f"{unit}_CLAMP_{copy}_{end}") for copy in (0, 1))
        bounds.append(task.only_field(first))
        task.require(task.only_field(second) == bounds[-1], second, f"{first} differs")
        task.require(not bypassed or bounds[-1] == unset, first, "a clamp in a bypassed unit is not modelled")
    return bounds[0], bounds[1]


def decode_elementwise_mode(task: TaskRegisters) -> EwMode:
    task.require(task[DPU.EW_CFG] and task.values[DPU.EW_CFG] in tuple(EwMode), DPU.EW_CFG, "this is not modelled")
    return EwMode(task.values[DPU.EW_CFG])


def decode_elementwise(task: TaskRegisters, mode: EwMode, operand: Cube) -> ElementwiseOp:
    offset, pair = task[DPU.EW_CVT_OFFSET_VALUE].ew_op_cvt_offset, task[DPU.EW_CVT_SCALE_VALUE]
    task.require(pair.ew_op_cvt_shift <= MAX_SHIFT, DPU.EW_CVT_SCALE_VALUE, f"shifts past {MAX_SHIFT} are not modelled")
    return ElementwiseOp(_COMBINE[mode], operand, offset, pair.ew_op_cvt_scale, pair.ew_op_cvt_shift)


def decode_table(task: TaskRegisters) -> Table:
    task.require_fields(DPU.LUT_CFG, lut_cfg=TABLE_IN_USE)
    negative, positive = task.leniency.lend_tables(task.tables) if task.leniency else task.tables
    if negative is None or positive is None:
        raise StreamError(f"{task.show(DPU.EW_CFG)}: this job has not loaded both lookup tables")
    info = task[DPU.LUT_INFO]
    span = TableSpan(
        start=_in_each_lane(task, DPU.LUT_LE_START_0, DPU.LUT_LE_START_1, DPU.LUT_LE_START_2, DPU.LUT_LE_START_3),
        end=_in_each_lane(task, DPU.LUT_LO_END_0, DPU.LUT_LO_END_1, DPU.LUT_LO_END_2, DPU.LUT_LO_END_3),
        step_bits=(info.lut_le_index_select, info.lut_lo_index_select),
        below=_outer_value(task, DPU.LUT_UFLOW_VALUE_01, DPU.LUT_UFLOW_VALUE_23),
        above=_outer_value(task, DPU.LUT_OFLOW_VALUE_01, DPU.LUT_OFLOW_VALUE_23),
    )
    for length, bits in zip((-span.start, span.end), span.step_bits, strict=True):
        fits = bits <= _LARGEST_STEP_BITS and 0 <= length <= (TABLE_ENTRIES - 1) << bits
        task.require(fits, DPU.LUT_INFO, "at this step a table's entries do not reach its limit")
    usual = TableSpan(-TABLE_LIMIT, TABLE_LIMIT, (TABLE_STEP_BITS,) * 2, negative[0], positive[-1])
    below = (
        _in_each_lane(task, DPU.LUT_UFLOW_SCALE_01, DPU.LUT_UFLOW_SCALE_23),
        _in_each_lane(task, DPU.LUT_UFLOW_SHIFT),
    )
    above = (
        _in_each_lane(task, DPU.LUT_OFLOW_SCALE_01, DPU.LUT_OFLOW_SCALE_23),
        _in_each_lane(task, DPU.LUT_OFLOW_SHIFT),
    )
    return Table(negative, positive, below, above, None if span == usual else span)


def _in_each_lane(task: TaskRegisters, *registers: Register) -> int:
    values: set[int] = {value for register in registers for value in vars(task[register]).values()}
    task.require(len(values) == 1, registers[0], "a table's four lanes differ, which is not modelled")
    return values.pop()


def _outer_value(task: TaskRegisters, first: Register, second: Register) -> int:
    """Return the value outside a table. Every known stream leaves its first lane zero, to no effect."""
    value = _in_each_lane(task, second)
    task.require_fields(first, value_1=value)
    task.require(task[first].value_0 in (0, value), first, "a table's four lanes differ, which is not modelled")
    return value

"""Computes everything that the DPU does to the values that it is given."""

import numpy as np

from pydelegate.npu.description import (
    TABLE_LIMIT,
    TABLE_STEP_BITS,
    AffineOp,
    Combine,
    Cube,
    DpuTask,
    ElementwiseOp,
    Operand,
    Table,
    TableSpan,
)
from pydelegate.npu.elements import BFLOAT16, FLOAT16, FLOAT32, INT16, Element
from pydelegate.simulator.constants import read_operand
from pydelegate.simulator.engines.reference.numbers import (
    TaskValues,
    load,
    narrow,
    round_shift,
    saturate,
    to_integers,
    widen,
)
from pydelegate.simulator.memory import Memory

_COMBINE: dict[Combine, np.ufunc] = {
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
    Combine.ADD: np.add,
    Combine.SUBTRACT: np.subtract,
    Combine.MULTIPLY: np.multiply,
    Combine.DIVIDE: np.divide,
}
_FLOAT16_FRACTION_BITS, _FLOAT16_SIGN = 10, np.uint16(0x8000)


def post_process(memory: Memory, task: DpuTask, x: TaskValues) -> TaskValues:
    """Take int64 or float32 values through the DPU's stages to the output's type."""
    if task.bs:
        x = _stage(memory, task, task.bs, x, adds_first=True)
    if task.bn:
        x = _stage(memory, task, task.bn, x, task.bn.adds_first)
    if task.table:
        x = _look_up(task.table, to_integers(x) if task.types.working.is_float else x)
    if task.elementwise:
        x = _combine(memory, task, task.elementwise, x)
    if task.relu:
        x = np.maximum(x, 0)
    if task.bounds:
        x = np.minimum(np.maximum(x, task.bounds[0]), task.bounds[1])
    if x.dtype == np.int64:  # so an integer sum becomes a float only as a whole number
        x = saturate(round_shift(x * task.out_scale, task.out_shift) + task.out_offset, 32)
    stored = narrow(x, task.types.output)
    return _lower_exponent(stored, task.minus_exp) if task.minus_exp else stored


def _stage_bits(task: DpuTask) -> int:
    """Return the width of an integer between stages.

    The vendor's int16 sums need more than 32 bits; nobody knows how many.
    """
    return 48 if task.types.working is INT16 else 32


def _stage(memory: Memory, task: DpuTask, stage: AffineOp, x: TaskValues, adds_first: bool) -> TaskValues:
    working = task.types.working

    def values(operand: Operand | None, absent: int, as_float: Element) -> TaskValues:
        if operand is None:
            return np.array(absent, x.dtype)
        integers = read_operand(memory, operand, task.channels)
        if working.is_float:
            return widen(integers.astype(f"i{as_float.bytes}").view(as_float.dtype), as_float)
        return integers.astype(np.int64)

    addend = values(stage.addend, 0, FLOAT32)
    multiplier = values(stage.multiplier, 1, BFLOAT16 if working is BFLOAT16 else FLOAT16)
    if stage.prelu:
        x = np.where(x < 0, x * multiplier, x)
    else:
        x = (x + addend) * multiplier if adds_first else x * multiplier + addend
    if not working.is_float:
        x = saturate(round_shift(x, np.where(x < 0, stage.negative_shift, stage.shift)), _stage_bits(task))
    if stage.relu:
        x = np.maximum(x, 0)
    if stage.floor is not None:
        x = np.maximum(x, stage.floor)
    return x if stage.limit is None else np.minimum(x, values(stage.limit, 0, FLOAT32))


def _look_up(table: Table, x: TaskValues) -> TaskValues:
    """Interpolates between entries, rounding down, and extrapolates along the slopes. Zero is the positive table's."""
    entries = np.array([table.negative, table.positive], np.int64)
    usual = TableSpan(-TABLE_LIMIT, TABLE_LIMIT, (TABLE_STEP_BITS,) * 2, table.negative[0], table.positive[-1])
    span = table.span or usual
    inside = np.clip(x, span.start, span.end)
    side = (inside >= 0).astype(np.intp)
    distance, step_bits = np.where(inside < 0, inside - span.start, inside), np.array(span.step_bits)[side]
    index, fraction = np.divmod(distance, 1 << step_bits)
    left, right = entries[side, index], entries[side, index + (fraction > 0)]
    y = left + ((right - left) * fraction >> step_bits)
    y = np.where(x < span.start, span.below, np.where(x >= span.end, span.above, y))
    y += round_shift(np.minimum(x - inside, 0) * table.slope_below[0], table.slope_below[1])
    y += round_shift(np.maximum(x - inside, 0) * table.slope_above[0], table.slope_above[1])
    return saturate(y, 32)


def _combine(memory: Memory, task: DpuTask, step: ElementwiseOp, x: TaskValues) -> TaskValues:
    if isinstance(step.operand, Cube):
        operand = load(memory, step.operand, task.types.working)[:, :, : task.channels]
    else:
        operand = np.array([step.operand], x.dtype)
    if x.dtype == np.float32:
        floats: TaskValues = _COMBINE[step.combine](x, operand)
        return floats
    operand = saturate(round_shift((operand + step.offset) * step.scale, step.shift), 32)
    result = _COMBINE[step.combine](saturate(x, 32) if step.combine == Combine.MULTIPLY else x, operand)
    return saturate(result, _stage_bits(task))


def _lower_exponent(stored: TaskValues, amount: int) -> TaskValues:
    """Divides float16 values by 2^amount, as silicon does: the exponent wraps, so 0 becomes 2^(17 − amount)."""
    bits = stored.view(np.uint16)
    lowered: TaskValues = bits & _FLOAT16_SIGN | (bits - np.uint16(amount << _FLOAT16_FRACTION_BITS)) & ~_FLOAT16_SIGN
    return lowered.view(np.float16)
